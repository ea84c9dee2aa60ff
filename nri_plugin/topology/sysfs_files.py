"""The formats of sysfs files. A file that is absent, or that the kernel will not show, reads as None."""

import re
from pathlib import Path

from nri_plugin.topology.cpuset import CpuSet


class BadTopology(ValueError):
    """The machine cannot be read. The message names the file."""


def read_text(path: Path) -> str | None:
    try:
        # Some kernels end their lists with a NUL.
        return path.read_bytes().decode(errors="replace").strip("\0\r\n ")
    except OSError:
        return None


def read_number(path: Path) -> int | None:
    text = read_text(path)
    return int(text) if text and text.isdecimal() else None


def read_cpus(folder: Path, *names: str) -> CpuSet | None:
    """Return the first of these files that is there, be it a list or a hexadecimal mask."""
    for name in names:
        text = read_text(folder / name)
        if text is None:
            continue
        try:
            return CpuSet(int(text.replace(",", ""), 16)) if _is_mask(name) else CpuSet.parse(text)
        except ValueError as error:
            raise BadTopology(f"{folder / name} does not hold a set of CPUs: {error}") from None
    return None


def numbered(folder: Path, pattern: str) -> dict[int, Path]:
    """Return the entries that match `pattern`, by the number in its one group, in order."""
    try:
        matches = [(re.fullmatch(pattern, entry.name), entry) for entry in folder.iterdir()]
    except OSError:
        return {}
    return dict(sorted((int(match[1]), entry) for match, entry in matches if match))


def _is_mask(name: str) -> bool:
    return name.endswith(("map", "siblings"))
