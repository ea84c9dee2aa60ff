"""The two ways to change a cgroup. Values are spelled as in its files, and an empty one means unset."""

from contextlib import suppress
from pathlib import PurePosixPath

from nri_plugin.host.cgroup.systemd import UNSET, SystemdBus
from nri_plugin.host.cgroup.tree import CPUS, QUOTA, WEIGHT, CgroupTree
from nri_plugin.host.errors import HostError, TurnedDown
from nri_plugin.model.pod import DEFAULT_PERIOD
from nri_plugin.topology.cpuset import CpuSet

_DEFAULT_WEIGHT = "100"


class Cgroupfs:
    """The driver that writes a cgroup's files. No method ever yields to the event loop."""

    def __init__(self, tree: CgroupTree) -> None:
        self._tree = tree

    async def reach(self) -> None:
        """Files need no connection."""

    async def set(self, cgroup: str, file: str, value: str) -> None:
        if file == CPUS and not value:
            self._unset_cpus(cgroup)
            return
        value = value or (_DEFAULT_WEIGHT if file == WEIGHT else "max")
        self._tree.write(cgroup, file, value)

    async def enable(self, cgroup: str, file: str) -> None:
        """Enable a file's controller in every ancestor, without which the cgroup has no such file."""
        controller = file.partition(".")[0]
        for ancestor in map(str, reversed(PurePosixPath(cgroup).parents)):
            enabled = self._tree.read(ancestor, "cgroup.subtree_control").replace("+", "").split()
            if controller not in enabled and (self._tree.path(ancestor) / "cgroup.subtree_control").exists():
                self._tree.write(
                    ancestor,
                    "cgroup.subtree_control",
                    " ".join(f"+{name}" for name in [*enabled, controller]),
                )

    async def create(self, cgroup: str) -> None:
        try:
            self._tree.path(cgroup).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise TurnedDown(f"cannot create {cgroup}: {error.strerror}") from error

    async def remove(self, cgroup: str) -> None:
        with suppress(OSError):  # the kernel's own files go with their directory
            (self._tree.path(cgroup) / WEIGHT).unlink()
        self._tree.path(cgroup).rmdir()

    def _unset_cpus(self, cgroup: str) -> None:
        # The kernel may refuse to empty a cpuset that has processes, and every CPU means the same.
        if every_cpu := self._tree.every_cpu():
            self._tree.write(cgroup, CPUS, str(every_cpu))
        with suppress(HostError):
            self._tree.write(cgroup, CPUS, "")


class Systemd:
    """The driver that sets a slice's properties, since systemd overwrites what is written to its files."""

    def __init__(self, tree: CgroupTree, bus: SystemdBus) -> None:
        self._tree = tree
        self._bus = bus

    async def reach(self) -> None:
        """Connect before a change is noted, or `reset` would fail over one that was never sent."""
        await self._bus.connect()

    async def set(self, cgroup: str, file: str, value: str) -> None:
        if file == CPUS:
            await self._set_cpus(cgroup, CpuSet.parse(value))
        elif file == QUOTA:
            await self._bus.set_property(_unit(cgroup), "CPUQuotaPerSecUSec", _quota_per_second(value))
            if value.startswith("max") and self._tree.read(cgroup, QUOTA)[:1].isdigit():
                raise HostError(f"systemd accepted that {cgroup} has no quota, but {QUOTA} still shows one")
        else:
            await self._bus.set_property(_unit(cgroup), "CPUWeight", int(value) if value else UNSET)
            if value:
                self._confirm(cgroup, WEIGHT, value)

    async def enable(self, cgroup: str, file: str) -> None:
        """systemd enables the controllers that a unit's properties need."""

    async def create(self, cgroup: str) -> None:
        await self._bus.start(_unit(cgroup))

    async def remove(self, cgroup: str) -> None:
        await self._bus.stop(_unit(cgroup))

    async def _set_cpus(self, cgroup: str, cpus: CpuSet) -> None:
        # Emptying the property leaves the old CPUs in force, so widen it first.
        if applied := cpus or self._tree.every_cpu():
            mask = applied.mask.to_bytes((applied.mask.bit_length() + 7) // 8, "little")
            await self._bus.set_property(_unit(cgroup), "AllowedCPUs", mask)
            self._confirm(cgroup, CPUS, str(applied))
        if not cpus:
            await self._bus.set_property(_unit(cgroup), "AllowedCPUs", b"")

    def _confirm(self, cgroup: str, file: str, value: str) -> None:
        """Read a value back, as systemd only logs one that the kernel refuses."""
        if self._tree.read(cgroup, file) != value:
            raise HostError(
                f"systemd accepted a new value for {cgroup}/{file}, but the file does not show it"
            )


def _unit(cgroup: str) -> str:
    return cgroup.rpartition("/")[2]


def _quota_per_second(cpu_max: str) -> int:
    quota, _, period = cpu_max.partition(" ")
    if quota in ("", "max"):
        return UNSET
    return int(quota) * 1_000_000 // int(period or DEFAULT_PERIOD)
