"""Reads the limits that the node puts on all pods' CPUs: the cpuset of `kubepods`, and CRI-O's config."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nri_plugin.topology.cpuset import EMPTY, CpuSet

_DEPTH = 3  # of kubelet's cgroup root, below the root of all cgroups
_KUBEPODS = re.compile(r"kubepods|(.*-)?kubepods\.slice")


def kubepods_cpus(host_root: Path) -> CpuSet | None:
    """Return the CPUs of `kubepods`, or None if it has all or is hidden. Raises OSError or ValueError."""
    root = host_root / "sys/fs/cgroup"
    v1 = not (root / "cgroup.controllers").exists() and (root / "cpuset").is_dir()
    root = root / "cpuset" if v1 else root
    if not (kubepods := _find_kubepods(root)):
        return None
    # A partition's CPUs leave the effective set of its parents, and are still the pods'.
    effective = _cpus(kubepods / ("cpuset.effective_cpus" if v1 else "cpuset.cpus.effective"))
    limits = [effective | _cpus(kubepods / "cpuset.cpus.exclusive")] if effective else []
    lineage = [each for each in (kubepods, *kubepods.parents) if each.is_relative_to(root)]
    limits += filter(None, (_cpus(each / "cpuset.cpus") for each in lineage))
    cpus = online = _cpus(host_root / "sys/devices/system/cpu/online") or CpuSet.union(limits)
    for limit in limits:
        cpus = (cpus & limit) or cpus  # as in the kernel, which ignores a set that its parent cannot give
    return None if cpus == online else cpus


def _find_kubepods(root: Path) -> Path | None:
    """Find the cgroup. One from before a change of driver may linger, so one with pods in it comes first."""
    level = [root]
    for _ in range(_DEPTH):
        level = [child for parent in level for child in _children(parent)]
        if found := [each for each in level if _KUBEPODS.fullmatch(each.name)]:
            return max(found, key=lambda each: ("populated 1" in _text(each / "cgroup.events"), each.name))
        level = [each for each in level if not each.name.endswith((".service", ".scope"))]
    return None


def _children(cgroup: Path) -> list[Path]:
    with suppress(FileNotFoundError), os.scandir(cgroup) as entries:
        return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def crio_cpus(host_root: Path) -> CpuSet:
    """Return the CPUs on which CRI-O itself puts containers. Raises OSError or ValueError."""
    directory = host_root / "etc/crio"
    drop_ins = sorted(each for each in (directory / "crio.conf.d").rglob("*") if each.is_file())
    cpusets: dict[str, str] = {}
    for file in directory / "crio.conf", *drop_ins:
        cpusets.update(_cpusets(tomllib.loads(_text(file)).get("crio", {}).get("runtime", {})))
    return CpuSet.union([EMPTY, *map(CpuSet.parse, cpusets.values())])


def _cpusets(runtime: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key in runtime.keys() & {"infra_ctr_cpuset", "shared_cpuset"}:
        yield key, str(runtime[key])
    for name, workload in runtime.get("workloads", {}).items():
        yield f"workloads.{name}", str(workload.get("resources", {}).get("cpuset", ""))


def _cpus(file: Path) -> CpuSet:
    return CpuSet.parse(_text(file))


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
