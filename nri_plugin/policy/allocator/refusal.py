"""Why a container could not be placed. The rules that really bind are found by trying without them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.allocator.confined import confine
from nri_plugin.policy.allocator.exclusive import pin
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.rules import POOL
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.wording import on_offer
from nri_plugin.policy.search.tightest import Budget
from nri_plugin.topology.cpuset import CpuSet

_STEPS = 1_000  # any place will do


def diagnose(context: Context) -> list[Reason]:
    """Return the reasons for a refusal. Were all that they name lifted, the container would be placed."""
    rules = [rule for rule in context.rules if rule.lift(context)]
    if not _fits(bare := _with_only(context, [])):
        found = [*POOL.why_not(bare, context.free)]
        found += (reason for rule in rules for reason in rule.why_not(context, _left(context, rules, rule)))
        return found or [_together(context, rules)]

    reasons: list[Reason] = []
    while not reasons or not _fits(_with_only(context, rules)):
        conflict = _conflict(context, rules)
        narrowed = _with_only(context, conflict)
        words = {rule: [*rule.why_not(narrowed, _left(narrowed, conflict, rule))] for rule in conflict}
        named = [rule for rule in conflict if words[rule]]
        if named:
            reasons += (reason for rule in named for reason in words[rule])
        else:
            shared = narrowed.request.mode is not Mode.EXCLUSIVE
            too_full = [*POOL.why_not(narrowed, _left(narrowed, conflict))] if shared else []
            reasons += too_full or [_together(narrowed, conflict)]
        rules = [rule for rule in rules if rule not in (named or conflict)]
    return reasons


def _conflict(context: Context, rules: Sequence[Rule[Any]]) -> list[Rule[Any]]:
    """Return some of `rules` that cannot all be met, though all but any one of them can."""
    conflict = list(rules)
    for rule in reversed(rules):
        fewer = [each for each in conflict if each is not rule]
        if fewer and not _fits(_with_only(context, fewer)):
            conflict = fewer
    return conflict


def _with_only(context: Context, kept: Sequence[Rule[Any]]) -> Context:
    for rule in context.rules:
        if rule not in kept:
            context = rule.lift(context) or context
    return context


def _fits(context: Context) -> bool:
    request, context = context.request, replace(context, budget=Budget(_STEPS))
    if request.mode is Mode.EXCLUSIVE:
        return pin(context) is not None
    return not (request.requires_place or context.bounds.rules) or confine(context) is not None


def _left(context: Context, rules: Sequence[Rule[Any]], but: Rule[Any] | None = None) -> CpuSet:
    """Return the free CPUs that the other rules leave, or all of them if those leave none."""
    free = context.free
    for rule in rules:
        free = free if rule is but else rule.narrow(context, free)
    return free or context.free


def _together(context: Context, rules: Sequence[Rule[Any]]) -> Reason:
    settings = "; ".join(rule.name(context, context.free) for rule in rules)
    what = f"all of these at once: {settings}" if rules else "the requests of confined containers"
    text = f"no set of free CPUs ({on_offer(context.request, context.free)}) suits {what}"
    return Reason(Code.ALIGNMENT, f"{text}; ask for less, or relax its annotations")
