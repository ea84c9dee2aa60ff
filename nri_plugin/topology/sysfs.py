"""Reads a Linux machine from sysfs."""

import os
import re
from collections.abc import Callable
from pathlib import Path

from nri_plugin.topology.core_kinds import read_kinds
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine, Node
from nri_plugin.topology.sysfs_files import BadTopology, numbered, read_cpus, read_number, read_text

__all__ = ["BadTopology", "free_hugepages", "read_machine"]

_CPUS = "sys/devices/system/cpu"
_NODES = "sys/devices/system/node"
# A node has no MemAvailable, so this adds up what the kernel would. Files in tmpfs are not among these.
_AVAILABLE = re.compile(rb"(?:MemFree|ctive\(file\)|SReclaimable): *([0-9]+) kB")
_MEMINFO_BYTES = 8192
_CORE_FILES = ("thread_siblings_list", "core_cpus_list", "thread_siblings")
_SOCKET_FILES = ("package_cpus_list", "core_siblings_list", "core_siblings")


def read_machine(host_root: Path) -> Machine:
    """Read the machine from sysfs. Raises BadTopology."""
    folder = host_root / _CPUS
    present = numbered(folder, r"cpu([0-9]{1,5})")
    online = read_cpus(folder, "online") or CpuSet.of(
        cpu for cpu, path in present.items() if read_number(path / "online") != 0
    )
    if not online:
        raise BadTopology(f"no CPUs are listed in {folder}: is {host_root} the node's root, with its sys/?")

    def siblings(cpu: int, files: tuple[str, ...]) -> CpuSet | None:
        return read_cpus(folder / f"cpu{cpu}/topology", *files)

    cores = _partition(online, lambda cpu: siblings(cpu, _CORE_FILES) or EMPTY)
    sockets = _partition(online, lambda cpu: siblings(cpu, _SOCKET_FILES) or online)
    return Machine(
        online=online,
        cores=cores,
        l3=_read_l3s(folder, cores, online),
        sockets=sockets,
        nodes=_read_nodes(host_root / _NODES, online),
        kinds=read_kinds(host_root / "sys/devices", cores, len(sockets)),
        isolated=(read_cpus(folder, "isolated") or EMPTY) & online,
        # The file `offline` also names empty sockets' CPUs.
        offline=CpuSet.of(present) - online,
    )


def free_hugepages(host_root: Path) -> dict[int, dict[int, int]]:
    """Return the huge pages that are free now, by node id and page size in bytes."""
    nodes = numbered(host_root / _NODES, r"node([0-9]{1,4})")
    return {id_: _read_hugepages(path, "free_hugepages") for id_, path in nodes.items()}


def available_memory(host_root: Path, nodes: CpuSet) -> dict[int, int]:
    """Return the bytes that are free or can be reclaimed, for each of these nodes that tells."""
    available = {}
    for node in nodes:
        try:
            descriptor = os.open(f"{host_root}/{_NODES}/node{node}/meminfo", os.O_RDONLY)
            try:
                sizes = _AVAILABLE.findall(os.read(descriptor, _MEMINFO_BYTES))
            finally:
                os.close(descriptor)
        except OSError:
            continue
        if sizes:
            available[node] = sum(map(int, sizes)) << 10
    return available


def _partition(cpus: CpuSet, siblings: Callable[[int], CpuSet]) -> tuple[CpuSet, ...]:
    """Split `cpus` into groups, asking only the first CPU of each.

    Ids repeat and skip, so are not used.
    """
    groups = []
    while cpus:
        groups.append(siblings(cpus.first) & cpus | CpuSet.of([cpus.first]))
        cpus -= groups[-1]
    return tuple(groups)


def _read_l3s(folder: Path, cores: tuple[CpuSet, ...], online: CpuSet) -> tuple[CpuSet, ...]:
    caches = []
    rest = online
    for core in cores:
        if core.first in rest and (sharing := _read_l3(folder / f"cpu{core.first}/cache")):
            caches.append((sharing | core) & rest)
            rest -= caches[-1]
    return tuple(caches)


def _read_l3(folder: Path) -> CpuSet | None:
    for cache in reversed(numbered(folder, r"index([0-9]+)").values()):
        level = read_number(cache / "level")
        if level == 3:
            return read_cpus(cache, "shared_cpu_list", "shared_cpu_map")
        if level and level < 3:
            break
    return None


def _read_nodes(folder: Path, online: CpuSet) -> tuple[Node, ...]:
    paths = numbered(folder, r"node([0-9]{1,4})")
    return tuple(
        Node(
            id_,
            (read_cpus(path, "cpulist", "cpumap") or EMPTY) & online,
            _read_memory(path),
            {size: pages for size, pages in _read_hugepages(path, "nr_hugepages").items() if pages},
            _read_distances(path, list(paths)),
        )
        for id_, path in paths.items()
    )


def _read_memory(node: Path) -> int | None:
    match = re.search(r"MemTotal:\s*([0-9]+) kB", read_text(node / "meminfo") or "")
    return int(match[1]) << 10 if match else None


def _read_hugepages(node: Path, counter: str) -> dict[int, int]:
    sizes = numbered(node / "hugepages", r"hugepages-([0-9]+)kB")
    return {kib << 10: read_number(path / counter) or 0 for kib, path in sizes.items()}


def _read_distances(node: Path, ids: list[int]) -> dict[int, int]:
    row = [int(word) for word in re.findall("[0-9]+", read_text(node / "distance") or "")]
    if len(row) == len(ids):
        return dict(zip(ids, row, strict=True))
    # The row names no nodes. When some have no folder, it can only be read if no id is skipped.
    return {id_: row[id_] for id_ in ids} if len(row) > ids[-1] else {}
