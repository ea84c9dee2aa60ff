"""A grant in words: where it is, how tight, and why each better place lost."""

from nri_plugin.policy._rules import RULES
from nri_plugin.policy._rules.base import Rule
from nri_plugin.policy.demand import Demand
from nri_plugin.policy.ideal import actual_and_ideal
from nri_plugin.policy.ledger import Grant, Ledger
from nri_plugin.policy.reasons import Code, Reason
from nri_plugin.policy.request import Mode
from nri_plugin.policy.search import Shape
from nri_plugin.policy.wording import counted, domains_of, listed
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domain, Level

_SHAPE_NOUNS = ("NUMA node", "socket", "L3 cache", "core")
_MAX_PLACES = 32


def runs_on(grant: Grant, ledger: Ledger) -> CpuSet:
    match grant.mode:
        case Mode.EXCLUSIVE:
            return grant.cpus
        case Mode.PLATFORM | Mode.RESERVED:
            return ledger.pools.reserved or ledger.shared
        case _:
            return (grant.cpus & ledger.shared) or ledger.shared


def describe(grant: Grant, ledger: Ledger) -> tuple[list[Reason], bool | None]:
    """Its reasons, and for an exclusive container whether it is as tight as it could ever be."""
    request, aligned = grant.request, None
    if grant.mode is Mode.EXCLUSIVE:
        reasons = [*_pinned(grant, ledger), *_remarks(grant, ledger)]
        aligned = all(reason.code is not Code.MISALIGNED for reason in (*reasons, *grant.notes))
    elif grant.confined:
        reasons = [*_confined(grant, ledger), *_remarks(grant, ledger)]
    elif grant.mode is Mode.UNTOUCHED:
        reasons = [Reason(Code.UNTOUCHED, f"left alone: {request.why}")]
    elif grant.mode is Mode.SHARED:
        reasons = [Reason(Code.SHARED, f"shares CPUs: {request.why}")] if request.why else []
    else:
        code = Code.PLATFORM if grant.mode is Mode.PLATFORM else Code.SHARED
        where = f"reserved {listed('CPU', ledger.pools.reserved)}" if ledger.pools.reserved else "shared CPUs"
        reasons = [Reason(code, f"runs on the {where}: {request.why}")]
    return [*reasons, *grant.notes, *request.warnings], aligned


def _rules(grant: Grant, ledger: Ledger) -> list[Rule]:
    return [rule for rule in RULES if rule.applies(grant.request, ledger)]


def _remarks(grant: Grant, ledger: Ledger) -> list[Reason]:
    return [remark for rule in _rules(grant, ledger) for remark in rule.remarks(grant, ledger)]


def _pinned(grant: Grant, ledger: Ledger) -> list[Reason]:
    domains = ledger.domains
    actual, ideal = actual_and_ideal(grant, ledger)
    for rule in _rules(grant, ledger):
        ideal = rule.ideal(grant, ledger, actual, ideal)
    where = ", ".join(domains_of(domains, level, grant.cpus) for level in (Level.L3, Level.NUMA))
    text = (
        f"pinned to {listed('CPU', grant.cpus)}: {counted(actual.cores, 'core')} in {where}; {_memory(grant)}"
    )
    reasons = [Reason(Code.PINNED, text)]
    if idle := grant.held - grant.cpus:
        reasons.append(Reason(Code.DETAIL, f"also holds {listed('CPU', idle)}, idle"))
    if actual > ideal:
        reasons.append(Reason(Code.MISALIGNED, _looser(actual, ideal)))
    return reasons


def _looser(actual: Shape, ideal: Shape) -> str:
    spans = [
        f"{counted(has, noun)} (not {could})"
        for noun, has, could in zip(_SHAPE_NOUNS, actual, ideal, strict=True)
        if has > could
    ]
    return (
        f"misaligned: it spans {', '.join(spans)}, more than on an empty node; restart it when there is room"
    )


