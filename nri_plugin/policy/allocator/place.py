"""From a request to a grant. The ledger is left as it was."""

from dataclasses import replace

from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.policy.allocator.confined import confine
from nri_plugin.policy.allocator.exclusive import pin
from nri_plugin.policy.allocator.moves import movable, starved_by
from nri_plugin.policy.allocator.refusal import diagnose
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import FreeMemory
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules import OTHERS_ANTI_AFFINITY, context_for
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.devices import remoteness
from nri_plugin.policy.rules.holds import held_back
from nri_plugin.policy.rules.scope import with_padding
from nri_plugin.policy.search.ideal import shape_of
from nri_plugin.policy.search.tightest import Budget, Spans
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_GATHERINGS = 4  # places to try, where the tenants of one have nowhere to go


def place(
    request: Request,
    ledger: Ledger,
    free_memory: FreeMemory,
    *,
    previous: CpuSet = EMPTY,
    near: CpuSet = EMPTY,
    expected: CpuSet = EMPTY,
) -> Grant:
    """Return a grant, or raise Refused. The keywords are fields of `Context`."""
    if not request.located:
        grant = Grant(request)
    else:
        context = context_for(request, ledger, free_memory, near=near, previous=previous, expected=expected)
        found = _find_or_gather(context)
        if not found and (ledger.lenders or ledger.tenants):
            found = _find_at_others_cost(context)
        grant = found or _fall_back(context)
    if request.problems:
        raise Refused(request.problems)
    return grant


def find(request: Request, ledger: Ledger, expected: CpuSet = EMPTY) -> Grant | None:
    """Return the grant that `place` would give now, or None if it would refuse or fall back."""
    return _find(context_for(request, ledger, expected=expected))


def _find(context: Context) -> Grant | None:
    """Return the best grant that meets all its rules, if there is one."""
    if context.request.mode is not Mode.EXCLUSIVE:
        grant = confine(context)
    else:
        padded = with_padding(context)
        grant = (pin(padded) if padded else None) or pin(context)
    if grant:
        grant.foreseen = bool(context.expected)
        for rule in context.rules_with(Rule.complete):
            rule.complete(context, grant)
    return grant


def _find_or_gather(context: Context) -> Grant | None:
    """Return the best grant, counting on confined containers to move if that makes it a tighter one."""
    request, ledger, found = context.request, context.ledger, _find(context)
    if request.mode is not Mode.EXCLUSIVE or not ledger.tenants:
        return found
    if not held_back(
        ledger, context.free, len(context.free) if context.rules_with(Rule.holds) else request.count
    ):
        return found

    def looseness(grant: Grant) -> tuple[int, float, Spans]:
        away = remoteness(context, grant.cpus)
        return -len(grant.taken & context.previous), away, shape_of(ledger.domains, grant.taken)

    willing = movable(ledger)
    for _ in range(_GATHERINGS if willing else 0):
        with ledger.waiving(willing):
            tighter = _find(replace(context, budget=Budget()))
        if not tighter or (found and looseness(found) <= looseness(tighter)):
            break
        if not (starved := starved_by(tighter, ledger)):
            return tighter
        willing = [grant for grant in willing if not any(grant.cpus <= home for home in starved)]
    return found


def _find_at_others_cost(context: Context) -> Grant:
    """Return a grant that takes idle siblings, or else the CPU that is held back for a few millicpu."""
    with context.ledger.siblings_lent():
        grant = _find(context) if context.ledger.lenders else None
        if not grant and context.request.mode is Mode.EXCLUSIVE and context.ledger.tenants:
            with context.ledger.waiving(_lightly_confined(context.ledger)):
                return _find(context) or _fall_back(context)
        return grant or _fall_back(context)


def _lightly_confined(ledger: Ledger) -> list[Grant]:
    """Return the tenants of domains where less than one CPU is requested, and nobody requires to stay."""
    confined = [grant for grant in ledger.grants() if grant.confined]
    required = {grant.cpus for grant in confined if grant.request.requires_place}
    return [grant for grant in confined if ledger.own_load[grant.cpus] < 1000 and grant.cpus not in required]


def run_shared(request: Request, *notes: Reason) -> Grant:
    return Grant(request, notes=notes)


def _fall_back(context: Context) -> Grant:
    request = context.request
    reasons = diagnose(context)
    insists = request.insists or (request.node_insists and context.ledger.pools.allocatable)
    insists = insists or any(rule.insists(context) for rule in context.rules)
    if request.problems or insists or request.requires_place or _barred_by_others(context):
        raise Refused([*request.problems, *reasons])

    how = "shared" if request.mode is Mode.EXCLUSIVE else "unconfined"
    return run_shared(request, *(Reason(Code.FELL_BACK, f"it runs {how}: {r.text}") for r in reasons))


def _barred_by_others(context: Context) -> bool:
    """Return whether running pods' anti-affinity is all that stands in its way."""
    unbarred = OTHERS_ANTI_AFFINITY.lift(context)
    return bool(unbarred and _find(unbarred))
