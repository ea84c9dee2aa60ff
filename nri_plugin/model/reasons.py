"""Why a container is where it is. Refusals, Events, logs and metrics are all views of these."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class Code(StrEnum):
    """The kind of a reason. Each is also a metric's label value, so the set stays small and fixed."""

    PINNED = "pinned"
    CONFINED = "confined"
    SHARED = "shared"
    PLATFORM = "platform"
    UNTOUCHED = "untouched"
    DETAIL = "detail"
    PROFILE = "profile"  # what a profile gave it
    NEAR_MISS = "near-miss"  # in a dry run, the one small edit that would have it pinned

    MISALIGNED = "misaligned"
    FELL_BACK = "fell-back"
    OVERFLOWED = "overflowed"
    IGNORED = "ignored"
    NEEDS_RESTART = "needs-restart"
    UNMET = "unmet"  # a requirement of a container that could not be refused
    UNKNOWN = "unknown"  # something was capped, or could not be parsed or seen
    NOT_IN_FORCE = "not-in-force"  # the kernel does not have what we set
    NOT_QUIET = "not-quiet"
    MEMORY_SHORT = "memory-short"  # its memory is bound to nodes that have too little available

    BAD_ANNOTATION = "bad-annotation"
    NOT_ELIGIBLE = "not-eligible"
    NO_CPUS = "no-cpus"
    NO_MEMORY = "no-memory"
    ALIGNMENT = "alignment"
    AFFINITY = "affinity"
    ANTI_AFFINITY = "anti-affinity"
    DEVICES = "devices"


_NORMAL = frozenset(
    {Code.PINNED, Code.CONFINED, Code.SHARED, Code.PLATFORM, Code.UNTOUCHED}
    | {Code.DETAIL, Code.PROFILE, Code.NEAR_MISS}
)
_REFUSALS = frozenset(
    {Code.BAD_ANNOTATION, Code.NOT_ELIGIBLE, Code.NO_CPUS, Code.NO_MEMORY}
    | {Code.ALIGNMENT, Code.AFFINITY, Code.ANTI_AFFINITY, Code.DEVICES}
)
# Those that a running container can have.
WARNING_CODES = tuple(code for code in Code if code not in _NORMAL | _REFUSALS)


class Reason(NamedTuple):
    """One thing to say about a container: a code for programs, and a sentence for people."""

    code: Code
    text: str

    @property
    def warning(self) -> bool:
        return self.code not in _NORMAL


# These codes each cover many causes, which only the text tells apart.
TOLD_BY_TEXT = (Code.UNKNOWN, Code.NOT_QUIET)


class Refused(Exception):
    """The container must not be created, or resized. Nothing was allocated."""

    def __init__(self, reasons: Iterable[Reason]) -> None:
        self.reasons = tuple(reasons)
        super().__init__("; ".join(reason.text for reason in self.reasons))
