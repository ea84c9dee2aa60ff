"""Who holds what."""

from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from math import inf
from typing import cast

from nri_plugin.model.devices import NO_INVENTORY
from nri_plugin.model.pod import DEFAULT_PERIOD, Resources
from nri_plugin.policy.ledger.fragmentation import Fragmentation
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.memory import MemoryBook
from nri_plugin.policy.ledger.pools import Pools
from nri_plugin.policy.ledger.reservations import Reservations
from nri_plugin.policy.ledger.term_index import TermIndex
from nri_plugin.policy.request.request import Mode
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains

_GRANTS_A_STEP = 16


class Ledger:
    """The grants of one node's containers, and the sums that placing the next one needs."""

    def __init__(self, domains: Domains, pools: Pools, headroom: float, reservations: Reservations) -> None:
        self.domains = domains
        self.pools = pools
        self.memory = MemoryBook(domains, headroom)
        self.fragmentation = Fragmentation(domains, pools.allocatable)
        self.held = EMPTY
        self.withheld = EMPTY
        """Nobody holds these, but they cannot become exclusive yet."""
        self.devices = NO_INVENTORY
        self.shared = pools.shareable
        self.shared_millicpu = 0
        self.located: dict[str, list[Grant]] = {}
        """By pod UID, the exclusive and the confined."""
        self.with_terms: dict[Grant, None] = {}
        self.term_index = TermIndex(self.located)
        self.lenders: dict[Grant, None] = {}
        """Those whose idle siblings are theirs only while no other pod needs them."""
        self._borrowed_from: set[Grant] = set()  # lenders whose siblings were taken since the last balance
        self.confined_load: dict[CpuSet, int] = {}
        """For each domain with confined or mixed containers, their millicpu and that of those inside it."""
        self.own_load: Counter[CpuSet] = Counter()
        self.own_limits: Counter[CpuSet] = Counter()
        self.tenants: Counter[CpuSet] = Counter()
        self.mixed_tenants: Counter[CpuSet] = Counter()
        self.reservations = reservations

    @property
    def spare(self) -> int:
        """How many more CPUs the shared pool can give up."""
        return self.spare_beside(0)

    def spare_beside(self, millicpu: int) -> int:
        """Return `spare` as it would be with this much more requested of the pool."""
        return max(0, self.shared.mask.bit_count() - max(1, whole_cpus(self.shared_millicpu + millicpu)))

    def copy_in_steps(self, reservations: Reservations) -> Generator[None, None, "Ledger"]:
        """Return a ledger that can be changed apart from this one. Indexing many terms takes long."""
        twin, twins = copy(self), {grant: copy(grant) for grant in self.grants()}
        twin.reservations, twin.memory = reservations, self.memory.copy()
        twin.fragmentation = self.fragmentation.copy()
        twin.located = {uid: [twins[grant] for grant in grants] for uid, grants in self.located.items()}
        twin.with_terms = {twins[grant]: None for grant in self.with_terms}
        twin.lenders = {twins[grant]: None for grant in self.lenders}
        twin._borrowed_from = {twins[grant] for grant in self._borrowed_from if grant in twins}
        twin.confined_load, twin.own_load = copy(self.confined_load), copy(self.own_load)
        twin.own_limits, twin.tenants = copy(self.own_limits), copy(self.tenants)
        twin.mixed_tenants = copy(self.mixed_tenants)
        twin.term_index = TermIndex(twin.located)
        for number, grant in enumerate(twin.with_terms, 1):
            twin.term_index.count(grant, 1)
            if not number % _GRANTS_A_STEP:
                yield
        return twin

    def copy(self, reservations: Reservations) -> "Ledger":
        steps = self.copy_in_steps(reservations)
        while True:
            try:
                next(steps)
            except StopIteration as done:
                return cast(Ledger, done.value)

    def add(self, grant: Grant) -> None:
        for lender in [each for each in self.lenders if each.held.mask & grant.held.mask]:
            self._hold(lender, lender.held - grant.held | lender.taken)
            self._borrowed_from.add(lender)
        self._count(grant, 1)
        if grant.cpus.mask:
            self.term_index.count(grant, 1)
            if grant.idle_siblings:
                self.lenders[grant] = None
            self.held |= grant.held
            self.shared -= grant.held
            self.located.setdefault(grant.request.pod.uid, []).append(grant)
            if grant.request.terms:
                self.with_terms[grant] = None

    def remove(self, grant: Grant) -> None:
        self._count(grant, -1)
        if grant.cpus:
            self.term_index.count(grant, -1)
            self.lenders.pop(grant, None)
            self.held -= grant.held
            self.shared = self.pools.shareable - self.held
            self.with_terms.pop(grant, None)
            uid = grant.request.pod.uid
            self.located[uid].remove(grant)
            if not self.located[uid]:
                del self.located[uid]

    def stop_lending(self, grant: Grant) -> None:
        grant.idle_siblings = EMPTY
        self.lenders.pop(grant, None)

    @contextmanager
    def siblings_lent(self) -> Iterator[None]:
        """Free, for the block, the idle siblings that other pods may borrow."""
        before = {lender: lender.held for lender in self.lenders}
        try:
            for lender in before:
                self._hold(lender, lender.taken)
            yield
        finally:
            for lender, held in before.items():
                self._hold(lender, held)

    @contextmanager
    def waiving(self, grants: Sequence[Grant]) -> Iterator[None]:
        """Hold no CPU back, for the block, for the requests of these confined containers."""
        try:
            for grant in grants:
                self._load(grant.cpus, -grant.request.resources.millicpu)
            yield
        finally:
            for grant in grants:
                self._load(grant.cpus, grant.request.resources.millicpu)

    @contextmanager
    def without(self, grant: Grant) -> Iterator[None]:
        """Take a grant out of the ledger for the block."""
        self.remove(grant)
        try:
            yield
        finally:
            self.add(grant)

    def balance_siblings(self) -> list[Grant]:
        """Give idle siblings back where the shared pool can spare them, and return the changed grants."""
        held = self.held.mask
        for lender in self.lenders:
            held &= ~lender.held.mask | lender.taken.mask
        changed, kept_shared = {}, max(1, whole_cpus(self.shared_millicpu))
        for lender in sorted(self.lenders, key=lambda each: each.taken.first):
            siblings = lender.idle_siblings.mask & ~held
            rest = self.pools.shareable.mask & ~held & ~siblings
            starves = siblings & self.pools.shareable.mask and rest.bit_count() < kept_shared
            for home in self.confined_load:
                if not starves and home.mask & siblings:
                    starves = (home.mask & rest).bit_count() < self.needed_in(home)
            own = lender.taken.mask | (0 if starves else siblings)
            held |= own
            if own != lender.held.mask or lender in self._borrowed_from:
                changed[lender] = CpuSet(own)
        self._borrowed_from.clear()
        for lender in changed:
            self._hold(lender, lender.taken)
        for lender, cpus in changed.items():
            self._hold(lender, cpus)
        return [lender for lender in self.lenders if lender in changed] if changed else []

    def grants(self) -> Iterator[Grant]:
        return (grant for grants in self.located.values() for grant in grants)

    def cpus_of(self, uid: str) -> CpuSet:
        return CpuSet.union(grant.cpus for grant in self.located.get(uid, ()))

    def confined_load_in(self, cpus: CpuSet) -> int:
        """Return the millicpu of the containers that are confined to these CPUs or to some of them."""
        if cpus in self.confined_load:
            return self.confined_load[cpus]
        return sum_inside(self.own_load, cpus)

    def needed_in(self, home: CpuSet) -> int:
        """Return how many CPUs must stay shared in a domain. A mixed container needs one, even for 0m."""
        return max(whole_cpus(self.confined_load_in(home)), home in self.mixed_tenants)

    def is_starved(self, home: CpuSet) -> bool:
        """Return whether a domain's shared CPUs are too few for the requests that are confined to it."""
        return self.needed_in(home) > len(home & self.shared)

    def crowding(self, home: CpuSet, newcomer: Resources | None = None) -> float:
        """Return the limits that are confined to a domain, as a multiple of its shared CPUs."""
        limits = sum_inside(self.own_limits, home) + (peak_millicpu(newcomer, home) if newcomer else 0)
        shared = (home.mask & self.shared.mask).bit_count()
        return limits / (1000 * shared) if shared else inf

    def free(self, pool: CpuSet, own: CpuSet = EMPTY) -> CpuSet:
        """Return those of `pool` that can become exclusive.

        A container may keep its `own`, even if withheld.
        """
        return CpuSet(pool.mask & ~self.held.mask & (own.mask | ~self.withheld.mask))

    def _hold(self, grant: Grant, held: CpuSet) -> None:
        self.fragmentation.count(grant.held & self.pools.allocatable, -1)
        self.fragmentation.count(held & self.pools.allocatable, 1)
        self.held, grant.held = self.held - grant.held | held, held
        self.shared = self.pools.shareable - self.held

    def _count(self, grant: Grant, sign: int) -> None:
        request = grant.request
        if grant.only_shared or request.mode is Mode.UNTOUCHED:
            self.shared_millicpu += sign * request.resources.millicpu
        if grant.cpus.mask and request.local_memory:
            self.memory.charge(request.resources, grant.cpus, grant.mems or self.domains.memory_nodes, sign)
        if grant.held.mask:
            self.fragmentation.count(grant.held & self.pools.allocatable, sign)
        if grant.mixed:
            self._count_mixed(grant.domain, request.fraction, sign)
        elif grant.domain.mask:
            self._confine(grant.domain, request.resources, sign)

    def _count_mixed(self, home: CpuSet, millicpu: int, sign: int) -> None:
        self.shared_millicpu += sign * millicpu
        self._confine(home, Resources(millicpu, millicpu * DEFAULT_PERIOD // 1000), sign)
        self.mixed_tenants[home] += sign
        if not self.mixed_tenants[home]:
            del self.mixed_tenants[home]

    def _confine(self, home: CpuSet, size: Resources, sign: int) -> None:
        self.confined_load[home] = self.confined_load_in(home)
        self._load(home, sign * size.millicpu)
        self.own_limits[home] += sign * peak_millicpu(size, home)
        self.tenants[home] += sign
        if not self.tenants[home]:
            del self.confined_load[home], self.own_load[home], self.own_limits[home], self.tenants[home]

    def _load(self, home: CpuSet, millicpu: int) -> None:
        self.own_load[home] += millicpu
        for outer in [outer for outer in self.confined_load if home.mask & outer.mask == home.mask]:
            self.confined_load[outer] += millicpu


def whole_cpus(millicpu: int) -> int:
    return -(-millicpu // 1000)


def sum_inside(by_home: Mapping[CpuSet, int], cpus: CpuSet) -> int:
    """Return the sum over the domains that lie within these CPUs."""
    outside = ~cpus.mask
    return sum([amount for home, amount in by_home.items() if not home.mask & outside])


def peak_millicpu(size: Resources, home: CpuSet) -> int:
    """Return how much of a domain a container may use. One that asks for nothing counts for nothing."""
    whole = 1000 * len(home)
    return min(whole, max(size.limit_millicpu or whole, size.millicpu)) if size.millicpu else 0
