"""What a running container's own settings say about the grant that it has."""

from dataclasses import replace

from nri_plugin.model.pod import CAPPED_MILLICPU
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Isolation, Request
from nri_plugin.policy.rules import rules_of
from nri_plugin.policy.rules.holds import pinned_grant
from nri_plugin.policy.rules.memory import LocalMemory
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed


def recognise(
    request: Request, ledger: Ledger, cpus: CpuSet, recorded_count: int, in_use: CpuSet
) -> Grant | None:
    """Return the exclusive grant that a cpuset amounts to, if any.

    Its idle siblings are never among `in_use`.
    """
    if request.resources.millicpu == CAPPED_MILLICPU and request.resources.quota <= 0:
        # With its shares at their cap and its quota lifted, only the cpuset still shows its size.
        for count in sorted({len(cpus), recorded_count}, reverse=True):
            larger = replace(request, resources=replace(request.resources, millicpu=1000 * count))
            if count > request.count and (grant := _as_grant(larger, ledger, cpus, in_use)):
                return grant
    return _as_grant(request, ledger, cpus, in_use)


def _as_grant(request: Request, ledger: Ledger, cpus: CpuSet, in_use: CpuSet) -> Grant | None:
    if not 0 < len(cpus) <= request.count:
        return None
    pools, grant = ledger.pools, pinned_grant(rules_of(request, ledger), request, ledger, cpus)
    preferred = request.isolation is Isolation.PREFERRED and cpus & pools.isolated
    pool = pools.isolated if preferred or request.isolation is Isolation.REQUIRED else pools.allocatable
    if len(grant.taken) != request.count or not grant.taken <= pool - ledger.held:
        return None
    grant.held = grant.taken | (grant.held & (pools.allocatable | pools.isolated)) - ledger.held - in_use
    return None if ledger.shared <= grant.held else grant


def sole_domain(request: Request, ledger: Ledger, cpus: CpuSet) -> CpuSet:
    """Return the domain, at the levels that a shared container cares about, that has all of `cpus`.

    Else nothing.
    """
    cpus &= ledger.domains.machine.online
    homes = (ledger.domains.cells(levels).of(cpus.first).cpus for levels in request.confining_levels if cpus)
    return next((home for home in homes if cpus <= home), EMPTY)


def meets_requirements(grant: Grant, ledger: Ledger) -> bool:
    """Return whether its rules allow it to stay where it is."""
    return all(rule.is_met(grant, ledger) for rule in rules_of(grant.request, ledger))


def keep_memory(grant: Grant, actual: CpuSet, chosen: CpuSet, ledger: Ledger) -> tuple[Reason, ...]:
    """Give `grant` the memory nodes that it had, if they still suit it, or else those of its CPUs.

    `actual` is its container's `cpuset.mems`, and `chosen` is what we know of our earlier choice.
    """
    domains, request = ledger.domains, grant.request
    grant.mems, grant.memory_bound = EMPTY, bool(LocalMemory.of(request))
    if not request.local_memory:
        return ()
    local = CpuSet.union(domains.mems_of[node.index] for node in domains.numa.touching(grant.cpus))
    unbound = domains.memory_nodes <= actual and chosen != actual
    if actual and local <= actual and not unbound:
        grant.mems = actual
        return ()
    least = ledger.memory.mems(grant.cpus, ledger.memory.need_when_empty(request.resources))
    suits = local <= chosen <= domains.memory_nodes and len(chosen) >= len(least)
    grant.mems = chosen if suits else least
    return never_narrow(grant, actual, ledger)


def never_narrow(grant: Grant, actual: CpuSet, ledger: Ledger) -> tuple[Reason, ...]:
    """Keep a running container's `cpuset.mems` as wide as it is: the kernel would migrate its pages."""
    wanted, everywhere = grant.mems, ledger.domains.memory_nodes
    stays_on = (actual & everywhere) | wanted if actual else everywhere
    if not grant.memory_bound or stays_on == wanted:
        return ()
    grant.mems, grant.memory_bound = stays_on if actual else wanted, bool(actual)
    text = (
        f"its memory stays on {listed('node', stays_on)}, since a running container's is "
        f"never narrowed; restart it to use only {listed('node', wanted)}"
    )
    return (Reason(Code.NEEDS_RESTART, text),)
