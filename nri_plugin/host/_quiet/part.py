"""What the kinds of quiet have in common."""

import errno
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from nri_plugin.engine.changes import HostPlan, QuietCpus
from nri_plugin.host._files import read_file, write_file
from nri_plugin.host.tree import HostError

NEEDS_ACCESS = "the plugin needs the host access that the chart's value quiet.enabled grants"
_NO_ACCESS = (errno.EROFS, errno.EACCES, errno.EPERM)


@dataclass
class Outcome:
    """What one pass over one kind of quiet came to."""

    failed: dict[str, str] = field(default_factory=dict)  # by container id: what it did not get, and why
    stuck: list[str] = field(default_factory=list)  # why something could not be put back
    undone: list[str] = field(default_factory=list)  # what was put back
    waiting: bool = False  # for the runtime or the kernel, so the next pass should come soon


class Part(Protocol):
    """One kind of quiet. It blocks, so the daemon calls it on a thread."""

    def keep(self, containers: Sequence[QuietCpus], plan: HostPlan | None) -> Outcome:
        """Give it to these containers, and undo it everywhere else. With no plan, this is `reset`."""


def read(path: Path) -> str:
    """A setting that the kernel always has, so that one which is missing is one that we cannot see."""
    try:
        return read_file(str(path))
    except OSError as error:
        advice = f"; {NEEDS_ACCESS}" if error.errno in (errno.ENOENT, *_NO_ACCESS) else ""
        raise HostError(f"cannot read {path}: {error.strerror}{advice}") from error


def write(path: Path, value: str) -> None:
    try:
        write_file(str(path), value)
    except OSError as error:
        raise HostError(f"cannot write {path}: {error.strerror}{advice_on(error)}") from error


def advice_on(error: BaseException | None) -> str:
    return f"; {NEEDS_ACCESS}" if isinstance(error, OSError) and error.errno in _NO_ACCESS else ""
