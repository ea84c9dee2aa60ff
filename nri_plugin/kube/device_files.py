"""The NUMA nodes behind a container's device files."""

from collections.abc import Sequence
from pathlib import Path

from nri_plugin.kube._device_files import MAX_DEVICES, count_by_node
from nri_plugin.policy.workload import DeviceNode
from nri_plugin.topology.cpuset import CpuSet

__all__ = ["MAX_DEVICES", "nodes_of_files"]


def nodes_of_files(host_root: Path, files: Sequence[DeviceNode]) -> CpuSet:
    return CpuSet.of(count_by_node(host_root, files))
