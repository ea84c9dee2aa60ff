"""What `status` and `explain` say of locality."""

from msgspec.structs import replace

from nri_plugin.formats.status import CacheView, ContainerView, LocalityView
from nri_plugin.host.controllers.pod_homes import PodHomesController
from nri_plugin.locality.caches import Caches
from nri_plugin.locality.pods import Members
from nri_plugin.locality.policy import Cause, Tenant
from nri_plugin.locality.residents import Resident, Residents
from nri_plugin.model.outputs import Class
from nri_plugin.policy.rules.wording import domains_of
from nri_plugin.topology.domains import Level

_CAUSES = {
    Cause.STARTED: "it has only just started, and may be sizing its thread pools",
    Cause.UNMEASURED: "its CPU counters, or the node's, could not be read",
    Cause.WAITED: "it had to wait for CPU",
    Cause.GREW: "its use grew",
    Cause.CROWDED: "its caches were crowded while others were not",
    Cause.DISPLACED: "its former caches no longer had enough shared CPUs that it may use",
    Cause.NO_ROOM: "no fewer caches have room for it",
    Cause.NARROWED: "these are the fewest that had room for it",
}


def overview(residents: Residents, trouble: str) -> LocalityView:
    caches, names = residents.policy.caches, {uid: str(each.pod) for uid, each in residents.by_uid.items()}
    tenants = sorted(residents.policy.tenants.items(), key=lambda pair: (-pair[1].mean, names[pair[0]]))
    pods: list[list[str]] = [[] for _ in caches.cpus]
    for uid, tenant in tenants:
        for index in tenant.home:
            pods[index].append(names[uid])
    views = tuple(
        CacheView(
            *cache_ids(caches, index),
            cpus & caches.pool,
            round(load_of(caches, index), 2),
            tuple(pods[index]),
        )
        for index, cpus in enumerate(caches.cpus)
    )
    wide = tuple(names[uid] for uid, tenant in tenants if not tenant.home)
    held_out = sorted(names[uid] for uid in names.keys() - residents.policy.tenants.keys())
    return LocalityView(trouble, views, wide, tuple(held_out))


def cache_ids(caches: Caches, index: int) -> tuple[int, int]:
    """Return the ids of a cache's L3 and of its NUMA node."""
    first = caches.cpus[index].first
    return caches.domains.l3.of(first).id, caches.domains.numa.of(first).id


def load_of(caches: Caches, index: int) -> float:
    """Return a cache's busy shared CPUs."""
    return min(max(caches.measured[index], 0.0), caches.size[index])


def describe(
    view: ContainerView,
    members: Members,
    residents: Residents,
    controller: PodHomesController | None,
    off: str,
) -> ContainerView:
    """Return a container with the CPUs that it is left, and why. A dry run has no controller."""
    if view.class_ is not Class.SHARED or view.confined:
        return view
    uid, cpus, warnings = members[0][1].pod.uid, view.cpus, view.warnings
    resident, tenant = residents.by_uid.get(uid), residents.policy.tenants.get(uid)
    if off:
        texts = [f"locality is off: {off}"]
    elif not resident:
        texts = [f"locality leaves it alone: {residents.why_left_alone(members) or 'it is not followed yet'}"]
    elif not tenant:
        texts = ["locality leaves it alone: its pod is held out, for comparison"]
    else:
        texts = _width(tenant, resident, residents.policy.caches)
        home = residents.policy.caches.cpus_of(tenant.home)
        cpus = cpus & (controller.in_force.get(resident.cgroup, cpus) if controller else home) or cpus
        if controller and (failure := controller.failures.get(resident.cgroup)):
            texts.append(f"its pod's cpuset cannot be set: {failure}")
            warnings += (texts[-1],)
    return replace(view, cpus=cpus, reasons=(*view.reasons, *texts), warnings=warnings)


def _width(tenant: Tenant, resident: Resident, caches: Caches) -> list[str]:
    needs, cause = tenant.needs, _CAUSES[tenant.cause]
    if tenant.home:
        cpus = caches.cpus_of(tenant.home)
        levels = [Level.L3, Level.NUMA] if len(caches.domains.l3) == len(caches.cpus) else [Level.NUMA]
        where = " in ".join(domains_of(caches.domains, level, cpus) for level in levels)
        texts = [
            f"locality keeps its pod on {where}, with {caches.size_of(tenant.home)} shared CPUs: {cause}"
        ]
    else:
        texts = [f"locality gives its pod the whole shared pool: {cause}"]
    if resident.reach.reasons:
        texts.append(f"its pod's caches must lie {', and '.join(resident.reach.reasons)}")
    limit = f"is limited to {needs.least:g}" if needs.limited else "has no limit"
    waits = "" if tenant.waiting is None else f", and waits {tenant.waiting:.0%} of the time"
    texts.append(
        f"its pod requests {needs.request:g} CPU and {limit}; it uses {tenant.use:.2f}, "
        f"has lately used up to {tenant.peak:.2f}{waits}"
    )
    return texts
