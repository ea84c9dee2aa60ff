"""Keeps a Linux host's cgroups as the engine plans them."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controller import Reports, Tell
from nri_plugin.host.controllers.fence import FenceController
from nri_plugin.host.controllers.platform import PlatformCgroup
from nri_plugin.host.controllers.pod_cgroups import PodCgroups
from nri_plugin.host.controllers.quiet.controller import QuietKeeper
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.outputs import DesiredHost, Notice
from nri_plugin.service.ports import Host
from nri_plugin.topology.cpuset import CpuSet

REPAIR_INTERVAL = 2.0
# kubelet may write a pod's quota just after it has resized the pod's container.
_RECHECK_DELAY = 0.25


class CgroupHost(Host):
    """A Linux host: its fence, platform cgroup, pod quotas and quiet CPUs.

    Each kind of setting has a worker of its own, so none holds up another or is written out of order.
    `tell` runs a job on the engine, which is how containers get Warnings and CPUs are withheld.
    """

    def __init__(self, host_root: Path, notice: Callable[[Notice], None], tell: Tell | None = None) -> None:
        reports = Reports(notice, tell)
        self._notice = notice
        self._settings = CgroupWriter(host_root)
        self._fence = FenceController(self._settings, self._fence_changed)
        self._platform = PlatformCgroup(self._settings, reports)
        self._upkeep = PodCgroups(self._settings, reports)
        self._quiet = QuietKeeper(host_root, reports)
        self._plan: DesiredHost | None = None
        self._enforcing = 0  # calls in progress, whose answers will carry any news of the fence
        self._said_to_hold = False
        self._fence_news = asyncio.Event()

    async def enforce(self, plan: DesiredHost, timeout: float) -> bool:
        if plan.hierarchy is None:
            self._plan, self._said_to_hold = None, False  # and drift is not repaired meanwhile
            self._quiet.follow(plan if plan.no_pods else None)
            return False
        deadline = time.monotonic() + timeout
        first, self._plan = self._plan is None, plan
        if first:
            self._fence.worker.wake()
        new_platform = self._platform.follow(plan.platform, plan.hierarchy.kubepods)
        self._enforcing += 1
        try:
            await self._fence.move(plan.hierarchy, plan.fence, timeout)
            if new_platform:
                await self._platform.worker.settle(deadline - time.monotonic())
        finally:
            self._enforcing -= 1
        # After the reply, and after the fence, whose calls would otherwise queue behind these.
        asyncio.get_running_loop().call_soon(self._follow, first)
        self._said_to_hold = self._fence.holds
        return self._said_to_hold

    def _narrow_fence(self, cpus: CpuSet) -> bool:
        return self._fence._narrow(cpus)

    def recheck(self, pod_cgroup: str) -> None:
        if self._plan is None or pod_cgroup not in self._plan.unthrottled_pods:
            return
        self._upkeep.check(Purpose.QUOTA, [pod_cgroup])
        asyncio.get_running_loop().call_later(_RECHECK_DELAY, self._upkeep.check, Purpose.QUOTA, [pod_cgroup])

    async def run(self, on_fence: Callable[[bool], None]) -> None:
        """Repair drift and retry failures until cancelled, which leaves everything in force.

        `on_fence` hears when the last answer of `enforce` has stopped being true.
        """
        self._settings.bus.warm_up()
        self._quiet.start()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._repair_forever())
                tasks.create_task(self._report_forever(on_fence))
        finally:
            for part in (self._fence, self._platform, self._upkeep):
                part.worker.cancel()
            self._quiet.close()
            self._settings.close()

    def _follow(self, first: bool) -> None:
        if self._plan:
            self._upkeep.follow(self._plan)
            self._quiet.follow(self._plan)
            if first:
                self._upkeep.check_all()

    async def _repair_forever(self) -> None:
        while True:
            await asyncio.sleep(REPAIR_INTERVAL)
            self._quiet.check()
            if self._plan:
                self._fence_news.set()
                self._fence.worker.wake()
                self._platform.worker.wake()
                if not self._enforcing:  # or its calls would queue ahead of one that a reply waits for
                    self._upkeep.check_all()

    async def _report_forever(self, on_fence: Callable[[bool], None]) -> None:
        while await self._fence_news.wait():
            self._fence_news.clear()
            if self._plan and not self._enforcing and self._fence.holds != self._said_to_hold:
                self._said_to_hold = self._fence.holds
                on_fence(self._said_to_hold)

    def _fence_changed(self, state: Notice) -> None:
        self._fence_news.set()
        self._notice(state)
