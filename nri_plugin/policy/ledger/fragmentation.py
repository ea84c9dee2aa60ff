"""The fragmentation cost of a place: what it takes from the large pods of the future.

A domain is worth more the emptier it is likely to become. Suppose that each tenant is as likely to
leave as to stay, and that worth falls off exponentially with the share in use. Each tenant then scales
the expected worth by a factor of its own, and a newcomer costs least where that worth is lowest.

With one tenant a domain this is best fit. Beyond that, it sends small pods to domains that many small
pods have fragmented already, and avoids those that one departure would empty.
"""

from copy import copy
from math import exp, log

from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains, Partition

_STEEPNESS = 3
_UNIT = 1 << 20  # logarithms are kept as integers, so that a departure exactly undoes an arrival


class LevelWorth:
    """What each domain of one level is worth to later pods, given its tenants."""

    def __init__(self, level: Partition, allocatable: CpuSet, weight: float) -> None:
        self._level, self._weight = level, weight
        self._sizes = [len(domain.cpus) for domain in level]
        # Reserved CPUs are a tenant that never leaves.
        self._logs = [-_UNIT * _STEEPNESS * len(each.cpus - allocatable) // len(each.cpus) for each in level]
        self._worth = [weight * exp(each / _UNIT) for each in self._logs]

    def copy(self) -> "LevelWorth":
        twin = copy(self)
        twin._logs, twin._worth = list(self._logs), list(self._worth)
        return twin

    def count(self, held: CpuSet, sign: int) -> None:
        for domain, part in self._level.split(held.mask):
            index = domain.index
            self._logs[index] += sign * round(_UNIT * log(1 - _loss(part.bit_count(), self._sizes[index])))
            self._worth[index] = self._weight * exp(self._logs[index] / _UNIT)

    def costs(self, cpus: float) -> list[float]:
        """Return the worth that a tenant of this size would take from each domain, by index."""
        losses = {size: _loss(cpus, size) for size in set(self._sizes)}
        return [worth * losses[size] for worth, size in zip(self._worth, self._sizes, strict=True)]

    def cost(self, cpus: float, index: int) -> float:
        return self._worth[index] * _loss(cpus, self._sizes[index])


def _loss(cpus: float, size: int) -> float:
    """Return the share of a domain's worth that a tenant takes away."""
    return (1 - exp(-_STEEPNESS * cpus / size)) / 2


class Fragmentation:
    """What each L3 cache and NUMA node is worth to later pods."""

    def __init__(self, domains: Domains, allocatable: CpuSet) -> None:
        # An L3 that spans several nodes is never what a pod runs short of.
        self.l3 = LevelWorth(domains.l3, allocatable, 1 if len(domains.l3) >= len(domains.numa) else 0)
        self.numa = LevelWorth(domains.numa, allocatable, 3)

    def copy(self) -> "Fragmentation":
        twin = copy(self)
        twin.l3, twin.numa = self.l3.copy(), self.numa.copy()
        return twin

    def count(self, held: CpuSet, sign: int) -> None:
        self.l3.count(held, sign)
        self.numa.count(held, sign)
