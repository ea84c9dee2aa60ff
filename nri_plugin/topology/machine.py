"""A machine as its operating system describes it, oddities included."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.pci import PciDevice


@dataclass(frozen=True)
class Node:
    """A NUMA node. It may have no CPUs, or no memory."""

    id: int
    cpus: CpuSet
    memory_bytes: int | None = None  # huge pages included; None if unknown
    hugepages: Mapping[int, int] = field(default_factory=dict)  # page size in bytes -> pages
    distances: Mapping[int, int] = field(default_factory=dict)  # node id -> distance; may have gaps


@dataclass(frozen=True)
class Machine:
    """One computer's CPUs, caches and memory.

    It has online CPUs only. Cores, L3s and sockets are ordered by their first CPU, nodes by id.
    `l3` and `nodes` may be empty, nodes may overlap or miss CPUs, and no level need nest in another.
    """

    online: CpuSet
    cores: tuple[CpuSet, ...]
    l3: tuple[CpuSet, ...]
    sockets: tuple[CpuSet, ...]
    nodes: tuple[Node, ...]
    kinds: tuple[CpuSet, ...] = ()  # on hybrid processors, the CPUs of each kind of core, fastest first
    isolated: CpuSet = EMPTY
    offline: CpuSet = EMPTY
    # Only the commands read these. To the daemon, a new virtual function is no change of machine.
    pci: tuple[PciDevice, ...] = ()
