"""How tight a placement is, against the tightest that an empty machine would allow."""

from functools import lru_cache

from nri_plugin.policy.ledger.fragmentation import Fragmentation
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import MemoryNeed
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.search.tightest import Budget, Search, Spans
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains

# The roomiest domains come first, and on an empty machine there is little else to find.
_STEPS = 2_000

_future_room = lru_cache(maxsize=2)(Fragmentation)


def ideal_shape(request: Request, ledger: Ledger, pool: CpuSet) -> Spans:
    shape = ideal_for_cpus(ledger.domains, pool, request.count)
    if request.local_memory:
        need = ledger.memory.need_when_empty(request.resources)
        if not any(need.fits([node]) for node in range(len(ledger.domains.numa))):
            return shape._replace(nodes=max(shape.nodes, len(need.nodes_for(()))))
    return shape


def tightest_when_empty(
    domains: Domains, pool: CpuSet, count: int, kept: CpuSet, memory: MemoryNeed | None
) -> Spans | None:
    """Return the spans of the best fit in an untouched `pool`, with as many of `kept` as it can use."""
    fit = Search(domains, count, Budget(_STEPS), _future_room(domains, pool)).best(
        pool.mask, kept.mask, memory
    )
    return fit.shape if fit else None


@lru_cache(maxsize=512)
def ideal_for_cpus(domains: Domains, pool: CpuSet, count: int) -> Spans:
    search = Search(domains, count, Budget(_STEPS), _future_room(domains, pool))
    for cpus in (*(pool & kind for kind in domains.machine.kinds), pool):
        if fit := search.best(cpus.mask):
            return fit.shape
    return shape_of(domains, pool)


def shape_of(domains: Domains, cpus: CpuSet) -> Spans:
    levels = (domains.numa, domains.sockets, domains.l3)
    nodes, sockets, l3s = (len(level.split(cpus.mask)) for level in levels)
    return Spans(nodes, sockets, l3s, domains.cores.count(cpus))


def actual_and_ideal(grant: Grant, ledger: Ledger) -> tuple[Spans, Spans]:
    domains, pools = ledger.domains, ledger.pools
    shape = shape_of(domains, grant.taken)
    if grant.mems and grant.request.local_memory:
        local = {node.index for node in domains.numa.touching(grant.cpus)}
        serving = {index for index, mems in enumerate(domains.mems_of) if mems.mask & grant.mems.mask}
        shape = shape._replace(nodes=len(local | serving))
    pool = pools.isolated if grant.cpus & pools.isolated else pools.allocatable
    return shape, ideal_shape(grant.request, ledger, pool)
