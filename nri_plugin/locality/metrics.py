"""Locality's Prometheus metrics."""

from collections import Counter

from nri_plugin.locality.policy import Cause
from nri_plugin.locality.residents import Residents
from nri_plugin.locality.wording import cache_ids, load_of
from nri_plugin.report.exposition import Family, Labels, single

_CACHE = ("l3", "numa")
_WORKLOAD = ("namespace", "workload", "group")


def families(residents: Residents, moves: Counter[Cause]) -> list[Family]:
    caches, tenants = residents.policy.caches, residents.policy.tenants.values()
    ids: dict[int, Labels] = {index: tuple(map(str, cache_ids(caches, index))) for index in caches.open}
    homes = Counter(index for tenant in tenants for index in tenant.home)
    narrow, use = sum(bool(tenant.home) for tenant in tenants), sum(tenant.mean for tenant in tenants)
    width = sum(tenant.mean * len(tenant.home or caches.open) for tenant in tenants) / use if use else 0
    totals: list[tuple[Labels, float, float, float]] = [
        (key, each.ran, each.used, each.waited) for key, each in residents.totals.items()
    ]
    return [
        Family(
            "locality_pods",
            "Ordinary pods, by whether they have a few caches, have the whole pool, or are held out.",
            ("state",),
            {
                ("narrow",): narrow,
                ("wide",): len(tenants) - narrow,
                ("held-out",): len(residents.by_uid) - len(tenants),
            },
        ),
        single("locality_caches_per_pod", "Caches that a placed pod may run on, averaged by CPU use.", width),
        Family(
            "locality_cache_busy_ratio",
            "The share of a cache's shared CPUs that is busy.",
            _CACHE,
            {key: load_of(caches, index) / caches.size[index] for index, key in ids.items()},
        ),
        Family(
            "locality_cache_pods",
            "Pods that have this cache among their few.",
            _CACHE,
            {key: homes[index] for index, key in ids.items()},
        ),
        Family(
            "locality_moves_total",
            "Changes of a pod's caches.",
            ("reason",),
            {(cause.value,): moves[cause] for cause in Cause if cause is not Cause.NO_ROOM},
        ),
        Family(
            "locality_pod_seconds_total",
            "Time for which a workload's pods were measured.",
            _WORKLOAD,
            {key: ran for key, ran, _, _ in totals},
        ),
        Family(
            "locality_cpu_seconds_total",
            "CPU time that they used.",
            _WORKLOAD,
            {key: used for key, _, used, _ in totals},
        ),
        Family(
            "locality_wait_seconds_total",
            "Time for which they waited for CPU, not counting their own throttling. It needs PSI.",
            _WORKLOAD,
            {key: waited for key, _, _, waited in totals},
        ),
    ]
