"""A directory of plain files that stands in for a node's `/`."""

from collections.abc import Mapping
from pathlib import Path

from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine, Node

CGROUPS = "sys/fs/cgroup"
_PARENTS = ("kubepods", "kubepods/burstable", "kubepods/besteffort")


def write_host_root(root: Path, machine: Machine) -> None:
    """Write sysfs, and kubelet's cgroup v2 tree under the cgroupfs driver."""
    write_sysfs(root, machine)
    cgroups = root / CGROUPS
    controllers = {"cgroup.controllers": "cpuset cpu memory", "cgroup.subtree_control": "cpuset cpu memory"}
    write_files(cgroups, controllers)
    for parent in _PARENTS:
        write_files(
            cgroups / parent, {**controllers, "cpuset.cpus": "", "cpuset.mems": "", "cpu.weight": 100}
        )


def write_sysfs(root: Path, machine: Machine) -> None:
    """Write a machine's sysfs. To write another over it is a hotplug."""
    cpus = root / "sys/devices/system/cpu"
    for socket in machine.sockets:
        _write_each(cpus, socket, "topology/package_cpus_list", socket)
    for core in machine.cores:
        _write_each(cpus, core, "topology/thread_siblings_list", core)
    for cache in machine.l3:
        _write_each(cpus, cache, "cache/index3/level", 3)
        _write_each(cpus, cache, "cache/index3/shared_cpu_list", cache)
    for rank, kind in enumerate(machine.kinds):
        _write_each(cpus, kind, "cpu_capacity", 1024 >> rank)
    nodes = root / "sys/devices/system/node"
    for node in machine.nodes:
        _write_node(nodes / f"node{node.id}", node, machine)
    write_files(nodes, {"online": CpuSet.of(node.id for node in machine.nodes)})
    present = machine.online | machine.offline
    write_files(cpus, {"present": present, "offline": machine.offline, "isolated": machine.isolated})
    write_files(cpus, {"online": machine.online})


def write_files(directory: Path, values: Mapping[str, object]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in values.items():
        (directory / name).write_text(f"{value}\n")


def _write_each(directory: Path, cpus: CpuSet, name: str, value: object) -> None:
    """Link one file under many names, since thousands of CPUs would otherwise take a page each."""
    first, *others = (directory / f"cpu{cpu}/{name}" for cpu in cpus)
    for path in first, *others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
    first.write_text(f"{value}\n")
    for path in others:
        path.hardlink_to(first)


def _write_node(directory: Path, node: Node, machine: Machine) -> None:
    write_files(directory, {"cpulist": node.cpus})
    if node.distances:
        distances = (str(node.distances[other.id]) for other in machine.nodes)
        write_files(directory, {"distance": " ".join(distances)})
    if node.memory_bytes is not None:
        write_files(directory, {"meminfo": f"Node {node.id} MemTotal: {node.memory_bytes >> 10} kB"})
    for size, pages in node.hugepages.items():
        counts = {"nr_hugepages": pages, "free_hugepages": pages}
        write_files(directory / f"hugepages/hugepages-{size >> 10}kB", counts)
