"""Reads the node's files as leniently as their own tools do, and notes what could not be read."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nri_plugin.support.documents import stream_documents

MAX_FILE_BYTES = 1 << 20


def under(host_root: Path, path: str) -> Path:
    """Return where a path of the node lies under the host's root."""
    return host_root / posixpath.normpath(f"/{path}").lstrip("/")


class NodeFiles:
    """One reading of some of the node's files, by their paths on the node."""

    def __init__(self, host_root: Path) -> None:
        self._root = Path(os.path.realpath(host_root))
        self.sources: list[str] = []
        self.problems: list[str] = []
        self.stale: list[str] = []  # mounted alone, and replaced on the node since

    def exists(self, path: str) -> bool:
        return os.access(under(self._root, path), os.F_OK)

    def expect(self, path: str) -> None:
        """Record a problem if this file, which another one names, is absent."""
        if not os.path.lexists(under(self._root, path)):
            self.problems.append(f"{path} is in use, but is not visible here")

    def matching(self, directory: str, pattern: str) -> list[str]:
        with suppress(OSError):
            found = sorted(under(self._root, directory).glob(pattern))
            return [f"/{each.relative_to(self._root).as_posix()}" for each in found]
        return []

    def mapping(self, path: str) -> dict[str, Any]:
        """Parse a YAML file as Go does: only its first document counts, and the last of two equal keys."""
        try:
            document: Any = next(stream_documents(self.read(path), MAX_FILE_BYTES, lenient=True), {})
        except ValueError as error:
            self.problems.append(f"{path} cannot be used: {error}")
            return {}
        if not isinstance(document, dict):
            self.problems.append(f"{path} cannot be used: it is not a mapping of keys to values")
            return {}
        return document

    def settings(self, path: str) -> dict[str, str]:
        return dict(flatten(self.mapping(path)))

    def uncommented(self, path: str) -> str:
        """Return the text of a systemd unit or an environment file, without its comments."""
        return re.sub(r"#.*", "", self.read(path).decode(errors="replace"))

    def read(self, path: str) -> bytes:
        file = Path(os.path.realpath(under(self._root, path)))
        try:
            if not file.is_relative_to(self._root):
                if os.path.lexists(under(self._root, path)):
                    self.problems.append(f"{path} is a link that leads out of the host's root")
            elif file.is_file():
                if not file.stat().st_nlink:
                    self.stale.append(path)
                with file.open("rb") as stream:
                    self.sources.append(path)
                    return stream.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}")
        return b""


def flatten(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the values under keys such as `kubeReserved.cpu`, so that a drop-in merges by a plain update."""
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            yield prefix + key, value or ""
