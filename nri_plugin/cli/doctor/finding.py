"""What one check found."""

from dataclasses import dataclass
from enum import StrEnum


class Status(StrEnum):
    """How a check came out."""

    OK = "ok"
    UNCHECKED = "unchecked"  # it cannot be seen from here
    WARNING = "warning"  # placement works, but less well than it could
    FAULT = "fault"


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`'s report, with its fix."""

    check: str
    status: Status
    text: str
    fix: str = ""
