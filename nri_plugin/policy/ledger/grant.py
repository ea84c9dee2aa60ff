"""What one container was given."""

from dataclasses import dataclass

from nri_plugin.model.outputs import LastPlace
from nri_plugin.model.reasons import Reason
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_ON_THE_POOL = Mode.SHARED, Mode.EXCLUSIVE  # the latter, if it got no CPUs of its own


@dataclass(slots=True, eq=False)
class Grant:
    """What one container was given: exclusive CPUs, the shared CPUs of a domain, or both.

    With neither it has the whole shared pool, unless its request is for the reserved CPUs or for none.
    """

    request: Request
    exclusive: CpuSet = EMPTY  # it alone runs on these
    taken: CpuSet = EMPTY  # those, and the threads that it leaves unused: as many CPUs as it asked for
    held: CpuSet = EMPTY  # `taken`, and any that stay idle for its sake
    idle_siblings: CpuSet = EMPTY  # CPUs that it holds only while no other pod needs them
    domain: CpuSet = EMPTY  # it runs on whichever of these are in the shared pool
    mems: CpuSet = EMPTY  # the nodes on which its memory is counted; empty for none in particular
    notes: tuple[Reason, ...] = ()
    free_before: CpuSet | None = None  # what it had to choose from, if the choice was made in this run
    foreseen: bool = False  # its place was chosen together with those of pending containers
    memory_bound: bool = False  # whether its `cpuset.mems` is narrowed to `mems`

    @property
    def cpus(self) -> CpuSet:
        """Where it counts as being, for terms and for memory. Empty if it has no place of its own."""
        return self.exclusive if self.exclusive.mask else self.domain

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
        return bool(self.domain.mask) and not self.exclusive.mask

    @property
    def mixed(self) -> bool:
        return bool(self.domain.mask and self.exclusive.mask)

    @property
    def only_shared(self) -> bool:
        """Whether all of its CPUs are the shared pool's."""
        return not self.exclusive.mask and self.request.mode in _ON_THE_POOL
