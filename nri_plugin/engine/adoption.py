"""Rebuilds the roster from running containers: the runtime is our only record.

Containers that sit where we could have put them stay there. Only then are the others placed. Reading
terms and placing are the slow parts, so they stop when time is up and go on later.

    start   enters every container, and holds the CPUs of those whose cpuset is a valid grant
    _read   keeps the plainly pinned, confined or shared, and those known to have fallen back
    _place  keeps the rest where they seem to be if their requirements allow, or else places them afresh
"""

from collections import deque
from collections.abc import Callable, Iterable, Set
from dataclasses import replace

from nri_plugin.engine.changes import NO_QUOTA, Trigger
from nri_plugin.engine.intake import Intake
from nri_plugin.engine.record import Record, read_record
from nri_plugin.engine.roster import Live, Roster
from nri_plugin.policy.config import Adopt
from nri_plugin.policy.ledger import Grant
from nri_plugin.policy.placement import run_shared
from nri_plugin.policy.reasons import Code, Reason
from nri_plugin.policy.request import Mode, Request
from nri_plugin.policy.running import keep_memory, meets_requirements, never_narrow, recognise, sole_domain
from nri_plugin.policy.workload import Container, Pod, QoS
from nri_plugin.topology.cpuset import EMPTY, CpuSet

OutOfTime = Callable[[], bool]

_FELL_BACK = Reason(
    Code.FELL_BACK, "it runs shared: there was no room when it started; restart it to try again"
)
_REPORTED = Reason(Code.NEEDS_RESTART, "it was found running, and adopt: report leaves it shared; restart it")


