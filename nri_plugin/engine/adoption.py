"""Judges the containers that are found running: the runtime is our only record.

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

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.engine.environment import OutOfTime, never
from nri_plugin.engine.mixed_evidence import MixedEvidence, SavedPlaces
from nri_plugin.engine.presets import found_preset, honour_preset
from nri_plugin.engine.requests import find_devices, place_running, request_for, size_of
from nri_plugin.engine.state import State
from nri_plugin.engine.transaction import Transaction
from nri_plugin.formats.record import Record, read_record
from nri_plugin.model.config import Adopt
from nri_plugin.model.outputs import Trigger
from nri_plugin.model.pod import NO_QUOTA, Container, DeviceReport, Pod, QoS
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
from nri_plugin.policy.rules.mixed import is_mixed, may_run_unthrottled
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_FELL_BACK = Reason(
    Code.FELL_BACK, "it runs shared: there was no room when it started; restart it to try again"
)
_RESERVED = Reason(
    Code.FELL_BACK, "it runs shared: the CPUs that it needs await a stopped container's return"
)
_REPORTED = Reason(Code.NEEDS_RESTART, "it was found running, and adopt: report leaves it shared; restart it")
_WITHOUT_TERMS = ""  # in place of a namespace


class Adoption:
    """The work of judging containers that are already running."""

    def __init__(self, state: State) -> None:
        self._state, self._env, self._queues = state, state.env, state.adoption
        self._containers, self._ledger, self._totals = state.containers, state.ledger, state.totals

    def start(
        self,
        listed: Iterable[tuple[Pod, Container]],
        known_shared: Set[str],
        earlier: Mapping[str, RunningContainer] = {},
        saved: SavedPlaces | None = None,
    ) -> None:
        """Enter them all, holding the CPUs of the pinned.

        Those in `known_shared` only look pinned. `earlier` has their entries from before a reload, by id.
        """
        self._queues.known_shared = known_shared | self._queues.known_shared
        # Of two attempts under one name, the older is one that failed to start.
        newest = {(pod.uid, container.name): (pod, container) for pod, container in listed}
        found = [(pod, container, read_record(container.record)) for pod, container in newest.values()]
        # If two have the same CPUs, the one with more of our marks on it keeps them.
        found.sort(key=lambda each: (not _pinned_by_us(*each[1:]), each[2].fell_back, bool(each[2].mixed)))
        in_use = CpuSet.union(container.cpus for pod, container, _ in found if _looks_pinned(pod, container))
        in_use |= CpuSet.union(record.mixed_cpus & each.cpus for _, each, record in found if record.mixed)
        evidence = MixedEvidence(self._ledger, newest.values(), saved or {})
        sized = Counter([pod.uid for pod, container, _ in found if container.resources.millicpu])
        for pod, container, record in found:
            size = self._size(pod, container, record, alone=sized[pod.uid] == 1)
            request = request_for(self._env, pod, container, terms=False, size=size)
            old, grant, previous = earlier.get(container.id), None, EMPTY
            if record.devices_unlocated or (old and old.grant.request.devices.unlocated):
                find_devices(self._env, request, container)
            elif old:
                request.devices = old.grant.request.devices
            elif record.devices:
                request.devices = DeviceReport(record.device_counts)
            elif request.located and container.cpus and not container.record:  # placed after its creation
                find_devices(self._env, request, container)
            if request.mode is Mode.EXCLUSIVE and container.id not in known_shared:
                if is_mixed(request) or record.mixed or (old and old.grant.mixed):
                    grant, previous = evidence.judge(request, container, old.grant if old else None, in_use)
                else:
                    grant = recognise(request, self._ledger, container.cpus, record.exclusive, in_use)
            if grant:
                grant.mems = container.mems or record.memory_nodes & self._ledger.domains.memory_nodes
                if grant.request is not request:
                    container = replace(container, resources=grant.request.resources)
                    size = size._replace(resources=container.resources)
            elif record.domain and request.terms_unread and request.mode is Mode.SHARED:
                # Its requests count there from now, though its terms may not be read for a while.
                home = record.domain_cpus & self._ledger.domains.machine.online
                grant = Grant(request, domain=home, mems=container.mems) if container.cpus <= home else None
            running = RunningContainer(container, grant or run_shared(request), unjudged=True, size=size)
            running.previous = previous
            if old:
                running.preset, running.refused_resize = old.preset, old.refused_resize
                running.keeps_quota, running.resend = old.keeps_quota, old.resend
                running.earlier = old.earlier if old.unjudged else old.grant
            elif grant and grant.held:
                # If it has its quota back after we pinned it, it has been resized.
                running.keeps_quota = bool(record.exclusive) and self._env.config.lift_quota
            elif container.cpus and not grant:
                running.preset = found_preset(request, container, record, self._ledger, self._env.runtime)
            honour_preset(running, self._ledger)
            self._containers.add(running)
            key = pod.namespace if request.terms_unread else _WITHOUT_TERMS
            self._queues.unread.setdefault(key, deque()).append(running)

    def adopt_one(self, pod: Pod, container: Container) -> None:
        was_busy, old = self._queues.busy, self._containers.find(pod.uid, container.name)
        earlier = {container.id: old} if old and old.container.id == container.id else {}
        unmoved = {id_: each for id_, each in earlier.items() if each.container.cpus == container.cpus}
        with Transaction(self._containers):
            if old:
                self._containers.remove(old)
            self.start([(pod, container)], shared_ids(unmoved), earlier)
        self._state.review_quota(pod.uid)
        if not was_busy and not self._containers.by_id[container.id].grant.request.terms_unread:
            self.proceed(never)
        self._state.room_freed()

    def read_terms(self, out_of_time: OutOfTime, namespace: str | None = None) -> None:
        """Read running pods' terms.

        Given a namespace, read only those that bear on it, so no tenant delays it.
        """
        for key in self._bearing_on(namespace):
            while self._queues.unread[key] and not out_of_time():
                self._step(self._queues.unread[key].popleft(), self._read)

    def check_later(self, running: RunningContainer) -> None:
        """Queue a newly placed container to be judged again, if terms that bear on it are still unread."""
        if self._queues.unread and running.grant.cpus and self._bearing_on(running.pod.namespace):
            self._queues.unplaced.append(running)

    def proceed(self, out_of_time: OutOfTime) -> None:
        self.read_terms(out_of_time)
        while not self._queues.reading and (
            queue := self._queues.unplaced or self._queues.followers or self._queues.retries
        ):
            if out_of_time():
                return
            self._step(queue.popleft(), self._retry if queue is self._queues.retries else self._place)

    def _report(self, running: RunningContainer, trigger: Trigger) -> None:
        self._state.started(running, trigger)
        self._state.lookahead.start_over()
        if trigger is not Trigger.RESTORED or not self._queues.busy:
            self._state.review_room()

    def _bearing_on(self, namespace: str | None) -> list[str]:
        """Return the namespaces whose unread terms bear on this one: its own, trusted ones and profiles'."""
        if not self._queues.unread:
            return []
        self._queues.unread = {key: queue for key, queue in self._queues.unread.items() if queue}
        config = self._env.config

        def trusts(name: str) -> bool:
            return config.trusts(name) or config.profile_index.gives_terms_in(name)

        everyone = namespace is None or trusts(namespace)
        keys = [
            key
            for key in self._queues.unread
            if everyone or key in (_WITHOUT_TERMS, namespace) or trusts(key)
        ]
        return sorted(keys, key=lambda key: (key != _WITHOUT_TERMS, key != namespace))

    def _step(self, running: RunningContainer, step: Callable[[RunningContainer], None]) -> None:
        if self._containers.by_id.get(running.container.id) is running:
            with Transaction(self._containers):
                step(running)

    def _size(self, pod: Pod, container: Container, record: Record, alone: bool) -> CountedSize:
        others, total = self._containers.counted_beside(pod.uid, container.name), self._totals.of(pod)
        if container.cpus and _looks_pinned(pod, container) and _pinned_by_us(container, record):
            # It was counted when we pinned it, so a smaller total dates from before a resize.
            counted = container.resources.millicpu + sum([each.millicpu for each in others])
            if counted > total > 0:
                self._totals.set(pod, total := counted)
        elif not alone and not self._env.probes.manifest(pod.uid):
            return maybe_pod_level(pod, size_of(self._env, pod, container, total, others), total)
        return size_of(self._env, pod, container, total, others)

    def _read(self, running: RunningContainer) -> None:
        """Complete its request, and keep it where it is if that is plainly where we put it."""
        container, request, record = (
            running.container,
            running.grant.request,
            read_record(running.container.record),
        )
        if request.terms_unread:
            whole = request_for(self._env, running.pod, container, size=running.size)
            whole.devices = request.devices
            request = whole
        if request.problems:
            request.warnings, request.problems = request.lenient_warnings, ()
        old = running.grant
        grant = (
            Grant(request, old.exclusive, old.taken, old.held, old.idle_siblings, old.domain, old.mems)
            if old.held
            else run_shared(request)
        )
        present = self._present_domain(request, container, record)
        if request.mode is Mode.SHARED and request.located:
            recorded = sole_domain(request, self._ledger, record.domain_cpus)
            if recorded and present and not present & recorded and not self._ledger.shared <= container.cpus:
                recorded = present  # we have moved it, and a record cannot be rewritten
            # On only a part of it, it may have been pinned since, and others placed to suit that.
            there = present == recorded and recorded & self._ledger.shared <= container.cpus
            # With no request it may have overflowed, and then its cpuset says nothing.
            grant.domain = recorded if there or not request.resources.millicpu else EMPTY

        were_unknown = (
            running.earlier.request.devices.unlocated if running.earlier else record.devices_unlocated
        )
        if were_unknown and grant.cpus and self._move_beside_devices(running, grant):
            return
        if grant.held and not self._plainly_pinned(grant, record):
            self._swap(running, grant)
            self._queues.unplaced.appendleft(running)
        elif grant.cpus or not request.located:
            self._keep(running, grant)
        else:
            self._swap(running, grant)
            self._ledger.reservations.add_pending(request)
            if present:
                self._queues.unplaced.appendleft(running)
            elif any(term.attracts for term in request.terms):
                self._queues.followers.append(running)
            else:
                self._queues.unplaced.append(running)

    def _place(self, running: RunningContainer) -> None:
        container, request, record = (
            running.container,
            running.grant.request,
            read_record(running.container.record),
        )
        # A cpuset within one domain may be so only because the shared pool is.
        home = self._present_domain(request, container, record)
        seeming = replace(running.grant) if running.grant.held else Grant(request, domain=home)
        if seeming.cpus and meets_requirements(seeming, self._ledger):
            if running.unjudged:
                self._keep(running, seeming)
            return

        fell_back = (
            not running.earlier.cpus and running.earlier.request.located
            if running.earlier
            else record.fell_back
        )
        self._place_afresh(running, record, fell_back)
        self._report(running, Trigger.RESTORED if fell_back and not running.grant.cpus else Trigger.ADOPTED)

    def _retry(self, running: RunningContainer) -> None:
        if not running.grant.cpus and not running.unjudged:
            self._place_afresh(running, read_record(running.container.record), fell_back=True)
            if running.grant.cpus:
                self._report(running, Trigger.CHANGED)

    def _place_afresh(self, running: RunningContainer, record: Record, fell_back: bool) -> None:
        container, request, was_placed = (
            running.container,
            running.grant.request,
            not running.unjudged and running.grant.cpus,
        )
        self._containers.remove(running)
        if self._env.config.adopt is Adopt.REPORT and fell_back:
            running.grant = run_shared(request, _FELL_BACK)
        elif self._env.config.adopt is Adopt.REPORT and not (was_placed or _pinned_by_us(container, record)):
            running.grant = run_shared(request, _REPORTED)
        else:
            # A small cpuset may be no more than a small shared pool, to which it has no right.
            was_shared = container.id in self._queues.known_shared or self._ledger.shared <= container.cpus
            small = len(container.cpus) <= request.count and not (was_shared or fell_back)
            previous = running.previous or (container.cpus if small else EMPTY)
            running.grant = place_running(self._env, request, container, self._ledger, previous)
            if fell_back and running.grant.held:
                running.grant = self._avoiding_reservations(running.grant, container)
            if self._env.abilities.cgroups:
                running.notes = never_narrow(running.grant, container.mems, self._ledger)
        running.unjudged, running.earlier, running.previous = False, None, EMPTY
        self._containers.add(running)
        if running.grant.held & container.cpus:
            self._requeue_the_crowded_out()

    def _move_beside_devices(self, running: RunningContainer, grant: Grant) -> bool:
        """Move one that was placed before its devices were found, if it can be nearer to them."""
        beside, container = self._ledger.domains.cpus_near(grant.request.devices.nodes), running.container
        if not beside or grant.cpus <= beside:
            return False
        self._containers.remove(running)
        nearer = place_running(self._env, grant.request, replace(container, mems=EMPTY), self._ledger, EMPTY)
        if moves := bool(nearer.cpus) and len(nearer.cpus - beside) < len(grant.cpus - beside):
            running.grant, running.unjudged, running.earlier = nearer, False, None
            running.notes = never_narrow(nearer, container.mems, self._ledger)
        self._containers.add(running)
        if moves:
            self._report(running, Trigger.CHANGED)
        return moves

    def _avoiding_reservations(self, grant: Grant, container: Container) -> Grant:
        """Return a grant for a running container that takes no CPUs reserved for a stopped one."""
        ledger, reserved = self._ledger, self._ledger.reservations.of_others("")
        if not grant.held & reserved:
            return grant
        withheld, ledger.withheld = ledger.withheld, ledger.withheld | reserved
        try:
            other = place_running(self._env, grant.request, container, ledger, EMPTY)
        finally:
            ledger.withheld = withheld
        return other if other.held and not other.held & reserved else run_shared(grant.request, _RESERVED)

    def _requeue_the_crowded_out(self) -> None:
        """Place again the confined containers whose last CPUs an adopted container has kept."""
        for running in list(self._containers.confined):
            request = running.grant.request
            if request.resources.millicpu and not running.grant.cpus & self._ledger.shared:
                self._containers.remove(running)
                running.unjudged = True  # withdraws the report that it stays
                afresh = replace(running, grant=run_shared(request), notes=())
                self._containers.add(afresh)
                self._queues.unplaced.append(afresh)

    def _plainly_pinned(self, grant: Grant, record: Record) -> bool:
        """Return whether we pinned it.

        Otherwise its cpuset may be an earlier shared pool of the same size.
        """
        quota = grant.request.resources.quota
        put_back = quota > 0 and self._env.config.lift_quota and may_run_unthrottled(grant)
        return quota == NO_QUOTA or (record.exclusive == len(grant.taken) and not put_back)

    def _present_domain(self, request: Request, container: Container, record: Record) -> CpuSet:
        if request.mode is not Mode.SHARED or not request.located:
            return EMPTY
        home = sole_domain(request, self._ledger, container.cpus)
        if not home & self._ledger.shared:
            return EMPTY
        recorded = sole_domain(request, self._ledger, record.domain_cpus)
        return recorded if home <= recorded else home

    def _keep(self, running: RunningContainer, grant: Grant) -> None:
        record, mems = read_record(running.container.record), running.container.mems
        chosen, was_bound = record.memory_nodes, (running.earlier or record).memory_bound
        if mems == self._ledger.domains.memory_nodes and not was_bound:
            mems = EMPTY  # as an upgrade or a dry run left it
        if running.earlier and grant.cpus and _same_cpus(running.earlier, grant):
            # It has not moved, so all that was noted when it was placed still explains it.
            grant = replace(
                running.earlier,
                request=grant.request,
                taken=grant.taken,
                held=grant.held,
                idle_siblings=grant.idle_siblings,
            )
            chosen = grant.mems
        if grant.cpus and self._env.abilities.cgroups:
            running.notes = keep_memory(grant, mems, chosen, self._ledger)
        running.unjudged, running.earlier = False, None
        self._swap(running, grant)
        self._report(running, Trigger.RESTORED)

    def _swap(self, running: RunningContainer, grant: Grant) -> None:
        if _same_cpus(grant, running.grant) and grant.mems == running.grant.mems and not grant.request.terms:
            # The ledger's sums stay as they are.
            for name in _GRANT_FIELDS:
                setattr(running.grant, name, getattr(grant, name))
            self._containers.dirty[running] = None
        else:
            self._containers.remove(running)
            running.grant = grant
            self._containers.add(running)


def shared_ids(containers: Mapping[str, RunningContainer]) -> set[str]:
    return {id_ for id_, running in containers.items() if running.grant.only_shared}


_GRANT_FIELDS = [field.name for field in fields(Grant)]


def _same_cpus(one: Grant, other: Grant) -> bool:
    return one.exclusive.mask == other.exclusive.mask and one.domain.mask == other.domain.mask


def _looks_pinned(pod: Pod, container: Container) -> bool:
    return pod.qos is QoS.GUARANTEED and len(container.cpus) * 1000 <= container.resources.millicpu


def _pinned_by_us(container: Container, record: Record) -> bool:
    return bool(record.exclusive) or container.resources.quota == NO_QUOTA
