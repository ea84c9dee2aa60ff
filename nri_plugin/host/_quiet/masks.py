"""CPU sets as the kernel's hexadecimal masks, which have a comma after each 32 bits."""

import re

from nri_plugin.topology.cpuset import CpuSet


def parse_mask(text: str) -> CpuSet:
    """Raises ValueError."""
    if not re.fullmatch(r"[0-9a-fA-F,]+", text := text.strip()):
        raise ValueError(f"{text[:40]!r} is not a mask of CPUs")
    return CpuSet(int("".join(group.zfill(8) for group in text.split(",")), 16))


def format_mask(cpus: CpuSet, like: str) -> str:
    """As wide as the mask `like`."""
    digits = f"{cpus.mask:x}".zfill(len(like.replace(",", "")))
    return re.sub(r"(?<=.)(?=(.{8})+$)", ",", digits)
