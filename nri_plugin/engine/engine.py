"""The lives of pods and containers. Events come in, and changes go out as data."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from nri_plugin.engine import room
from nri_plugin.engine.adoption import Adoption, OutOfTime
from nri_plugin.engine.cgroups import Hierarchy
from nri_plugin.engine.changes import (
    Change,
    Class,
    Decision,
    DomainRoom,
    HostPlan,
    MemoryRoom,
    Trigger,
)
from nri_plugin.engine.decisions import decide
from nri_plugin.engine.intake import Intake
from nri_plugin.engine.journal import Journal
from nri_plugin.engine.ports import ALL_ABILITIES, NO_PROBES, Abilities, Probes
from nri_plugin.engine.record import write_record
from nri_plugin.engine.roster import Live, Roster
from nri_plugin.engine.sandboxes import Sandboxes, one_each
from nri_plugin.engine.settings import Settings
from nri_plugin.policy.claims import Claims, Former
from nri_plugin.policy.config import Config
from nri_plugin.policy.describe import better_places
from nri_plugin.policy.ledger import Ledger
from nri_plugin.policy.placement import rest_of_pod
from nri_plugin.policy.pools import PLAIN_KUBELET, Kubelet, Pools
from nri_plugin.policy.reasons import Code, Reason, Refused
from nri_plugin.policy.request import Mode, is_sandboxed
from nri_plugin.policy.running import never_narrow
from nri_plugin.policy.workload import Container, Pod
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine

_BUSY = Reason(Code.BUSY, "the plugin has just started and is still reading running pods; kubelet will retry")


def _never() -> bool:
    return False


class Engine:
    def __init__(
        self,
        machine: Machine,
        config: Config,
        kubelet: Kubelet = PLAIN_KUBELET,
        *,
        abilities: Abilities = ALL_ABILITIES,
        probes: Probes = NO_PROBES,
    ) -> None:
        self._domains = Domains(machine)
        self._intake = Intake(config, kubelet, abilities, probes)
        self._claims = Claims()
        self.undelivered: dict[str, Reason] = {}  # by container id: what the runtime would not do or tell
        self.journal = Journal(self._decide)
        self._start_over(fenced=False, hierarchy=None)

    # What the runtime tells us

    def run_pod(self, pod: Pod) -> None:
        self._sandboxes.add(pod)

    def stop_pod(self, pod_id: str) -> None:
        if not (pod := self._sandboxes.by_id.get(pod_id)):
            return
        # A container that failed to start gets no stop of its own.
        for live in self._roster.of_pod(pod.uid):
            if live.pod.id == pod_id:
                self._release(live)
        if self._sandboxes.remove(pod):
            self._end(pod)

    def create(self, pod: Pod, container: Container, out_of_time: OutOfTime = _never) -> Change:
        """The new container's own settings. Raises Refused."""
        self.run_pod(pod)
        # kubelet runs one attempt at a time, so an earlier one has gone even if we were not told.
        if earlier := self._roster.find(pod.uid, container.name):
            self._release(earlier)
        request = self._intake.request(pod, container)
        try:
            if request.located:
                self._adoption.read_terms(out_of_time if self._intake.abilities.intercept else _never)
                if self._adoption.reading:
                    raise Refused([_BUSY])
            grant = self._intake.place(request, container, self._ledger)
        except Refused as refusal:
            reasons = (*refusal.reasons, *request.warnings)
            self.journal.refused(
                Decision(pod, container.name, container.id, Class.REFUSED, Trigger.CREATED, reasons)
            )
            raise

        if self._intake.abilities.intercept and not self.config.dry_run:
            record = write_record(grant)
            path = self._intake.platform_path(pod, container) if grant.mode is Mode.PLATFORM else ""
        else:
            record = path = ""
        live = Live(replace(container, cgroup_path=path) if path else container, grant)
        self._admit(live, Trigger.CREATED)
        return self._settings.for_creation(live, path, record)

    def resize(self, container: Container) -> None:
        """`container` has the settings that it is about to get. Raises Refused, and then nothing changes."""
        if not (live := self._roster.by_id.get(container.id)):
            return
        old, pod = live.container, live.pod
        container = replace(old, resources=container.resources, cpus=container.cpus, mems=container.mems)
        if container.resources.same_size(old.resources):
            live.container = replace(
                container, resources=replace(old.resources, quota=container.resources.quota)
            )
            self._roster.dirty[live] = None
            return

        self._adoption.read_terms(_never)
        request = self._intake.request(pod, container)
        request.devices = live.grant.request.devices
        # What was wrong with it already, when it was adopted, is no reason to refuse the resize.
        could_be_pinned = live.grant.request.mode is Mode.EXCLUSIVE
        request.problems = tuple(
            p for p in request.problems if could_be_pinned and p.code is Code.NOT_ELIGIBLE
        )
        self._roster.remove(live)
        try:
            previous = live.grant.taken if request.mode is Mode.EXCLUSIVE else live.grant.cpus
            grant = self._intake.resize(request, container, self._ledger, previous)
        except Refused as refusal:
            unmet = (Reason(Code.UNMET, f"a resize was refused: {reason.text}") for reason in refusal.reasons)
            live.notes = (*(note for note in live.notes if note.code is not Code.UNMET), *unmet)
            self._admit(live, Trigger.RESIZED)
            raise
        has_mems = self._intake.abilities.cgroups and not self.config.dry_run
        notes = never_narrow(grant, container.mems or old.mems, self._ledger) if has_mems else ()
        self._admit(Live(container, grant, notes), Trigger.RESIZED)

    def stop(self, container_id: str) -> None:
        if live := self._roster.by_id.get(container_id):
            self._release(live)

    def doubt(self, container_id: str) -> None:
        """The runtime may have noted its last update without applying it."""
        if live := self._roster.by_id.get(container_id):
            live.doubted = True
            self._roster.dirty[live] = None

    def synchronize(
        self, pods: Iterable[Pod], containers: Collection[Container], out_of_time: OutOfTime = _never
    ) -> None:
        """Believe the runtime's list and nothing else. `catch_up` finishes what time did not allow."""
        before = self._sandboxes
        unpinned = {id_ for id_, live in self._roster.by_id.items() if live.grant.mode is Mode.SHARED}
        doubted = [id_ for id_, live in self._roster.by_id.items() if live.doubted]
        self._start_over(self.fenced, before.hierarchy)
        # The last pod tells the cgroup driver, and stopped ones may date from before a change of it.
        active = {container.pod_id for container in containers}
        for pod in sorted(pods, key=lambda pod: pod.id in active):
            self.run_pod(pod)
        sandboxes, uids = self._sandboxes.by_id, self._sandboxes.uids
        for pod in one_each(pod for pod in before.by_id.values() if pod.uid not in uids):
            self._end(pod)

        running = [(sandboxes[each.pod_id], each) for each in containers if each.pod_id in sandboxes]
        self._adoption.start(running, unpinned)
        for uid in uids:
            self._note_quota(uid)
        for id_ in doubted:
            self.doubt(id_)
        self.catch_up(out_of_time)

    def catch_up(self, out_of_time: OutOfTime = _never) -> None:
        self._adoption.proceed(out_of_time)

    # What the node tells us

    def reconfigure(
        self,
        config: Config | None = None,
        machine: Machine | None = None,
        kubelet: Kubelet | None = None,
        out_of_time: OutOfTime = _never,
    ) -> None:
        """Judge every container again. With no arguments: because the probes now say something else."""
        if machine and machine != self.machine:
            self._domains = Domains(machine)
        self._intake = replace(
            self._intake, config=config or self.config, kubelet=kubelet or self._intake.kubelet
        )
        containers = [live.container for live in self._roster.by_id.values()]
        self.synchronize(self._sandboxes.by_id.values(), containers, out_of_time)

    # What should change

    @property
    def fenced(self) -> bool:
        """Whether the host's fence is known to hold. Until then each container gets a cpuset of its own."""
        return self._settings.fenced

    @fenced.setter
    def fenced(self, holds: bool) -> None:
        self._settings.fenced = holds

    def pending_updates(self) -> list[tuple[Container, Change]]:
        return [(live.container, change) for live, change in self._settings.pending()]

    def take_updates(self) -> list[Change]:
        """The caller must deliver them."""
        return self._settings.take()

    def host_plan(self) -> HostPlan:
        return self._sandboxes.host_plan(self._ledger, self._settings.fence)

    # What there is to see

    @property
    def machine(self) -> Machine:
        return self._domains.machine

    @property
    def config(self) -> Config:
        return self._intake.config

    @property
    def kubelet(self) -> Kubelet:
        return self._intake.kubelet

    @property
    def pools(self) -> Pools:
        return self._ledger.pools

    @property
    def shared_pool(self) -> CpuSet:
        return self._ledger.shared

    @property
    def catching_up(self) -> bool:
        return self._adoption.busy

    def pods(self) -> list[Pod]:
        return one_each(self._sandboxes.by_id.values())

    def idle_pod_ids(self) -> set[str]:
        """Of the sandboxes in which nothing runs: no container, and no Kata or gVisor of their own."""
        busy = {live.pod.id for live in self._roster.by_id.values()}
        pods = self._sandboxes.by_id.values()
        return {pod.id for pod in pods if pod.id not in busy and not is_sandboxed(pod, self.config)}

    def container_ids(self) -> list[str]:
        return list(self._roster.by_id)

    def decision(self, container_id: str) -> Decision | None:
        if live := self._roster.by_id.get(container_id):
            return self._decide(live, Trigger.RESTORED)
        return next((each for each in self.journal.refusals() if each.container_id == container_id), None)

    def decisions(self) -> list[Decision]:
        running = (self._decide(live, Trigger.RESTORED) for live in self._roster.by_id.values())
        return [*running, *self.journal.refusals()]

    def explain(self, namespace: str, pod_name: str) -> list[tuple[Decision, list[str]]]:
        """Each of a pod's containers, with why each better place lost."""
        wanted = f"{namespace}/{pod_name}"
        running = [live for live in self._roster.by_id.values() if str(live.pod) == wanted]
        return [
            *(
                (self._decide(live, Trigger.RESTORED), better_places(live.grant, self._ledger))
                for live in running
            ),
            *((refusal, []) for refusal in self.journal.refusals() if str(refusal.pod) == wanted),
        ]

    def cpu_room(self) -> list[DomainRoom]:
        return room.cpu_room(self._ledger)

    def memory_room(self) -> list[MemoryRoom]:
        return room.memory_room(self._ledger)

    def _start_over(self, fenced: bool, hierarchy: Hierarchy | None) -> None:
        self._sandboxes = Sandboxes(self._intake, hierarchy)
        pools = Pools(self.machine, self.config, self._intake.kubelet)
        self._ledger = Ledger(self._domains, pools, self.config.headroom, self._claims)
        self._roster = Roster(self._ledger)
        self._settings = Settings(self._roster, self._intake, fenced)
        self._adoption = Adoption(self._roster, self._intake, self._adopted)

    def _adopted(self, live: Live, trigger: Trigger) -> None:
        self._claims.started(live.pod.uid, live.container.name)
        self._note_quota(live.pod.uid)
        self.journal.placed(live, trigger)
        if trigger is Trigger.ADOPTED:
            self._note_overflow()

    def _admit(self, live: Live, trigger: Trigger) -> None:
        uid = live.pod.uid
        self._roster.add(live)
        self._claims.started(uid, live.container.name)
        if live.grant.request.pod_scope:
            self._claims.earmark(uid, rest_of_pod(live.grant, self._ledger))
        self._note_quota(uid)
        self.journal.placed(live, trigger)
        self._note_overflow()

    def _release(self, live: Live) -> None:
        self._roster.remove(live)
        if live.grant.cpus:
            self._claims.stopped(live.pod.uid, live.container.name, Former(live.grant.place, live.grant.held))
        self._note_quota(live.pod.uid)
        self._note_overflow()

    def _end(self, pod: Pod) -> None:
        self._claims.end(pod.uid)
        self.journal.ended(pod)

    def _note_quota(self, uid: str) -> None:
        self._sandboxes.note_containers(self._roster.of_pod(uid))

    def _note_overflow(self) -> None:
        """Exclusive CPUs that come or go can fill or free the domain of confined containers."""
        if self._roster.confined:
            self.journal.review(self._roster.confined, self.shared_pool)

    def _decide(self, live: Live, trigger: Trigger) -> Decision:
        decision = decide(live, trigger, self._ledger, self._intake, self.fenced)
        trouble = self.undelivered.get(live.container.id)
        return replace(decision, reasons=(*decision.reasons, trouble)) if trouble else decision
