"""The fence: the cpuset of kubelet's two QoS parents."""

import time

from nri_plugin.host.cgroup.writer import CgroupWriter, Undoing
from nri_plugin.host.controller import Controller, Reports, describe_failure
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.cgroup_names import Hierarchy
from nri_plugin.model.outputs import DesiredHost, Notice, Topic
from nri_plugin.topology.cpuset import CpuSet

_HOLDS = Notice(Topic.FENCE, True, "The fence keeps shared containers off pinned CPUs.")
_UNUSED = Notice(Topic.FENCE, True, "The fence is no longer in use.")
_DEGRADED = "The fence does not hold, so shared containers are updated one by one"
_STUCK = "The fence cannot be taken down, so its last CPUs stay in force"


class FenceController(Controller):
    """Keeps the QoS parents on the shared CPUs, and says whether that can be relied on."""

    def __init__(self, writer: CgroupWriter, reports: Reports) -> None:
        super().__init__()
        self._writer, self._reports = writer, reports
        self._hierarchy: Hierarchy | None = None
        self._cpus: CpuSet | None = None
        self._state: Notice | None = None

    @property
    def holds(self) -> bool:
        return self._state is _HOLDS and self._cpus is not None

    async def apply(self, desired: DesiredHost, deadline: float) -> None:
        """Move the fence or take it down. Afterwards `holds` is up to date."""
        hierarchy, cpus = desired.hierarchy, desired.fence
        if (hierarchy, cpus) != (self._hierarchy, self._cpus):
            moves = self.holds and hierarchy == self._hierarchy and not self._worker.busy
            self._hierarchy, self._cpus = hierarchy, cpus
            if moves and hierarchy and cpus and not hierarchy.systemd:
                await self._put_up(hierarchy, cpus)  # a few file operations cost less than a task
            else:
                self._worker.wake()
        # Once the fence has failed, no container waits for the retries.
        waits = cpus is not None and self._worker.busy and (self._state is None or self._state.ok)
        if waits and not await self._worker.settle(deadline - time.monotonic()):
            self._report_failure(_DEGRADED, "the host is slow to apply it")

    async def reset(self) -> Undoing:
        return await self._writer.put_back_all([Purpose.FENCE])

    async def _converge(self) -> None:
        hierarchy, cpus = self._hierarchy, self._cpus
        if hierarchy is None:
            return
        if cpus is not None:
            await self._put_up(hierarchy, cpus)
            await self._writer.put_back_all([Purpose.FENCE], keep=hierarchy.qos_parents)
            return
        failures = (await self.reset()).failures
        if self._cpus is None and failures:
            self._report_failure(_STUCK, failures[0])
        elif self._cpus is None and self._state:
            self._report(_UNUSED)

    async def _put_up(self, hierarchy: Hierarchy, cpus: CpuSet) -> None:
        tree, parents = self._writer.tree, hierarchy.qos_parents
        try:
            tree.require_v2()
            if not (self.holds or hierarchy.systemd):  # under systemd, reading the value back tells
                tree.require_kubelets(hierarchy.kubepods)
                for parent in parents:
                    tree.path(parent).mkdir(parents=True, exist_ok=True)
            await self._writer.confine(Purpose.FENCE, parents, cpus)
        except Exception as error:
            if self._cpus is not None:
                self._report_failure(_DEGRADED, describe_failure(error))
        else:
            if (hierarchy, cpus) == (self._hierarchy, self._cpus):  # or else the next pass reports
                self._report(_HOLDS)

    def _report_failure(self, effect: str, cause: str) -> None:
        self._report(Notice(Topic.FENCE, False, f"{effect}: {cause.rstrip('.')}."))

    def _report(self, state: Notice) -> None:
        if state != self._state:
            self._state = state
            self._reports.notice(state)
