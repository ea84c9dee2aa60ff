"""A Linux container's cgroup settings, which NRI and CRI spell alike, in the engine's terms."""

import re
from collections.abc import Iterable
from typing import Protocol

from nri_plugin.model.pod import DEFAULT_PERIOD, Resources, millicpu_from_cgroup

_PAGE_SIZE = re.compile(r"([0-9]{1,6})([KMGT]?)i?B")
_UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30, "T": 1 << 40}


class HugepageLimit(Protocol):
    """A container's limit on huge pages of one size."""

    page_size: str
    limit: int


def from_cgroup(
    shares: int, quota: int, period: int, memory: int, hugepages: Iterable[HugepageLimit]
) -> Resources:
    """Return the resources that these cgroup settings stand for. Raises ValueError."""
    period = period or DEFAULT_PERIOD
    return Resources(
        millicpu=millicpu_from_cgroup(shares, quota, period),
        quota=quota,
        period=period,
        memory=max(memory, 0),
        hugepages={_bytes_of(each.page_size): each.limit for each in hugepages if each.limit},
    )


def _bytes_of(page_size: str) -> int:
    match = _PAGE_SIZE.fullmatch(page_size)
    if not match:
        raise ValueError(f"{page_size[:40]!r} is not a huge page size such as 2MB")
    return int(match[1]) * _UNITS[match[2]]
