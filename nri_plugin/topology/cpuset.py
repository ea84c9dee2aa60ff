"""Sets of CPUs or NUMA nodes, as bit masks."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

# Well above any kernel's NR_CPUS, and low enough that a typo cannot allocate gigabytes.
MAX_ID = 65_535

_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?")
_MAX_LIST = 80


class CpuSet:
    """An immutable set of small integers. `str()` gives a Linux cpulist, such as `0-3,8`."""

    __slots__ = ("mask",)

    def __init__(self, mask: int = 0) -> None:
        self.mask = mask

    @classmethod
    def of(cls, ids: Iterable[int]) -> CpuSet:
        mask = 0
        for id_ in ids:
            mask |= 1 << id_
        return cls(mask)

    @classmethod
    def union(cls, sets: Iterable[CpuSet]) -> CpuSet:
        mask = 0
        for each in sets:
            mask |= each.mask
        return cls(mask)

    @classmethod
    def parse(cls, text: str) -> CpuSet:
        """Read a Linux cpulist. Raises ValueError."""
        mask = 0
        for part in text.split(","):
            if not part.strip():
                continue
            match = _RANGE.fullmatch(part)
            if not match:
                raise ValueError(f"{part.strip()[:40]!r} is not a number or a range such as 0-3")
            first, last = int(match[1]), int(match[2] or match[1])
            if first > last:
                raise ValueError(f"the range {first}-{last} runs backwards")
            if last > MAX_ID:
                raise ValueError(f"{last} is past the highest id, {MAX_ID}")
            mask |= (2 << last) - (1 << first)
        return cls(mask)

    @property
    def first(self) -> int:
        """The lowest member, or -1 if there is none."""
        return (self.mask & -self.mask).bit_length() - 1

    def __and__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask & other.mask)

    def __or__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask | other.mask)

    def __sub__(self, other: CpuSet) -> CpuSet:
        return CpuSet(self.mask & ~other.mask)

    def __le__(self, other: CpuSet) -> bool:
        return self.mask & other.mask == self.mask

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CpuSet) and self.mask == other.mask

    def __hash__(self) -> int:
        # An int's own hash repeats every 61 bits, so CPUs 61 apart would collide without the length.
        return hash((self.mask, self.mask.bit_length()))

    def __bool__(self) -> bool:
        return self.mask != 0

    def __len__(self) -> int:
        return self.mask.bit_count()

    def __contains__(self, id_: int) -> bool:
        return bool(self.mask >> id_ & 1)

    def __iter__(self) -> Iterator[int]:
        rest = self.mask
        while rest:
            lowest = rest & -rest
            yield lowest.bit_length() - 1
            rest ^= lowest

    def __str__(self) -> str:
        return _cpulist(self.mask)

    def __repr__(self) -> str:
        return f"CpuSet({str(self)!r})"


EMPTY = CpuSet()


@lru_cache(maxsize=32)  # one reply spells a set several times, and one message the shared pool hundreds
def _cpulist(mask: int) -> str:
    # A run starts or ends at each bit where the mask differs from itself, shifted by one.
    edges, runs = mask ^ mask << 1, []
    while edges:
        last = edges.bit_length() - 2
        edges ^= 2 << last
        first = edges.bit_length() - 1
        edges ^= 1 << first
        runs.append(f"{first}-{last}" if first < last else str(first))
    runs.reverse()
    return ",".join(runs)


def listed(noun: str, ids: CpuSet) -> str:
    """Return words such as `CPU 3` or `NUMA nodes 0-1`, cut short if the list is very ragged."""
    text = str(ids)
    if len(text) > _MAX_LIST:
        text = f"{text[: text.rindex(',', 0, _MAX_LIST)]},... ({len(ids)} in all)"
    return f"{noun}{'' if len(ids) == 1 else 's'} {text}"
