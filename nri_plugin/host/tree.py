"""The cgroup v2 file system under the host's root."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nri_plugin.topology.cpuset import EMPTY, CpuSet

CPUS = "cpuset.cpus"
QUOTA = "cpu.max"
WEIGHT = "cpu.weight"

_MAX_FILE_BYTES = 1 << 16
# Never wait on a file, nor follow one out of the root. Windows has neither the flags nor cgroups.
_CAREFULLY = getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_NOFOLLOW", 0)


class HostError(Exception):
    """The host would not do what we asked. The message says why."""


class TurnedDown(HostError):
    """The host said no, so it is certain that nothing has changed."""


# What a host that misbehaves can raise, as opposed to a bug of ours.
HOST_FAULTS = (HostError, OSError, ValueError)


class CgroupTree:
    """A cgroup is named by its path from the tree's root, such as `/kubepods/burstable`."""

    def __init__(self, host_root: Path) -> None:
        self.root = host_root / "sys/fs/cgroup"
        self._cpu_dir = host_root / "sys/devices/system/cpu"

    def path(self, cgroup: str) -> Path:
        return self.root / cgroup.lstrip("/")

    def exists(self, cgroup: str) -> bool:
        return self.path(cgroup).is_dir()

    # Reading and writing are in the start path of containers, where pathlib would triple their cost.
    def read(self, cgroup: str, file: str) -> str:
        """Empty if there is no such file."""
        try:
            descriptor = os.open(f"{self.root}{cgroup}/{file}", os.O_RDONLY | _CAREFULLY)
        except FileNotFoundError:
            return ""
        try:
            return os.read(descriptor, _MAX_FILE_BYTES).decode().strip()
        except OSError as error:
            raise HostError(f"cannot read {cgroup}/{file}: {error.strerror}") from error
        finally:
            os.close(descriptor)

    def write(self, cgroup: str, file: str, value: str) -> None:
        try:
            descriptor = os.open(f"{self.root}{cgroup}/{file}", os.O_WRONLY | os.O_CREAT | _CAREFULLY, 0o644)
        except OSError as error:
            raise TurnedDown(f"cannot write {cgroup}/{file}: {error.strerror}") from error
        try:
            os.ftruncate(descriptor, os.write(descriptor, f"{value}\n".encode()))
        except OSError as error:
            raise TurnedDown(f"the kernel refused {value!r} for {cgroup}/{file}: {error.strerror}") from error
        finally:
            os.close(descriptor)

    def is_deserted(self, cgroup: str) -> bool:
        """Whether the kernel says that no process runs in or below it."""
        return "populated 0" in self.read(cgroup, "cgroup.events")

    def holds_anything(self, cgroup: str) -> bool:
        return (
            "populated 1" in self.read(cgroup, "cgroup.events")
            or bool(self.read(cgroup, "cgroup.procs"))
            or any(child.is_dir() for child in self.path(cgroup).iterdir())
        )

    def every_cpu(self) -> CpuSet:
        """Those too that may come online later."""
        for name in ("possible", "present", "online"):
            with suppress(FileNotFoundError):
                return CpuSet.parse((self._cpu_dir / name).read_text())
        return EMPTY

    def require_mounted(self) -> None:
        if not self.exists("/"):
            raise HostError(f"there are no cgroups at {self.root}")

    def require_v2(self) -> None:
        if self._is_v1:
            raise HostError("this node uses cgroup v1")

    @cached_property
    def _is_v1(self) -> bool:
        mounts = ("cpuset", "cpu", "cpu,cpuacct", "unified")
        return not (self.root / "cgroup.controllers").exists() and any(map(self.exists, mounts))
