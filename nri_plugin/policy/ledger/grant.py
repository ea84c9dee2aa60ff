"""What one container was given."""

from dataclasses import dataclass

from nri_plugin.model.outputs import LastPlace
from nri_plugin.model.reasons import Reason
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.topology.cpuset import EMPTY, CpuSet


@dataclass(slots=True, eq=False)
class Grant:
    """What one container was given."""

    request: Request
    mode: Mode
    cpus: CpuSet = EMPTY  # exclusive: where it runs. Confined: its whole domain. Else empty
    taken: CpuSet = EMPTY  # exclusive: exactly as many CPUs as it asked for
    held: CpuSet = EMPTY  # exclusive: `taken`, and any that stay idle for its sake
    idle_siblings: CpuSet = EMPTY  # exclusive: CPUs that it holds only while no other pod needs them
    mems: CpuSet = EMPTY  # the nodes on which its memory is counted; empty for none in particular
    notes: tuple[Reason, ...] = ()
    free_before: CpuSet | None = None  # what it had to choose from, if the choice was made in this run
    foreseen: bool = False  # its place was chosen together with those of pending containers
    memory_bound: bool = False  # whether its `cpuset.mems` is narrowed to `mems`

    @property
    def place(self) -> CpuSet:
        return self.taken or self.cpus

    @property
    def last_place(self) -> LastPlace:
        """What it will want back if it stops."""
        size = self.request.resources
        return LastPlace(self.place, self.held, size.millicpu, size.counted_memory if self.mems else 0)

    @property
    def confined(self) -> bool:
        return self.mode is Mode.SHARED and bool(self.cpus)
