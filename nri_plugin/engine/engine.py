"""The events of a node, and the effect of each. Updates and decisions go out as data."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from copy import copy
from dataclasses import replace

from nri_plugin.engine import admission
from nri_plugin.engine.adoption import Adoption
from nri_plugin.engine.containers import RunningContainer
from nri_plugin.engine.environment import (
    ALL_ABILITIES,
    NO_PROBES,
    Abilities,
    Environment,
    OutOfTime,
    Probes,
    never,
)
from nri_plugin.engine.pending import read_one_pending
from nri_plugin.engine.rebuild import rebuild
from nri_plugin.engine.requests import size_of
from nri_plugin.engine.state import State
from nri_plugin.engine.view import NodeView
from nri_plugin.model.config import Config
from nri_plugin.model.devices import DeviceInventory
from nri_plugin.model.kubelet import DEFAULT_KUBELET, KubeletSettings
from nri_plugin.model.outputs import Decision, LastPlace, Trigger, Update
from nri_plugin.model.pod import Container, Pod
from nri_plugin.model.reasons import Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.reservations import Reservations
from nri_plugin.policy.rules import rules_of
from nri_plugin.policy.rules.holds import pinned_grant
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine


class Engine:
    """Handles one node's events. It does no I/O and has no clock. `view` shows the result.

    A method that takes `out_of_time` leaves what can wait to `catch_up` once that says so.
    """

    def __init__(
        self,
        machine: Machine | Domains,
        config: Config,
        kubelet: KubeletSettings = DEFAULT_KUBELET,
        *,
        abilities: Abilities = ALL_ABILITIES,
        probes: Probes = NO_PROBES,
    ) -> None:
        domains = Domains(machine) if isinstance(machine, Machine) else machine
        self._begin(
            State.empty(Environment(domains, config, kubelet, abilities, probes), Reservations(), None)
        )

    def _begin(self, state: State) -> None:
        # The view refers to this and not to the engine, so no cycle keeps the extender's old engines alive.
        current = self._current = [state]
        self.view = NodeView(lambda: current[0])

    @property
    def _state(self) -> State:
        return self._current[0]

    def copy(self, probes: Probes) -> "Engine":
        """Return an engine with the same pods, on which others can be tried."""
        twin = copy(self)
        twin._begin(self._state.copy(replace(self._state.env, probes=probes)))
        return twin

    # The runtime's events

    def introduce(self, runtime_name: str) -> None:
        self._state.env = replace(self._state.env, runtime=runtime_name.lower())

    def run_pod(self, pod: Pod) -> None:
        self._state.sandboxes.add(pod)

    def stop_pod(self, pod_id: str) -> None:
        state = self._state
        if not (pod := state.sandboxes.by_id.get(pod_id)):
            return
        # A container that failed to start gets no stop of its own.
        for running in state.containers.of_pod(pod.uid):
            if running.pod.id == pod_id:
                state.release(running)
        if state.sandboxes.remove(pod):
            state.end_pod(pod)
            state.room_freed()

    def create(self, pod: Pod, container: Container, out_of_time: OutOfTime = never) -> Update:
        """Return the new container's own settings. Raises Refused."""
        self.run_pod(pod)
        return admission.create(self._state, pod, container, out_of_time)

    def resize(self, container: Container, out_of_time: OutOfTime = never) -> None:
        """Give a container the settings that it is about to get, or raise Refused and change nothing."""
        if running := self._state.containers.by_id.get(container.id):
            admission.resize(self._state, running, container, out_of_time)

    def stop(self, container_id: str) -> None:
        if running := self._state.containers.by_id.get(container_id):
            self._state.release(running)
            self._state.room_freed()

    def found(self, pod: Pod, container: Container) -> None:
        """Judge a container as at a restart: it runs with these settings, whatever we believed."""
        self.run_pod(pod)
        Adoption(self._state).adopt_one(pod, container)

    def synchronize(
        self, pods: Iterable[Pod], containers: Collection[Container], out_of_time: OutOfTime = never
    ) -> None:
        """Believe the runtime's list and nothing else."""
        env, pods = self._state.env, list(pods)
        saved = env.probes.last_places({pod.uid for pod in pods})
        state = self._current[0] = rebuild(self._state, env, pods, containers, saved)
        state.synchronized = True
        for uid, places in saved.items():
            for name in places.keys() - state.containers.by_pod.get(uid, {}).keys():
                state.reservations.stopped(uid, name, places[name])
        self.catch_up(out_of_time)

    # The node's events

    def reconfigure(
        self,
        config: Config | None = None,
        machine: Machine | None = None,
        kubelet: KubeletSettings | None = None,
        out_of_time: OutOfTime = never,
    ) -> None:
        """Judge every container again, even with no new argument. If it raises, nothing has changed."""
        old, env = self._state, self._state.env
        domains = Domains(machine) if machine and machine != env.domains.machine else env.domains
        env = replace(env, domains=domains, config=config or env.config, kubelet=kubelet or env.kubelet)
        containers = [running.container for running in old.containers.by_id.values()]
        new = rebuild(old, env, old.sandboxes.by_id.values(), containers)
        _catch_up(new, out_of_time)
        self._current[0] = new

    def pod_changed(self, uid: str) -> None:
        """Look at a pod again: its manifest has come, changed or gone, or more is known of its devices."""
        state = self._state
        state.unread_pods[uid], manifest = frozenset(), state.env.probes.manifest(uid)
        for running in state.containers.of_pod(uid):
            spec = manifest and manifest.spec.container(running.container.name)
            if spec and spec.resources.same_size(running.container.resources):
                state.withdraw_refused_resize(running)
            size = manifest and running.size and size_of(state.env, running.pod, running.container)
            resized = size and running.size and not size.counts_like(running.size)
            if resized or running.grant.request.devices.unlocated:
                self.found(state.sandboxes.by_id[running.pod.id], running.container)

    def set_fenced(self, holds: bool) -> None:
        """Say whether the host's fence is known to hold. Until it is, each container gets its own cpuset."""
        self._state.desired.fenced = holds

    def withhold(self, cpus: CpuSet) -> None:
        """Give out none of these CPUs until the next call. Whoever has them keeps them."""
        freed, self._state.ledger.withheld = self._state.ledger.withheld - cpus, cpus
        if freed:
            self._state.room_freed()

    def set_devices(self, inventory: DeviceInventory) -> None:
        """Say which devices the node has, and which are in use. No running container moves for it."""
        self._state.ledger.devices = inventory

    def note(self, container_id: str, source: str, reason: Reason | None) -> None:
        """Add a reason to a running container. It stands until its source replaces or withdraws it."""
        state = self._state
        running, notes = state.containers.by_id.get(container_id), state.notes.get(container_id, {})
        if running and notes.get(source) != reason:
            others = {name: note for name, note in notes.items() if name != source}
            state.notes[container_id] = others | {source: reason} if reason else others
            state.journal.placed(running, Trigger.CHANGED)

    def resend(self, container_id: str) -> None:
        """Send a container's settings again: the runtime may have noted an update without applying it."""
        self._state.desired.resend(container_id)

    def lift_quota(self, container_id: str) -> None:
        """Have the runtime lift a quota that it was left with, since that cannot be done in the cgroup."""
        if running := self._state.containers.by_id.get(container_id):
            running.keeps_quota = False
            self._state.containers.dirty[running] = None

    # A published state's

    def install(self, container: Container, grant: Grant, preset: CpuSet) -> None:
        """Enter a grant as it is, unjudged, as one from a node's published state."""
        request, ledger = grant.request, self._state.ledger
        if grant.held:
            grant.idle_siblings = pinned_grant(
                rules_of(request, ledger), request, ledger, grant.cpus
            ).idle_siblings
        self.run_pod(request.pod)
        self._state.containers.add(RunningContainer(container, grant, preset=preset))

    def install_reservations(
        self, uid: str, stopped: Mapping[str, LastPlace], earmarked: CpuSet, for_replicas: CpuSet
    ) -> None:
        reservations = self._state.reservations
        for name, place in stopped.items():
            reservations.stopped(uid, name, place)
        if earmarked:
            reservations.earmark(uid, earmarked)
        if for_replicas:
            reservations.keep_for_replicas(uid, for_replicas)

    def stop_lending(self, container_ids: Iterable[str]) -> None:
        """Have these containers keep their idle siblings."""
        for running in filter(None, map(self._state.containers.by_id.get, container_ids)):
            self._state.ledger.stop_lending(running.grant)

    def install_refusal(self, refusal: Decision) -> None:
        self._state.journal.refused(refusal)

    # Work that follows

    def catch_up(self, out_of_time: OutOfTime = never) -> None:
        """Go on with adoption, and with keeping room for pending pods."""
        _catch_up(self._state, out_of_time)

    def take_updates(self) -> list[Update]:
        """Return the updates that running containers need, which the caller must now deliver."""
        return self._state.desired.take()

    def take_decisions(self) -> Iterator[Decision | Pod]:
        """Yield the decisions that have yet to be reported, and the pods that have ended."""
        return self._state.journal.read(self._state.decide, self._state.env.permissions.dry_run)


def _catch_up(state: State, out_of_time: OutOfTime) -> None:
    Adoption(state).proceed(out_of_time)
    if state.may_spread and not state.adoption.busy:
        state.may_spread = False  # so that a bug in it is not met again and again
        state.may_spread = not state.move_confined(state.env.domains.machine.online, out_of_time)
    while state.unread_pods and not out_of_time():
        read_one_pending(state)
        state.lookahead.start_over()
    if not (state.adoption.busy or state.unread_pods or out_of_time()):
        state.lookahead.proceed(out_of_time)
