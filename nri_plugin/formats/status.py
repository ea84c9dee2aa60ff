"""A node's state as plain data: what the admin socket sends, `-o json` prints and pictures show."""

from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
from msgspec import Struct, field

from nri_plugin.model.outputs import Class, Decision
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine

if TYPE_CHECKING:
    pass


T = TypeVar("T")


class ContainerView(Struct, frozen=True):
    """Where one container runs, and why."""

    namespace: str
    pod: str
    container: str
    class_: Class = field(name="class")
    cpus: CpuSet = EMPTY
    mems: CpuSet = EMPTY
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # those of the reasons that need attention
    id: str = ""
    held: CpuSet = EMPTY
    confined: bool = False
    aligned: bool | None = None
    finished: bool = False  # in a plan, an init container that has given its CPUs back
    memory_bound: bool = field(default=False, name="memoryBound")
    # The share of its memory that is on its CPUs' nodes. Only the node itself can measure it.
    local_memory: float | None = field(default=None, name="localMemory")
    shared_cpus: CpuSet = field(default=EMPTY, name="sharedCpus")  # of a mixed container's `cpus`

    @classmethod
    def of(cls, decision: Decision) -> "ContainerView":
        return cls(
            decision.pod.namespace,
            decision.pod.name,
            decision.container,
            decision.class_,
            decision.cpus,
            decision.mems,
            tuple(reason.text for reason in decision.reasons),
            tuple(reason.text for reason in decision.reasons if reason.warning),
            decision.container_id,
            decision.held,
            decision.confined,
            decision.aligned,
            memory_bound=decision.memory_bound,
            shared_cpus=decision.shared_cpus,
        )

    def measured(self, local_shares: Mapping[str, float]) -> "ContainerView":
        """Return this with its share of local memory, if that is among `local_shares` by id."""
        if (share := local_shares.get(self.id)) is None:
            return self
        reasons = (*self.reasons, f"{share:.0%} of its memory is local to its CPUs")
        return msgspec.structs.replace(self, reasons=reasons, local_memory=share)

    @property
    def exclusive_cpus(self) -> CpuSet:
        return self.cpus - self.shared_cpus if self.class_.pinned else EMPTY

    @property
    def name(self) -> str:
        return f"{self.namespace}/{self.pod}/{self.container}"


class CacheView(Struct, frozen=True):
    """One L3 cache, or its part in one NUMA node, and the ordinary pods that live there."""

    l3: int
    numa: int
    cpus: CpuSet  # its shared ones
    load: float  # how many of those are busy
    pods: tuple[str, ...]  # the busiest first


class LocalityView(Struct, frozen=True, rename="camel"):
    """Where locality keeps the ordinary pods."""

    trouble: str  # why it is off or does not work, if so
    caches: tuple[CacheView, ...] = ()
    wide: tuple[str, ...] = ()  # the pods that have the whole shared pool for now
    held_out: tuple[str, ...] = ()


class Snapshot(Struct, frozen=True):
    """A node and its containers at one moment."""

    machine: Machine
    containers: tuple[ContainerView, ...] = ()
    reserved: CpuSet = EMPTY
    shared: CpuSet = EMPTY
    dry_run: bool = False
    warnings: tuple[str, ...] = ()
    locality: LocalityView | None = None  # only the node itself has this, and only while it is enabled


class Explanation(Struct, frozen=True):
    """A container's placement, and why it is not elsewhere."""

    placement: ContainerView
    passed_over: tuple[str, ...]  # why each better place lost


def snapshot_document(node: Snapshot) -> dict[str, Any]:
    """Return what `plan` and `status` print as JSON. The machine is left to `topology`."""
    fields = msgspec.structs.asdict(node).items()
    return {key: value for key, value in fields if key != "machine" and value is not None}


def encode(value: object) -> bytes:
    """Return JSON on one line, with CPU sets as cpulists."""
    return msgspec.json.encode(value, enc_hook=str)


def decode(data: bytes, into: type[T]) -> T:
    """Decode the daemon's answer. Raises msgspec.DecodeError."""
    return msgspec.json.decode(data, type=into, dec_hook=lambda _, text: CpuSet.parse(str(text)))


LocalShares = Callable[[], Awaitable[Mapping[str, float]]]  # measures `local_memory`, by container id
