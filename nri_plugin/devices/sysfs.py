"""The hardware behind a container's device files, by way of sysfs."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from nri_plugin.model.pod import DeviceNode
from nri_plugin.topology.cpuset import MAX_ID

# The runtime does not say that a container is privileged, but it gives one every device of the host:
# among them /dev/mem, /dev/kmsg or /dev/tty0, and often more than any workload asks for.
_HOST_ONLY = {("c", 1, 1), ("c", 1, 11), ("c", 4, 0)}
MAX_DEVICES = 128

_VFIO_GROUP = re.compile(r".*/vfio/(?:noiommu-)?([0-9]+)")
_MAX_STACKING = 8


def count_by_node(host_root: Path, files: Sequence[DeviceNode], types: str = "bc") -> Counter[int]:
    """Count the devices behind the files of these types, by node. One device often has several files."""
    if not files or _looks_privileged(files):
        return Counter()
    sysfs = (host_root / "sys").resolve()
    found: dict[Path, int] = {}
    for file in (file for file in files if file.type in types):
        with suppress(OSError, ValueError, RuntimeError):  # unplugged meanwhile, or a loop of links
            found.update(filter(None, (_on_bus(sysfs, device) for device in _hardware_of(sysfs, file))))
    return Counter(found.values())


def _looks_privileged(files: Sequence[DeviceNode]) -> bool:
    return len(files) > MAX_DEVICES or any(
        (file.type, file.major, file.minor) in _HOST_ONLY for file in files
    )


def _hardware_of(sysfs: Path, file: DeviceNode) -> Iterator[Path]:
    entry = sysfs / "dev" / ("block" if file.type == "b" else "char") / f"{file.major}:{file.minor}"
    if group := _VFIO_GROUP.fullmatch(entry.resolve().as_posix()) or _VFIO_GROUP.fullmatch(file.path):
        return sysfs.glob(f"kernel/iommu_groups/{group[1]}/devices/*")
    return _beneath(entry, _MAX_STACKING)


def _beneath(device: Path, depth: int) -> Iterator[Path]:
    """Yield a device, and the disks that it is built on if it is LVM, RAID or multipath."""
    yield device / "device" if (device / "device/numa_node").exists() else device
    if depth:
        for lower in (*device.glob("slaves/*"), *device.glob("multipath/*")):
            yield from _beneath(lower, depth - 1)


def _on_bus(sysfs: Path, device: Path) -> tuple[Path, int] | None:
    """Return the nearest bus device above a device for which the firmware names a node, and that node."""
    device = device.resolve()
    for directory in (device, *device.parents):
        if not directory.is_relative_to(sysfs):
            break
        with suppress(FileNotFoundError):
            if 0 <= (node := int((directory / "numa_node").read_text())) <= MAX_ID:
                return directory, node
    return None
