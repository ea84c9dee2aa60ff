"""`spread`: equal shares, to within a core, of a container's NUMA nodes or of their L3 caches."""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from typing import ClassVar

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Shares
from nri_plugin.policy.rules.memory import nodes_for
from nri_plugin.policy.rules.shares import deal
from nri_plugin.policy.search.tightest import Spans
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains

_MAX_SETS = 256


class _Spread(Rule[bool]):
    """One value of `spread`."""

    key, values = "spread", ("none", "numa", "l3")
    value: ClassVar[str]

    def read(self, request: Request, annotations: Annotations) -> bool | None:
        if annotations.choice(self.key, *self.values) != self.value:
            return None
        annotations.suits_exclusive(f"spread{OURS}: {self.value}")
        return True

    def name(self, context: Context, free: CpuSet) -> str:
        return f"spread: {self.value}"


class SpreadOverNuma(_Spread):
    """Deals equal shares out over NUMA nodes, over more if need be. With no way at all, it packs."""

    value = "numa"

    def divide(self, context: Context, free: CpuSet, tightest: CpuSet) -> Iterator[Shares]:
        domains, request = context.ledger.domains, context.request
        needed = [domains.numa.domains[index].cpus for index in nodes_for(context, tightest)]
        for size in range(min(len(needed), len(tightest)), len(domains.numa) + 1):
            for nodes in _node_sets(context, free, needed, size):
                shares = deal(len(tightest), dict.fromkeys(nodes, 1), free, domains, request)
                if shares and _are_even([count for _, count in shares], domains):
                    yield shares

    def unevenness(self, context: Context, cpus: CpuSet) -> tuple[int, ...]:
        domains = context.ledger.domains
        counts = domains.numa.counts(cpus)
        return (len(counts) < len(nodes_for(context, cpus)) or not _are_even(counts, domains),)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        counts = ledger.domains.numa.counts(grant.taken)
        shares = " + ".join(map(str, counts))
        if _are_even(counts, ledger.domains) or len(grant.request.devices.counts) > 1:
            yield Reason(Code.DETAIL, f"spread over {counted(len(counts), 'NUMA node')}: {shares} CPUs")
        else:
            yield Reason(
                Code.MISALIGNED, f"it is spread unevenly, {shares} CPUs, for want of room on its nodes"
            )

    def ideal(self, grant: Grant, ledger: Ledger, actual: Spans, tightest: Spans) -> Spans:
        domains = ledger.domains
        nodes = max(tightest.nodes, _fewest_for_equal_shares(grant.request.count, ledger))
        sockets = max(tightest.sockets, -(-nodes * len(domains.sockets) // len(domains.numa)))
        return Spans(nodes, sockets, actual.l3s, actual.cores)


def _node_sets(context: Context, free: CpuSet, first: Sequence[CpuSet], size: int) -> list[Sequence[CpuSet]]:
    """Return sets of `size` nodes with free CPUs and room for its memory.

    On the fewest sockets, like `first`.
    """
    domains, own = context.ledger.domains, CpuSet.union(first)
    nodes = [node.cpus for node in domains.numa.touching(free)]
    nodes.sort(key=lambda cpus: (not cpus & own, -len(cpus & free)))
    sets: list[Sequence[CpuSet]] = list(islice(combinations(nodes, size), _MAX_SETS))
    sets = [each for each in sets if len(nodes_for(context, CpuSet.union(each))) <= max(size, len(first))]
    return sorted(sets, key=lambda each: len(domains.sockets.touching(CpuSet.union(each))))


def _fewest_for_equal_shares(count: int, ledger: Ledger) -> int:
    """Return the fewest nodes of an empty machine that give equal shares; 0 if none do."""
    sizes = sorted((len(node.cpus & ledger.pools.allocatable) for node in ledger.domains.numa), reverse=True)
    for number, smallest in enumerate(sizes, 1):
        if sum(min(size, smallest + ledger.domains.cores.width) for size in sizes[:number]) >= count:
            return number
    return 0


def _are_even(counts: Sequence[int], domains: Domains) -> bool:
    return max(counts) - min(counts) <= domains.cores.width


class SpreadOverL3(_Spread):
    """Deals whole cores out over L3 caches, each of which has its own link to memory."""

    value = "l3"
    divides = Criterion.L3S

    def divide(self, context: Context, free: CpuSet, tightest: CpuSet) -> Iterator[Shares]:
        domains, count = context.ledger.domains, len(tightest)
        own = [node.cpus for node in domains.numa.touching(tightest)]
        most = -(-count // domains.cores.width)
        found = []
        for nodes in [own, *_node_sets(context, free, own, len(own))]:
            here = free & CpuSet.union(nodes)
            whole = domains.cores.inside(here)
            here = whole if len(whole) >= count else here
            caches = [CpuSet(part) for _, part in domains.l3.split(here.mask)]
            # Those that it is in already, and then the fullest, which leaves whole caches to others.
            caches.sort(key=lambda cpus: (not cpus & context.previous, len(cpus)))
            if shares := deal(count, dict.fromkeys(caches[:most], 1), here, domains, context.request):
                found.append(shares)
        yield from sorted(found, key=len, reverse=True)

    def unevenness(self, context: Context, cpus: CpuSet) -> tuple[int, ...]:
        counts = context.ledger.domains.l3.counts(cpus)
        return -len(counts), max(counts)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        caches = len(ledger.domains.l3.touching(grant.taken))
        yield Reason(Code.DETAIL, f"spread over {counted(caches, 'L3 cache')}")

    def ideal(self, grant: Grant, ledger: Ledger, actual: Spans, tightest: Spans) -> Spans:
        return tightest._replace(l3s=actual.l3s)
