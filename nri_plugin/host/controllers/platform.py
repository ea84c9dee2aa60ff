"""The cgroup beside kubepods that platform containers run in."""

from nri_plugin.host.cgroup.tree import WEIGHT
from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controller import Failures, Reports
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.outputs import DesiredPlatform
from nri_plugin.support.tasks import Worker


class PlatformCgroup:
    """Creates the platform cgroup with its CPU weight, and removes one that is no longer wanted."""

    def __init__(self, settings: CgroupWriter, reports: Reports | None = None) -> None:
        self._reports = reports or Reports()
        self.worker = Worker(self._converge)
        self._settings = settings
        self._failures = Failures()
        self._plan: DesiredPlatform | None = None
        self._kubepods = ""

    def follow(self, plan: DesiredPlatform | None, kubepods: str) -> bool:
        """Says whether a cgroup is now being set up, which its first container should wait for."""
        if (plan, kubepods) == (self._plan, self._kubepods):
            return False
        self._plan, self._kubepods = plan, kubepods
        self.worker.wake()
        return plan is not None

    async def _converge(self) -> None:
        plan = self._plan
        with self._failures.trying_to("set up the platform cgroup"):
            if plan:
                weight = plan.weight or self._settings.tree.read(self._kubepods, WEIGHT)
                await self._settings.create_with_weight(plan.cgroup, str(weight))
        with self._failures.trying_to("put back an earlier platform cgroup"):
            for purpose in (Purpose.WEIGHT, Purpose.CREATED):
                for stale in self._settings.notes.of(purpose).keys() - {plan and plan.cgroup}:
                    await self._settings.put_back(purpose, stale)
        self._reports.on_node("platform", [(task, cause) for task, _, cause in self._failures])
