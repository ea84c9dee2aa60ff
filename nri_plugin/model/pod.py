"""Pods and containers, as much of them as placement needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from nri_plugin.topology.cpuset import EMPTY, CpuSet

DEFAULT_PERIOD = 100_000
MIN_SHARES = 2
MAX_SHARES = 262_144
CAPPED_MILLICPU = MAX_SHARES * 1000 // 1024

NO_QUOTA = -1


class QoS(StrEnum):
    """A pod's quality-of-service class."""

    GUARANTEED = "Guaranteed"
    BURSTABLE = "Burstable"
    BEST_EFFORT = "BestEffort"


@dataclass(frozen=True, slots=True)
class Resources:
    """The CPU and memory that a container or a whole pod asks for. Zero means none."""

    millicpu: int = 0  # the request
    quota: int = 0  # the limit, in microseconds a period; -1 once lifted
    period: int = DEFAULT_PERIOD
    memory: int = 0  # the limit, in bytes
    hugepages: Mapping[int, int] = field(default_factory=dict)  # page size -> limit, both in bytes
    memory_request: int | None = None  # in bytes, if it is not the limit

    @property
    def counted_memory(self) -> int:
        """The bytes that the scheduler set aside for it."""
        return self.memory if self.memory_request is None else self.memory_request

    @property
    def limit_millicpu(self) -> int:
        """Its CPU limit; 0 if it has none."""
        return self.quota * 1000 // (self.period or DEFAULT_PERIOD) if self.quota > 0 else 0

    def same_size(self, other: "Resources") -> bool:
        """Return whether the requests are equal. Capped shares with no quota say nothing about CPUs."""
        unknown_cpus = self.millicpu == CAPPED_MILLICPU <= other.millicpu and self.quota <= 0
        return (self.millicpu == other.millicpu or unknown_cpus) and self.memory == other.memory


def millicpu_from_cgroup(shares: int, quota: int, period: int) -> int:
    """Undo kubelet's conversion of a CPU request. Past the cap on shares, only the quota still tells."""
    if shares <= MIN_SHARES:
        return 0
    millicpu = -(-shares * 1000 // 1024)
    if shares >= MAX_SHARES and quota > 0:
        return max(millicpu, quota * 1000 // (period or DEFAULT_PERIOD))
    return millicpu


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Pod:
    """One sandbox of a pod. `uid` outlives `id` when kubelet recreates the sandbox."""

    id: str
    uid: str
    namespace: str
    name: str
    qos: QoS
    labels: Mapping[str, str] = field(default_factory=dict)
    annotations: Mapping[str, str] = field(default_factory=dict)
    cgroup_parent: str = ""
    runtime_handler: str = ""
    total: Resources = field(default_factory=Resources)  # as at the sandbox's creation
    out_of_reach: str = ""  # why this runtime cannot place the pod's containers at all, if so

    def __hash__(self) -> int:
        return hash(self.id)

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}"


class DeviceNode(NamedTuple):
    """A device file that a container is given."""

    path: str
    type: str  # "c" or "b"
    major: int
    minor: int


@dataclass(frozen=True, slots=True)
class Container:
    """One attempt to run a container, with the settings that the runtime holds for it now."""

    id: str
    pod_id: str
    name: str
    resources: Resources = field(default_factory=Resources)
    cpus: CpuSet = EMPTY  # empty: unset
    mems: CpuSet = EMPTY
    cgroup_path: str = ""
    record: str = ""  # the annotation that we gave it at creation
    devices: tuple[DeviceNode, ...] = ()


@dataclass(frozen=True, slots=True)
class DeviceReport:
    """One container's GPUs, NICs and other devices, by NUMA node."""

    counts: Mapping[int, int] = field(default_factory=dict)  # node id -> how many are on it
    unlocated: tuple[str, ...] = ()  # each names a device whose node cannot be found, and says why

    @property
    def nodes(self) -> CpuSet:
        return CpuSet.of(self.counts) if self.counts else EMPTY


NO_DEVICES = DeviceReport()
# The value of `unlocated` while it is not even known whether the container has any device.
UNLISTED_DEVICES = ("any devices that it has (kubelet has not answered yet)",)
