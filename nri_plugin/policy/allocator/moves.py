"""Moves confined containers: out of a pinned container's way, and back to where there is room."""

from collections.abc import Callable, Iterator
from copy import copy
from functools import partial

from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.allocator.confined import confine
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger, peak_millicpu
from nri_plugin.policy.rules import context_for, rules_of
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.bounds import missed_weight
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed

_WORTH_A_MOVE = 1.5  # how much less crowded the new domain must be, so that none goes back and forth


def movable(ledger: Ledger) -> list[Grant]:
    """Return the confined containers that hold CPUs back, and whose rules would let them go elsewhere."""
    return [grant for grant in ledger.grants() if grant.confined and _elsewhere(grant, ledger)]


def moves(ledger: Ledger, among: CpuSet, *, squeezed: bool) -> Iterator[tuple[Grant, Grant]]:
    """Yield an old and a new grant for each container that should leave a domain with CPUs `among` these.

    The caller must enter each move in the ledger before it asks for the next. Only those that were just
    `squeezed` may go to a more crowded domain to reach their limit, so repeated calls come to rest.
    """
    homes = [home for home in ledger.tenants if home & among and _is_short(home, ledger)]
    for home in sorted(homes, key=lambda home: (-ledger.crowding(home), len(home), home.first)):
        tenants = [grant for grant in ledger.grants() if grant.confined and grant.cpus <= home]
        for grant in sorted(tenants, key=_largest_first):
            if not _is_short(home, ledger):
                break
            if not (elsewhere := _elsewhere(grant, ledger)):
                continue
            if better := _better_home(grant, ledger, elsewhere - home, ledger.is_starved(home), squeezed):
                yield grant, better
            elif not ledger.is_starved(home):
                break


def starved_by(grant: Grant, ledger: Ledger) -> list[CpuSet]:
    """Return the domains that this pinned grant would starve, even after all possible moves."""
    future = ledger.copy(ledger.reservations)
    future.add(copy(grant))
    for old, new in moves(future, grant.held, squeezed=True):
        future.remove(old)
        future.add(new)
    return [home for home in future.tenants if home & grant.held and future.is_starved(home)]


def _is_short(home: CpuSet, ledger: Ledger) -> bool:
    return ledger.crowding(home) > 1 or ledger.is_starved(home)


def _largest_first(grant: Grant) -> tuple[int, int, str, str]:
    request = grant.request
    return (
        -peak_millicpu(request.resources, grant.cpus),
        -request.resources.millicpu,
        request.pod.name,
        request.name,
    )


def _elsewhere(grant: Grant, ledger: Ledger) -> CpuSet:
    request = grant.request
    if not request.resources.millicpu or request.terms_unread:
        return EMPTY
    allowed = ledger.domains.machine.online - grant.cpus
    for rule in rules_of(request, ledger, Rule.may_move):
        allowed &= rule.may_move(grant, ledger)
    return allowed


def _better_home(
    grant: Grant, ledger: Ledger, elsewhere: CpuSet, starved: bool, squeezed: bool
) -> Grant | None:
    """Return a better grant. Its pages stay behind, so it changes node only to reach its request or limit."""
    size, crowding = grant.request.resources, ledger.crowding(grant.cpus)
    bearable = crowding * _WORTH_A_MOVE if squeezed else crowding

    def reach(home: CpuSet) -> int:
        return min(size.limit_millicpu, 1000 * len(home & ledger.shared))

    def reaches_further(home: CpuSet) -> bool:
        return reach(home) > reach(grant.cpus) and ledger.crowding(home, size) < bearable

    def is_less_crowded(home: CpuSet) -> bool:
        return ledger.crowding(home, size) * _WORTH_A_MOVE <= crowding

    same_node = elsewhere & ledger.domains.numa.around(grant.cpus)
    tries: list[tuple[CpuSet, Callable[[CpuSet], bool]]] = [(same_node, is_less_crowded)]
    if reach(grant.cpus) < size.limit_millicpu:
        tries = [(same_node, reaches_further), (elsewhere, reaches_further), *tries]
    if starved:
        tries += [(same_node, bool), (elsewhere, bool)]
    with ledger.without(grant):
        context = context_for(grant.request, ledger)
        missed = partial(missed_weight, context.bounds.own_preferences.items())
        for within, is_better in tries:
            new = confine(context, within, is_better) if within else None
            if new and (starved or missed(new.cpus) <= missed(grant.cpus)):
                return _moved(grant, new)
    return None


def _moved(old: Grant, new: Grant) -> Grant:
    if old.memory_bound:
        new.mems, new.memory_bound = old.mems, True
    new.notes = (Reason(Code.DETAIL, f"moved from {listed('CPU', old.cpus)}, which had too little room"),)
    return new
