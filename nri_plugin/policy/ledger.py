"""Who holds what."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from nri_plugin.policy._request import Mode, Request
from nri_plugin.policy.claims import Claims
from nri_plugin.policy.memory import MemoryBook
from nri_plugin.policy.openness import Prospects
from nri_plugin.policy.pools import Pools
from nri_plugin.policy.reasons import Reason
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains


@dataclass(slots=True, eq=False)
class Grant:
    """What one container was given."""

    request: Request
    mode: Mode
    cpus: CpuSet = EMPTY  # exclusive: where it runs. Confined: its whole domain. Else empty
    taken: CpuSet = EMPTY  # exclusive: exactly as many CPUs as it asked for
    held: CpuSet = EMPTY  # exclusive: `taken`, and spares that stay idle
    mems: CpuSet = EMPTY  # empty: any
    notes: tuple[Reason, ...] = ()
    free_before: CpuSet | None = None  # what it had to choose from, if the choice was made in this run

    @property
    def place(self) -> CpuSet:
        return self.taken or self.cpus

    @property
    def confined(self) -> bool:
        return self.mode is Mode.SHARED and bool(self.cpus)


class Ledger:
    def __init__(self, domains: Domains, pools: Pools, headroom: float, claims: Claims) -> None:
        self.domains = domains
        self.pools = pools
        self.memory = MemoryBook(domains, headroom)
        self.prospects = Prospects(domains, pools.allocatable)
        self.held = EMPTY
        self.withheld = EMPTY
        """Nobody holds these, but they cannot become exclusive yet."""
        self.shared = pools.shareable
        self.shared_millicpu = 0
        self.located: dict[str, list[Grant]] = {}
        """By pod UID, the exclusive and the confined."""
        self.with_terms: dict[Grant, None] = {}
        self.demand: dict[CpuSet, int] = {}
        """For each domain that has confined containers, their millicpu and that of domains inside it."""
        self.own_demand: Counter[CpuSet] = Counter()
        self.tenants: Counter[CpuSet] = Counter()
        self.claims = claims

    @property
    def spare(self) -> int:
        """How many more CPUs the shared pool can give up."""
        return max(0, len(self.shared) - max(1, whole_cpus(self.shared_millicpu)))

    def add(self, grant: Grant) -> None:
        self._count(grant, 1)
        if grant.cpus:
            self.held |= grant.held
            self.shared -= grant.held
            self.located.setdefault(grant.request.pod.uid, []).append(grant)
            if grant.request.terms:
                self.with_terms[grant] = None

    def remove(self, grant: Grant) -> None:
        self._count(grant, -1)
        if grant.cpus:
            self.held -= grant.held
            self.shared = self.pools.shareable - self.held
            self.with_terms.pop(grant, None)
            uid = grant.request.pod.uid
            self.located[uid].remove(grant)
            if not self.located[uid]:
                del self.located[uid]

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

    def _count(self, grant: Grant, sign: int) -> None:
        request = grant.request
        if grant.mode in (Mode.SHARED, Mode.UNTOUCHED):
            self.shared_millicpu += sign * request.resources.millicpu
        if grant.cpus and request.local_memory:
            self.memory.charge(request.resources, grant.cpus, grant.mems or self.domains.memory_nodes, sign)
        if grant.held:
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
