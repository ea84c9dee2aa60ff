"""Which CPUs could be made exclusive now, and what taking some means under each SMT setting."""

from nri_plugin.policy.ledger.ledger import Ledger, whole_cpus
from nri_plugin.policy.request.request import Request, Smt
from nri_plugin.policy.search.tightest import lowest
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains


def usable(request: Request, ledger: Ledger, free: CpuSet, own: CpuSet = EMPTY) -> CpuSet:
    """Those of `free` that it can take without starving confined containers. It is running on `own`."""
    if ledger.confined_load:
        exact = request.smt is not Smt.WHOLE_CORES and not request.own_l3
        mine = holds(request, ledger.domains, own & free)
        free -= held_back(ledger, free - mine, request.count if exact else len(free), mine)
    return suitable(request, ledger, free, own)


def suitable(request: Request, ledger: Ledger, free: CpuSet, own: CpuSet) -> CpuSet:
    """Those of `free` that its `smt` and `l3` settings let it take."""
    free = free if request.smt is Smt.AUTO else in_whole_cores(request, ledger, free, own)
    return in_whole_l3s(ledger, free) if request.own_l3 else free


def in_whole_cores(request: Request, ledger: Ledger, free: CpuSet, own: CpuSet) -> CpuSet:
    # With an odd count, a single-threaded container never had the whole of its last core.
    keeps_its_threads = request.smt is Smt.SINGLE_THREAD and len(own & free) == request.count
    return ledger.domains.cores.inside(free) | (own & free if keeps_its_threads else EMPTY)


def in_whole_l3s(ledger: Ledger, free: CpuSet) -> CpuSet:
    # An L3's isolated CPUs run nothing, so they are no obstacle to having it alone.
    return free & ledger.domains.l3.inside(free | (ledger.pools.isolated - ledger.held))


def held_back(ledger: Ledger, wanted: CpuSet, count: int, gone: CpuSet = EMPTY) -> CpuSet:
    """The CPUs of `wanted` that must stay shared if `count` of them go, picked to be the least missed."""
    kept, shared = EMPTY, ledger.shared - gone
    homes = [home for home, millicpu in ledger.confined_load.items() if millicpu and home.mask & wanted.mask]
    for home in sorted(homes, key=len):
        here, needed = shared & home, whole_cpus(ledger.confined_load[home])
        if len(here) - needed < count:
            at_risk = (here & wanted) - kept
            kept |= _least_missed(ledger.domains, at_risk, needed - len(here - at_risk))
    return kept


def _least_missed(domains: Domains, cpus: CpuSet, count: int) -> CpuSet:
    """From the node and the L3 with the fewest; first threads whose siblings are gone, then whole cores."""
    picked = 0
    for _, node in sorted(domains.numa.split(cpus.mask), key=lambda part: part[1].bit_count()):
        for _, l3 in sorted(domains.l3.split(node), key=lambda part: part[1].bit_count()):
            if picked.bit_count() >= count:
                return CpuSet(picked)
            whole = domains.cores.inside(CpuSet(l3)).mask
            picked |= lowest(l3 ^ whole, count - picked.bit_count())
            while whole and picked.bit_count() < count:
                core = domains.cores.threads(lowest(whole, 1))
                picked |= lowest(core, count - picked.bit_count())
                whole ^= core
    return CpuSet(picked)


def threads_used(request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
    return CpuSet(domains.cores.leaders(taken.mask)) if request.smt is Smt.SINGLE_THREAD else taken


def takes(request: Request, domains: Domains, cpus: CpuSet) -> CpuSet:
    """The reverse of `threads_used`: a single-threaded container owns idle siblings, lowest core first."""
    if request.smt is not Smt.SINGLE_THREAD:
        return cpus
    taken = cpus
    for cpu in cpus:
        siblings = domains.cores.around(CpuSet(1 << cpu)) - taken
        taken |= CpuSet(lowest(siblings.mask, max(0, request.count - len(taken))))
    return taken


def holds(request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
    if request.own_l3:
        return domains.l3.around(taken)
    return domains.cores.around(taken) if request.smt is Smt.WHOLE_CORES else taken
