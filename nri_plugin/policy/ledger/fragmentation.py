"""How much each L3 cache and NUMA node is worth to the large pods of the future.

A domain is worth more the emptier it is likely to become. Suppose that each tenant is as likely to
leave as to stay, and that worth falls off exponentially with the share in use. Each tenant then scales
the expected worth by a factor of its own, and a newcomer does least harm where that worth is lowest.
With one tenant a domain this is best fit. Beyond that, it sends small pods to domains that many small
pods have spoilt already, and spares those that one departure would empty.
"""

from functools import lru_cache
from math import exp, log

from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains, Partition

_STEEPNESS = 3
_UNIT = 1 << 20  # logarithms are kept as integers, so that a departure exactly undoes an arrival


class LevelWorth:
    """What each domain of one level is worth to later pods, given its tenants."""

    def __init__(self, level: Partition, allocatable: CpuSet, weight: float) -> None:
        self._level, self._weight = level, weight
        self._sizes = tuple([len(domain.cpus) for domain in level])
        # Reserved CPUs are a tenant that never leaves.
        self._logs = [-_UNIT * _STEEPNESS * len(each.cpus - allocatable) // len(each.cpus) for each in level]
        self._worth = [weight * exp(each / _UNIT) for each in self._logs]
        self._unposted: list[tuple[CpuSet, int]] = []

    @property
    def worth(self) -> list[float]:
        """By domain index."""
        if self._unposted:
            self._post()
        return self._worth

    def count(self, held: CpuSet, sign: int) -> None:
        self._unposted.append((held, sign))

    def _post(self) -> None:
        while self._unposted:
            held, sign = self._unposted.pop()
            for domain, part in self._level.split(held.mask):
                index = domain.index
                self._logs[index] += sign * round(_UNIT * log(1 - self.harm(part.bit_count(), index)))
                self._worth[index] = self._weight * exp(self._logs[index] / _UNIT)

    def harm(self, cpus: float, index: int) -> float:
        """The share of a domain's worth that a tenant of this size takes away."""
        return _harm(cpus, self._sizes[index])

    def _harms_of(self, cpus: int) -> list[float]:
        """`harm` for each domain, by index."""
        return _harms(cpus, self._sizes)


def _harm(cpus: float, size: int) -> float:
    return (1 - exp(-_STEEPNESS * cpus / size)) / 2


@lru_cache(maxsize=64)  # few sizes differ
def _harms(cpus: int, sizes: tuple[int, ...]) -> list[float]:
    return [_harm(cpus, size) for size in sizes]


class Fragmentation:
    """What each L3 cache and NUMA node is worth to later pods."""

    def __init__(self, domains: Domains, allocatable: CpuSet) -> None:
        # An L3 that spans several nodes is never what a pod runs short of.
        self.l3 = LevelWorth(domains.l3, allocatable, 1 if len(domains.l3) >= len(domains.numa) else 0)
        self.numa = LevelWorth(domains.numa, allocatable, 3)

    def count(self, held: CpuSet, sign: int) -> None:
        self.l3.count(held, sign)
        self.numa.count(held, sign)
