"""The usual container, on which nothing bears but its size: the search's first answer is its place.

`exclusive.pin` would give it the same grant, and has the last word wherever this gives none.
"""

from nri_plugin.policy._rules import MEMORY, POOL
from nri_plugin.policy.demand import Demand
from nri_plugin.policy.ledger import Grant
from nri_plugin.policy.request import Mode
from nri_plugin.policy.search import Search
from nri_plugin.topology.cpuset import CpuSet


def pin_plainly(demand: Demand) -> Grant | None:
    request, ledger, memory = demand.request, demand.ledger, demand.memory
    drawn = demand.previous.mask or request.planned.mask or request.expected.mask or request.isolated
    if demand.rules != (POOL, MEMORY) or drawn or ledger.demand or ledger.domains.machine.kinds:
        return None
    count = request.count
    if not (memory and memory.fits_anywhere and count <= ledger.spare):
        return None
    free = ledger.pools.allocatable.mask & ~(ledger.held.mask | ledger.withheld.mask)
    search = Search(ledger.domains, count, demand.budget, ledger.prospects, demand.near)
    if not (fit := search.best(free, 0, memory)) or demand.would_fill(cpus := search.take(fit)).mask:
        return None
    mems = ledger.memory.mems(cpus, memory)
    return Grant(request, Mode.EXCLUSIVE, cpus, cpus, cpus, mems, (), CpuSet(free))
