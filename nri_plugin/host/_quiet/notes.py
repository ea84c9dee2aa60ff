"""What quiet CPUs have changed on the host. Older releases never open this file."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from nri_plugin.host._note_file import CgroupPath, NoteFile

_Interrupt = Annotated[str, Meta(pattern=r"\A([0-9]+|default)\Z")]


class Changed(Struct, frozen=True):
    """A set of CPUs that others may change too. All are cpulists."""

    earlier: str  # what it would be without us
    ours: tuple[str, ...]  # what it may be because of us: two values while a write is under way


class _File(Struct, omit_defaults=True):
    """Version 1 of `quiet-values.json`."""

    version: Literal[1]
    interrupts: dict[_Interrupt, Changed] = {}
    irqbalance: dict[str, Changed] = {}  # its banned CPUs, by the name of its socket
    latencies: dict[int, str] = {}  # each CPU's earlier limit on the time to wake
    partitions: dict[CgroupPath, str] = {}  # the CPUs of each container that we made a partition
    exclusive: dict[CgroupPath, str] = {}  # the CPUs that we added to each cpuset.cpus.exclusive
    returning: dict[CgroupPath, str] = {}  # the CPUs of former partitions that kubepods has yet to get back
    workqueues: str = ""  # the CPUs that we took from unbound kernel work


class QuietNotes(NoteFile[_File]):
    """Each change is noted before it is made, and its note is dropped after it is undone."""

    def __init__(self, host_root: Path) -> None:
        super().__init__(host_root, "quiet-values.json", _File(1))

    def update(self, **fields: object) -> None:
        self.save(structs.replace(self.content, **fields))
