"""Shares a container's CPUs among several domains."""

from collections.abc import Mapping

from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.smt import splits_cores
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains


def deal(
    count: int, weights: Mapping[CpuSet, int], free: CpuSet, domains: Domains, request: Request
) -> list[tuple[CpuSet, int]] | None:
    """Return each part's free CPUs and its share of `count`, by weight as far as room allows.

    None if too few.

    Shares are whole cores, unless that would leave a part with none and the container may split cores.
    """
    width = domains.cores.width
    unit = 1 if splits_cores(request) and count <= width * (len(weights) - 1) else width
    room = {part: len(part & free) for part in weights}
    dealt = dict.fromkeys(weights, 0)
    while left := count - sum(dealt.values()):
        size = min(unit, left)
        if not (open_ := [part for part in weights if room[part] - dealt[part] >= size]):
            if size == 1:
                return None
            unit = 1
            continue
        # First one each, and then Sainte-Laguë's method.
        part = min(open_, key=lambda part: (dealt[part] > 0, (dealt[part] + size / 2) / weights[part]))
        dealt[part] += size
    return [(part & free, share) for part, share in dealt.items() if share]
