"""Runs the controllers of a Linux host, for the daemon and for `reset`."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from nri_plugin.host.cgroup.writer import CgroupWriter, Undoing
from nri_plugin.host.controller import Controller, EngineCall, Reports
from nri_plugin.host.controllers.fence import FenceController
from nri_plugin.host.controllers.platform import PlatformController
from nri_plugin.host.controllers.pod_cgroups import PodCgroupsController
from nri_plugin.host.controllers.quiet.controller import QuietController
from nri_plugin.model.outputs import DesiredHost, Notice
from nri_plugin.service.ports import Host

REPAIR_INTERVAL = 2.0


class _Controllers(NamedTuple):
    """Every controller. Those that a reply waits for come first, so that no other call is queued ahead."""

    fence: FenceController
    platform: Controller
    pods: PodCgroupsController
    quiet: QuietController

    @classmethod
    def of(cls, host_root: Path, writer: CgroupWriter, reports: Reports) -> "_Controllers":
        return cls(
            FenceController(writer, reports),
            PlatformController(writer, reports),
            PodCgroupsController(writer, reports),
            QuietController(host_root, reports),
        )


class CgroupHost(Host):
    """Keeps a Linux host as the engine desires it. `call` runs a function on the engine."""

    def __init__(self, host_root: Path, notice: Callable[[Notice], None], call: EngineCall) -> None:
        self._notice = notice
        self._writer = CgroupWriter(host_root)
        self._controllers = _Controllers.of(host_root, self._writer, Reports(self._on_notice, call))
        self._desired = DesiredHost()
        self._enforcing = 0  # calls in progress, whose answers will say whether the fence holds
        self._said_to_hold = False
        self._on_fence: Callable[[bool], None] = lambda holds: None

    async def enforce(self, desired: DesiredHost, timeout: float) -> bool:
        self._desired, deadline = desired, time.monotonic() + timeout
        self._enforcing += 1
        try:
            for controller in self._controllers:
                # A later call may overtake this one, and must not be undone by it.
                await controller.apply(self._desired, deadline)
        finally:
            self._enforcing -= 1
        self._said_to_hold = self._controllers.fence.holds
        return self._said_to_hold

    def recheck(self, pod_cgroup: str) -> None:
        self._controllers.pods.recheck_quota(pod_cgroup)

    async def run(self, on_fence: Callable[[bool], None]) -> None:
        self._on_fence = on_fence
        self._writer.bus.warm_up()
        self._controllers.quiet.withhold_partitions()
        try:
            while True:
                await asyncio.sleep(REPAIR_INTERVAL)
                self._report_fence()
                if not self._enforcing:  # or a repair would queue ahead of a call that a reply waits for
                    for controller in self._controllers:
                        controller.repair()
        finally:
            for controller in self._controllers:
                controller.close()
            self._writer.bus.close()

    def _on_notice(self, notice: Notice) -> None:
        asyncio.get_running_loop().call_soon(self._report_fence)
        self._notice(notice)

    def _report_fence(self) -> None:
        holds = self._controllers.fence.holds
        if holds != self._said_to_hold and not self._enforcing:
            self._said_to_hold = holds
            self._on_fence(holds)


async def reset_host(host_root: Path) -> Undoing:
    """Put back all that any run of the plugin has noted."""
    from nri_plugin.host.controllers.pod_homes import PodHomesController

    writer, result = CgroupWriter(host_root), Undoing()
    try:
        controllers = _Controllers.of(host_root, writer, Reports(_ignore, _ignore))
        for controller in PodHomesController(host_root, writer), *reversed(controllers):
            result.add(await controller.reset())
    finally:
        writer.bus.close()
    return result


def _ignore(report: object) -> None:
    """`reset` has no engine and posts no Events."""
