"""What the engine and the runtime edges need of the world. Each default does nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from nri_plugin.engine.changes import Decision, HostPlan, Notice
from nri_plugin.policy._devices import DeviceReport
from nri_plugin.policy._spec import PodManifest
from nri_plugin.policy.claims import LastPlace
from nri_plugin.policy.workload import Container, Pod
from nri_plugin.topology.cpuset import EMPTY, CpuSet


@dataclass(frozen=True)
class Abilities:
    """What the way that we reach the runtime lets us do."""

    intercept: bool = True  # act before creation: refuse, choose the cgroup, leave a record
    cgroups: bool = True  # there are memory-node masks and CFS quotas


@dataclass(frozen=True)
class Probes:
    """Quick look-ups in sysfs or a cache, made only for a container that needs them."""

    # node id -> page size in bytes -> free pages
    free_hugepages: Callable[[], Mapping[int, Mapping[int, int]]] = dict
    # None while the namespace is not known
    namespace_labels: Callable[[str], Mapping[str, str] | None] = lambda namespace: None
    # the ids of the NUMA nodes of a container's devices
    device_nodes: Callable[[Pod, Container], CpuSet] = lambda pod, container: EMPTY
    # the same in more detail; None where only `device_nodes` knows
    devices: Callable[[Pod, Container], DeviceReport | None] = lambda pod, container: None
    # by UID, from the pod watch; None for a pod that it does not know
    manifest: Callable[[str], PodManifest | None] = lambda uid: None
    # of the pods that are bound to this node and have not finished
    manifests: Callable[[], Iterable[PodManifest]] = tuple
    # given the UIDs of all the pods: where their containers were when the plugin last ran, by UID and name
    last_places: Callable[[Collection[str]], Mapping[str, Mapping[str, LastPlace]]] = lambda uids: {}


ALL_ABILITIES = Abilities()
NO_PROBES = Probes()


class Host:
    """Keeps the host's cgroups as planned."""

    async def enforce(self, plan: HostPlan, timeout: float) -> bool:
        """Start making the host match `plan`, and say within `timeout` whether its fence is known to hold.

        Called around every reply, so an unchanged plan costs next to nothing. Never raises.
        """
        return False

    def _narrow_fence(self, cpus: CpuSet) -> bool:
        """Move a fence that holds to `cpus`, if that takes no waiting. If it says no, use `enforce`."""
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
