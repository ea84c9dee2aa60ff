"""`spread: l3`: as many L3 caches as a container can use, inside the fewest NUMA nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nri_plugin.policy._request import Mode, Request
from nri_plugin.policy._rules.base import Rule, Shares
from nri_plugin.policy._rules.spread_numa import node_sets
from nri_plugin.policy._shares import deal
from nri_plugin.policy.ledger import Grant, Ledger
from nri_plugin.policy.reasons import Code, Reason
from nri_plugin.policy.search import Shape
from nri_plugin.policy.wording import counted
from nri_plugin.topology.cpuset import CpuSet

if TYPE_CHECKING:
    from nri_plugin.policy.demand import Demand


class SpreadOverL3(Rule):
    """Deals whole cores out over L3 caches, each of which has its own link to memory."""

    key = "spread"  # read with `spread: numa`
    divides = "l3s"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.options.get(self.key) == "l3" and request.mode is Mode.EXCLUSIVE

    def divide(self, demand: Demand, free: CpuSet, tightest: CpuSet) -> Iterator[Shares]:
        domains, count = demand.ledger.domains, len(tightest)
        own = [node.cpus for node in domains.numa.touching(tightest)]
        most = -(-count // domains.cores.width)
        found = []
        for nodes in [own, *node_sets(demand, free, own, len(own))]:
            here = free & CpuSet.union(nodes)
            whole = domains.cores.inside(here)
            here = whole if len(whole) >= count else here
            caches = [CpuSet(part) for _, part in domains.l3.split(here.mask)]
            # Those that it is in already, and then the fullest, which leaves whole caches to others.
            caches.sort(key=lambda cpus: (not cpus & demand.previous, len(cpus)))
            if shares := deal(count, dict.fromkeys(caches[:most], 1), here, domains, demand.request):
                found.append(shares)
        yield from sorted(found, key=len, reverse=True)

    def unevenness(self, demand: Demand, cpus: CpuSet) -> tuple[int, ...]:
        counts = demand.ledger.domains.l3._counts(cpus)
        return -len(counts), max(counts)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        caches = len(ledger.domains.l3.touching(grant.taken))
        yield Reason(Code.DETAIL, f"spread over {counted(caches, 'L3 cache')}")

    def ideal(self, grant: Grant, ledger: Ledger, actual: Shape, tightest: Shape) -> Shape:
        return tightest._replace(l3s=actual.l3s)
