"""What the kinds of quiet have in common."""

import errno
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct, structs

from nri_plugin.host.cgroup.writer import Undoing
from nri_plugin.host.errors import HostError
from nri_plugin.host.files import read_file, write_file
from nri_plugin.host.note_file import CgroupPath, NoteFile
from nri_plugin.model.outputs import DesiredHost, QuietCpus
from nri_plugin.topology.cpuset import CpuSet

NEEDS_ACCESS = "the plugin needs the host access that the chart's value quiet.enabled grants"
_NO_ACCESS = (errno.EROFS, errno.EACCES, errno.EPERM)

_Interrupt = Annotated[str, Meta(pattern=r"\A([0-9]+|default)\Z")]


@dataclass
class Outcome(Undoing):
    """The result of one pass over one kind of quiet: what it undid, and what it could not apply."""

    not_quiet: dict[str, str] = field(default_factory=dict)  # by container id: what it did not get, and why
    waiting: bool = False  # for the runtime or the kernel, so the next pass should come soon


class QuietKind(Protocol):
    """One kind of quiet. It blocks, so the daemon calls it on a thread."""

    def apply(self, containers: Sequence[QuietCpus], desired: DesiredHost | None) -> Outcome:
        """Give it to these containers, and undo it everywhere else. `desired` is None in a `reset`."""


def read(path: Path) -> str:
    """Read a setting that every kernel has. If it is missing, we lack access to it."""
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


class Changed(Struct, frozen=True):
    """A set of CPUs that others may change too. All are cpulists."""

    earlier: str  # what it would be without us
    ours: tuple[str, ...]  # what it may be because of us: two values while a write is under way


class _QuietValuesFile(Struct, omit_defaults=True):
    """Version 1 of `quiet-values.json`."""

    version: Literal[1]
    interrupts: dict[_Interrupt, Changed] = {}
    irqbalance: dict[str, Changed] = {}  # its banned CPUs, by the name of its socket
    latencies: dict[int, str] = {}  # each CPU's earlier limit on the time to wake
    partitions: dict[CgroupPath, str] = {}  # the CPUs of each container that we made a partition
    exclusive: dict[CgroupPath, str] = {}  # the CPUs that we added to each cpuset.cpus.exclusive
    returning: dict[CgroupPath, str] = {}  # the CPUs of former partitions that kubepods has yet to get back
    workqueues: str = ""  # the CPUs that we took from unbound kernel work


class QuietNotes(NoteFile[_QuietValuesFile]):
    """The quiet settings' earlier values. Each change is noted from before it is made until it is undone."""

    def __init__(self, host_root: Path) -> None:
        super().__init__(host_root, "quiet-values.json", _QuietValuesFile(1))

    def update(self, **fields: object) -> None:
        self.save(structs.replace(self.content, **fields))


def parse_mask(text: str) -> CpuSet:
    """Parse a hexadecimal mask such as `ff,00000000`. Raises ValueError."""
    if not re.fullmatch(r"[0-9a-fA-F,]+", text := text.strip()):
        raise ValueError(f"{text[:40]!r} is not a mask of CPUs")
    return CpuSet(int("".join(group.zfill(8) for group in text.split(",")), 16))


def format_mask(cpus: CpuSet, like: str) -> str:
    """Return a hexadecimal mask that is as wide as `like`."""
    digits = f"{cpus.mask:x}".zfill(len(like.replace(",", "")))
    return re.sub(r"(?<=.)(?=(.{8})+$)", ",", digits)
