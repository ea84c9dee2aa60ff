"""The parts of a plan that no reply waits for: host services, sandboxed pods and pod quotas."""

import asyncio
from collections.abc import Iterable, Set

from nri_plugin.engine.changes import HostPlan
from nri_plugin.host.notes import Purpose
from nri_plugin.host.settings import Settings
from nri_plugin.host.worker import Complaints, Worker
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_SERVICE_SLICES = frozenset({"/system.slice", "/user.slice"})
_TASKS = {
    Purpose.SERVICES: "keep host services off pinned CPUs",
    Purpose.SANDBOX: "keep sandboxed pods off pinned CPUs",
    Purpose.QUOTA: "lift or put back a pod's CPU quota",
}


class Upkeep:
    def __init__(self, settings: Settings) -> None:
        self.worker = Worker(self._converge)
        self._settings = settings
        self._complaints = Complaints()
        self._wanted: dict[Purpose, frozenset[str]] = {}  # empty until the first plan
        self._cpus = dict.fromkeys(_TASKS, EMPTY)
        self._due: dict[tuple[Purpose, str], None] = {}  # a queue without repeats

    def follow(self, plan: HostPlan) -> None:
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
        with self._complaints.trying_to("keep the notes for `reset`"):
            self._settings.notes.rewrite_if_lost()
            for purpose, wanted in self._wanted.items():
                self.check(purpose, wanted.union(self._settings.notes.of(purpose)))

    def _want(self, purpose: Purpose, cgroups: Set[str], cpus: CpuSet) -> None:
        before, moved = self._wanted.setdefault(purpose, frozenset()), cpus != self._cpus[purpose]
        self._cpus[purpose] = cpus
        if moved or cgroups != before:
            now = self._wanted[purpose] = frozenset(cgroups)
            self.check(purpose, now | before if moved else now ^ before)

    async def _converge(self) -> None:
        while self._due:
            purpose, cgroup = next(iter(self._due))
            del self._due[purpose, cgroup]
            with self._complaints.trying_to(_TASKS[purpose], cgroup):
                if cgroup in self._wanted[purpose]:
                    await self._apply(purpose, cgroup)
                elif cgroup in self._settings.notes.of(purpose):
                    await self._release(purpose, cgroup)
            await asyncio.sleep(0)  # replies come first

    async def _apply(self, purpose: Purpose, cgroup: str) -> None:
        self._settings.tree.require_v2()
        if not self._settings.tree.exists(cgroup):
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
