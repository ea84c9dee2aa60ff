"""`spread: numa`: equal shares, to within a core, of the NUMA nodes that a container needs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import TYPE_CHECKING

from nri_plugin.policy._request import Mode, Request
from nri_plugin.policy._rules.base import Rule, Shares
from nri_plugin.policy._shares import deal
from nri_plugin.policy.annotations import OURS, Annotations
from nri_plugin.policy.ledger import Grant, Ledger
from nri_plugin.policy.reasons import Code, Reason
from nri_plugin.policy.search import Shape
from nri_plugin.policy.wording import counted
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains

if TYPE_CHECKING:
    from nri_plugin.policy.demand import Demand

_MAX_SETS = 256


class SpreadOverNuma(Rule):
    """Deals equal shares out over NUMA nodes, over more if need be. With no way at all, it packs."""

    key = "spread"

    def read(self, request: Request, annotations: Annotations) -> None:
        if spread := annotations.choice(self.key, "none", "numa", "l3"):
            request.options[self.key] = spread
            if spread != "none":
                annotations.suits_exclusive(f"spread{OURS}: {spread}")

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.options.get(self.key) == "numa" and request.mode is Mode.EXCLUSIVE

    def divide(self, demand: Demand, free: CpuSet, tightest: CpuSet) -> Iterator[Shares]:
        domains, request = demand.ledger.domains, demand.request
        needed = [domains.numa.domains[index].cpus for index in demand.nodes_for(tightest)]
        for size in range(min(len(needed), len(tightest)), len(domains.numa) + 1):
            for nodes in node_sets(demand, free, needed, size):
                shares = deal(len(tightest), dict.fromkeys(nodes, 1), free, domains, request)
                if shares and _are_even([count for _, count in shares], domains):
                    yield shares

    def unevenness(self, demand: Demand, cpus: CpuSet) -> tuple[int, ...]:
        domains = demand.ledger.domains
        counts = domains.numa._counts(cpus)
        return (len(counts) < len(demand.nodes_for(cpus)) or not _are_even(counts, domains),)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        counts = ledger.domains.numa._counts(grant.taken)
        shares = " + ".join(map(str, counts))
        if _are_even(counts, ledger.domains) or len(grant.request.devices) > 1:
            yield Reason(Code.DETAIL, f"spread over {counted(len(counts), 'NUMA node')}: {shares} CPUs")
        else:
            yield Reason(
                Code.MISALIGNED, f"it is spread unevenly, {shares} CPUs, for want of room on its nodes"
            )

    def ideal(self, grant: Grant, ledger: Ledger, actual: Shape, tightest: Shape) -> Shape:
        domains = ledger.domains
        nodes = max(tightest.nodes, _fewest_for_equal_shares(grant.request.count, ledger))
        sockets = max(tightest.sockets, -(-nodes * len(domains.sockets) // len(domains.numa)))
        return Shape(nodes, sockets, actual.l3s, actual.cores)


def node_sets(demand: Demand, free: CpuSet, first: Sequence[CpuSet], size: int) -> list[Sequence[CpuSet]]:
    """Sets of `size` nodes with free CPUs and room for its memory: on the fewest sockets, like `first`."""
    domains, own = demand.ledger.domains, CpuSet.union(first)
    nodes = [node.cpus for node in domains.numa.touching(free)]
    nodes.sort(key=lambda cpus: (not cpus & own, -len(cpus & free)))
    sets: list[Sequence[CpuSet]] = list(islice(combinations(nodes, size), _MAX_SETS))
    sets = [each for each in sets if len(demand.nodes_for(CpuSet.union(each))) <= max(size, len(first))]
    return sorted(sets, key=lambda each: len(domains.sockets.touching(CpuSet.union(each))))


def _fewest_for_equal_shares(count: int, ledger: Ledger) -> int:
    """Of an empty machine's nodes; 0 if no number of them will do."""
    sizes = sorted((len(node.cpus & ledger.pools.allocatable) for node in ledger.domains.numa), reverse=True)
    for number, smallest in enumerate(sizes, 1):
        if sum(min(size, smallest + ledger.domains.cores.width) for size in sizes[:number]) >= count:
            return number
    return 0


def _are_even(counts: Sequence[int], domains: Domains) -> bool:
    return max(counts) - min(counts) <= domains.cores.width
