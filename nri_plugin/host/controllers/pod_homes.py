"""The cpusets that keep ordinary pods in a few caches. The daemon loads this only along with locality."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

import msgspec

from nri_plugin.host.cgroup.tree import CPUS, HOST_FAULTS
from nri_plugin.host.cgroup.writer import CgroupWriter, Undoing
from nri_plugin.host.controller import Controller, describe_failure
from nri_plugin.host.footprint import HOME_NOTES
from nri_plugin.host.note_file import CgroupPath, NoteFile
from nri_plugin.model.outputs import DesiredHost
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class _HomeNotes(msgspec.Struct):
    """The pod cgroups that we may have narrowed, each with its earlier cpuset."""

    earlier: dict[CgroupPath, str]


class PodHomesController(Controller):
    """Sets the cpusets of pods' own cgroups. A pod that widens never queues behind one that narrows.

    Its notes are written once for a whole batch of pods, which those of `CgroupWriter` cannot be.
    """

    def __init__(self, host_root: Path, writer: CgroupWriter) -> None:
        super().__init__()
        self._writer, self._tree = writer, writer.tree
        self._notes = NoteFile(host_root, HOME_NOTES, _HomeNotes({}))
        self._wanted: Mapping[str, CpuSet] = {}
        self._shared = EMPTY
        self._urgent: dict[str, None] = {}  # queues without repeats
        self._later: dict[str, None] = {}
        self._released: set[str] = set()  # whose notes are to be dropped
        self._deserted: set[str] = set()  # put off until they are gone, or have processes again
        self._starting: set[str] = set()  # these may be empty, but are about to have a process
        self._unconfirmed: set[str] = set()  # a call may yet land, so their files prove nothing
        # These three are by cgroup.
        self.in_force: dict[str, CpuSet] = {}
        self.failures: dict[str, str] = {}  # why the last try failed; "" stands for the notes
        self.foreign: set[str] = set()  # their cpusets are someone else's, so they are left alone

    async def apply(self, desired: DesiredHost, deadline: float) -> None:
        before, self._wanted, self._shared = self._wanted, desired.pod_homes, desired.shared
        for cgroup in before.keys() - self._wanted.keys():
            self._urgent[cgroup] = None
        for cgroup, cpus in self._wanted.items():
            if (old := before.get(cgroup)) is not cpus:
                (self._later if old is None or cpus <= old else self._urgent)[cgroup] = None
        if self._urgent or self._later:
            self._worker.wake()

    def expect_process(self, cgroup: str) -> None:
        """Have a pod widened even if it is empty, as one with no pause process is when a container starts."""
        if cgroup in self.in_force and cgroup not in self._wanted:
            self._starting.add(cgroup)
            self._urgent[cgroup] = None
            self._worker.wake()

    def retry(self) -> None:
        """Start to try again what has failed. A pod that still has the whole pool can wait for `repair`."""
        narrow = self.failures.keys() & self.in_force.keys()
        if due := narrow | self._deserted:
            self._later.update(dict.fromkeys(due))
            self._worker.wake()

    def repair(self) -> None:
        """Queue every cgroup that is wanted or has a note, such as one from an earlier run."""
        self.failures.pop("", None)
        try:
            self._notes.rewrite_if_lost()
            self._urgent.update(dict.fromkeys(self._notes.content.earlier.keys() - self._wanted.keys()))
        except Exception as error:
            self.failures[""] = describe_failure(error)
        self._later.update(dict.fromkeys([*self._wanted, *filter(None, self.failures)]))
        self._worker.wake()

    async def reset(self) -> Undoing:
        self.close()
        result = Undoing()
        try:
            for cgroup in self._notes.content.earlier:
                try:
                    if await self._release(cgroup):
                        result.done.append(f"{cgroup} has all shared CPUs again")
                except HOST_FAULTS as error:
                    result.failures.append(f"cannot put back {cgroup}: {error}")
            self._save_notes({})
        except HOST_FAULTS as error:
            result.failures.append(str(error))
        return result

    async def _converge(self) -> None:
        while queue := self._urgent or self._later:
            cgroup = next(iter(queue))
            self._urgent.pop(cgroup, None)
            self._later.pop(cgroup, None)
            try:
                await self._look_at(cgroup)
                self.failures.pop(cgroup, None)
            except Exception as error:
                self.failures[cgroup] = describe_failure(error)
            await asyncio.sleep(0)  # replies come first
        try:
            self._save_notes({})
        except Exception as error:
            self.failures[""] = describe_failure(error)

    async def _look_at(self, cgroup: str) -> None:
        cpus, noted = self._wanted.get(cgroup), cgroup in self._notes.content.earlier
        starting = cgroup in self._starting
        self._starting.discard(cgroup)
        self._deserted.discard(cgroup)
        if cpus and cpus == self.in_force.get(cgroup) and self._shows(cgroup, str(cpus)):
            return
        # kubelet is about to remove a pod's cgroup once it is empty, and systemd would bring it back for us.
        if not starting and self._tree.is_deserted(cgroup):
            self._deserted.add(cgroup)
            return
        existed = self._tree.exists(cgroup)
        try:
            if cpus and existed:
                await self._narrow(cgroup, cpus)
            elif noted and cgroup not in self._released:
                await self._release(cgroup)
        except Exception:
            if not existed or self._tree.exists(cgroup):  # or else its pod has just gone
                raise

    async def _narrow(self, cgroup: str, cpus: CpuSet) -> None:
        driver = self._writer.driver(cgroup)
        if cgroup not in self._notes.content.earlier:
            await driver.reach()
            self._note_batch(cgroup)
            if cgroup not in self._notes.content.earlier:
                return
        self._released.discard(cgroup)
        if not self._tree.read(cgroup, CPUS):
            await driver.enable(cgroup, CPUS)
        await self._set(cgroup, str(cpus))
        self.in_force[cgroup] = cpus

    async def _release(self, cgroup: str) -> bool:
        """Return whether the cgroup was still there."""
        if exists := self._tree.exists(cgroup):
            earlier = self._notes.content.earlier[cgroup]
            if not self._shows(cgroup, earlier):
                await self._set(cgroup, earlier)
        else:
            self._tree.require_mounted()
        self._released.add(cgroup)
        self._unconfirmed.discard(cgroup)
        self.in_force.pop(cgroup, None)
        return exists

    def _shows(self, cgroup: str, value: str) -> bool:
        return cgroup not in self._unconfirmed and self._tree.read(cgroup, CPUS) == value

    async def _set(self, cgroup: str, value: str) -> None:
        self._unconfirmed.add(cgroup)
        await self._writer.driver(cgroup).set(cgroup, CPUS, value)
        self._unconfirmed.discard(cgroup)

    def _note_batch(self, first: str) -> None:
        """Note the earlier cpuset of this cgroup, and of all others that are about to be narrowed."""
        earlier, every_cpu = {}, str(self._tree.every_cpu())
        for cgroup in self._wanted.keys() - self._notes.content.earlier.keys() - self.foreign:
            try:
                value = self._tree.read(cgroup, CPUS)
                if value == every_cpu and cgroup.endswith(".slice"):  # as systemd leaves it once it is unset
                    earlier[cgroup] = ""
                elif not value or self._shared <= CpuSet.parse(value):
                    earlier[cgroup] = value
                else:
                    self.foreign.add(cgroup)
            except HOST_FAULTS:
                if cgroup == first:
                    raise
        self._save_notes(earlier)

    def _save_notes(self, added: dict[str, str]) -> None:
        if added or self._released:
            kept = {
                key: value for key, value in self._notes.content.earlier.items() if key not in self._released
            }
            self._notes.save(_HomeNotes(kept | added))
            self._released.clear()
