"""Why a container is not in each of the other places that could have held it."""

from typing import Any

from nri_plugin.policy.explain.describe import is_confined_at
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.rules import context_for
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.devices import sides_of
from nri_plugin.policy.rules.memory import fits_memory_beside
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domain, Level

_MAX_PLACES = 32


def better_places(grant: Grant, ledger: Ledger) -> list[str]:
    """Return why it is not in each other domain that could have held it whole."""
    if not grant.cpus:
        return []
    request, pool = grant.request, ledger.pools.allocatable | (ledger.pools.isolated & grant.cpus)
    count = request.count if grant.exclusive else 0
    levels = [level for level in Level if not grant.confined or is_confined_at(level, grant, ledger)]
    big_enough = {
        level: [d for d in ledger.domains[level] if len(d.cpus & pool) >= count] for level in levels
    }
    level = min(filter(big_enough.get, levels), key=lambda each: len(big_enough[each][0].cpus), default=None)
    if not level:
        return ["no one L3 cache, NUMA node or socket is large enough to hold it"]

    lines = []
    if grant.free_before is None:
        lines.append("it was placed before the plugin last started, so these figures are today's")
    with ledger.without(grant):
        return lines + _verdicts(grant, ledger, count, level, big_enough[level])


def _verdicts(grant: Grant, ledger: Ledger, count: int, level: Level, domains: list[Domain]) -> list[str]:
    judge = _Judge(grant, ledger, count)
    others = [domain for domain in domains if not grant.cpus <= domain.cpus]
    lines = [f"{level.noun} {domain.id}: {judge.verdict(domain)}" for domain in others[:_MAX_PLACES]]
    if len(others) > _MAX_PLACES:
        lines.append(f"and {len(others) - _MAX_PLACES} more")
    return lines


class _Judge:
    """Says why a domain lost. Free CPUs are as they were at the decision, and all else is as it is now."""

    def __init__(self, grant: Grant, ledger: Ledger, count: int) -> None:
        self._grant, self._ledger, self._count = grant, ledger, max(1, count)
        self._context = context_for(grant.request, ledger)
        self._free = self._context.free if grant.free_before is None else grant.free_before

    def verdict(self, domain: Domain) -> str:
        free = domain.cpus & self._free
        if len(free) < self._count:
            return f"had {counted(len(free), 'free CPU')} for the {self._count} needed"
        if rule := self._ruled_out_by(domain.cpus):
            return f"ruled out by {rule.name(self._context, free)}"
        return self._worse(free)

    def _ruled_out_by(self, domain: CpuSet) -> Rule[Any] | None:
        context, free = self._context, self._free
        for rule in context.rules:
            free = rule.narrow(context, free)
            if len(free & domain) < self._count or (
                context.aligned_levels and not rule.admits(context, domain)
            ):
                return rule
        return None

    def _worse(self, free: CpuSet) -> str:
        grant, context, domains = self._grant, self._context, self._ledger.domains
        if context.beside_devices and (not free & context.beside_devices or len(sides_of(context)) > 1):
            return "not beside its devices" if len(sides_of(context)) == 1 else "not beside all its devices"
        if dividers := [rule for rule in context.rules_with(Rule.divide) if rule.key]:
            return f"one domain would not do for {dividers[0].name(context, free)}"
        if not free & domains.numa.around(grant.cpus) and not fits_memory_beside(context, free):
            return "too little unpromised memory or too few huge pages beside it"
        if any(grant.cpus <= wanted and not free <= wanted for wanted in context.bounds.own_preferences):
            return "meets fewer of its preferred terms"
        if grant.foreseen or grant.request.hint == grant.place:
            return (
                f"had {len(free)} free CPUs, but its place was planned with the other pods that were to start"
            )
        if grant.confined:
            return "confined containers gather where their requests fit, and near their pod's others"
        if len(domains.cores.inside(free)) < len(domains.cores.inside(grant.taken)):
            return f"had {len(free)} free CPUs, but too few in whole cores"
        for rule in context.rules:
            better = [*rule.alternatives(context, self._free, free)]
            if any(grant.taken <= each and len(free & each) < self._count for each in better):
                return f"had {len(free)} free CPUs, but {rule.passed_over}"
        return f"had {len(free)} free CPUs and was no tighter, so that room was left for later pods"
