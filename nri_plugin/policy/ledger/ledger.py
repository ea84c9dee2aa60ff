"""Who holds what."""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from copy import copy

from nri_plugin.policy.ledger.fragmentation import Fragmentation
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.memory import ORDINARY, MemoryBook
from nri_plugin.policy.ledger.pools import Pools
from nri_plugin.policy.ledger.reservations import Reservations
from nri_plugin.policy.ledger.term_index import TermIndex
from nri_plugin.policy.request.request import Mode
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains

_GRANTS_A_STEP = 16


class Ledger:
    """The grants of one node's containers, and the sums that placing the next one needs."""

    def __init__(self, domains: Domains, pools: Pools, headroom: float, claims: Reservations) -> None:
        self.domains = domains
        self.pools = pools
        self._headroom = headroom
        self.memory = MemoryBook(domains, headroom)
        self.prospects = Fragmentation(domains, pools.allocatable)
        self.held = EMPTY
        self.withheld = EMPTY
        """Nobody holds these, but they cannot become exclusive yet."""
        self.shared = pools.shareable
        self.shared_millicpu = 0
        self.located: dict[str, list[Grant]] = {}
        """By pod UID, the exclusive and the confined."""
        self.with_terms: dict[Grant, None] = {}
        self.selections = TermIndex(self.located)
        self.lenders: dict[Grant, CpuSet] = {}
        """Those whose idle spares are theirs only while no other pod needs them, with those spares."""
        self._robbed: set[Grant] = set()  # lenders whose spares were taken since the last balance
        self.demand: dict[CpuSet, int] = {}
        """For each domain that has confined containers, their millicpu and that of domains inside it."""
        self.own_demand: Counter[CpuSet] = Counter()
        self.tenants: Counter[CpuSet] = Counter()
        self.claims = claims

    @property
    def spare(self) -> int:
        """How many more CPUs the shared pool can give up."""
        return max(0, self.shared.mask.bit_count() - max(1, whole_cpus(self.shared_millicpu)))

    def copy_in_steps(self) -> Generator[bool, None, "Ledger"]:
        """One that can be changed apart from this; the claims are shared. A full node's takes long."""
        twin = Ledger(self.domains, self.pools, self._headroom, self.claims)
        withheld, millicpu = self.withheld, self.shared_millicpu
        for number, grant in enumerate(list(self.grants()), 1):
            twin.add(copy(grant))
            if not number % _GRANTS_A_STEP:
                yield True
        twin.withheld, twin.shared_millicpu = withheld, millicpu
        return twin

    def add(self, grant: Grant) -> None:
        for lender in [each for each in self.lenders if each.held & grant.held] if self.lenders else ():
            self._hold(lender, lender.held - grant.held | lender.taken)
            self._robbed.add(lender)
        self._count(grant, 1)
        if grant.cpus.mask:
            self.selections.count(grant, 1)
            if grant.request.lends_spares and (spares := self._spares_of(grant)):
                self.lenders[grant] = spares
            self.held |= grant.held
            self.shared -= grant.held
            self.located.setdefault(grant.request.pod.uid, []).append(grant)
            if grant.request.terms:
                self.with_terms[grant] = None

    def remove(self, grant: Grant) -> None:
        self._count(grant, -1)
        if grant.cpus:
            self.selections.count(grant, -1)
            self.lenders.pop(grant, None)
            self.held -= grant.held
            self.shared = self.pools.shareable - self.held
            self.with_terms.pop(grant, None)
            uid = grant.request.pod.uid
            self.located[uid].remove(grant)
            if not self.located[uid]:
                del self.located[uid]

    @contextmanager
    def spares_lent(self) -> Iterator[None]:
        """In the block, the lenders' spares are free."""
        before = {lender: lender.held for lender in self.lenders}
        try:
            for lender in before:
                self._hold(lender, lender.taken)
            yield
        finally:
            for lender, held in before.items():
                self._hold(lender, held)

    @contextmanager
    def small_preferences_waived(self) -> Iterator[None]:
        """In the block, a domain holds no CPU back for less than one, if nobody there requires to stay."""
        required = {grant.cpus for grant in self.grants() if grant.confined and grant.request.demands_place}
        waived = {
            home: load for home, load in self.own_demand.items() if load < 1000 and home not in required
        }
        try:
            for home, load in waived.items():
                self._confine(home, -load, 0)
            yield
        finally:
            for home, load in waived.items():
                self._confine(home, load, 0)

    @contextmanager
    def without(self, grant: Grant) -> Iterator[None]:
        """In the block, the ledger lacks this grant."""
        self.remove(grant)
        try:
            yield
        finally:
            self.add(grant)

    def balance_spares(self) -> list[Grant]:
        """Let the lenders keep the spares that nobody else needs. Returns those that changed."""
        before = {lender: None if lender in self._robbed else lender.held for lender in self.lenders}
        self._robbed.clear()
        for lender in before:
            self._hold(lender, lender.taken)
        for lender in sorted(before, key=lambda each: each.taken.first):
            spares = self.lenders[lender] - self.held
            homes = [(home, millicpu) for home, millicpu in self.demand.items() if home & spares]
            starves = any(1000 * len((home & self.shared) - spares) < millicpu for home, millicpu in homes)
            if len(spares & self.shared) <= self.spare and not starves:
                self._hold(lender, lender.taken | spares)
        return [lender for lender, held in before.items() if lender.held != held]

    def grants(self) -> Iterator[Grant]:
        return (grant for grants in self.located.values() for grant in grants)

    def cpus_of(self, uid: str) -> CpuSet:
        return CpuSet.union(grant.cpus for grant in self.located.get(uid, ()))

    def demand_in(self, cpus: CpuSet) -> int:
        """The millicpu of the containers that are confined to these CPUs or to some of them."""
        if cpus in self.demand:
            return self.demand[cpus]
        mask = cpus.mask
        return sum([load for home, load in self.own_demand.items() if home.mask & mask == home.mask])

    def _free(self, pool: CpuSet, own: CpuSet = EMPTY) -> CpuSet:
        """Those of `pool` that can become exclusive. A container may keep its `own`, even if withheld."""
        return CpuSet(pool.mask & ~self.held.mask & (own.mask | ~self.withheld.mask))

    def _post(self) -> None:
        """Do now the sums that the next placement would otherwise start with."""
        self.memory.room(ORDINARY)
        self.prospects.l3._post()
        self.prospects.numa._post()

    def _spares_of(self, grant: Grant) -> CpuSet:
        usable = self.pools.allocatable | self.pools.isolated
        return (
            EMPTY if grant.request.own_l3 else (self.domains.cores.around(grant.taken) & usable) - grant.taken
        )

    def _hold(self, grant: Grant, held: CpuSet) -> None:
        self.prospects.count(grant.held & self.pools.allocatable, -1)
        self.prospects.count(held & self.pools.allocatable, 1)
        self.held, grant.held = self.held - grant.held | held, held
        self.shared = self.pools.shareable - self.held

    def _count(self, grant: Grant, sign: int) -> None:
        request = grant.request
        if grant.mode in (Mode.SHARED, Mode.UNTOUCHED):
            self.shared_millicpu += sign * request.resources.millicpu
        if grant.cpus.mask and request.local_memory:
            self.memory.charge(request.resources, grant.cpus, grant.mems or self.domains.memory_nodes, sign)
        if grant.held.mask:
            self.prospects.count(grant.held & self.pools.allocatable, sign)
        if grant.confined:
            self._confine(grant.cpus, sign * request.resources.millicpu, sign)

    def _confine(self, home: CpuSet, millicpu: int, sign: int) -> None:
        self.demand[home] = self.demand_in(home)
        self.own_demand[home] += millicpu
        self.tenants[home] += sign
        for outer in [outer for outer in self.demand if home.mask & outer.mask == home.mask]:
            self.demand[outer] += millicpu
        if not self.tenants[home]:
            del self.demand[home], self.own_demand[home], self.tenants[home]


def whole_cpus(millicpu: int) -> int:
    return -(-millicpu // 1000)
