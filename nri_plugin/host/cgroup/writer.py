"""Changes to the host's cgroups, each made so that it can be undone."""

from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

from nri_plugin.host.cgroup.drivers import Cgroupfs, Systemd
from nri_plugin.host.cgroup.systemd import SystemdBus
from nri_plugin.host.cgroup.tree import CPUS, QUOTA, WEIGHT, CgroupTree, HostError, TurnedDown
from nri_plugin.host.earlier_values import EarlierValues, Purpose
from nri_plugin.host.files import OpenFile
from nri_plugin.topology.cpuset import EMPTY, CpuSet

FILES = {
    Purpose.FENCE: CPUS,
    Purpose.SERVICES: CPUS,
    Purpose.SANDBOX: CPUS,
    Purpose.QUOTA: QUOTA,
    Purpose.WEIGHT: WEIGHT,
}


class CgroupWriter:
    """Sets cgroups' values through the right driver, and notes each earlier one.

    All but `narrow` look before they write, so calling one again repairs drift and otherwise does nothing.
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
        self._in_force: dict[tuple[Purpose, str], CpuSet] = {}  # cpusets that no parent narrows further
        self._open: dict[str, OpenFile] = {}  # by cgroup, the cpusets that `narrow` has written

    def close(self) -> None:
        self.bus.close()
        for cgroup in list(self._open):
            self._open.pop(cgroup).close()

    def earlier(self, purpose: Purpose, cgroup: str) -> str:
        """The value without us."""
        noted = self.notes.of(purpose).get(cgroup)
        return self.tree.read(cgroup, FILES[purpose]) if noted is None else noted

    async def confine(self, purpose: Purpose, cgroups: Iterable[str], cpus: CpuSet) -> None:
        wanted = str(cpus)
        for cgroup in cgroups:
            self._in_force.pop((purpose, cgroup), None)
            await self._set(purpose, cgroup, wanted)
            # One that needed no write has no note, and `narrow` makes none.
            if self._has_all(cgroup, wanted, cpus) and cgroup in self.notes.of(purpose):
                self._in_force[purpose, cgroup], self._last_set[purpose, cgroup] = cpus, wanted

    def narrow(self, purpose: Purpose, cgroups: Iterable[str], cpus: CpuSet) -> bool:
        """A quick `confine` under the cgroupfs driver, for a reply that waits. If it says no, use that.

        A part of what was wholly in force is so too, so this neither looks first nor reads back.
        """
        wanted = str(cpus)
        line = f"{wanted}\n".encode()
        for cgroup in cgroups:
            key = purpose, cgroup
            if cpus.mask & ~self._in_force.pop(key, EMPTY).mask:
                return False
            try:
                if cgroup not in self._open:
                    self._open[cgroup] = OpenFile(f"{self.tree.root}{cgroup}/{CPUS}")
                # The kernel ignores the spaces. On a simulated host they cover the rest of the last line.
                self._open[cgroup].write(line.ljust(len(self._last_set.get(key, "")) + 1))
            except OSError:  # the kernel's answer if the cgroup has been made anew
                self._close_file(cgroup)
                return False
            self._in_force[key], self._last_set[key] = cpus, wanted
        return True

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
                await self._driver(cgroup).create(cgroup)
            if weight and cgroup not in self.notes.of(Purpose.WEIGHT):
                self.notes.add(Purpose.WEIGHT, cgroup, "")
        if weight:
            await self._set(Purpose.WEIGHT, cgroup, weight)

    async def put_back(self, purpose: Purpose, cgroup: str) -> str:
        """Undo one noted change. Says what was done, if anything was left to do."""
        if not self.tree.exists(cgroup):  # and systemd would bring it back if we set a property
            self.tree.require_mounted()
            done = ""
        elif purpose is Purpose.CREATED:
            if self.tree.holds_anything(cgroup):
                return f"{cgroup} stays, because it holds containers"
            await self._driver(cgroup).remove(cgroup)
            done = f"removed {cgroup}"
        elif purpose is Purpose.QUOTA and self._is_new_quota(cgroup, self.tree.read(cgroup, QUOTA)):
            done = ""
        else:
            value = self.notes.of(purpose)[cgroup]
            await self._write(purpose, cgroup, value)
            done = f"{cgroup}/{FILES[purpose]} is {value or 'unset'} again"
        self._forget(purpose, cgroup)
        return done

    def _has_all(self, cgroup: str, wanted: str, cpus: CpuSet) -> bool:
        """Raises HostError if it has others, as a cpuset with nothing inside its parent's silently does."""
        if (effective := self.tree.read(cgroup, f"{CPUS}.effective")) in (wanted, ""):
            return True
        if not CpuSet.parse(effective) <= cpus:
            raise HostError(f"the cpuset of a parent of {cgroup} has none of the shared CPUs")
        return False

    def _is_new_quota(self, cgroup: str, current: str) -> bool:
        return not current.startswith("max") and current != self.notes.of(Purpose.QUOTA)[cgroup]

    async def _set(self, purpose: Purpose, cgroup: str, value: str) -> None:
        key = purpose, cgroup
        sure = key not in self._unconfirmed
        if sure and self._last_set.get(key, value) != value:
            # Going from one value of ours to the next, as for each pinned container, needs no look.
            await self._write(purpose, cgroup, value)
        else:
            current = self.tree.read(cgroup, FILES[purpose])
            self._close_file(cgroup)  # so that no look at a cgroup made anew vouches for the old one's file
            if sure and current == value:
                return
            async with self._noted(purpose, cgroup, current):
                if not current:
                    await self._driver(cgroup).enable(cgroup, FILES[purpose])
                await self._write(purpose, cgroup, value)
        self._last_set[key] = value

    @asynccontextmanager
    async def _noted(self, purpose: Purpose, cgroup: str, earlier: str) -> AsyncIterator[None]:
        """Around a change. A first one that is turned down leaves no note, which `reset` would fail over."""
        first = cgroup not in self.notes.of(purpose)
        if first:
            await self._driver(cgroup).reach()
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
        self._in_force.pop((purpose, cgroup), None)
        self._close_file(cgroup)

    def _close_file(self, cgroup: str) -> None:
        if file := self._open.pop(cgroup, None):
            file.close()

    async def _write(self, purpose: Purpose, cgroup: str, value: str) -> None:
        self._unconfirmed.add((purpose, cgroup))
        await self._driver(cgroup).set(cgroup, FILES[purpose], value)
        self._unconfirmed.discard((purpose, cgroup))

    def _driver(self, cgroup: str) -> Cgroupfs | Systemd:
        # system.slice is systemd's whichever driver kubelet uses.
        return self._systemd if cgroup.endswith(".slice") else self._cgroupfs
