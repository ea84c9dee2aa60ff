"""`status --verify`: compares each container's CPUs with its cgroup and with its threads' affinities."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

import psutil
from msgspec import Struct

from nri_plugin.formats.status import ContainerView
from nri_plugin.host.cgroup.reader import CgroupKernel
from nri_plugin.model.outputs import Class
from nri_plugin.service.ports import KernelError, KernelView
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.sysfs_files import read_text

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


def verify(containers: Iterable[ContainerView], host_root: Path, tolerated: CpuSet) -> list[Check]:
    """Return a check for each container whose CPUs we set. CRI-O may add the `tolerated` CPUs to any."""
    ours = [view for view in containers if view.class_ not in (Class.UNTOUCHED, Class.REFUSED)]
    ids = {view.id for view in ours}
    processes, cgroups = _find_processes(ids), _find_cgroups(host_root, ids)
    return [
        _check(view, processes.get(view.id, []), cgroups.get(view.id, KernelView()), tolerated)
        for view in ours
    ]


def _check(view: ContainerView, processes: Sequence[CpuSet], cgroup: KernelView, tolerated: CpuSet) -> Check:
    allowed = CpuSet.union(processes)
    # Programs such as DPDK narrow their own affinity, which harms nobody else.
    if not allowed <= view.cpus | tolerated:
        outcome, text = (
            Agreement.MISMATCH,
            f"its processes may run on {allowed}, but our record is {view.cpus}",
        )
    elif difference := cgroup.other_cpus(view.cpus, tolerated):
        outcome, text = Agreement.MISMATCH, difference
    elif processes:
        outcome, text = Agreement.MATCH, f"its processes may run on {allowed}"
    elif cgroup.cpus:
        outcome, text = Agreement.MATCH, f"its cgroup allows {cgroup.cpus}"
    else:
        outcome, text = Agreement.UNSEEN, "neither its processes nor its cgroup can be seen"
    return Check(view.name, outcome, len(processes), text)


def _find_processes(ids: set[str]) -> dict[str, list[CpuSet]]:
    """Return, by container id, the CPUs that any thread of each of its processes may use."""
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


def _find_cgroups(host_root: Path, ids: set[str]) -> dict[str, KernelView]:
    """Search for these containers' cgroups, whose paths a status does not have, and read them."""
    kernel, found = CgroupKernel(host_root), {}
    for folder, _, _ in os.walk(kernel.cpuset_root):
        if (id_ := _container_id(Path(folder).name)) in ids:
            with suppress(KernelError):
                found[id_] = kernel.look(folder.removeprefix(str(kernel.cpuset_root)))
    return found


def _container_id(cgroup_name: str) -> str:
    name = cgroup_name.removesuffix(".scope").rpartition(":")[2]
    for prefix in _SCOPE_PREFIXES:
        name = name.removeprefix(prefix)
    return name
