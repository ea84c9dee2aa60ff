"""Chooses one domain for a shared container."""

from collections import Counter
from dataclasses import replace
from itertools import islice

from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.rules.affinity_room import room_wanted, with_room
from nri_plugin.policy.rules.context import Context
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domain, Level, Partition


def confine(context: Context, previous: CpuSet = EMPTY) -> Grant | None:
    """The best domain that meets its requirements; None if there is none."""
    tries = (_confine(context, levels, previous) for levels in context.request.confining_levels)
    grants = list(islice(filter(None, tries), 2 if previous else 1))
    return next((grant for grant in grants if grant.cpus == previous), grants[0] if grants else None)


def _confine(context: Context, levels: frozenset[Level], running: CpuSet) -> Grant | None:
    request, ledger = context.request, context.ledger
    cells = ledger.domains.cells(levels)
    previous = running or ledger.reservations.former(request.pod.uid, request.name).place
    context = context if context.previous == previous else replace(context, previous=previous)
    allowed = context.narrow(ledger.domains.machine.online)
    allowed = cells.inside(allowed) if context.bounds.rules else allowed

    # Its pod was admitted to the domain as a whole, so a later container is not weighed again.
    millicpu = 0 if context.pod_domain and not running else request.resources.millicpu
    loads, tenants = loads_in(cells, ledger)
    crowded = [
        home
        for home, load in ledger.confined_load.items()
        if load + millicpu > 1000 * len(home & ledger.shared)
    ]
    full = CpuSet.union(home for home in crowded if millicpu and cells.inside(home))
    claimed = ledger.reservations.of_others(request.pod.uid) if millicpu and ledger.reservations else EMPTY
    roomy = [with_room(ledger, ledger.shared, wanted) for wanted in room_wanted(request, ledger)]
    unspoilt = ledger.pools.allocatable - ledger.held

    def rank(cell: Domain, shared: int) -> tuple[float, ...]:
        cpus, load = cell.cpus, loads[cell] + request.resources.millicpu
        return (
            not cpus & previous,
            cpus != request.expected,
            bool(context.devices) and not cpus & context.devices,
            bool(context.would_fill(cpus)),
            sum(
                [
                    weight
                    for wanted, weight in context.bounds.own_preferences.items()
                    if cpus.mask & ~wanted.mask
                ]
            ),
            not context.fits_memory_beside(cpus),
            bool(cpus & context.claimed_for_memory),
            bool(context.memory) and ledger.memory.overcommits(request.resources, cpus),
            bool(claimed) and load > 1000 * len((cpus & ledger.shared) - claimed),
            sum([not cpus & each for each in roomy]),
            bool(cpus & context.short_of_memory),
            not cpus & context.near,
            sum([weight for wanted, weight in context.bounds.others_preferences if cpus.mask & ~wanted.mask]),
            # A request holds CPUs back from pinned pods, so requests gather, and spare the whole domains.
            bool(millicpu) and not loads[cell],
            bool(millicpu) and cpus <= unspoilt,
            cpus != request.planned,
            load / shared,
            (tenants[cell] + 1) / shared,
        )

    ranked = [
        (rank(cell, part.bit_count()), cell.index, cell.cpus)
        for cell, part in cells.split(((ledger.shared & allowed) - full).mask)
        if not millicpu or loads[cell] + millicpu <= 1000 * part.bit_count()
    ]
    for *_, home in sorted(ranked):
        if not context.aligned_levels or context.admits(home):
            memory = context.memory_in(home) if request.align else context.memory
            mems = ledger.memory.mems(home, memory) if memory else EMPTY
            return Grant(request, Mode.SHARED, home, mems=mems, free_before=ledger.shared)
    return None


def loads_in(cells: Partition, ledger: Ledger) -> tuple[Counter[Domain], Counter[Domain]]:
    """The millicpu and the number of the containers that are confined to each cell or to a part of it."""
    loads: Counter[Domain] = Counter()
    tenants: Counter[Domain] = Counter()
    for home, count in ledger.tenants.items():
        cell = cells.of(home.first)
        if home <= cell.cpus:
            loads[cell] += ledger.own_load[home]
            tenants[cell] += count
    return loads, tenants
