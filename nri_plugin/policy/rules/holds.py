"""What a pinned container keeps from others by its rules, and what must stay shared regardless."""

from collections.abc import Iterable, Iterator
from typing import Any

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.wording import holders
from nri_plugin.policy.search.tightest import lowest
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains, Level


def held_by(rules: Iterable[Rule[Any]], request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
    return CpuSet.union([taken, *[rule.holds(request, domains, taken) for rule in rules]])


def pinned_grant(rules: Iterable[Rule[Any]], request: Request, ledger: Ledger, cpus: CpuSet) -> Grant:
    """Return the grant of a container that runs on these CPUs, with all that its rules would hold."""
    domains, taken, firm, lent, domain = ledger.domains, cpus, EMPTY, EMPTY, EMPTY
    for rule in rules:
        taken = rule.takes(request, domains, taken)
        if "shares" in rule.hooks:
            domain |= rule.shares(request, domains, cpus)
    for rule in rules:
        if rule.lends(request):
            lent |= rule.holds(request, domains, taken)
        else:
            firm |= rule.holds(request, domains, taken)
    idle_siblings = (
        (lent - firm - taken) & (ledger.pools.allocatable | ledger.pools.isolated) if lent else EMPTY
    )
    return Grant(request, cpus, taken, taken | firm | lent, idle_siblings, domain)


def suitable(context: Context, free: CpuSet) -> CpuSet:
    """Return those of `free` whose whole cores or domains are free too, where its rules need that."""
    for rule in context.rules:
        if "holds" in rule.hooks or "takes" in rule.hooks:
            free = rule.narrow(context, free)
    return free


def usable(context: Context, free: CpuSet, own: CpuSet = EMPTY) -> CpuSet:
    """Return the suitable CPUs that it can take without starving confined containers. It runs on `own`."""
    request, ledger, holders = context.request, context.ledger, context.rules_with(Rule.holds)
    if ledger.confined_load:
        mine = held_by(holders, request, ledger.domains, own & free)
        free -= held_back(ledger, free - mine, len(free) if holders else request.count, mine)
    return suitable(context, free)


def in_free_domains(level: Level, ledger: Ledger, free: CpuSet) -> CpuSet:
    """Return those of `free` whose whole domain is free. Isolated CPUs that run nothing are no obstacle."""
    return free & ledger.domains[level].inside(free | (ledger.pools.isolated - ledger.held))


def held_back(ledger: Ledger, wanted: CpuSet, count: int, gone: CpuSet = EMPTY) -> CpuSet:
    """Return the CPUs of `wanted` that must stay shared if `count` of them go: the least missed."""
    kept, shared = EMPTY, ledger.shared - gone
    homes = [home for home in ledger.confined_load if home.mask & wanted.mask]
    for home in sorted(homes, key=len):
        here, needed = shared & home, ledger.needed_in(home)
        if needed and len(here) - needed < count:
            at_risk = (here & wanted) - kept
            kept |= least_missed(ledger.domains, at_risk, needed - len(here - at_risk))
    return kept


def least_missed(domains: Domains, cpus: CpuSet, count: int) -> CpuSet:
    """Pick from the node and the L3 with the fewest: first lone threads, then whole cores."""
    picked = 0
    for _, node in sorted(domains.numa.split(cpus.mask), key=lambda part: part[1].bit_count()):
        for _, l3 in sorted(domains.l3.split(node), key=lambda part: part[1].bit_count()):
            if picked.bit_count() >= count:
                return CpuSet(picked)
            whole = domains.cores.inside(CpuSet(l3)).mask
            picked |= lowest(l3 ^ whole, count - picked.bit_count())
            while whole and picked.bit_count() < count:
                core = domains.cores.threads(lowest(whole, 1))
                picked |= lowest(core, count - picked.bit_count())
                whole ^= core
    return CpuSet(picked)


def too_few_whole(
    context: Context, free: CpuSet, whole: CpuSet, units: str, size: int, key: str
) -> Iterator[Reason]:
    """Yield why a rule that takes whole units of `size` CPUs finds too few."""
    request, ledger = context.request, context.ledger
    wants, rounded = f"it needs {counted(request.count, 'exclusive CPU')}", -(-request.count // size) * size
    if len(whole) < request.count:
        text = f"{wants} in {units}, but only {len(whole)} of the {len(free)} free CPUs qualify"
        text += holders(ledger, ledger.domains.cores.around(free) - free, request.pod)
    elif request.count <= context.spare < rounded:
        text = f"{wants} ({rounded} with idle siblings), but only {context.spare} can leave the shared pool"
    else:
        return
    yield Reason(Code.NO_CPUS, f"{text}; ask for fewer, or change {key}{OURS}")
