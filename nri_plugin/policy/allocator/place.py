"""From a request to a grant. The ledger is left as it was."""

from dataclasses import replace

from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.policy.allocator.confined import confine
from nri_plugin.policy.allocator.exclusive import pin
from nri_plugin.policy.allocator.refusal import diagnose
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import UNSEEN, FreeMemory
from nri_plugin.policy.request.request import Mode, Request, Smt
from nri_plugin.policy.rules.affinity import OTHERS_ANTI_AFFINITY
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.context import Context
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def place(
    request: Request, ledger: Ledger, free_memory: FreeMemory, previous: CpuSet = EMPTY, near: CpuSet = EMPTY
) -> Grant:
    """Keeps what it can of `previous`, and leans towards `near`. Raises Refused."""
    if not request.located:
        grant = Grant(request, request.mode)
    else:
        context = Context.of(request, ledger, free_memory, near, previous)
        found = _find(context)
        if not found and (ledger.lenders or ledger.tenants):
            found = _find_at_others_cost(context)
        grant = found or _fall_back(context)
    if request.problems:
        raise Refused(request.problems)
    return grant


def find(request: Request, ledger: Ledger) -> Grant | None:
    """The grant that `place` would give now, or None if it would refuse or fall back."""
    return _find(Context.of(request, ledger, UNSEEN))


def _find(context: Context) -> Grant | None:
    """The best grant that meets all its rules, if there is one."""
    request, previous = context.request, context.previous
    if request.mode is not Mode.EXCLUSIVE:
        grant = confine(context, previous)
    else:
        padded = request.smt is Smt.WHOLE_CORES and context.opens_pod
        grant = (pin(replace(context, roomy=True), previous) if padded else None) or pin(context, previous)
    if grant:
        for rule in context.rules_that(Rule.complete):
            rule.complete(context, grant)
        own_preferences = context.bounds.own_preferences
        if own_preferences and (
            missed := sum([w for cpus, w in own_preferences.items() if not grant.cpus <= cpus])
        ):
            grant.notes += (Reason(Code.DETAIL, f"preferred terms of weight {missed} could not be met"),)
    return grant


def _find_at_others_cost(context: Context) -> Grant:
    """What nobody counted gives way: idle spares, and then the CPU that is held back for a few millicpu."""
    with context.ledger.spares_lent():
        grant = _find(context) if context.ledger.lenders else None
        if not grant and context.request.mode is Mode.EXCLUSIVE and context.ledger.tenants:
            with context.ledger.small_preferences_waived():
                return _find(context) or _fall_back(context)
        return grant or _fall_back(context)


def run_shared(request: Request, *notes: Reason) -> Grant:
    return Grant(request, Mode.SHARED if request.mode is Mode.EXCLUSIVE else request.mode, notes=notes)


def _fall_back(context: Context) -> Grant:
    request = context.request
    reasons = diagnose(context)
    insists = request.insists or (request.node_insists and context.ledger.pools.allocatable)
    insists = insists or _awaits_return(context)
    if request.problems or insists or request.demands_place or _barred_by_others(context):
        raise Refused([*request.problems, *reasons])

    how = "shared" if request.mode is Mode.EXCLUSIVE else "unconfined"
    return run_shared(request, *(Reason(Code.FELL_BACK, f"it runs {how}: {r.text}") for r in reasons))


def _awaits_return(context: Context) -> bool:
    """A quiet container needs its CPUs from its start, and a former partition's are back within seconds."""
    request, ledger = context.request, context.ledger
    returning = (context.pool & ledger.withheld) - ledger.held
    return bool(request.quiet and returning) and len(context.free | returning) >= request.count


def _barred_by_others(context: Context) -> bool:
    """Whether running pods' anti-affinity is all that stands in its way."""
    unbarred = OTHERS_ANTI_AFFINITY.lift(context)
    return bool(unbarred and _find(unbarred))
