"""Compares our record with where Linux really lets each container run."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import psutil
from msgspec import Struct

from nri_plugin.formats.status import ContainerView
from nri_plugin.model.outputs import Class
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.sysfs_files import read_cpus, read_text

# The prefixes of runtimes' scopes. CRI-O's monitor, in crio-conmon-ID, is not part of the container.
_SCOPE_PREFIXES = ("cri-containerd-", "crio-")


class Agreement(StrEnum):
    """Whether the kernel agrees with our record."""

    MATCH = "match"
    MISMATCH = "mismatch"
    UNSEEN = "unseen"


class Check(Struct, frozen=True):
    """One container, compared with the kernel."""

    name: str
    outcome: Agreement
    processes: int  # how many of its processes were seen
    text: str


def verify(containers: Iterable[ContainerView], host_root: Path) -> list[Check]:
    """A check for each container whose CPUs we set."""
    ours = [view for view in containers if view.class_ not in (Class.UNTOUCHED, Class.REFUSED)]
    ids = {view.id for view in ours}
    processes = _find_processes(ids)
    cpusets = _find_cpusets(host_root / "sys/fs/cgroup", ids)
    return [_check(view, processes.get(view.id, []), cpusets.get(view.id)) for view in ours]


def _check(view: ContainerView, processes: Sequence[CpuSet], cpuset: CpuSet | None) -> Check:
    allowed = CpuSet.union(processes)
    if not allowed <= view.cpus:
        outcome, text = (
            Agreement.MISMATCH,
            f"its processes may run on {allowed}, but our record is {view.cpus}",
        )
    elif cpuset is not None and cpuset != view.cpus:
        outcome, text = Agreement.MISMATCH, f"its cgroup allows {cpuset}, but our record is {view.cpus}"
    elif processes:
        # Programs such as DPDK narrow their own affinity, which harms nobody else.
        outcome, text = Agreement.MATCH, f"its processes may run on {allowed}"
    elif cpuset is not None:
        outcome, text = Agreement.MATCH, f"its cgroup allows {cpuset}"
    else:
        outcome, text = Agreement.UNSEEN, "neither its processes nor its cgroup can be seen"
    return Check(view.name, outcome, len(processes), text)


def _find_processes(ids: set[str]) -> dict[str, list[CpuSet]]:
    """Container id -> for each of its processes, the CPUs that any of its threads may use."""
    found = defaultdict(list)
    for pid in psutil.pids():
        cgroups = read_text(Path(f"/proc/{pid}/cgroup")) or ""
        for id_ in ids.intersection(map(_container_id, cgroups.replace("\n", "/").split("/"))):
            if allowed := CpuSet.union(_thread_affinities(pid)):
                found[id_].append(allowed)
    return found


def _thread_affinities(pid: int) -> Iterator[CpuSet]:
    with suppress(psutil.Error):
        for thread in psutil.Process(pid).threads():
            with suppress(psutil.Error):
                yield CpuSet.of(psutil.Process(thread.id).cpu_affinity() or ())


def _find_cpusets(cgroup_root: Path, ids: set[str]) -> dict[str, CpuSet]:
    """Container id -> the CPUs that its cgroup allows, under cgroup v2 or v1."""
    found = {}
    for folder, _, _ in os.walk(cgroup_root):
        id_ = _container_id(Path(folder).name)
        if id_ in ids and (cpus := read_cpus(Path(folder), "cpuset.cpus.effective", "cpuset.effective_cpus")):
            found[id_] = cpus
    return found


def _container_id(cgroup_name: str) -> str:
    name = cgroup_name.removesuffix(".scope").rpartition(":")[2]
    for prefix in _SCOPE_PREFIXES:
        name = name.removeprefix(prefix)
    return name
