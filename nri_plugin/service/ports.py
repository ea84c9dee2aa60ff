"""What the service needs of the world: the host, the kernel, devices, and listeners."""

from collections.abc import Callable
from dataclasses import dataclass

from nri_plugin.model.outputs import Decision, DesiredHost, Notice
from nri_plugin.model.pod import Pod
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

    def other_cpus(self, expected: CpuSet, tolerated: CpuSet) -> str:
        """Describe where it runs, if that is not on the expected CPUs, give or take the tolerated ones."""
        if not self.cpus or self.cpus - (tolerated - expected) == expected:
            return ""
        narrowed = self.own_cpus == expected
        why = ": the cpuset of a parent cgroup leaves some out" if narrowed else ""
        return f"the kernel runs it on CPUs {self.cpus}, not {expected}{why}"


class Kernel:
    """Reads containers' cgroups. Every method may raise KernelError."""

    def look(self, cgroups_path: str) -> KernelView:
        """Read a container's settings. `cgroups_path` is as the runtime spells it."""
        return KernelView()

    async def lift_quota(self, cgroups_path: str) -> None:
        """Take the CFS quota off a container's own cgroups, if they have one."""
        raise KernelError("there are no cgroups")


class Host:
    """Keeps the host's cgroups as the engine desires them."""

    async def enforce(self, desired: DesiredHost, timeout: float) -> bool:
        """Start making the host match `desired`. Return within `timeout` whether its fence holds.

        This is called around every reply, so it must be cheap when nothing has changed. It never raises.
        """
        return False

    async def run(self, on_fence: Callable[[bool], None]) -> None:
        """Repair drift until cancelled. Call `on_fence` when `enforce`'s last answer stops being true."""

    def recheck(self, pod_cgroup: str) -> None:
        """Look at the quota of a pod that kubelet has resized, as that may have put it back."""


class DeviceLookup:
    """Fetches ahead of time what `Probes.devices` will need. Never raises."""

    def start(self, pod: Pod) -> None:
        """Start looking up the devices of a pod whose sandbox has started."""

    async def wait(self, pod: Pod, timeout: float) -> None:
        """Wait for a pod's lookup, as one of its containers is about to be placed."""

    async def refresh(self, timeout: float) -> None:
        """Look up every pod's devices, as running containers are about to be adopted."""


class Listener:
    """Is notified of what has happened. No method may block."""

    def decided(self, decision: Decision) -> None:
        pass

    def pod_ended(self, pod: Pod) -> None:
        pass

    def noticed(self, notice: Notice) -> None:
        """Take a topic's first state, or a change in it."""

    def replied(self, method: str, seconds: float) -> None:
        pass

    def updated(self, containers: int) -> None:
        """Count running containers that were updated for the sake of others."""

    def drifted(self, mended: bool) -> None:
        """Count a time that the kernel was found not to have a container's settings."""

    def failed(self, where: str) -> None:
        """Count a bug of ours that was caught and logged."""
