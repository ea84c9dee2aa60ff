"""A file of notes under `run/`, so that a boot clears it."""

from pathlib import Path
from typing import Annotated, Generic, TypeVar

import msgspec

from nri_plugin.host.errors import HostError
from nri_plugin.host.files import RUN_FOLDER

Content = TypeVar("Content", bound=msgspec.Struct)

# Any name that a cgroup can have, and so no way out of the tree.
CgroupPath = Annotated[str, msgspec.Meta(pattern=r"\A(/(?!\.\.?(/|\Z))[^/\n\x00]+)+\Z")]


class NoteFile(Generic[Content]):
    """Holds one struct as JSON. With nothing to note, there is no file."""

    def __init__(self, host_root: Path, name: str, blank: Content) -> None:
        self.path = host_root / RUN_FOLDER / name
        self._blank = blank
        self._content: Content | None = None

    @property
    def content(self) -> Content:
        """The notes, which are read at first use. To change them, `save` a changed copy."""
        if self._content is None:
            self._content = self._read()
        return self._content

    @property
    def empty(self) -> bool:
        return self.content == self._blank

    def save(self, content: Content) -> None:
        """Write the notes. Once this returns, they would survive a crash of the plugin."""
        if content != self.content:
            self._write(content)
            self._content = content

    def rewrite_if_lost(self) -> None:
        """Write the file again if it has gone, or the next run would take our values for the operator's."""
        if not self.empty and self._read() != self.content:
            self._write(self.content)

    def _read(self) -> Content:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=type(self._blank))
        except FileNotFoundError:
            return self._blank
        except msgspec.DecodeError as error:
            raise HostError(
                f"{self.path} is damaged or from another version ({error}): "
                "run that version's `reset`, or delete the file"
            ) from None

    def _write(self, content: Content) -> None:
        if content == self._blank:
            self.path.unlink(missing_ok=True)
            return
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        draft = self.path.with_suffix(".new")
        draft.write_bytes(msgspec.json.encode(content))
        draft.replace(self.path)
