"""From a request to a grant. The ledger is left as it was."""

from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.policy.allocator.confined import confine
from nri_plugin.policy.allocator.exclusive import pin
from nri_plugin.policy.allocator.refusal import diagnose
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import FreeMemory
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules import OTHERS_ANTI_AFFINITY, context_for
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.scope import with_padding
from nri_plugin.topology.cpuset import EMPTY, CpuSet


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
        grant = Grant(request, request.mode)
    else:
        context = context_for(request, ledger, free_memory, near=near, previous=previous, expected=expected)
        found = _find(context)
        if not found and (ledger.lenders or ledger.tenants):
            found = _find_at_others_cost(context)
        grant = found or _fall_back(context)
    if request.problems:
        raise Refused(request.problems)
    return grant


def find(request: Request, ledger: Ledger, expected: CpuSet = EMPTY) -> Grant | None:
    """The grant that `place` would give now, or None if it would refuse or fall back."""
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
    insists = insists or any(rule.insists(context) for rule in context.rules)
    if request.problems or insists or request.requires_place or _barred_by_others(context):
        raise Refused([*request.problems, *reasons])

    how = "shared" if request.mode is Mode.EXCLUSIVE else "unconfined"
    return run_shared(request, *(Reason(Code.FELL_BACK, f"it runs {how}: {r.text}") for r in reasons))


def _barred_by_others(context: Context) -> bool:
    """Whether running pods' anti-affinity is all that stands in its way."""
    unbarred = OTHERS_ANTI_AFFINITY.lift(context)
    return bool(unbarred and _find(unbarred))
