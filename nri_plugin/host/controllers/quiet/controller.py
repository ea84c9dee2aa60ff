"""Keeps quiet CPUs as planned, off the event loop."""

import asyncio
import logging
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.controller import Reports
from nri_plugin.host.controllers.quiet.base import Outcome, Part, QuietNotes
from nri_plugin.host.controllers.quiet.c_states import SleepStates
from nri_plugin.host.controllers.quiet.interrupts import Interrupts
from nri_plugin.host.controllers.quiet.partitions import Partitions
from nri_plugin.model.outputs import BALANCING, C_STATES, INTERRUPTS, QUIET_KINDS, DesiredHost
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.support.tasks import Worker
from nri_plugin.topology.cpuset import CpuSet

_POLL_SECONDS = 0.1  # while a container's cgroup, or a former partition's CPUs, are awaited


log = logging.getLogger(__name__)


class QuietKeeper:
    """Follows the plan's quiet containers. The work is on a thread: the kernel can take long over a write."""

    def __init__(self, host_root: Path, reports: Reports) -> None:
        self.worker = Worker(self._converge)
        self._parts = Parts(host_root)
        self._reports = reports
        self._plan: DesiredHost | None = None
        self._due: set[str] = set()
        self._outcomes: dict[str, Outcome] = {}
        self._poll: asyncio.TimerHandle | None = None

    def start(self) -> None:
        """Before any container is placed, since an earlier run's partitions may still hold CPUs."""
        self._withhold(DesiredHost())

    def follow(self, plan: DesiredHost | None) -> None:
        """With None, everything stays as it is."""
        before, self._plan = self._plan, plan
        if plan and (before is None or plan.quiet != before.quiet):
            self.check()

    def check(self, *kinds: str) -> None:
        if self._plan:
            self._due.update(kinds or QUIET_KINDS)
            self.worker.wake()

    def close(self) -> None:
        self.worker.cancel()
        if self._poll:
            self._poll.cancel()
        self._parts.close()

    async def _converge(self) -> None:
        plan, kinds, self._due = self._plan, self._due, set()
        if plan is None:
            return
        # From before a partition is made, or its container could end and its CPUs go to another first.
        self._withhold(plan)
        if self._is_idle(plan):
            return
        self._outcomes |= await asyncio.to_thread(self._parts.keep, plan, kinds)
        self._withhold(plan)
        self._report()
        if self._poll:
            self._poll.cancel()
        if any(outcome.waiting for outcome in self._outcomes.values()):
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self.check, BALANCING)

    def _is_idle(self, plan: DesiredHost) -> bool:
        """As on most nodes, which then need no thread."""
        if plan.quiet or any(each.failed or each.stuck or each.waiting for each in self._outcomes.values()):
            return False
        with suppress(*HOST_FAULTS):
            return self._parts.notes.empty
        return False

    def _withhold(self, plan: DesiredHost) -> None:
        planned = CpuSet.union(each.cpus for each in plan.quiet if BALANCING in each.kinds)
        with suppress(*HOST_FAULTS):  # with notes that cannot be read, each pass only reports that
            self._reports.withhold(planned | self._parts.partitions.taken)

    def _report(self) -> None:
        causes: dict[str, list[str]] = {}
        for outcome in self._outcomes.values():
            for container_id, cause in outcome.failed.items():
                causes.setdefault(container_id, []).append(cause)
        reasons = {
            id_: Reason(Code.NOT_QUIET, f"not wholly quiet: {'; '.join(each)}")
            for id_, each in causes.items()
        }
        self._reports.on_containers("quiet", reasons)
        stuck = [cause for outcome in self._outcomes.values() for cause in outcome.stuck]
        self._reports.on_node("quiet", [("undo what quiet CPUs changed", cause) for cause in stuck])


class Parts:
    """Applies each kind of quiet on its own, so that one which fails costs no other. It blocks."""

    def __init__(self, host_root: Path) -> None:
        self.notes = QuietNotes(host_root)
        self.partitions = Partitions(host_root, self.notes)
        # Partitions come first, since other pods may be waiting for their CPUs.
        self._parts: dict[str, Part] = {
            BALANCING: self.partitions,
            INTERRUPTS: Interrupts(host_root, self.notes),
            C_STATES: SleepStates(host_root, self.notes),
        }
        self._busy = threading.Lock()
        self._closed = False

    def keep(self, plan: DesiredHost | None, kinds: Iterable[str]) -> dict[str, Outcome]:
        """Never raises. With no plan, everything is put back."""
        with self._busy:
            if self._closed:
                return {}
            return {kind: self._keep(kind, plan) for kind in self._parts if kind in kinds}

    def close(self) -> None:
        """Waits for a pass that is under way and bars a later one, so that neither can undo a `reset`."""
        with self._busy:
            self._closed = True

    def _keep(self, kind: str, plan: DesiredHost | None) -> Outcome:
        containers = [each for each in plan.quiet if kind in each.kinds] if plan else []
        try:
            self.notes.rewrite_if_lost()
            return self._parts[kind].keep(containers, plan)
        except HOST_FAULTS as error:
            cause = str(error)
        except Exception as error:
            log.exception("A bug while keeping CPUs quiet")
            cause = f"a bug in the plugin ({type(error).__name__})"
        failed = {each.container_id: f"{kind} could not be applied: {cause}" for each in containers}
        return Outcome(failed, stuck=[] if containers else [cause])