def _confined(grant: Grant, ledger: Ledger) -> list[Reason]:
    levels = [level for level in Level if _confined_at(level, grant, ledger)]
    where = ", ".join(domains_of(ledger.domains, level, grant.cpus) for level in levels)
    reasons = [Reason(Code.CONFINED, f"confined to the shared CPUs of {where}; {_memory(grant)}")]
    left = len(grant.cpus & ledger.shared)
    if not left:
        text = f"pinned pods have filled {where}, so it runs on all shared CPUs; give it a CPU request"
        reasons.append(Reason(Code.OVERFLOWED, text))
    elif grant.request.resources.millicpu and ledger.demand_in(grant.cpus) > 1000 * left:
        text = (
            f"{where} has {counted(left, 'shared CPU')} left, too few for the requests in it; restart the pod"
        )
        reasons.append(Reason(Code.NEEDS_RESTART, text))
    return reasons


def _confined_at(level: Level, grant: Grant, ledger: Ledger) -> bool:
    return level in grant.request.confining_levels[0] and len(ledger.domains[level].touching(grant.cpus)) == 1


def _memory(grant: Grant) -> str:
    return f"memory from {listed('node', grant.mems) if grant.mems else 'any node'}"


def better_places(grant: Grant, ledger: Ledger) -> list[str]:
    """For each domain that could have held it whole, why it is not there."""
    if not grant.cpus:
        return []
    request, pool = grant.request, ledger.pools.allocatable | (ledger.pools.isolated & grant.cpus)
    count = request.count if grant.mode is Mode.EXCLUSIVE else 0
    levels = [level for level in Level if not grant.confined or _confined_at(level, grant, ledger)]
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
        self._demand = Demand.of(grant.request, ledger, {})
        self._free = self._demand.free if grant.free_before is None else grant.free_before

    def verdict(self, domain: Domain) -> str:
        free = domain.cpus & self._free
        if len(free) < self._count:
            return f"had {counted(len(free), 'free CPU')} for the {self._count} needed"
        if rule := self._ruled_out_by(domain.cpus):
            return f"ruled out by {rule.setting(self._demand, free)}"
        return self._worse(free)

    def _ruled_out_by(self, domain: CpuSet) -> Rule | None:
        demand, free = self._demand, self._free
        for rule in demand.rules:
            free = rule.narrow(demand, free)
            if len(free & domain) < self._count or (
                demand.aligned_levels and not rule.admits(demand, domain)
            ):
                return rule
        return None

    def _worse(self, free: CpuSet) -> str:
        grant, demand, domains = self._grant, self._demand, self._ledger.domains
        if demand.devices and (not free & demand.devices or len(demand.device_sides) > 1):
            return "not beside its devices" if len(demand.device_sides) == 1 else "not beside all its devices"
        if spread := [rule for rule in demand.rules if rule.key == "spread"]:
            return f"one domain would not do for {spread[0].key}: {grant.request.options['spread']}"
        if not free & domains.numa.around(grant.cpus) and not demand.fits_memory_beside(free):
            return "too little unpromised memory or too few huge pages beside it"
        if any(grant.cpus <= wanted and not free <= wanted for wanted in demand.bounds.wishes):
            return "meets fewer of its preferred terms"
        if grant.request.expected or grant.request.planned == grant.place:
            return (
                f"had {len(free)} free CPUs, but its place was planned with the other pods that were to start"
            )
        if grant.confined:
            return "confined containers gather where their requests fit, and near their pod's others"
        if len(domains.cores.inside(free)) < len(domains.cores.inside(grant.taken)):
            return f"had {len(free)} free CPUs, but too few in whole cores"
        for rule in demand.rules:
            better = [*rule.alternatives(demand, self._free, free)]
            if any(grant.taken <= each and len(free & each) < self._count for each in better):
                return f"had {len(free)} free CPUs, but {rule.passed_over}"
        return f"had {len(free)} free CPUs and was no tighter, so that room was left for later pods"
