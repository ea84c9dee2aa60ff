"""Bounds on the CPUs that one more container could be pinned to, for judging many nodes without trials."""

from itertools import accumulate
from math import ceil, floor
from typing import NamedTuple

from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import ORDINARY
from nri_plugin.policy.rules.holds import held_back
from nri_plugin.policy.rules.idle_devices import idle_shares, left_and_kept
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domain, Domains, Level


class NumaCapacity(NamedTuple):
    """What one NUMA node surely has to give."""

    memory: int
    cpus: int
    in_one_l3: int
    in_whole_cores: tuple[int, ...]  # from its roomiest one, two, three... L3 caches
    unkept_memory: int  # this and `in_whole_cores` leave out what is kept for idle devices


class Capacity(NamedTuple):
    """What a node surely has to give, and what it has at most."""

    domains: Domains
    pool: CpuSet  # all that could be pinned on the empty machine
    spare_millicpu: int  # of the shared pool, beyond its containers' requests
    spare: int  # the CPUs that can surely leave the shared pool
    numa: tuple[NumaCapacity, ...]  # empty on a machine that is too irregular for these figures
    most: dict[Level | None, int]  # in one domain of each level, or in all, if everything else gave way

    def beside(self, millicpu: int) -> "Capacity":
        """Return what is left once shared containers have requested this much more."""
        left = self.spare_millicpu - millicpu
        return self._replace(spare_millicpu=left, spare=min(self.spare, left // 1000))


def capacity(ledger: Ledger) -> Capacity:
    domains, pools = ledger.domains, ledger.pools
    untaken = (pools.allocatable | pools.isolated) - CpuSet.union(each.taken for each in ledger.grants())
    most: dict[Level | None, int] = {level: max(domains[level].counts(untaken), default=0) for level in Level}
    free = ledger.free(pools.allocatable)
    free -= held_back(ledger, free, len(free))
    whole, numa = domains.cores.inside(free), []
    shares = idle_shares(ledger) if ledger.devices.scarce else {}
    for node, memory in zip(domains.numa, ledger.memory.room(ORDINARY), strict=True):
        if _is_regular(domains, node.cpus) and domains.mems_of[node.index]:
            counts = domains.l3.counts(free & node.cpus)
            best_first = sorted(domains.l3.counts(whole & node.cpus), reverse=True)
            aligned, unkept = (*accumulate(best_first),), memory
            if share := shares.get(node):
                cpus = floor(_beyond_kept(ledger, node, share))
                aligned = tuple(min(each, cpus) for each in aligned)
                unkept -= ceil(share * ledger.memory.allocatable[ORDINARY][node.index])
            numa.append(NumaCapacity(memory, sum(counts), max(counts, default=0), aligned, unkept))
    spare_millicpu = 1000 * len(ledger.shared) - ledger.shared_millicpu
    spare = min(ledger.spare, len(free))
    return Capacity(domains, pools.allocatable, spare_millicpu, spare, (*numa,), most | {None: len(untaken)})


def stranded(ledger: Ledger) -> float:
    """Return how many of the CPUs that are kept for idle devices are missing, in NUMA nodes' worth."""
    pool, shares = ledger.pools.allocatable, idle_shares(ledger)
    missing = ((-_beyond_kept(ledger, node, shares[node]), len(node.cpus & pool)) for node in shares)
    return sum(cpus / size for cpus, size in missing if cpus > 0 and size)


def _beyond_kept(ledger: Ledger, node: Domain, idle_share: float) -> float:
    left, kept = left_and_kept(ledger, node, idle_share)
    return left - kept


def _is_regular(domains: Domains, node: CpuSet) -> bool:
    return len(domains.machine.kinds) < 2 and len(domains.sockets.split(node.mask)) == 1
