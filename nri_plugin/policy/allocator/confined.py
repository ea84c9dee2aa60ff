"""Chooses one domain for a shared container."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from operator import itemgetter

from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.rules.base import Context, Criterion, Score
from nri_plugin.policy.rules.memory import memory_in
from nri_plugin.policy.rules.scope import pod_domain
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Level, Partition


def confine(
    context: Context, within: CpuSet | None = None, suits: Callable[[CpuSet], bool] = bool
) -> Grant | None:
    """Return a grant of the best domain that meets its requirements, of those `within` that suit."""
    previous = context.previous
    tries = (
        _confine(context, levels, within or context.ledger.domains.machine.online, suits)
        for levels in context.request.confining_levels
    )
    grants = list(islice(filter(None, tries), 2 if previous else 1))
    return next((grant for grant in grants if grant.cpus == previous), grants[0] if grants else None)


def _confine(
    context: Context, levels: frozenset[Level], within: CpuSet, suits: Callable[[CpuSet], bool]
) -> Grant | None:
    request, ledger = context.request, context.ledger
    # Its pod was admitted to the domain as a whole, so a later container is not weighed again.
    millicpu = 0 if pod_domain(context) and not context.previous else request.resources.millicpu
    if former := not context.previous and ledger.reservations.former(request.pod.uid, request.name).place:
        context = replace(context, previous=former)
    homes = _homes_with_room(context, ledger.domains.cells(levels), millicpu)
    if not (homes := [home for home in homes if home <= within and suits(home)]):
        return None
    scores: list[tuple[Criterion, Score]] = [
        (Criterion.MOVED, lambda cpus: not cpus & context.previous),
        (Criterion.UNFORESEEN, lambda cpus: cpus != context.expected),
        *context.scores(),
    ]
    for _, score in sorted(scores, key=itemgetter(0)):
        if len(homes) > 1:
            least = min(marks := [score(home) for home in homes])
            homes = [home for home, mark in zip(homes, marks, strict=True) if mark == least]
    memory = memory_in(context, homes[0]) if request.align else context.memory
    mems = ledger.memory.mems(homes[0], memory) if memory else EMPTY
    return Grant(request, domain=homes[0], mems=mems, free_before=ledger.shared)


def _homes_with_room(context: Context, cells: Partition, millicpu: int) -> list[CpuSet]:
    """Return the domains that its rules allow, and whose shared CPUs cover the requests in them."""
    ledger = context.ledger
    allowed = context.narrow(ledger.domains.machine.online)
    allowed = ledger.shared & (cells.inside(allowed) if context.bounds.rules else allowed)
    for home, load in ledger.confined_load.items() if millicpu else ():
        if load + millicpu > 1000 * len(home & ledger.shared) and cells.inside(home):
            allowed -= home
    parts = sorted(cells.split(allowed.mask), key=lambda part: part[0].index)
    return [
        cell.cpus
        for cell, part in parts
        if not millicpu or ledger.confined_load_in(cell.cpus) + millicpu <= 1000 * part.bit_count()
        if not context.aligned_levels or context.admits(cell.cpus)
    ]
