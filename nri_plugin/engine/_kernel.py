"""The port through which we check our own work against the kernel. The default sees nothing."""

from dataclasses import dataclass

from nri_plugin.topology.cpuset import EMPTY, CpuSet


class KernelError(Exception):
    """A cgroup that should be there cannot be read or set. The message says why."""


@dataclass(frozen=True, slots=True)
class KernelView:
    """One container's settings in the kernel. What is empty or zero was not seen."""

    cpus: CpuSet = EMPTY  # where it may run
    own_cpus: CpuSet = EMPTY  # what its cgroup asks for, before its parents narrow that
    mems: CpuSet = EMPTY
    quota: int = 0  # NO_QUOTA if it has none
    period: int = 0
    scope_quota: int = 0  # under crun, which runs it a level below its systemd scope
    memory: int = 0
    own_mems: CpuSet = EMPTY


class Kernel:
    """Reads containers' cgroups. Every method may raise KernelError."""

    def look(self, cgroups_path: str) -> KernelView:
        """`cgroups_path` is as the runtime spells it."""
        return KernelView()

    async def lift_scope_quota(self, cgroups_path: str) -> None:
        """crun lifts a quota in the container's cgroup, and leaves one on the scope above it."""
