"""The cgroup v2 file system under the host's root."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

from nri_plugin.host.errors import HostError, TurnedDown
from nri_plugin.host.files import is_folder, read_file, write_file
from nri_plugin.topology.cpuset import EMPTY, CpuSet

CPUS = "cpuset.cpus"
QUOTA = "cpu.max"
WEIGHT = "cpu.weight"


# What a host that misbehaves can raise, as opposed to a bug of ours.
HOST_FAULTS = (HostError, OSError, ValueError)


class CgroupTree:
    """Reads and writes cgroups' files. A cgroup is named by its path, such as `/kubepods/burstable`."""

    def __init__(self, host_root: Path) -> None:
        self.root = host_root / "sys/fs/cgroup"
        self._cpu_dir = host_root / "sys/devices/system/cpu"

    def path(self, cgroup: str) -> Path:
        return self.root / cgroup.lstrip("/")

    def exists(self, cgroup: str) -> bool:
        return is_folder(f"{self.root}/{cgroup}")

    def read(self, cgroup: str, file: str) -> str:
        """Return a file's text, or "" if there is no such file."""
        try:
            return read_file(f"{self.root}{cgroup}/{file}")
        except FileNotFoundError:
            return ""
        except OSError as error:
            raise HostError(f"cannot read {cgroup}/{file}: {error.strerror}") from error

    def write(self, cgroup: str, file: str, value: str) -> None:
        try:
            write_file(f"{self.root}{cgroup}/{file}", value, create=True)
        except OSError as error:
            what = "cannot write" if error.filename else f"the kernel refused {value!r} for"
            raise TurnedDown(f"{what} {cgroup}/{file}: {error.strerror}") from error

    def is_deserted(self, cgroup: str) -> bool:
        """Return whether the kernel says that no process runs in or below it."""
        return "populated 0" in self.read(cgroup, "cgroup.events")

    def holds_anything(self, cgroup: str) -> bool:
        return (
            "populated 1" in self.read(cgroup, "cgroup.events")
            or bool(self.read(cgroup, "cgroup.procs"))
            or any(child.is_dir() for child in self.path(cgroup).iterdir())
        )

    def every_cpu(self) -> CpuSet:
        """Return all CPUs, including those that may come online later."""
        for name in ("possible", "present", "online"):
            with suppress(FileNotFoundError):
                return CpuSet.parse((self._cpu_dir / name).read_text())
        return EMPTY

    def require_mounted(self) -> None:
        if not self.exists("/"):
            raise HostError(f"there are no cgroups at {self.root}")

    def require_kubelets(self, kubepods: str) -> None:
        """Raise if this is a kernel's tree without kubepods, such as that of our own container."""
        if not self.exists("/") or ((self.root / "cgroup.procs").exists() and not self.exists(kubepods)):
            raise HostError(f"kubelet's cgroups are not under {self.root}")

    def require_v2(self) -> None:
        if self._is_v1:
            raise HostError("this node uses cgroup v1")

    @cached_property
    def _is_v1(self) -> bool:
        mounts = ("cpuset", "cpu", "cpu,cpuacct", "unified")
        return not (self.root / "cgroup.controllers").exists() and any(map(self.exists, mounts))
