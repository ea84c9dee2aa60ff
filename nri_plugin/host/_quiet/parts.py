"""All three kinds of quiet, for the daemon and for `reset`."""

import logging
import threading
from collections.abc import Iterable
from pathlib import Path

from nri_plugin.engine.changes import HostPlan
from nri_plugin.host._quiet.interrupts import Interrupts
from nri_plugin.host._quiet.notes import QuietNotes
from nri_plugin.host._quiet.part import Outcome, Part
from nri_plugin.host._quiet.partitions import Partitions
from nri_plugin.host._quiet.sleep import SleepStates
from nri_plugin.host.tree import HOST_FAULTS
from nri_plugin.policy._quiet import BALANCING, C_STATES, INTERRUPTS

log = logging.getLogger(__name__)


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

    def keep(self, plan: HostPlan | None, kinds: Iterable[str]) -> dict[str, Outcome]:
        """Never raises. With no plan, everything is put back."""
        with self._busy:
            if self._closed:
                return {}
            return {kind: self._keep(kind, plan) for kind in self._parts if kind in kinds}

    def close(self) -> None:
        """Waits for a pass that is under way and bars a later one, so that neither can undo a `reset`."""
        with self._busy:
            self._closed = True
            self.notes.close()

    def _keep(self, kind: str, plan: HostPlan | None) -> Outcome:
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
