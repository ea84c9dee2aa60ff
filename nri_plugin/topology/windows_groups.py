"""Windows names a CPU by a processor group and a bit. Like kubelet, we number it `group * 64 + bit`."""

import struct
from collections.abc import Iterable

from nri_plugin.topology.cpuset import MAX_ID, CpuSet

GROUP_SIZE = 64

# Win32's GROUP_AFFINITY, as a 64-bit process sees it: the mask, the group and three reserved words.
GROUP_AFFINITY = struct.Struct("<QH6x")


def to_masks(cpus: CpuSet) -> list[tuple[int, int]]:
    """Return a (mask, group) pair for each group that has any of these CPUs.

    Windows rejects an empty mask.
    """
    groups = range(cpus.mask.bit_length() // GROUP_SIZE + 1)
    masks = ((cpus.mask >> group * GROUP_SIZE) % (1 << GROUP_SIZE) for group in groups)
    return [(mask, group) for group, mask in enumerate(masks) if mask]


def from_masks(masks: Iterable[tuple[int, int]]) -> CpuSet:
    """Return the CPUs of (mask, group) pairs. Raises ValueError."""
    cpus = 0
    for mask, group in masks:
        if group * GROUP_SIZE > MAX_ID:
            raise ValueError(f"processor group {group} is past the highest, {MAX_ID // GROUP_SIZE}")
        cpus |= mask << group * GROUP_SIZE
    return CpuSet(cpus)
