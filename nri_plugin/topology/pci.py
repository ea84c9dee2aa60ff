"""PCI devices and their NUMA nodes, from sysfs."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from nri_plugin.topology.cpuset import MAX_ID
from nri_plugin.topology.sysfs_files import read_number, read_text

_DEVICES = "sys/bus/pci/devices"
# NVIDIA's library writes the domain with eight digits, and lspci leaves it out.
_ADDRESS = re.compile(r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])")
_ROOT = re.compile(r"pci[0-9a-f]{4,8}:[0-9a-f]{2}")

# By the start of the class code. The rest are bridges and the platform's own parts, which no pod is given.
_KINDS = {
    "0x01": "storage",
    "0x02": "network",
    "0x03": "gpu",
    "0x0b40": "accelerator",
    "0x0c04": "storage",
    "0x0c06": "network",
    "0x12": "accelerator",
}


@dataclass(frozen=True)
class PciDevice:
    """A PCI function that work can be near to or far from."""

    address: str
    kind: str  # gpu, accelerator, network or storage
    id: str = ""  # the vendor's and the device's, as in 10de:2330
    driver: str = ""
    node: int | None = None  # None if the firmware gives it none


def read_devices(host_root: Path) -> tuple[PciDevice, ...]:
    """Return the PCI devices, in the order of their addresses."""
    found = []
    for path in sorted((host_root / _DEVICES).glob("*")):
        code = read_text(path / "class") or ""
        if kind := _KINDS.get(code[:6]) or _KINDS.get(code[:4]):
            ids = ((read_text(path / name) or "?").removeprefix("0x") for name in ("vendor", "device"))
            found.append(PciDevice(path.name, kind, ":".join(ids), _driver(path), _node(path)))
    return tuple(found)


def is_address(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name.lower()))


def node_of_address(host_root: Path, address: str) -> int | None:
    """Return a device's NUMA node. None for a bad address, no such device, or no node from the firmware."""
    match = _ADDRESS.fullmatch(address.strip().lower())
    return _node(host_root / _DEVICES / f"{int(match[1] or '0', 16):04x}:{match[2]}") if match else None


def node_of_root(host_root: Path, root: str) -> int | None:
    """Return the node of a root complex, such as `pci0000:80`. sysfs has it only on the devices beneath."""
    if not _ROOT.fullmatch(root := root.strip().lower()):
        return None
    nodes = {_node(device) for device in (host_root / "sys/devices" / root).glob("*:*:*.*")} - {None}
    return nodes.pop() if len(nodes) == 1 else None


def _driver(device: Path) -> str:
    with suppress(OSError):
        return (device / "driver").readlink().name
    return ""


def _node(device: Path) -> int | None:
    node = read_number(device / "numa_node")  # -1 is no number to it
    return node if node is not None and node <= MAX_ID else None
