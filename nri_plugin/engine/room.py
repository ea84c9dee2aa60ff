"""How much more the machine can take."""

from bisect import bisect_left
from itertools import accumulate

from nri_plugin.model.outputs import DomainRoom, Fit, MemoryRoom
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import UNKNOWN_BYTES, capacity
from nri_plugin.policy.rules.holds import held_back
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Level


def cpu_room(ledger: Ledger) -> list[DomainRoom]:
    allocatable = ledger.pools.allocatable
    free = allocatable - ledger.held
    free -= held_back(ledger, free, len(free))
    empty = _Reach(ledger, allocatable)
    rooms = []
    for level in Level:
        for domain in ledger.domains[level]:
            here = free & domain.cpus
            count = min(len(here), ledger.spare)
            largest = min(_Reach(ledger, here).largest_aligned(empty), count)
            rooms.append(
                DomainRoom(level, domain.id, domain.cpus, len(allocatable & domain.cpus), count, largest)
            )
    return rooms


def fit(ledger: Ledger, whole_cores: bool) -> Fit:
    free = ledger.pools.allocatable - ledger.held - ledger.withheld
    free -= held_back(ledger, free, len(free))
    domains, spare = ledger.domains, ledger.spare
    if whole_cores:
        free, spare = domains.cores.inside(free), spare - spare % domains.cores.width
    whole = sorted(len(each.cpus) for each in domains.l3 if each.cpus <= free)
    largest = (min(max(level.counts(free), default=0), spare) for level in (domains.l3, domains.numa))
    return Fit(sum(total <= spare for total in accumulate(whole)), *largest)


class _Reach:
    """The most CPUs that can be had from the roomiest one, two, three... domains of each level."""

    def __init__(self, ledger: Ledger, cpus: CpuSet) -> None:
        domains = ledger.domains
        whole = domains.cores.inside(cpus)
        self._levels = [
            list(accumulate(sorted(level.counts(whole), reverse=True)))
            for level in (domains.numa, domains.l3)
        ]
        self._odd_thread = bool(cpus - whole)

    def largest_aligned(self, empty: "_Reach") -> int:
        """Return the most CPUs in whole cores that span no more nodes and L3s than on an empty machine."""
        pairs = list(zip(self._levels, empty._levels, strict=True))
        for count in sorted({count for level in self._levels for count in level}, reverse=True):
            if all(bisect_left(ours, count) <= bisect_left(ideal, count) for ours, ideal in pairs):
                return count
        return int(self._odd_thread)


def memory_room(ledger: Ledger) -> list[MemoryRoom]:
    rooms = []
    for size, allocatable in ledger.memory.allocatable.items():
        for domain, free in zip(ledger.domains.numa, ledger.memory.room(size), strict=True):
            total = sum(capacity(node, size) for node in ledger.domains.nodes_of[domain.index])
            if total < UNKNOWN_BYTES:
                rooms.append(MemoryRoom(domain.id, size, total, allocatable[domain.index], free))
    return rooms
