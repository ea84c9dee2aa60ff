"""Rebuilds the roster from running containers: the runtime is our only record.

Containers that sit where we could have put them stay there. Only then are the others placed. Reading
terms and placing are the slow parts, so they stop when time is up and go on later.

    start   enters every container, and holds the CPUs of those whose cpuset is a valid grant
    _read   keeps the plainly pinned, confined or shared
    _place  keeps the rest where they seem to be if their requirements allow, or else places them afresh
    _retry  gives those that found no room another chance, whenever some has come free
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import fields, replace

from nri_plugin.engine.admission import Admission, copy_devices
from nri_plugin.engine.containers import ContainerIndex, RunningContainer
from nri_plugin.engine.node import Transaction
from nri_plugin.engine.pending import note_waiting
from nri_plugin.engine.pods import PodTotals
from nri_plugin.engine.presets import found_preset, honour_preset
from nri_plugin.formats.record import Record, read_record
from nri_plugin.model.config import Adopt
from nri_plugin.model.outputs import Trigger
from nri_plugin.model.pod import NO_QUOTA, Container, Pod, QoS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.allocator.existing import (
    keep_memory,
    meets_requirements,
    never_narrow,
    recognise,
    sole_domain,
)
from nri_plugin.policy.allocator.place import run_shared
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.request.sizing import CountedSize, maybe_pod_level
from nri_plugin.topology.cpuset import EMPTY, CpuSet

OutOfTime = Callable[[], bool]

_FELL_BACK = Reason(
    Code.FELL_BACK, "it runs shared: there was no room when it started; restart it to try again"
)
_CLAIMED = Reason(Code.FELL_BACK, "it runs shared: the CPUs that it needs await a stopped container's return")
_REPORTED = Reason(Code.NEEDS_RESTART, "it was found running, and adopt: report leaves it shared; restart it")
_WITHOUT_TERMS = ""  # in place of a namespace


class Adoption:
    """The work of judging containers that are already running."""

    def __init__(
        self,
        roster: ContainerIndex,
        intake: Admission,
        report: Callable[[RunningContainer, Trigger], None],
        totals: PodTotals | None = None,
    ) -> None:
        self._roster, self._ledger, self._intake, self._report = roster, roster.ledger, intake, report
        self._totals = totals or PodTotals()
        self._unread: dict[str, deque[RunningContainer]] = {}  # by the namespace of their terms
        self._unplaced: deque[RunningContainer] = deque()
        self._followers: deque[RunningContainer] = (
            deque()
        )  # unplaced too, and drawn to pods that may be among those
        self._to_retry: deque[RunningContainer] = deque()
        self._unpinned: Set[str] = frozenset()

    @property
    def reading(self) -> bool:
        return any(self._unread.values())

    @property
    def busy(self) -> bool:
        return bool(self._unplaced or self._followers or self._to_retry or self.reading)

    def start(
        self,
        running: Iterable[tuple[Pod, Container]],
        unpinned: Set[str],
        earlier: Mapping[str, RunningContainer] = {},
    ) -> None:
        """Enters them all in the roster, holding the CPUs of the pinned.

        Those in `unpinned` only look pinned. `earlier` has their entries from before a reload, by id.
        """
        self._unpinned = unpinned | self._unpinned
        # Of two attempts under one name, the older is one that failed to start.
        newest = {(pod.uid, container.name): (pod, container) for pod, container in running}
        found = [(pod, container, read_record(container.record)) for pod, container in newest.values()]
        # If two have the same CPUs, the one with more of our marks on it keeps them.
        found.sort(key=lambda each: (not _pinned_by_us(*each[1:]), each[2].fell_back))
        in_use = CpuSet.union(container.cpus for pod, container, _ in found if _looks_pinned(pod, container))
        sized = Counter([pod.uid for pod, container, _ in found if container.resources.millicpu])
        for pod, container, record in found:
            size = self._size(pod, container, record, alone=sized[pod.uid] == 1)
            request = self._intake.request(pod, container, terms=False, size=size)
            old, grant = earlier.get(container.id), None
            if record.devices_unlocated or (old and old.grant.request.unlocated_devices):
                self._intake.find_devices(request, container)
            elif old:
                copy_devices(old.grant.request, request)
            elif record.devices:
                request.devices, request.device_counts = record.device_nodes, record.device_counts
            if request.mode is Mode.EXCLUSIVE and container.id not in unpinned:
                grant = recognise(request, self._ledger, container.cpus, record.exclusive, in_use)
            if grant:
                grant.mems = container.mems
                if grant.request is not request:
                    container = replace(container, resources=grant.request.resources)
                    size = size._replace(resources=container.resources)
            elif record.domain and request.terms_unread and request.mode is Mode.SHARED:
                # Its requests count there from now, though its terms may not be read for a while.
                home = record.domain_cpus & self._ledger.domains.machine.online
                grant = (
                    Grant(request, Mode.SHARED, home, mems=container.mems) if container.cpus <= home else None
                )
            live = RunningContainer(container, grant or run_shared(request), waiting=True, size=size)
            if old:
                live.preset, live.refused_resize = old.preset, old.refused_resize
                live.earlier = old.earlier if old.waiting else old.grant
            elif container.cpus and not grant:
                live.preset = found_preset(request, container, record, self._ledger, self._intake.runtime)
            honour_preset(live, self._ledger)
            self._roster.add(live)
            key = pod.namespace if request.terms_unread else _WITHOUT_TERMS
            self._unread.setdefault(key, deque()).append(live)

    def read_terms(self, out_of_time: OutOfTime, namespace: str | None = None) -> None:
        """With a namespace, only the terms that can bear on its pods, so that no other tenant's delay it."""
        for key in self._bearing_on(namespace):
            while self._unread[key] and not out_of_time():
                self._step(self._unread[key].popleft(), self._read)

    def check_later(self, live: RunningContainer) -> None:
        """It was just placed. If terms that bear on it are still unread, they have their say afterwards."""
        if self._unread and live.grant.cpus and self._bearing_on(live.pod.namespace):
            self._unplaced.append(live)

    def retry(self) -> None:
        """Room may have come free."""
        self._to_retry = deque(self._roster.without_room)

    def proceed(self, out_of_time: OutOfTime) -> None:
        self.read_terms(out_of_time)
        while not self.reading and (queue := self._unplaced or self._followers or self._to_retry):
            if out_of_time():
                return
            self._step(queue.popleft(), self._retry if queue is self._to_retry else self._place)

    def _bearing_on(self, namespace: str | None) -> list[str]:
        """Only a trusted namespace's terms reach into others."""
        if not self._unread:
            return []
        self._unread = {key: queue for key, queue in self._unread.items() if queue}
        trusts = self._intake.config.trusts
        everyone = namespace is None or trusts(namespace)
        keys = [key for key in self._unread if everyone or key in (_WITHOUT_TERMS, namespace) or trusts(key)]
        return sorted(keys, key=lambda key: (key != _WITHOUT_TERMS, key != namespace))

    def _step(self, live: RunningContainer, step: Callable[[RunningContainer], None]) -> None:
        if self._roster.by_id.get(live.container.id) is live:
            with Transaction(self._roster):
                step(live)

    def _size(self, pod: Pod, container: Container, record: Record, alone: bool) -> CountedSize:
        others, total = self._roster.counted_beside(pod.uid, container.name), self._totals.of(pod)
        if container.cpus and _looks_pinned(pod, container) and _pinned_by_us(container, record):
            # It was counted when we pinned it, so a smaller total dates from before a resize.
            counted = container.resources.millicpu + sum([each.millicpu for each in others])
            if counted > total > 0:
                self._totals.set(pod, total := counted)
        elif not alone and not self._intake.probes.manifest(pod.uid):
            return maybe_pod_level(pod, self._intake.size(pod, container, total, others), total)
        return self._intake.size(pod, container, total, others)

    def _read(self, live: RunningContainer) -> None:
        """Completes its request, and keeps it where it is if that is plainly where we put it."""
        container, request, record = live.container, live.grant.request, read_record(live.container.record)
        if request.terms_unread:
            whole = self._intake.request(live.pod, container, size=live.size)
            copy_devices(request, whole)
            request = whole
        if request.problems:
            request.warnings, request.problems = request.lenient_warnings, ()
        old = live.grant
        grant = (
            Grant(request, old.mode, old.cpus, old.taken, old.held, old.mems)
            if old.held
            else run_shared(request)
        )
        present = self._present_domain(request, container, record)
        if request.mode is Mode.SHARED and request.located:
            recorded = sole_domain(request, self._ledger, record.domain_cpus)
            # On only a part of it, it may have been pinned since, and others placed to suit that.
            there = present == recorded and recorded & self._ledger.shared <= container.cpus
            # With no request it may have overflowed, and then its cpuset says nothing.
            grant.cpus = recorded if there or not request.resources.millicpu else EMPTY

        if grant.held and not self._plainly_pinned(grant, record):
            self._swap(live, grant)
            self._unplaced.appendleft(live)
        elif grant.cpus or not request.located:
            self._keep(live, grant)
        else:
            self._swap(live, grant)
            note_waiting(self._ledger.claims, request)
            if present:
                self._unplaced.appendleft(live)
            elif any(term.attracts for term in request.terms):
                self._followers.append(live)
            else:
                self._unplaced.append(live)

    def _place(self, live: RunningContainer) -> None:
        container, request, record = live.container, live.grant.request, read_record(live.container.record)
        # A cpuset within one domain may be so only because the shared pool is.
        home = self._present_domain(request, container, record)
        seeming = replace(live.grant) if live.grant.held else Grant(request, Mode.SHARED, home)
        if seeming.cpus and meets_requirements(seeming, self._ledger):
            if live.waiting:
                self._keep(live, seeming)
            return

        fell_back = (
            not live.earlier.cpus and live.earlier.request.located if live.earlier else record.fell_back
        )
        self._place_afresh(live, record, fell_back)
        self._report(live, Trigger.RESTORED if fell_back and not live.grant.cpus else Trigger.ADOPTED)

    def _retry(self, live: RunningContainer) -> None:
        if not live.grant.cpus and not live.waiting:
            self._place_afresh(live, read_record(live.container.record), fell_back=True)
            if live.grant.cpus:
                self._report(live, Trigger.CHANGED)

    def _place_afresh(self, live: RunningContainer, record: Record, fell_back: bool) -> None:
        container, request, was_placed = (
            live.container,
            live.grant.request,
            not live.waiting and live.grant.cpus,
        )
        self._roster.remove(live)
        if self._intake.config.adopt is Adopt.REPORT and fell_back:
            live.grant = run_shared(request, _FELL_BACK)
        elif self._intake.config.adopt is Adopt.REPORT and not (
            was_placed or _pinned_by_us(container, record)
        ):
            live.grant = run_shared(request, _REPORTED)
        else:
            # A small cpuset may be no more than a small shared pool, to which it has no right.
            was_shared = container.id in self._unpinned or self._ledger.shared <= container.cpus
            small = len(container.cpus) <= request.count and not (was_shared or fell_back)
            live.grant = self._intake.adopt(
                request, container, self._ledger, container.cpus if small else EMPTY
            )
            if fell_back and live.grant.held:
                live.grant = self._sparing_claims(live.grant, container)
            if self._intake.abilities.cgroups:
                live.notes = never_narrow(live.grant, container.mems, self._ledger)
        live.waiting, live.earlier = False, None
        self._roster.add(live)
        if live.grant.held & container.cpus:
            self._requeue_the_crowded_out()

    def _sparing_claims(self, grant: Grant, container: Container) -> Grant:
        """One that runs already takes no CPUs that a stopped container is to return to."""
        ledger, claimed = self._ledger, self._ledger.claims.of_others("")
        if not grant.held & claimed:
            return grant
        withheld, ledger.withheld = ledger.withheld, ledger.withheld | claimed
        try:
            other = self._intake.adopt(grant.request, container, ledger, EMPTY)
        finally:
            ledger.withheld = withheld
        return other if other.held and not other.held & claimed else run_shared(grant.request, _CLAIMED)

    def _requeue_the_crowded_out(self) -> None:
        """A container may keep the CPUs that it runs on, though they be the last of a confined one's."""
        for live in list(self._roster.confined):
            request = live.grant.request
            if request.resources.millicpu and not live.grant.cpus & self._ledger.shared:
                self._roster.remove(live)
                live.waiting = True  # withdraws the news that it stays
                afresh = replace(live, grant=run_shared(request), notes=())
                self._roster.add(afresh)
                self._unplaced.append(afresh)

    def _plainly_pinned(self, grant: Grant, record: Record) -> bool:
        """Otherwise its cpuset may be an earlier shared pool that happens to have its size."""
        quota = grant.request.resources.quota
        put_back = quota > 0 and self._intake.config.lift_quota
        return quota == NO_QUOTA or (record.exclusive == len(grant.taken) and not put_back)

    def _present_domain(self, request: Request, container: Container, record: Record) -> CpuSet:
        if request.mode is not Mode.SHARED or not request.located:
            return EMPTY
        home = sole_domain(request, self._ledger, container.cpus)
        if not home & self._ledger.shared:
            return EMPTY
        recorded = sole_domain(request, self._ledger, record.domain_cpus)
        return recorded if home <= recorded else home

    def _keep(self, live: RunningContainer, grant: Grant) -> None:
        if live.earlier and grant.cpus and (live.earlier.mode, live.earlier.cpus) == (grant.mode, grant.cpus):
            # It has not moved, so all that was noted when it was placed still explains it.
            grant = replace(live.earlier, request=grant.request, taken=grant.taken, held=grant.held)
        if grant.cpus and self._intake.abilities.cgroups:
            live.notes = keep_memory(grant, live.container.mems, self._ledger)
        live.waiting, live.earlier = False, None
        self._swap(live, grant)
        self._report(live, Trigger.RESTORED)

    def _swap(self, live: RunningContainer, grant: Grant) -> None:
        if (grant.cpus, grant.mems) == (live.grant.cpus, live.grant.mems) and not grant.request.terms:
            # The ledger's sums stay as they are.
            for name in _GRANT_FIELDS:
                setattr(live.grant, name, getattr(grant, name))
            self._roster.dirty[live] = None
        else:
            self._roster.remove(live)
            live.grant = grant
            self._roster.add(live)


_GRANT_FIELDS = [field.name for field in fields(Grant)]


def _looks_pinned(pod: Pod, container: Container) -> bool:
    return pod.qos is QoS.GUARANTEED and len(container.cpus) * 1000 <= container.resources.millicpu


def _pinned_by_us(container: Container, record: Record) -> bool:
    return bool(record.exclusive) or container.resources.quota == NO_QUOTA
