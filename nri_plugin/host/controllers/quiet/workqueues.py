"""Takes CPUs from unbound kernel work before they join an isolated partition, and returns them after.

Linux 6.12 would do that itself, but it holds the cpuset lock while workers start and end. A process that
changes cgroup just then holds up every fork and exit as it waits for that lock, so the whole node hangs. With
the mask set beforehand, the kernel finds nothing to do.
"""

import time
from pathlib import Path

from nri_plugin.host.controllers.quiet.base import QuietNotes, format_mask, parse_mask, read, write
from nri_plugin.topology.cpuset import EMPTY, CpuSet

# The old workers end after the write returns, and no file says when. No partition may change meanwhile.
SETTLE_SECONDS = 1.0


class Workqueues:
    """The mask of CPUs that unbound workqueues may use."""

    def __init__(self, host_root: Path, notes: QuietNotes) -> None:
        self._file = host_root / "sys/devices/virtual/workqueue/cpumask"
        self._requested_file = self._file.with_name("cpumask_requested")  # before partitions are taken out
        self._notes = notes

    def keep_off(self, cpus: CpuSet) -> None:
        mask = read(self._file)
        if not self._requested_file.exists():
            return  # this kernel's partitions leave workqueues alone
        # The kernel takes no empty mask.
        if (taken := parse_mask(read(self._requested_file)) & cpus) and (left := parse_mask(mask) - cpus):
            self._notes.update(workqueues=str(self._taken | taken))
            self._set(left, like=mask)

    def give_back(self, all_but: CpuSet) -> CpuSet:
        """Give back the CPUs that we took, but for these. Return those that were missing from the mask."""
        if not (freed := self._taken - all_but):
            return EMPTY
        mask = read(self._file)
        if missing := freed - parse_mask(mask):
            self._set(parse_mask(mask) | missing, like=mask)
        self._notes.update(workqueues=str(self._taken - freed))
        return missing

    def _set(self, cpus: CpuSet, like: str) -> None:
        write(self._file, format_mask(cpus, like))
        time.sleep(SETTLE_SECONDS)

    @property
    def _taken(self) -> CpuSet:
        return CpuSet.parse(self._notes.content.workqueues)
