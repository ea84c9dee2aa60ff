"""The parts of a plan that no reply waits for: host services, sandboxed pods and pod quotas."""

import asyncio
from collections.abc import Iterable, Set

from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controller import Failures, Reports
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.outputs import DesiredHost
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.support.tasks import Worker
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_SERVICE_SLICES = frozenset({"/system.slice", "/user.slice"})
_TASKS = {
    Purpose.SERVICES: "keep host services off pinned CPUs",
    Purpose.SANDBOX: "keep sandboxed pods off pinned CPUs",
    Purpose.QUOTA: "lift or put back a pod's CPU quota",
}
_ON_POD = {
    Purpose.SANDBOX: "its sandbox may run on pinned CPUs",
    Purpose.QUOTA: "its pod's CPU quota is not lifted, so pinned containers may be throttled",
}


class PodCgroups:
    """Works through the cgroups that are due for a look, one at a time, and reports those that fail."""

    def __init__(self, settings: CgroupWriter, reports: Reports | None = None) -> None:
        self._reports = reports or Reports()
        self._kubepods = "/"
        self.worker = Worker(self._converge)
        self._settings = settings
        self._failures = Failures()
        self._wanted: dict[Purpose, frozenset[str]] = {}  # empty until the first plan
        self._cpus = dict.fromkeys(_TASKS, EMPTY)
        self._due: dict[tuple[Purpose, str], None] = {}  # a queue without repeats

    def follow(self, plan: DesiredHost) -> None:
        if plan.hierarchy:
            self._kubepods = plan.hierarchy.kubepods
        self._want(Purpose.QUOTA, plan.unthrottled_pods, EMPTY)
        self._want(Purpose.SANDBOX, plan.sandboxed_pods if plan.shared else frozenset(), plan.shared)
        self._want(
            Purpose.SERVICES, _SERVICE_SLICES if plan.services else frozenset(), plan.services or EMPTY
        )

    def check(self, purpose: Purpose, cgroups: Iterable[str]) -> None:
        if not self._wanted:
            return  # all that an earlier run noted would look unwanted, and be put back
        for cgroup in cgroups:
            self._due[purpose, cgroup] = None
        if self._due:
            self.worker.wake()

    def check_all(self) -> None:
        """Also what an earlier run of the plugin left."""
        with self._failures.trying_to("keep the notes for `reset`"):
            self._settings.notes.rewrite_if_lost()
            for purpose, wanted in self._wanted.items():
                self.check(purpose, wanted.union(self._settings.notes.of(purpose)))
        if not self.worker.busy:
            self._report()

    def _want(self, purpose: Purpose, cgroups: Set[str], cpus: CpuSet) -> None:
        before, moved = self._wanted.setdefault(purpose, frozenset()), cpus != self._cpus[purpose]
        self._cpus[purpose] = cpus
        if moved or cgroups != before:
            now = self._wanted[purpose] = frozenset(cgroups)
            if purpose is Purpose.QUOTA:  # ahead of any repair pass, for a container is about to start
                self._due = {(purpose, cgroup): None for cgroup in now - before} | self._due
            self.check(purpose, now | before if moved else now ^ before)

    async def _converge(self) -> None:
        while self._due:
            purpose, cgroup = next(iter(self._due))
            del self._due[purpose, cgroup]
            with self._failures.trying_to(_TASKS[purpose], cgroup):
                await self._look_at(purpose, cgroup)
            await asyncio.sleep(0)  # replies come first
        self._report()

    async def _look_at(self, purpose: Purpose, cgroup: str) -> None:
        existed = self._settings.tree.exists(cgroup)
        try:
            if cgroup in self._wanted[purpose]:
                await self._apply(purpose, cgroup)
            elif cgroup in self._settings.notes.of(purpose):
                await self._release(purpose, cgroup)
        except HOST_FAULTS:
            if not existed or self._settings.tree.exists(cgroup):  # or else its pod has just gone
                raise

    def _report(self) -> None:
        """A pod hears of what failed in its own cgroup, and the node of the rest."""
        on_node = dict.fromkeys(self._failures)
        for purpose, effect in _ON_POD.items():
            reasons = {}
            for task, cgroup, cause in self._failures:
                wanted = task == _TASKS[purpose] and cgroup in self._wanted[purpose]
                if wanted and self._settings.tree.exists(cgroup):
                    reasons[cgroup] = Reason(Code.NOT_IN_FORCE, f"{effect}: {cause}")
                    del on_node[task, cgroup, cause]
            self._reports.on_pods(purpose, reasons)
        self._reports.on_node("upkeep", [(task, cause) for task, _, cause in on_node])

    async def _apply(self, purpose: Purpose, cgroup: str) -> None:
        self._settings.tree.require_v2()
        if not self._settings.tree.exists(cgroup):
            self._settings.tree.require_kubelets(self._kubepods)
            return  # systemd would bring a pod's slice back to life
        if purpose is Purpose.QUOTA:
            await self._settings.lift_quota(cgroup)
            return
        cpus = self._cpus[purpose]
        if purpose is Purpose.SERVICES:
            # Stay inside what the operator gave the services, for as long as any of it is shared.
            cpus = cpus & CpuSet.parse(self._settings.earlier(purpose, cgroup)) or cpus
        await self._settings.confine(purpose, [cgroup], cpus)

    async def _release(self, purpose: Purpose, cgroup: str) -> None:
        # kubelet is about to remove a pod's cgroup once it is empty, and a write would race with that.
        if purpose is Purpose.SERVICES or not self._settings.tree.is_deserted(cgroup):
            await self._settings.put_back(purpose, cgroup)
