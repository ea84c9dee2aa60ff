"""What is known of where a container's devices are."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nri_plugin.topology.cpuset import EMPTY, CpuSet


@dataclass(frozen=True, slots=True)
class DeviceReport:
    """One container's GPUs, NICs and other devices, by NUMA node."""

    counts: Mapping[int, int] = field(default_factory=dict)  # node id -> how many are on it
    unlocated: tuple[str, ...] = ()  # each names a device whose node cannot be found, and says why

    @property
    def nodes(self) -> CpuSet:
        return CpuSet.of(self.counts) if self.counts else EMPTY
