"""Whether the plugin has changed this node since it booted, and so has anything to undo."""

import shutil
from contextlib import suppress
from pathlib import Path

import msgspec

from nri_plugin.host.files import RUN_FOLDER

HOME_NOTES = "pod-homes.json"
_NOTES = ("earlier-values.json", "quiet-values.json", HOME_NOTES, "places")


class RuntimeAddress(msgspec.Struct, frozen=True):
    """The daemon's way to the runtime: an NRI socket, or else a CRI endpoint."""

    socket: str = ""
    cri: str = ""


class Footprint:
    """The files under `run/` that show that the plugin has acted. Methods may raise OSError.

    One of them, the mark, stays for as long as containers may have settings of ours.
    """

    def __init__(self, host_root: Path) -> None:
        self._folder = host_root / RUN_FOLDER
        self._mark = self._folder / "acted.json"

    def exists(self) -> bool:
        for path in self._mark, *(self._folder / name for name in _NOTES):
            with suppress(FileNotFoundError):
                path.stat()  # unlike `exists`, this raises if it cannot tell
                return True
        return False

    def is_known_to_exist(self) -> bool:
        with suppress(OSError):
            return self.exists()
        return False

    def runtime(self) -> RuntimeAddress:
        """Return the address that the mark holds, or an empty one."""
        with suppress(FileNotFoundError, msgspec.DecodeError):
            return msgspec.json.decode(self._mark.read_bytes(), type=RuntimeAddress)
        return RuntimeAddress()

    def mark(self, runtime: RuntimeAddress) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._mark.write_bytes(msgspec.json.encode(runtime))

    def unmark(self) -> None:
        """Record that every container has been released, so that none has a place to return to."""
        shutil.rmtree(self._folder / "places", ignore_errors=True)
        self._mark.unlink(missing_ok=True)
