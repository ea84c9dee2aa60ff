"""Reads what the kernel really has for a container, under cgroup v2 or v1."""

import os
from pathlib import Path

from nri_plugin.host.cgroup.systemd import SystemdBus
from nri_plugin.host.cgroup.tree import CPUS, HOST_FAULTS, QUOTA, CgroupTree
from nri_plugin.model.cgroup_names import cgroup_of
from nri_plugin.model.pod import NO_QUOTA
from nri_plugin.service.ports import Kernel, KernelError, KernelView
from nri_plugin.topology.cpuset import CpuSet

_CRUN_LEAF = "/container"
_INFINITY = 2**64 - 1  # to systemd


class CgroupKernel(Kernel):
    """The cgroup files under the host's root. Where those are plain files, a missing one is only unseen."""

    def __init__(self, host_root: Path) -> None:
        self._tree, self._bus = CgroupTree(host_root), SystemdBus(host_root)
        self._mounted = os.path.ismount(self._tree.root)
        self._v1 = not self._exists("/cgroup.controllers") and self._exists("/cpuset")

    def look(self, cgroups_path: str) -> KernelView:
        cgroup = cgroup_of(cgroups_path)
        if not cgroup or not self._exists(f"/cpuset{cgroup}" if self._v1 else cgroup):
            if not self._mounted:
                return KernelView()
            if not cgroups_path:
                raise KernelError("the runtime does not say where its cgroup is")
            raise KernelError(f"there is no cgroup {cgroup or cgroups_path} under {self._tree.root}")
        try:
            view = self._look_v1(cgroup) if self._v1 else self._look_v2(cgroup)
        except HOST_FAULTS as error:
            raise KernelError(f"{cgroup} cannot be read: {error}") from error
        if self._mounted and not view.cpus:
            raise KernelError(f"{cgroup} shows no CPUs, so the cpuset controller is off there")
        return view

    async def lift_scope_quota(self, cgroups_path: str) -> None:
        # `reset` needs no note of this: the runtime's own record already says that there is no quota.
        unit = cgroup_of(cgroups_path).rpartition("/")[2]
        try:
            await self._bus.set_property(unit, "CPUQuotaPerSecUSec", _INFINITY)
        except HOST_FAULTS as error:
            raise KernelError(str(error)) from error

    def _look_v2(self, cgroup: str) -> KernelView:
        nested = cgroup.endswith(".scope") and self._exists(f"{cgroup}{_CRUN_LEAF}/{QUOTA}")
        leaf = cgroup + _CRUN_LEAF if nested else cgroup

        def read(file: str) -> str:
            return self._tree.read(leaf, file) or (self._tree.read(cgroup, file) if nested else "")

        own, own_mems, memory = read(CPUS), CpuSet.parse(read("cpuset.mems")), read("memory.max")
        return KernelView(
            CpuSet.parse(read(f"{CPUS}.effective") or own),
            CpuSet.parse(own),
            CpuSet.parse(read("cpuset.mems.effective")) or own_mems,
            *self._quota(leaf),
            scope_quota=self._quota(cgroup)[0] if nested else 0,
            memory=int(memory) if memory.isdecimal() else 0,
            own_mems=own_mems,
        )

    def _look_v1(self, cgroup: str) -> KernelView:
        def cpuset(name: str) -> CpuSet:
            return CpuSet.parse(self._tree.read(f"/cpuset{cgroup}", f"cpuset.{name}"))

        own, own_mems = cpuset("cpus"), cpuset("mems")
        cpus, mems = cpuset("effective_cpus") or own, cpuset("effective_mems") or own_mems
        return KernelView(cpus, own, mems, *self._quota(cgroup), own_mems=own_mems)

    def _quota(self, cgroup: str) -> tuple[int, int]:
        """And its period."""
        if self._v1:
            quota, period = (self._tree.read(f"/cpu{cgroup}", f"cpu.cfs_{n}_us") for n in ("quota", "period"))
        else:
            quota, _, period = self._tree.read(cgroup, QUOTA).partition(" ")
        return NO_QUOTA if quota == "max" else int(quota or 0), int(period or 0)

    def _exists(self, path: str) -> bool:
        return os.access(f"{self._tree.root}{path}", os.F_OK)