class Adoption:
    def __init__(self, roster: Roster, intake: Intake, report: Callable[[Live, Trigger], None]) -> None:
        self._roster, self._ledger, self._intake, self._report = roster, roster.ledger, intake, report
        self._unread: deque[tuple[Live, Record]] = deque()  # their terms
        self._unplaced: deque[tuple[Live, Record]] = deque()
        self._unpinned: Set[str] = frozenset()

    @property
    def reading(self) -> bool:
        return bool(self._unread)

    @property
    def busy(self) -> bool:
        return bool(self._unread or self._unplaced)

    def start(self, running: Iterable[tuple[Pod, Container]], unpinned: Set[str]) -> None:
        """Enters them all in the roster, holding the CPUs of the pinned. Those in `unpinned` only look so."""
        self._unpinned = unpinned
        # Of two attempts under one name, the older is one that failed to start.
        newest = {(pod.uid, container.name): (pod, container) for pod, container in running}
        found = [(pod, container, read_record(container.record)) for pod, container in newest.values()]
        # If two have the same CPUs, the one with more of our marks on it keeps them.
        found.sort(key=lambda each: (not _pinned_by_us(*each[1:]), each[2].fell_back))
        in_use = CpuSet.union(container.cpus for pod, container, _ in found if _looks_pinned(pod, container))
        for pod, container, record in found:
            request = self._intake.request(pod, container, terms=False)
            request.devices = record.device_nodes
            grant = None
            if request.mode is Mode.EXCLUSIVE and container.id not in unpinned:
                grant = recognise(request, self._ledger, container.cpus, record.exclusive, in_use)
            if grant:
                grant.mems = container.mems
                if grant.request is not request:
                    container = replace(container, resources=grant.request.resources)
            live = Live(container, grant or run_shared(request), waiting=True)
            self._roster.add(live)
            self._unread.append((live, record))

    def read_terms(self, out_of_time: OutOfTime) -> None:
        self._work_through(self._unread, self._read, out_of_time)

    def proceed(self, out_of_time: OutOfTime) -> None:
        self.read_terms(out_of_time)
        if not self._unread:
            self._work_through(self._unplaced, self._place, out_of_time)

    def _work_through(
        self, queue: deque[tuple[Live, Record]], step: Callable[[Live, Record], None], out_of_time: OutOfTime
    ) -> None:
        while queue and not out_of_time():
            live, record = queue.popleft()
            if self._roster.by_id.get(live.container.id) is live:
                step(live, record)

    def _read(self, live: Live, record: Record) -> None:
        """Completes its request, and keeps it where it is if that is plainly where we put it."""
        container, request = live.container, live.grant.request
        if request.terms_unread:
            request = replace(self._intake.request(live.pod, container), devices=request.devices)
        if request.problems:
            request.warnings, request.problems = request.lenient_warnings, ()
        old = live.grant
        grant = Grant(request, old.mode, old.cpus, old.taken, old.held, old.mems)
        present = self._present_domain(request, container, record)
        if request.mode is Mode.SHARED and request.located:
            recorded = sole_domain(request, self._ledger, record.domain_cpus)
            # On only a part of it, it may have been pinned since, and others placed to suit that.
            there = present == recorded and recorded & self._ledger.shared <= container.cpus
            # With no request it may have overflowed, and then its cpuset says nothing.
            grant.cpus = recorded if there or not request.resources.millicpu else EMPTY

        if grant.held and not self._plainly_pinned(grant, record):
            self._swap(live, grant)
            self._unplaced.appendleft((live, record))
        elif grant.cpus or not request.located:
            self._keep(live, grant)
        elif not present and (record.fell_back or self._fell_back_in_a_resize(request, container, record)):
            self._keep(live, run_shared(request, _FELL_BACK))
        else:
            self._swap(live, grant)
            (self._unplaced.appendleft if present else self._unplaced.append)((live, record))

    def _place(self, live: Live, record: Record) -> None:
        container, request = live.container, live.grant.request
        # A cpuset within one domain may be so only because the shared pool is.
        home = self._present_domain(request, container, record)
        seeming = replace(live.grant) if live.grant.held else Grant(request, Mode.SHARED, home)
        if seeming.cpus and meets_requirements(seeming, self._ledger):
            self._keep(live, seeming)
            return

        self._roster.remove(live)
        if self._intake.config.adopt is Adopt.REPORT and not _pinned_by_us(container, record):
            live.grant = run_shared(request, _REPORTED)
        else:
            # A small cpuset may be no more than a small shared pool, to which it has no right.
            was_shared = container.id in self._unpinned or self._ledger.shared <= container.cpus
            previous = container.cpus if len(container.cpus) <= request.count and not was_shared else EMPTY
            live.grant = self._intake.adopt(request, container, self._ledger, previous)
            if self._intake.abilities.cgroups:
                live.notes = never_narrow(live.grant, container.mems, self._ledger)
        live.waiting = False
        self._roster.add(live)
        if live.grant.held & container.cpus:
            self._requeue_the_crowded_out()
        self._report(live, Trigger.ADOPTED)

    def _requeue_the_crowded_out(self) -> None:
        """A container may keep the CPUs that it runs on, though they be the last of a confined one's."""
        for live in list(self._roster.confined):
            request = live.grant.request
            if request.resources.millicpu and not live.grant.cpus & self._ledger.shared:
                self._roster.remove(live)
                live.waiting = True  # withdraws the news that it stays
                afresh = replace(live, grant=run_shared(request), notes=())
                self._roster.add(afresh)
                self._unplaced.append((afresh, read_record(live.container.record)))

    def _plainly_pinned(self, grant: Grant, record: Record) -> bool:
        """Otherwise its cpuset may be an earlier shared pool that happens to have its size."""
        quota = grant.request.resources.quota
        put_back = quota > 0 and self._intake.config.lift_quota
        return quota == NO_QUOTA or (record.exclusive == len(grant.taken) and not put_back)

    def _fell_back_in_a_resize(self, request: Request, container: Container, record: Record) -> bool:
        resized = request.mode is Mode.EXCLUSIVE and record.exclusive not in (0, request.count)
        return resized and container.cpus == self._ledger.shared

    def _present_domain(self, request: Request, container: Container, record: Record) -> CpuSet:
        if request.mode is not Mode.SHARED or not request.located:
            return EMPTY
        home = sole_domain(request, self._ledger, container.cpus)
        if not home & self._ledger.shared:
            return EMPTY
        recorded = sole_domain(request, self._ledger, record.domain_cpus)
        return recorded if home <= recorded else home

    def _keep(self, live: Live, grant: Grant) -> None:
        if grant.cpus and self._intake.abilities.cgroups:
            live.notes = keep_memory(grant, live.container.mems, self._ledger)
        live.waiting = False
        self._swap(live, grant)
        self._report(live, Trigger.RESTORED)

    def _swap(self, live: Live, grant: Grant) -> None:
        if (grant.cpus, grant.mems) == (live.grant.cpus, live.grant.mems) and not grant.request.terms:
            # The ledger's sums stay as they are.
            live.grant.request, live.grant.notes = grant.request, grant.notes
            self._roster.dirty[live] = None
        else:
            self._roster.remove(live)
            live.grant = grant
            self._roster.add(live)


def _looks_pinned(pod: Pod, container: Container) -> bool:
    return pod.qos is QoS.GUARANTEED and len(container.cpus) * 1000 <= container.resources.millicpu


def _pinned_by_us(container: Container, record: Record) -> bool:
    return bool(record.exclusive) or container.resources.quota == NO_QUOTA
