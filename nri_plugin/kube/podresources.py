"""kubelet's PodResources API: which NUMA nodes each container's device plugins name."""

from pathlib import Path

from nri_plugin.kube._device_allocations import LIST, SOCKET, PodName, list_allocations
from nri_plugin.topology.cpuset import CpuSet

__all__ = ["LIST", "SOCKET", "Listing", "PodName", "list_device_nodes"]

Listing = dict[PodName, dict[str, CpuSet]]


def list_device_nodes(socket: Path, timeout: float) -> Listing:
    """Blocks. Raises TimeoutError, BlockingIOError when kubelet is rate-limiting, or another OSError."""
    return {
        pod: {
            container: CpuSet.union(device.nodes for device in allocation.devices if len(device.nodes) == 1)
            for container, allocation in containers.items()
            if allocation.devices
        }
        for pod, containers in list_allocations(socket, timeout).items()
    }
