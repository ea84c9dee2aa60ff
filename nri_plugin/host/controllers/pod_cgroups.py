"""The cgroup settings that no reply waits for: pod quotas, sandboxed pods' CPUs and host services' CPUs."""

import asyncio
import logging
from collections.abc import Iterable, Set

from nri_plugin.host.cgroup.writer import CgroupWriter, Undoing
from nri_plugin.host.controller import Controller, Reports, describe_failure
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.outputs import DesiredHost
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.topology.cpuset import EMPTY, CpuSet

log = logging.getLogger(__name__)

_RECHECK_DELAY = 0.25  # kubelet may write a pod's quota just after it has resized the pod's container
_SERVICE_SLICES = frozenset({"/system.slice", "/user.slice"})
_TASKS = {
    Purpose.SERVICES: "keep host services off pinned CPUs",
    Purpose.SANDBOX: "keep sandboxed pods off pinned CPUs",
    Purpose.QUOTA: "lift or put back a pod's CPU quota",
}
_EFFECTS_ON_POD = {
    Purpose.SANDBOX: "its sandbox may run on pinned CPUs",
    Purpose.QUOTA: "its pod's CPU quota is not lifted, so pinned containers may be throttled",
}


class PodCgroupsController(Controller):
    """Works through a queue of cgroups, one at a time, and reports those that fail."""

    def __init__(self, writer: CgroupWriter, reports: Reports) -> None:
        super().__init__()
        self._writer, self._reports = writer, reports
        self._kubepods = ""  # while it is unknown, nothing is changed
        self._wanted: dict[Purpose, frozenset[str]] = dict.fromkeys(_TASKS, frozenset())
        self._cpus = dict.fromkeys(_TASKS, EMPTY)
        self._due: dict[tuple[Purpose, str], None] = {}  # a queue without repeats
        self._failures: dict[tuple[Purpose, str], str] = {}  # why each one's last try failed

    async def apply(self, desired: DesiredHost, deadline: float) -> None:
        first = not self._kubepods
        self._kubepods = desired.hierarchy.kubepods if desired.hierarchy else ""
        if self._kubepods:
            self._want(Purpose.QUOTA, desired.unthrottled_pods, EMPTY)
            self._want(Purpose.SANDBOX, desired.sandboxed_pods if desired.shared else set(), desired.shared)
            self._want(
                Purpose.SERVICES, _SERVICE_SLICES if desired.services else set(), desired.services or EMPTY
            )
            if first:
                self.repair()

    def repair(self) -> None:
        """Queue every cgroup that is wanted or has a note, such as one from an earlier run."""
        if not self._kubepods:
            return
        failures = []
        try:
            self._writer.notes.rewrite_if_lost()
            for purpose, wanted in self._wanted.items():
                self._queue(purpose, wanted.union(self._writer.notes.of(purpose)))
        except Exception as error:
            failures.append(("keep the notes for `reset`", describe_failure(error)))
        self._reports.on_node("notes", failures)

    async def reset(self) -> Undoing:
        return await self._writer.put_back_all(_TASKS)

    def recheck_quota(self, pod_cgroup: str) -> None:
        """Look at a resized pod now, and again in a moment."""
        if pod_cgroup in self._wanted[Purpose.QUOTA]:
            self._queue(Purpose.QUOTA, [pod_cgroup])
            asyncio.get_running_loop().call_later(_RECHECK_DELAY, self._queue, Purpose.QUOTA, [pod_cgroup])

    def _want(self, purpose: Purpose, cgroups: Set[str], cpus: CpuSet) -> None:
        before, moved = self._wanted[purpose], cpus != self._cpus[purpose]
        self._cpus[purpose] = cpus
        if moved or cgroups != before:
            now = self._wanted[purpose] = frozenset(cgroups)
            if purpose is Purpose.QUOTA:  # ahead of any repair, as a container is about to start
                self._due = {(purpose, cgroup): None for cgroup in now - before} | self._due
            self._queue(purpose, now | before if moved else now ^ before)

    def _queue(self, purpose: Purpose, cgroups: Iterable[str]) -> None:
        for cgroup in cgroups:
            self._due[purpose, cgroup] = None
        if self._due:
            self._worker.wake()

    async def _converge(self) -> None:
        while self._due and self._kubepods:
            purpose, cgroup = key = next(iter(self._due))
            del self._due[key]
            try:
                await self._look_at(purpose, cgroup)
                self._failures.pop(key, None)
            except Exception as error:
                cause = describe_failure(error)
                if cause != self._failures.get(key):
                    log.warning("Cannot %s (%s): %s", _TASKS[purpose], cgroup, cause)
                self._failures[key] = cause
            await asyncio.sleep(0)  # replies come first
        self._report()

    async def _look_at(self, purpose: Purpose, cgroup: str) -> None:
        tree = self._writer.tree
        existed = tree.exists(cgroup)
        try:
            if cgroup in self._wanted[purpose]:
                tree.require_v2()
                if existed:  # systemd would bring a pod's slice back to life
                    await self._set(purpose, cgroup)
                else:
                    tree.require_kubelets(self._kubepods)
            # kubelet is about to remove a pod's cgroup once it is empty, and a write would race with that.
            elif cgroup in self._writer.notes.of(purpose) and (
                purpose is Purpose.SERVICES or not tree.is_deserted(cgroup)
            ):
                await self._writer.put_back(purpose, cgroup)
        except Exception:
            if not existed or tree.exists(cgroup):  # or else its pod has just gone
                raise

    async def _set(self, purpose: Purpose, cgroup: str) -> None:
        if purpose is Purpose.QUOTA:
            await self._writer.lift_quota(cgroup)
            return
        cpus = self._cpus[purpose]
        if purpose is Purpose.SERVICES:
            # Stay inside what the operator gave the services, for as long as any of it is shared.
            cpus = cpus & CpuSet.parse(self._writer.earlier(purpose, cgroup)) or cpus
        await self._writer.confine(purpose, [cgroup], cpus)

    def _report(self) -> None:
        """Report a failure in a pod's own cgroup on that pod, and any other on the node."""
        on_pods: dict[Purpose, dict[str, Reason]] = {purpose: {} for purpose in _EFFECTS_ON_POD}
        on_node = []
        for (purpose, cgroup), cause in self._failures.items():
            if purpose in on_pods and cgroup in self._wanted[purpose] and self._writer.tree.exists(cgroup):
                on_pods[purpose][cgroup] = Reason(Code.NOT_IN_FORCE, f"{_EFFECTS_ON_POD[purpose]}: {cause}")
            else:
                on_node.append((_TASKS[purpose], cause))
        for purpose, reasons in on_pods.items():
            self._reports.on_pods(purpose, reasons)
        self._reports.on_node("pod cgroups", on_node)
