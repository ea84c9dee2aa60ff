"""The lives of pods and containers. Events come in, and changes go out as data."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from nri_plugin.engine import room
from nri_plugin.engine.admission import Admission, copy_devices
from nri_plugin.engine.adoption import Adoption, OutOfTime
from nri_plugin.engine.containers import ContainerIndex, RunningContainer
from nri_plugin.engine.decisions import decide
from nri_plugin.engine.desired import DesiredSettings
from nri_plugin.engine.environment import ALL_ABILITIES, NO_PROBES, Abilities, Permissions, Probes
from nri_plugin.engine.journal import Journal
from nri_plugin.engine.lookahead import Lookahead
from nri_plugin.engine.node import Transaction, replacing_parts, scratch
from nri_plugin.engine.pending import PendingPods, note_waiting
from nri_plugin.engine.pods import PodTotals, Sandboxes, one_each
from nri_plugin.engine.presets import honour_preset
from nri_plugin.model.cgroup_names import Hierarchy
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import DEFAULT_KUBELET, KubeletSettings
from nri_plugin.model.outputs import Class, Decision, DesiredHost, DomainRoom, MemoryRoom, Trigger, Update
from nri_plugin.model.pod import Container, Pod
from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.policy.allocator.existing import never_narrow
from nri_plugin.policy.allocator.read import is_sandboxed
from nri_plugin.policy.explain.alternatives import better_places
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.pools import Pools
from nri_plugin.policy.ledger.reservations import MAX_PENDING, Reservations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.request.sizing import CountedSize, has_room_to_burst
from nri_plugin.policy.rules.affinity_room import claim_room_for_replicas
from nri_plugin.policy.rules.scope import rest_of_pod
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine


def _never() -> bool:
    return False


class Engine:
    """One node's pods and containers, and the ledger of what they hold. It does no I/O and has no clock.

    A method that takes `out_of_time` leaves what can wait to `catch_up` once that says so.
    """

    def __init__(
        self,
        machine: Machine,
        config: Config,
        kubelet: KubeletSettings = DEFAULT_KUBELET,
        *,
        abilities: Abilities = ALL_ABILITIES,
        probes: Probes = NO_PROBES,
        domains: Domains | None = None,
    ) -> None:
        self._domains = domains or Domains(machine)
        self._intake = Admission(config, kubelet, abilities, probes)
        self._claims, self._totals = Reservations(), PodTotals()
        self._waiting = PendingPods(self._claims)
        self._notes: dict[str, dict[str, Reason]] = {}  # by container id, and the edge that made them
        self.undelivered: dict[str, Reason] = {}  # by container id: what the runtime would not do or tell
        self._synchronized = False
        self.journal = Journal(self._decide)
        self._start_over(fenced=False, hierarchy=None, withheld=EMPTY)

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
            self._adoption.retry()

    def create(self, pod: Pod, container: Container, out_of_time: OutOfTime = _never) -> Update:
        """The new container's own settings. Raises Refused."""
        self.run_pod(pod)
        # kubelet runs one attempt at a time, so an earlier one has gone even if we were not told.
        if earlier := self._roster.find(pod.uid, container.name):
            self._release(earlier)
        size = self._size(pod, container, self._totals.of(pod))
        request = self._intake.request(pod, container, size=size)
        self._read_neighbours(request, out_of_time)
        if self._claims.waiting and request.located and not self._adoption.busy:
            self._intake.find_devices(request, container)
            request.expected = self._lookahead.place_for(request, out_of_time)
        try:
            grant = self._intake.place(request, container, self._ledger)
        except Refused as refusal:
            reasons = (*refusal.reasons, *request.warnings)
            self.journal.refused(
                Decision(pod, container.name, container.id, Class.REFUSED, Trigger.CREATED, reasons)
            )
            news = request.expected or container.name not in self._claims.waiting.get(pod.uid, ())
            request.expected = EMPTY
            note_waiting(self._claims, request)
            if news and len(self._claims.waiting) <= MAX_PENDING:
                self._lookahead.start_over()
            raise

        live, path = RunningContainer(container, grant, size=size), ""
        if self._intake.permissions.shape_creation:
            if container.cpus.mask:
                live.preset = container.cpus
                honour_preset(live, self._ledger)
            if grant.mode is Mode.PLATFORM and (path := self._intake.platform_path(pod, container)):
                live.container = replace(container, cgroup_path=path)
        with Transaction(self._roster):
            self._roster.add(live)
            change = self._settings.for_creation(live, path)
            self._admit(live, Trigger.CREATED)
        return change

    def resize(self, container: Container, out_of_time: OutOfTime = _never) -> None:
        """`container` has the settings that it is about to get. Raises Refused, and then nothing changes."""
        if not (live := self._roster.by_id.get(container.id)):
            return
        old, new = live.container.resources, container.resources
        container = replace(live.container, resources=new, cpus=container.cpus, mems=container.mems)
        if new.same_size(old) and (new.quota <= 0 or has_room_to_burst(new) == has_room_to_burst(old)):
            live.container = replace(container, resources=replace(old, quota=new.quota))
            self._roster.dirty[live] = None
            self._withdraw_resize(live)
            return
        try:
            self._resize(live, container, out_of_time)
        except Refused as refusal:
            live.refused_resize = refusal.reasons
            self.journal.refused_resize(live)
            raise

    def stop(self, container_id: str) -> None:
        if live := self._roster.by_id.get(container_id):
            self._release(live)
            self._adoption.retry()

    def resend(self, container_id: str) -> None:
        """Send its settings again: the runtime may have noted its last update without applying it."""
        if live := self._roster.by_id.get(container_id):
            live.doubted = True
            self._roster.dirty[live] = None

    def found(self, pod: Pod, container: Container) -> None:
        """It is running with these settings, whatever we believed. It is judged as at a restart."""
        self.run_pod(pod)
        was_busy, old = self._adoption.busy, self._roster.find(pod.uid, container.name)
        known = {container.id: old} if old and old.container.id == container.id else {}
        unpinned = {
            id_ for id_, live in known.items() if _runs_shared(live) and live.container.cpus == container.cpus
        }
        with Transaction(self._roster):
            if old:
                self._roster.remove(old)
            self._adoption.start([(pod, container)], unpinned, known)
        self._note_quota(pod.uid)
        if not was_busy and not self._roster.by_id[container.id].grant.request.terms_unread:
            self._adoption.proceed(_never)
        self._adoption.retry()

    def synchronize(
        self, pods: Iterable[Pod], containers: Collection[Container], out_of_time: OutOfTime = _never
    ) -> None:
        """Believe the runtime's list and nothing else."""
        with replacing_parts(self):
            self._rebuild(pods, containers)
        self._synchronized = True
        for uid, places in self.probes.last_places(self._sandboxes.uids).items():
            for name in places.keys() - self._roster.by_pod.get(uid, {}).keys():
                self._claims.stopped(uid, name, places[name])
        self.catch_up(out_of_time)

    def catch_up(self, out_of_time: OutOfTime = _never) -> None:
        self._adoption.proceed(out_of_time)
        while self._waiting.busy and not out_of_time():
            self._waiting.read_one(self._intake, self._roster)
            self._lookahead.start_over()
        if not (self._adoption.busy or self._waiting.busy or out_of_time()):
            self._lookahead.proceed(out_of_time)

    # What the node tells us

    def reconfigure(
        self,
        config: Config | None = None,
        machine: Machine | None = None,
        kubelet: KubeletSettings | None = None,
        out_of_time: OutOfTime = _never,
    ) -> None:
        """Judge every container again. With no arguments: because the probes now say something else."""
        with replacing_parts(self):
            if machine and machine != self.machine:
                self._domains = Domains(machine)
            self._intake = replace(
                self._intake, config=config or self.config, kubelet=kubelet or self.kubelet
            )
            self._rebuild(self._sandboxes.by_id.values(), [each for _, each in self.containers()])
        self.catch_up(out_of_time)

    def pod_changed(self, uid: str) -> None:
        """Its manifest has come, changed or gone, or more is known of its devices."""
        self._waiting.read_later([uid])
        known = self.probes.manifest(uid)
        for live in self._roster.of_pod(uid):
            spec = known and known.spec.container(live.container.name)
            if spec and spec.resources.same_size(live.container.resources):
                self._withdraw_resize(live)
            resized = known and not _counts_alike(self._intake.size(live.pod, live.container), live.size)
            if resized or live.grant.request.unlocated_devices:
                self.found(self._sandboxes.by_id[live.pod.id], live.container)

    def withhold(self, cpus: CpuSet) -> None:
        """These CPUs, and no others, cannot be given out for now. Whoever has them keeps them."""
        freed, self._ledger.withheld = self._ledger.withheld - cpus, cpus
        if freed:
            self._adoption.retry()

    def note(self, container_id: str, source: str, reason: Reason | None) -> None:
        """An edge's word on a running container. It stands until that source replaces or withdraws it."""
        live, notes = self._roster.by_id.get(container_id), self._notes.get(container_id, {})
        if live and notes.get(source) != reason:
            others = {name: note for name, note in notes.items() if name != source}
            self._notes[container_id] = others | {source: reason} if reason else others
            self.journal.placed(live, Trigger.CHANGED)

    @property
    def runtime(self) -> str:
        """The runtime's name in lower case, once it has said."""
        return self._intake.runtime

    @runtime.setter
    def runtime(self, name: str) -> None:
        self._intake = replace(self._intake, runtime=name)

    # What should change

    @property
    def fenced(self) -> bool:
        """Whether the host's fence is known to hold. Until then each container gets a cpuset of its own."""
        return self._settings.fenced

    @fenced.setter
    def fenced(self, holds: bool) -> None:
        self._settings.fenced = holds

    @property
    def _fence(self) -> CpuSet:
        return self._settings.fence

    @property
    def _circumstances(self) -> object:
        """All that the host's plan depends on, other than the pods and containers."""
        return self._intake, self._sandboxes.hierarchy

    def pending_updates(self) -> list[tuple[Container, Update]]:
        return [(live.container, change) for live, change in self._settings.pending()]

    def take_updates(self) -> list[Update]:
        """The caller must deliver them."""
        return self._settings.take()

    def host_plan(self) -> DesiredHost:
        if not self._sandboxes.hierarchy and self._synchronized and self.permissions.host:
            return DesiredHost(no_pods=True)
        return self._sandboxes.host_plan(self._ledger, self._settings.fence, self._roster.quiet)

    # What there is to see

    @property
    def machine(self) -> Machine:
        return self._domains.machine

    @property
    def config(self) -> Config:
        return self._intake.config

    @property
    def kubelet(self) -> KubeletSettings:
        return self._intake.kubelet

    @property
    def abilities(self) -> Abilities:
        return self._intake.abilities

    @property
    def probes(self) -> Probes:
        return self._intake.probes

    @property
    def permissions(self) -> Permissions:
        return self._intake.permissions

    @property
    def ledger(self) -> Ledger:
        """To read, not to change."""
        return self._ledger

    @property
    def pools(self) -> Pools:
        return self._ledger.pools

    @property
    def shared_pool(self) -> CpuSet:
        return self._ledger.shared

    @property
    def catching_up(self) -> bool:
        return self._adoption.busy or self._waiting.busy or self._lookahead.busy

    def pods(self) -> list[Pod]:
        return one_each(self._sandboxes.by_id.values())

    def idle_pod_ids(self) -> set[str]:
        """Of the sandboxes in which nothing runs: no container, and no Kata or gVisor of their own."""
        busy = {live.pod.id for live in self._roster.by_id.values()}
        pods = self._sandboxes.by_id.values()
        return {pod.id for pod in pods if pod.id not in busy and not is_sandboxed(pod, self.config)}

    def container_ids(self) -> list[str]:
        return list(self._roster.by_id)

    def container(self, container_id: str) -> tuple[Pod, Container] | None:
        live = self._roster.by_id.get(container_id)
        return (live.pod, live.container) if live else None

    def containers(self) -> list[tuple[Pod, Container]]:
        """Each running container, with the settings that the runtime should have for it by now."""
        return [(live.pod, live.container) for live in self._roster.by_id.values()]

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

    # For a model of the node, away from its runtime

    def placed(self) -> Iterator[tuple[Container, Grant, tuple[Reason, ...]]]:
        """Each running container, with its grant and its notes, as `install` takes them."""
        for id_, live in self._roster.by_id.items():
            yield live.container, live.grant, (*live.all_notes, *self._notes_on(id_))

    def install(self, container: Container, grant: Grant, notes: tuple[Reason, ...] = ()) -> None:
        """Enter a grant as it is, unjudged."""
        self.run_pod(grant.request.pod)
        self._roster.add(RunningContainer(container, grant, notes))

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Pods may come and go in the block. Afterwards the engine is as it was."""
        with (
            ExitStack() as afterwards,
            scratch(self),
            scratch(self._claims),
            scratch(self._waiting),
            scratch(self._totals),
            scratch(self._sandboxes),
            Transaction(self._roster, commit=False),
        ):
            afterwards.callback(self._ledger._post)  # a model has no chores to do that
            afterwards.callback(self._ledger.balance_spares)
            self.journal, self._lookahead = Journal(self._decide), Lookahead(self._ledger)
            self._adoption = Adoption(self._roster, self._intake, self._adopted, self._totals)
            yield

    def _start_over(self, fenced: bool, hierarchy: Hierarchy | None, withheld: CpuSet) -> None:
        self._sandboxes = Sandboxes(self._intake, hierarchy)
        pools = Pools(self.machine, self.config, self.kubelet)
        self._ledger = Ledger(self._domains, pools, self.config.headroom, self._claims)
        self._ledger.withheld = withheld
        self._roster, self._lookahead = ContainerIndex(self._ledger), Lookahead(self._ledger)
        self._settings = DesiredSettings(self._roster, self._intake, fenced)
        self._adoption = Adoption(self._roster, self._intake, self._adopted, self._totals)
        self.journal.dry_run = self.permissions.dry_run

    def _rebuild(self, pods: Iterable[Pod], containers: Collection[Container]) -> None:
        before, earlier = self._sandboxes, self._roster.by_id
        self._start_over(self.fenced, before.hierarchy, self._ledger.withheld)
        # The last pod tells the cgroup driver, and stopped ones may date from before a change of it.
        active = {container.pod_id for container in containers}
        for pod in sorted(pods, key=lambda pod: pod.id in active):
            self.run_pod(pod)
        sandboxes, uids = self._sandboxes.by_id, self._sandboxes.uids
        running = [(sandboxes[each.pod_id], each) for each in containers if each.pod_id in sandboxes]
        self._adoption.start(running, {id_ for id_, live in earlier.items() if _runs_shared(live)}, earlier)

        for pod in one_each(pod for pod in before.by_id.values() if pod.uid not in uids):
            self._end(pod)
        for uid in uids:
            self._note_quota(uid)
        for id_, live in earlier.items():
            if live.doubted:
                self.resend(id_)
        self._notes = {id_: notes for id_, notes in self._notes.items() if id_ in self._roster.by_id}
        self._waiting.read_later(manifest.uid for manifest in self.probes.manifests())

    def _size(self, pod: Pod, container: Container, total: int) -> CountedSize:
        return self._intake.size(pod, container, total, self._roster.counted_beside(pod.uid, container.name))

    def _read_neighbours(self, request: Request, out_of_time: OutOfTime) -> None:
        """Just after a start, the terms of running pods may be unread."""
        if self._adoption.reading and request.located:
            self._adoption.read_terms(
                out_of_time if self.abilities.intercept else _never, request.pod.namespace
            )

    def _resize(self, live: RunningContainer, container: Container, out_of_time: OutOfTime) -> None:
        pod, total = live.pod, self._totals.after_resize(live, container.resources.millicpu)
        size = self._size(pod, container, total)
        request = self._intake.request(pod, container, size=size)
        self._read_neighbours(request, out_of_time)
        old = live.grant
        copy_devices(old.request, request)
        # What was wrong with it already, when it was adopted, is no reason to refuse the resize.
        could_be_pinned = old.request.mode is Mode.EXCLUSIVE
        request.problems = tuple(
            p for p in request.problems if could_be_pinned and p.code is Code.NOT_ELIGIBLE
        )
        with Transaction(self._roster):
            self._roster.remove(live)
            previous = old.taken if request.mode is Mode.EXCLUSIVE else old.cpus
            grant = self._intake.resize(request, container, self._ledger, previous)
            mems = container.mems or live.container.mems
            notes = never_narrow(grant, mems, self._ledger) if self.permissions.memory_nodes else ()
            resized = RunningContainer(container, grant, notes, size=size, preset=live.preset)
            honour_preset(resized, self._ledger)
            self._roster.add(resized)
            self._admit(resized, Trigger.RESIZED)
        self._totals.set(pod, total)
        self._adoption.retry()

    def _withdraw_resize(self, live: RunningContainer) -> None:
        if live.refused_resize:
            live.refused_resize = ()
            self.journal.placed(live, Trigger.CHANGED)

    def _adopted(self, live: RunningContainer, trigger: Trigger) -> None:
        self._started(live, trigger)
        self._lookahead.start_over()
        if trigger is not Trigger.RESTORED or not self._adoption.busy:
            self._note_room()

    def _admit(self, live: RunningContainer, trigger: Trigger) -> None:
        """For one that has just entered the roster. What could fail comes first."""
        grant, request = live.grant, live.grant.request
        if request.pod_scope:
            self._claims.earmark(request.pod.uid, rest_of_pod(grant, self._ledger))
        if request.terms and grant.cpus:
            claim_room_for_replicas(grant, self._ledger)
        self._adoption.check_later(live)
        self._started(live, trigger)
        self._lookahead.started(grant) if trigger is Trigger.CREATED else self._lookahead.start_over()
        self._note_room(live)

    def _started(self, live: RunningContainer, trigger: Trigger) -> None:
        uid, name = live.pod.uid, live.container.name
        self._claims.started(uid, name)
        self._note_quota(uid)
        self.journal.placed(live, trigger)

    def _release(self, live: RunningContainer) -> None:
        self._roster.remove(live)
        self._notes.pop(live.container.id, None)
        if live.grant.cpus:
            self._claims.stopped(live.pod.uid, live.container.name, live.grant.last_place)
            self._lookahead.start_over()
        self._note_quota(live.pod.uid)
        self._note_room()

    def _end(self, pod: Pod) -> None:
        was_waiting = pod.uid in self._claims.waiting
        self._claims.end(pod.uid)
        if was_waiting:
            self._lookahead.start_over()
        self._totals.end(pod.uid)
        self.journal.ended(pod)

    def _note_quota(self, uid: str) -> None:
        self._sandboxes.note_containers(self._roster.of_pod(uid))

    def _note_room(self, newcomer: RunningContainer | None = None) -> None:
        """What comes or goes can take or free others' idle spares, and confined containers' domains."""
        for grant in self._ledger.balance_spares() if self._ledger.lenders else ():
            if live := self._roster.find(grant.request.pod.uid, grant.request.name):
                self.journal.placed(live, Trigger.CHANGED)
        if self._roster.confined and not (newcomer and newcomer.grant.mode is Mode.SHARED):
            self.journal.review(self._roster.confined, self.shared_pool)

    def _notes_on(self, container_id: str) -> list[Reason]:
        trouble = self.undelivered.get(container_id)
        return [*self._notes.get(container_id, {}).values(), *([trouble] if trouble else ())]

    def _decide(self, live: RunningContainer, trigger: Trigger) -> Decision:
        decision = decide(live, trigger, self._ledger, self._intake, self.fenced)
        notes = self._notes_on(live.container.id)
        return replace(decision, reasons=(*decision.reasons, *notes)) if notes else decision


def _runs_shared(live: RunningContainer) -> bool:
    return live.grant.mode is Mode.SHARED


def _counts_alike(new: CountedSize, old: CountedSize | None) -> bool:
    """Quotas are left out, as we lift them."""
    if old is None:
        return True
    mine, theirs = new.resources, old.resources
    same = (mine.millicpu, mine.counted_memory) == (theirs.millicpu, theirs.counted_memory)
    return same and (new.obstacle, new.notes) == (old.obstacle, old.notes)
