"""Questions about cores, answered for all of them at once with shifts of a mask."""

from collections import defaultdict
from collections.abc import Iterable

from nri_plugin.topology.cpuset import CpuSet


class Cores:
    """A core is known by its leader, its lowest CPU. Cores may differ in size."""

    def __init__(self, masks: Iterable[int]) -> None:
        # A machine has very few patterns of sibling offsets, such as (0, 1) or (0, 64).
        self._leaders: defaultdict[tuple[int, ...], int] = defaultdict(int)
        for mask in masks:
            first = CpuSet(mask).first
            self._leaders[tuple(CpuSet(mask >> first))] |= 1 << first
        self.width = max(map(len, self._leaders), default=1)
        # On most servers every core has two threads, the same distance apart.
        self._sibling = max(self._leaders)[1] if self.width == 2 and len(self._leaders) == 1 else 0
        self._all_leaders = sum(self._leaders.values())

    def by_threads(self, mask: int) -> list[int]:
        """Return, at index n, the leaders of the cores that have exactly n + 1 of these CPUs."""
        if self._sibling:
            first, second = mask & self._all_leaders, mask >> self._sibling & self._all_leaders
            return [first ^ second, first & second]
        at_least = [0] * (self.width + 1)
        for offsets, leaders in self._leaders.items():
            for offset in offsets:
                present = mask >> offset & leaders
                for n in range(len(offsets) - 1, 0, -1):
                    at_least[n] |= at_least[n - 1] & present
                at_least[0] |= present
        return [at_least[n] ^ at_least[n + 1] for n in range(self.width)]

    def leaders(self, mask: int) -> int:
        """Return the leaders of the cores that have any of these CPUs."""
        if self._sibling:
            return (mask | mask >> self._sibling) & self._all_leaders
        found = 0
        for offsets, leaders in self._leaders.items():
            for offset in offsets:
                found |= mask >> offset & leaders
        return found

    def threads(self, leaders: int) -> int:
        """Return all CPUs of the cores with these leaders."""
        if self._sibling:
            leaders &= self._all_leaders
            return leaders | leaders << self._sibling
        found = 0
        for offsets, known in self._leaders.items():
            for offset in offsets:
                found |= (leaders & known) << offset
        return found

    def count(self, cpus: CpuSet) -> int:
        return self.leaders(cpus.mask).bit_count()

    def around(self, cpus: CpuSet) -> CpuSet:
        """Return these CPUs and their siblings."""
        return CpuSet(self.threads(self.leaders(cpus.mask)))

    def inside(self, cpus: CpuSet) -> CpuSet:
        """Return the whole cores among these CPUs."""
        return cpus - self.around(self.around(cpus) - cpus)
