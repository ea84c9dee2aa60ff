"""Reads what the kernel really has for a container, and lifts its quota, under cgroup v2 or v1."""

import os
from pathlib import Path

from nri_plugin.host.cgroup.systemd import UNSET, SystemdBus
from nri_plugin.host.cgroup.tree import CPUS, HOST_FAULTS, QUOTA, CgroupTree
from nri_plugin.model.cgroup_names import cgroup_of
from nri_plugin.model.pod import DEFAULT_PERIOD, NO_QUOTA
from nri_plugin.service.ports import Kernel, KernelError, KernelView
from nri_plugin.topology.cpuset import CpuSet

_CRUN_LEAF = "/container"


class CgroupKernel(Kernel):
    """The cgroup files under the host's root. Where those are plain files, a missing one is only unseen."""

    def __init__(self, host_root: Path) -> None:
        self._tree, self._bus = CgroupTree(host_root), SystemdBus(host_root)
        self._mounted = os.path.ismount(self._tree.root)
        self._v1 = not self._exists("/cgroup.controllers") and self._exists("/cpuset")
        self.cpuset_root = self._tree.path("/cpuset" if self._v1 else "/")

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

    async def lift_quota(self, cgroups_path: str) -> None:
        # `reset` needs no note of this, as the runtime's record has the quota that is to come back.
        view, cgroup = self.look(cgroups_path), cgroup_of(cgroups_path)
        if not view.quota:
            raise KernelError("its cgroup cannot be seen")
        if view.quota == NO_QUOTA and view.scope_quota <= 0:
            return
        leaf, scope = self._leaf(cgroup), cgroup.endswith(".scope")
        try:
            if scope:  # systemd would overwrite a value in the file
                await self._bus.set_property(cgroup.rpartition("/")[2], "CPUQuotaPerSecUSec", UNSET)
            elif self._v1:
                self._tree.write(f"/cpu{cgroup}", "cpu.cfs_quota_us", str(NO_QUOTA))
            if (leaf != cgroup or not (scope or self._v1)) and view.quota > 0:
                self._tree.write(leaf, QUOTA, f"max {view.period or DEFAULT_PERIOD}")
        except HOST_FAULTS as error:
            raise KernelError(str(error)) from error
        view = self.look(cgroups_path)
        if max(view.quota, view.scope_quota) > 0:
            raise KernelError("the change was accepted, but its cgroup still shows a quota")

    def _leaf(self, cgroup: str) -> str:
        """Return the cgroup of the container's processes. crun puts them a level below the systemd scope."""
        nested = cgroup.endswith(".scope") and self._exists(f"{cgroup}{_CRUN_LEAF}/{QUOTA}")
        return cgroup + _CRUN_LEAF if nested else cgroup

    def _look_v2(self, cgroup: str) -> KernelView:
        leaf = self._leaf(cgroup)
        nested = leaf != cgroup

        def read(file: str) -> str:
            return self._tree.read(leaf, file) or (self._tree.read(cgroup, file) if nested else "")

        own, own_mems, memory = read(CPUS), CpuSet.parse(read("cpuset.mems")), read("memory.max")
        return KernelView(
            CpuSet.parse(read(f"{CPUS}.effective")),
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
        cpus, mems = cpuset("effective_cpus"), cpuset("effective_mems") or own_mems
        return KernelView(cpus, own, mems, *self._quota(cgroup), own_mems=own_mems)

    def _quota(self, cgroup: str) -> tuple[int, int]:
        """Return the CFS quota and period, in microseconds."""
        if self._v1:
            quota, period = (self._tree.read(f"/cpu{cgroup}", f"cpu.cfs_{n}_us") for n in ("quota", "period"))
        else:
            quota, _, period = self._tree.read(cgroup, QUOTA).partition(" ")
        return NO_QUOTA if quota == "max" else int(quota or 0), int(period or 0)

    def _exists(self, path: str) -> bool:
        return os.access(f"{self._tree.root}{path}", os.F_OK)
