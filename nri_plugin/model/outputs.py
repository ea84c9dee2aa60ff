"""What the engine hands to its edges."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from nri_plugin.model.cgroup_names import Hierarchy
from nri_plugin.model.pod import Container, Pod
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.topology.cpuset import EMPTY, CpuSet

INTERRUPTS, BALANCING, C_STATES = QUIET_KINDS = ("interrupts", "balancing", "c-states")
HOUSEKEEPING = "housekeeping"  # qualifies INTERRUPTS: the container's first core keeps its own


@dataclass(frozen=True, slots=True)
class Update:
    """Settings for one container. What is empty or None stays as it is."""

    container_id: str
    cpus: CpuSet = EMPTY
    mems: CpuSet = EMPTY
    quota: int | None = None
    cgroup_path: str = ""  # at creation only
    record: str = ""  # at creation only: the value for the annotation `record.RECORD_KEY`
    env: Mapping[str, str] = field(default_factory=dict, hash=False)  # at creation only

    @property
    def sets_resources(self) -> bool:
        return bool(self.cpus.mask or self.mems.mask or self.quota is not None)

    def applied_to(self, old: Container) -> Container:
        return replace(
            old,
            resources=old.resources if self.quota is None else replace(old.resources, quota=self.quota),
            cpus=self.cpus or old.cpus,
            mems=self.mems or old.mems,
            record=self.record or old.record,
        )

    def then(self, newer: "Update") -> "Update":
        """Return this update and a later one, as one."""
        quota = self.quota if newer.quota is None else newer.quota
        return replace(self, cpus=newer.cpus or self.cpus, mems=newer.mems or self.mems, quota=quota)


@dataclass(frozen=True)
class DesiredPlatform:
    """The cgroup that platform containers run in."""

    cgroup: str  # a path, such as /platform.slice
    weight: int | None  # None: equal to kubepods'


@dataclass(frozen=True)
class QuietCpus:
    """A pinned container's CPUs, and what the kernel is to keep off them."""

    container_id: str
    pod_cgroup: str  # a path
    cgroups_path: str  # the container's own, as the runtime spells it
    cpus: CpuSet
    kinds: frozenset[str]
    idle_siblings: CpuSet = EMPTY  # other threads of its cores that it holds
    housekeeping: CpuSet = EMPTY  # the core on which interrupts may stay
    mixed: bool = False  # it runs on shared CPUs too, which a partition would take from it


@dataclass(frozen=True)
class DesiredHost:
    """What the host's cgroups should be. Whatever we set earlier and is not named here is put back."""

    hierarchy: Hierarchy | None = None  # None until a pod has shown us kubelet's tree
    fence: CpuSet | None = None  # for the two QoS parents
    shared: CpuSet = EMPTY  # for `sandboxed_pods`
    sandboxed_pods: Set[str] = frozenset()  # cgroups of Guaranteed Kata and gVisor pods
    services: CpuSet | None = None  # for system.slice and user.slice
    platform: DesiredPlatform | None = None
    unthrottled_pods: Set[str] = frozenset()  # pod cgroups that are to have no CFS quota
    quiet: tuple[QuietCpus, ...] = ()
    no_pods: bool = False  # the runtime has listed its pods, and none shows kubelet's tree
    pod_homes: Mapping[str, CpuSet] = field(default_factory=dict)  # locality's cpusets, by pod cgroup


class LastPlace(NamedTuple):
    """Where a stopped container was."""

    place: CpuSet = EMPTY  # the CPUs that it took, or the domain that it was confined to
    held: CpuSet = EMPTY  # what it kept from others
    millicpu: int = 0  # its request
    memory: int = 0  # the bytes that it was promised beside that place

    @classmethod
    def parse(cls, place: str, held: str, millicpu: int, memory: int) -> "LastPlace":
        return cls(CpuSet.parse(place), CpuSet.parse(held), millicpu, memory)

    def spelled(self) -> tuple[str, str, int, int]:
        """Return it as it is stored, and as `parse` takes it."""
        return str(self.place), str(self.held), self.millicpu, self.memory


class Class(StrEnum):
    """The kind of CPUs that a container has."""

    EXCLUSIVE = "exclusive"
    MIXED = "mixed"  # exclusive CPUs, and shared ones too
    SHARED = "shared"
    PLATFORM = "platform"
    UNTOUCHED = "untouched"
    REFUSED = "refused"
    PENDING = "pending"  # its pod has yet to be scheduled; never said by a node

    @property
    def pinned(self) -> bool:
        """Whether it has exclusive CPUs."""
        return self is Class.EXCLUSIVE or self is Class.MIXED


class Trigger(StrEnum):
    """What led to a decision."""

    CREATED = "created"
    RESIZED = "resized"
    ADOPTED = "adopted"  # found running, and not yet where it belongs
    RESTORED = "restored"  # found running where an earlier run of the plugin left it: nothing to report
    CHANGED = "changed"  # by other pods, the config or the machine


@dataclass(frozen=True, slots=True)
class Decision:
    """Where one container is, and why."""

    pod: Pod
    container: str
    container_id: str
    class_: Class
    trigger: Trigger
    reasons: tuple[Reason, ...]
    cpus: CpuSet = EMPTY  # where it runs; empty if it was refused
    mems: CpuSet = EMPTY
    held: CpuSet = EMPTY  # kept from everyone else: an exclusive container's CPUs and its idle siblings
    confined: bool = False
    aligned: bool | None = None  # as tight as on an empty machine; None unless pinned
    refused_resize: frozenset[Code] = frozenset()  # why, if this reports a resize that was refused
    last_place: LastPlace | None = None  # what it would return to, if it is pinned or confined
    memory_bound: bool = False  # whether it can use no other nodes than `mems`
    shared_cpus: CpuSet = EMPTY  # those of a mixed container's `cpus` that others run on too

    @property
    def warned(self) -> bool:
        return any(reason.warning for reason in self.reasons)


class Topic(StrEnum):
    """What a notice is about."""

    PLACEMENT = "placement"  # enabled or disabled
    FENCE = "fence"  # holding or degraded
    CONFIG = "config"  # accepted or rejected
    TOPOLOGY = "topology"  # changed
    RUNTIME = "runtime"  # connected and synchronized, or not
    KUBELET = "kubelet"  # its settings can be read, or not
    PODS = "pods"  # their specs are being watched, or not
    UPDATES = "updates"  # there is a way to deliver them, or not
    HOST = "host"  # what we set there is in force, or not
    LOCALITY = "locality"  # once enabled, it works, or not


@dataclass(frozen=True)
class Notice:
    """The present state of something that concerns the whole node."""

    topic: Topic
    ok: bool
    text: str


@dataclass(frozen=True)
class DomainRoom:
    """How much more one domain can take."""

    level: str  # l3, numa or socket
    id: int
    cpus: CpuSet
    allocatable: int  # CPUs that could be exclusive on an empty node
    free: int  # CPUs that could be made exclusive now
    largest_aligned: int  # the most CPUs that one container could get here and be aligned


@dataclass(frozen=True)
class MemoryRoom:
    """Bytes of one kind of memory on one NUMA node."""

    node: int
    page_size: int  # 0 for ordinary memory
    capacity: int
    allocatable: int
    free: int


class Fit(NamedTuple):
    """What one more pinned container could get, counting CPUs alone."""

    free_l3_caches: int = 0  # that could each be given out whole
    largest_in_l3: int = 0  # CPUs
    largest_in_numa: int = 0
