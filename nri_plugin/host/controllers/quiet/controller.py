"""Keeps quiet CPUs as desired, off the event loop."""

import asyncio
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.cgroup.writer import Undoing
from nri_plugin.host.controller import Controller, Reports, describe_failure
from nri_plugin.host.controllers.quiet.base import Outcome, QuietKind, QuietNotes
from nri_plugin.host.controllers.quiet.c_states import SleepStates
from nri_plugin.host.controllers.quiet.interrupts import Interrupts
from nri_plugin.host.controllers.quiet.partitions import Partitions
from nri_plugin.model.outputs import BALANCING, C_STATES, INTERRUPTS, QUIET_KINDS, DesiredHost
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.topology.cpuset import CpuSet

_POLL_SECONDS = 0.1  # while a container's cgroup, or a former partition's CPUs, are awaited


class QuietController(Controller):
    """Applies and undoes the kinds of quiet. It works on a thread: the kernel can take long over a write."""

    def __init__(self, host_root: Path, reports: Reports) -> None:
        super().__init__()
        self._kinds = QuietKinds(host_root)
        self._reports = reports
        self._desired: DesiredHost | None = None
        self._due: set[str] = set()
        self._outcomes: dict[str, Outcome] = {}
        self._poll: asyncio.TimerHandle | None = None

    def withhold_partitions(self) -> None:
        """Withhold the CPUs of an earlier run's partitions. This must come before any container is placed."""
        self._withhold(DesiredHost())

    async def apply(self, desired: DesiredHost, deadline: float) -> None:
        before, self._desired = self._desired, desired if desired.hierarchy or desired.no_pods else None
        if before is None or desired.quiet != before.quiet:
            self.repair()

    def repair(self) -> None:
        self._queue(*QUIET_KINDS)

    async def reset(self) -> Undoing:
        result = Undoing()
        for outcome in self._kinds.apply(None, QUIET_KINDS).values():
            result.add(outcome)
        return result

    def close(self) -> None:
        super().close()
        if self._poll:
            self._poll.cancel()
        self._kinds.close()

    def _queue(self, *kinds: str) -> None:
        if self._desired:
            self._due.update(kinds)
            self._worker.wake()

    async def _converge(self) -> None:
        desired, kinds, self._due = self._desired, self._due, set()
        if desired is None:
            return
        # From before a partition is made, or its container could end and its CPUs go to another first.
        self._withhold(desired)
        if self._is_idle(desired):
            return
        self._outcomes |= await asyncio.to_thread(self._kinds.apply, desired, kinds)
        self._withhold(desired)
        self._report()
        if self._poll:
            self._poll.cancel()
        if any(outcome.waiting for outcome in self._outcomes.values()):
            self._poll = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._queue, BALANCING)

    def _is_idle(self, desired: DesiredHost) -> bool:
        """Return whether there is nothing to do, as on most nodes, which then need no thread."""
        if desired.quiet or any(
            each.not_quiet or each.failures or each.waiting for each in self._outcomes.values()
        ):
            return False
        with suppress(*HOST_FAULTS):
            return self._kinds.notes.empty
        return False

    def _withhold(self, desired: DesiredHost) -> None:
        wanted = CpuSet.union(e.cpus for e in desired.quiet if BALANCING in e.kinds and not e.mixed)
        with suppress(*HOST_FAULTS):  # with notes that cannot be read, each pass only reports that
            self._reports.withhold(wanted | self._kinds.partitions.taken)

    def _report(self) -> None:
        causes: dict[str, list[str]] = {}
        for outcome in self._outcomes.values():
            for container_id, cause in outcome.not_quiet.items():
                causes.setdefault(container_id, []).append(cause)
        reasons = {
            id_: Reason(Code.NOT_QUIET, f"not wholly quiet: {'; '.join(each)}")
            for id_, each in causes.items()
        }
        self._reports.on_containers("quiet", reasons)
        stuck = [cause for outcome in self._outcomes.values() for cause in outcome.failures]
        self._reports.on_node("quiet", [("undo what quiet CPUs changed", cause) for cause in stuck])


class QuietKinds:
    """Applies each kind of quiet on its own, so that one which fails costs no other. It blocks."""

    def __init__(self, host_root: Path) -> None:
        self.notes = QuietNotes(host_root)
        self.partitions = Partitions(host_root, self.notes)
        # Partitions come first, since other pods may be waiting for their CPUs.
        self._kinds: dict[str, QuietKind] = {
            BALANCING: self.partitions,
            INTERRUPTS: Interrupts(host_root, self.notes),
            C_STATES: SleepStates(host_root, self.notes),
        }
        self._busy = threading.Lock()
        self._closed = False

    def apply(self, desired: DesiredHost | None, kinds: Iterable[str]) -> dict[str, Outcome]:
        """With None, put everything back. This never raises."""
        with self._busy:
            if self._closed:
                return {}
            return {kind: self._apply(kind, desired) for kind in self._kinds if kind in kinds}

    def close(self) -> None:
        """Wait for a pass that is under way and bar a later one, so that neither can undo a `reset`."""
        with self._busy:
            self._closed = True

    def _apply(self, kind: str, desired: DesiredHost | None) -> Outcome:
        containers = [each for each in desired.quiet if kind in each.kinds] if desired else []
        try:
            self.notes.rewrite_if_lost()
            return self._kinds[kind].apply(containers, desired)
        except Exception as error:
            cause = describe_failure(error)
        failed = {each.container_id: f"{kind} could not be applied: {cause}" for each in containers}
        return Outcome(not_quiet=failed, failures=[] if containers else [cause])
