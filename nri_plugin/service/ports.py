"""What the placer needs of the world: the host, the kernel, devices, and listeners."""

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
        """`cgroups_path` is as the runtime spells it."""
        return KernelView()

    async def lift_quota(self, cgroups_path: str) -> None:
        """Take the CFS quota off a container's own cgroups, if they have one."""
        raise KernelError("there are no cgroups")


class Host:
    """Keeps the host's cgroups as planned."""

    async def enforce(self, plan: DesiredHost, timeout: float) -> bool:
        """Start making the host match `plan`, and say within `timeout` whether its fence is known to hold.

        Called around every reply, so an unchanged plan costs next to nothing. Never raises.
        """
        return False

    async def run(self, on_fence: Callable[[bool], None]) -> None:
        """Repair drift until cancelled. `on_fence` hears when `enforce`'s last answer stops being true."""

    def recheck(self, pod_cgroup: str) -> None:
        """kubelet has resized this pod, and may have put its quota back."""


class DeviceLookup:
    """Fetches ahead of time what `Probes.device_nodes` will need. Never raises."""

    def start(self, pod: Pod) -> None:
        """The pod's sandbox has started."""

    async def wait(self, pod: Pod, timeout: float) -> None:
        """A container of this pod is about to be placed."""

    async def refresh(self, timeout: float) -> None:
        """Running containers of any pod are about to be adopted."""


class Listener:
    """Hears what happened, after the reply has gone. Must not block."""

    def decided(self, decision: Decision) -> None:
        pass

    def pod_ended(self, pod: Pod) -> None:
        pass

    def noticed(self, notice: Notice) -> None:
        """Only changes arrive, and each topic's first state."""

    def replied(self, method: str, seconds: float) -> None:
        pass

    def updated(self, containers: int) -> None:
        """This many running containers were updated for the sake of others."""

    def drifted(self, mended: bool) -> None:
        """The kernel was found not to have a pinned container's settings."""

    def failed(self, where: str) -> None:
        """A bug of ours was caught and logged."""
