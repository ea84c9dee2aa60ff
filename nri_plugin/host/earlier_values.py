"""The values of the host's cgroups from before we changed them."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Literal

import msgspec

from nri_plugin.host.note_file import CgroupPath, NoteFile

# An older release takes the whole file for damaged if `earlier` has any other name.
_PLAIN_NAME = re.compile(r"(/\w[\w.-]*)+")


class Purpose(StrEnum):
    """Why we changed a cgroup."""

    FENCE = "fence"
    SERVICES = "services"
    SANDBOX = "sandbox"
    QUOTA = "quota"
    WEIGHT = "weight"
    CREATED = "created"  # the cgroup itself is ours


_Earlier = dict[Purpose, dict[CgroupPath, str]]


class _EarlierValuesFile(msgspec.Struct, omit_defaults=True, rename="camel"):
    """Version 1 of `earlier-values.json`."""

    version: Literal[1]
    earlier: _Earlier
    oddly_named: _Earlier = {}


class EarlierValues(NoteFile[_EarlierValuesFile]):
    """What each cgroup's file held before we changed it, by why we did."""

    def __init__(self, host_root: Path) -> None:
        super().__init__(host_root, "earlier-values.json", _EarlierValuesFile(1, {}))

    def of(self, purpose: Purpose) -> dict[str, str]:
        """Return each cgroup's earlier value."""
        plain, odd = self.content.earlier.get(purpose, {}), self.content.oddly_named.get(purpose)
        return plain | odd if odd else plain

    def add(self, purpose: Purpose, cgroup: str, value: str) -> None:
        """Write a note. Once this returns, it would survive a crash of the plugin."""
        self._replace(purpose, cgroup, {cgroup: value})

    def drop(self, purpose: Purpose, cgroup: str) -> None:
        self._replace(purpose, cgroup, {})

    def _replace(self, purpose: Purpose, cgroup: str, note: dict[str, str]) -> None:
        field = "earlier" if _PLAIN_NAME.fullmatch(cgroup) else "oddly_named"
        before: _Earlier = getattr(self.content, field)
        values = {key: value for key, value in before.get(purpose, {}).items() if key != cgroup} | note
        after = {key: noted for key, noted in (before | {purpose: values}).items() if noted}
        self.save(msgspec.structs.replace(self.content, **{field: after}))
