"""The cgroup beside kubepods that platform containers run in."""

import time

from nri_plugin.host.cgroup.tree import WEIGHT
from nri_plugin.host.cgroup.writer import CgroupWriter, Undoing
from nri_plugin.host.controller import Controller, Reports, describe_failure
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.cgroup_names import Hierarchy
from nri_plugin.model.outputs import DesiredHost, DesiredPlatform

_PURPOSES = (Purpose.WEIGHT, Purpose.CREATED)


class PlatformController(Controller):
    """Creates the platform cgroup with its CPU weight, and removes one that is no longer wanted."""

    def __init__(self, writer: CgroupWriter, reports: Reports) -> None:
        super().__init__()
        self._writer, self._reports = writer, reports
        self._hierarchy: Hierarchy | None = None
        self._platform: DesiredPlatform | None = None

    async def apply(self, desired: DesiredHost, deadline: float) -> None:
        """Wait for a new cgroup, which its first container needs."""
        if (desired.hierarchy, desired.platform) != (self._hierarchy, self._platform):
            self._hierarchy, self._platform = desired.hierarchy, desired.platform
            self._worker.wake()
            if desired.platform:
                await self._worker.settle(deadline - time.monotonic())

    async def reset(self) -> Undoing:
        return await self._writer.put_back_all(_PURPOSES)

    async def _converge(self) -> None:
        hierarchy, platform, failures = self._hierarchy, self._platform, []
        if hierarchy is None:
            return
        try:
            if platform:
                weight = platform.weight or self._writer.tree.read(hierarchy.kubepods, WEIGHT)
                await self._writer.create_with_weight(platform.cgroup, str(weight))
        except Exception as error:
            failures.append(("set up the platform cgroup", describe_failure(error)))
        stale = await self._writer.put_back_all(_PURPOSES, keep=[platform.cgroup] if platform else [])
        failures += [("put back an earlier platform cgroup", cause) for cause in stale.failures]
        self._reports.on_node("platform", failures)
