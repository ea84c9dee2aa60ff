"""Changes to the host's cgroups, each made so that it can be undone."""

from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from nri_plugin.host.cgroup.drivers import Cgroupfs, Systemd
from nri_plugin.host.cgroup.systemd import SystemdBus
from nri_plugin.host.cgroup.tree import CPUS, HOST_FAULTS, QUOTA, WEIGHT, CgroupTree
from nri_plugin.host.earlier_values import EarlierValues, Purpose
from nri_plugin.host.errors import HostError, TurnedDown
from nri_plugin.topology.cpuset import CpuSet

_FILES = {
    Purpose.FENCE: CPUS,
    Purpose.SERVICES: CPUS,
    Purpose.SANDBOX: CPUS,
    Purpose.QUOTA: QUOTA,
    Purpose.WEIGHT: WEIGHT,
}


@dataclass
class Undoing:
    """What was put back, and why the rest could not be. The rest keeps its notes, for the next try."""

    done: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, other: "Undoing") -> None:
        self.done += other.done
        self.failures = list(dict.fromkeys(self.failures + other.failures))


class CgroupWriter:
    """Sets cgroups' values through the right driver, and notes each earlier one.

    Calling a method again with the same value repairs drift and otherwise does nothing.
    """

    def __init__(self, host_root: Path) -> None:
        self.tree = CgroupTree(host_root)
        self.notes = EarlierValues(host_root)
        self.bus = SystemdBus(host_root)
        self._cgroupfs = Cgroupfs(self.tree)
        self._systemd = Systemd(self.tree, self.bus)
        # A call that timed out may yet land, so for these the file proves nothing.
        self._unconfirmed: set[tuple[Purpose, str]] = set()
        self._last_set: dict[tuple[Purpose, str], str] = {}

    def earlier(self, purpose: Purpose, cgroup: str) -> str:
        """Return the value that the cgroup would have without us."""
        noted = self.notes.of(purpose).get(cgroup)
        return self.tree.read(cgroup, _FILES[purpose]) if noted is None else noted

    async def confine(self, purpose: Purpose, cgroups: Iterable[str], cpus: CpuSet) -> None:
        wanted = str(cpus)
        for cgroup in cgroups:
            await self._set(purpose, cgroup, wanted)
            # A cpuset with nothing inside its parent's silently gets all of the parent's.
            effective = self.tree.read(cgroup, f"{CPUS}.effective")
            if effective not in (wanted, "") and not CpuSet.parse(effective) <= cpus:
                raise HostError(f"the cpuset of a parent of {cgroup} has none of the shared CPUs")

    async def lift_quota(self, cgroup: str) -> None:
        current = self.tree.read(cgroup, QUOTA)
        if current.startswith("max") and (Purpose.QUOTA, cgroup) not in self._unconfirmed:
            return
        async with self._noted(Purpose.QUOTA, cgroup, current):
            if self._is_new_quota(cgroup, current):  # a quota is never ours, so the latest one is kubelet's
                self.notes.add(Purpose.QUOTA, cgroup, current)
            await self._write(Purpose.QUOTA, cgroup, " ".join(["max", *current.split()[1:]]))

    async def create_with_weight(self, cgroup: str, weight: str) -> None:
        self.tree.require_v2()
        if not self.tree.exists(cgroup):
            self.tree.require_mounted()
            async with self._noted(Purpose.CREATED, cgroup, ""):
                await self.driver(cgroup).create(cgroup)
            if weight and cgroup not in self.notes.of(Purpose.WEIGHT):
                self.notes.add(Purpose.WEIGHT, cgroup, "")
        if weight:
            await self._set(Purpose.WEIGHT, cgroup, weight)

    async def put_back_all(self, purposes: Iterable[Purpose], keep: Collection[str] = ()) -> Undoing:
        """Undo every noted change with one of these purposes, except in the cgroups to `keep`."""
        result = Undoing()
        try:
            noted = [
                (each, cgroup) for each in purposes for cgroup in self.notes.of(each) if cgroup not in keep
            ]
        except HOST_FAULTS as error:
            return Undoing(failures=[str(error)])
        for purpose, cgroup in noted:
            try:
                if line := await self.put_back(purpose, cgroup):
                    result.done.append(line)
            except HOST_FAULTS as error:
                result.failures.append(f"cannot put back {cgroup}: {error}")
        return result

    async def put_back(self, purpose: Purpose, cgroup: str) -> str:
        """Undo one noted change. Return what was done, if anything was left to do."""
        if not self.tree.exists(cgroup):  # and systemd would bring it back if we set a property
            self.tree.require_mounted()
            done = ""
        elif purpose is Purpose.CREATED:
            if self.tree.holds_anything(cgroup):
                return f"{cgroup} stays, because it holds containers"
            await self.driver(cgroup).remove(cgroup)
            done = f"removed {cgroup}"
        elif purpose is Purpose.QUOTA and self._is_new_quota(cgroup, self.tree.read(cgroup, QUOTA)):
            done = ""
        else:
            value = self.notes.of(purpose)[cgroup]
            await self._write(purpose, cgroup, value)
            done = f"{cgroup}/{_FILES[purpose]} is {value or 'unset'} again"
        self._forget(purpose, cgroup)
        return done

    def _is_new_quota(self, cgroup: str, current: str) -> bool:
        return not current.startswith("max") and current != self.notes.of(Purpose.QUOTA)[cgroup]

    async def _set(self, purpose: Purpose, cgroup: str, value: str) -> None:
        key = purpose, cgroup
        sure = key not in self._unconfirmed
        if sure and self._last_set.get(key, value) != value:
            # Going from one value of ours to the next, as for each pinned container, needs no look.
            await self._write(purpose, cgroup, value)
        else:
            current = self.tree.read(cgroup, _FILES[purpose])
            if sure and current == value:
                return
            async with self._noted(purpose, cgroup, current):
                if not current:
                    await self.driver(cgroup).enable(cgroup, _FILES[purpose])
                await self._write(purpose, cgroup, value)
        self._last_set[key] = value

    @asynccontextmanager
    async def _noted(self, purpose: Purpose, cgroup: str, earlier: str) -> AsyncIterator[None]:
        """Note the earlier value around a change. If the first is turned down, drop the note again."""
        first = cgroup not in self.notes.of(purpose)
        if first:
            await self.driver(cgroup).reach()
            self.notes.add(purpose, cgroup, earlier)
        try:
            yield
        except TurnedDown:
            if first:
                self._forget(purpose, cgroup)
            raise

    def _forget(self, purpose: Purpose, cgroup: str) -> None:
        self.notes.drop(purpose, cgroup)
        self._unconfirmed.discard((purpose, cgroup))
        self._last_set.pop((purpose, cgroup), None)

    async def _write(self, purpose: Purpose, cgroup: str, value: str) -> None:
        self._unconfirmed.add((purpose, cgroup))
        await self.driver(cgroup).set(cgroup, _FILES[purpose], value)
        self._unconfirmed.discard((purpose, cgroup))

    def driver(self, cgroup: str) -> Cgroupfs | Systemd:
        # system.slice is systemd's whichever driver kubelet uses.
        return self._systemd if cgroup.endswith(".slice") else self._cgroupfs
