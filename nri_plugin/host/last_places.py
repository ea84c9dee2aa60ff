"""Where each pinned or confined container last was, kept under `run/` so that a boot clears it.

The runtime lists no exited container, so without this a restart of the plugin would forget where one that
is in back-off belongs. It is a hint: a file that is lost or damaged costs that and nothing more.
"""

import logging
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec

from nri_plugin.host.files import RUN_FOLDER
from nri_plugin.model.outputs import Decision, LastPlace
from nri_plugin.model.pod import Pod
from nri_plugin.service.ports import Listener

log = logging.getLogger(__name__)

_Containers = dict[str, tuple[str, str, int, int]]  # by name, the fields of LastPlace


class _LastPlacesFile(msgspec.Struct):
    """The file of one pod."""

    uid: str
    containers: _Containers
    version: int = 1


class LastPlaces(Listener):
    """Writes a pod's file just after each of its placements, and reads them all once, at the start."""

    def __init__(self, host_root: Path, may_write: Callable[[], bool]) -> None:
        self._folder, self._may_write = host_root / RUN_FOLDER / "places", may_write
        self._pods: dict[str, _Containers] = {}
        self._found: dict[str, dict[str, LastPlace]] = {}
        self._warned = False
        for path in self._folder.glob("*.json"):
            with suppress(OSError, ValueError, msgspec.DecodeError):
                file = msgspec.json.decode(path.read_bytes(), type=_LastPlacesFile)
                self._found[file.uid] = {name: LastPlace.parse(*at) for name, at in file.containers.items()}
                self._pods[file.uid] = file.containers

    def take(self, uids: Collection[str]) -> dict[str, dict[str, LastPlace]]:
        """Return these pods' saved places and delete all others. Later calls return nothing."""
        found, self._found = self._found, {}
        for uid in [uid for uid in found if uid not in uids]:
            del found[uid]
            self._forget(uid)
        return found

    def decided(self, decision: Decision) -> None:
        if not decision.last_place or not self._may_write():
            return
        uid, last = decision.pod.uid, decision.last_place.spelled()
        containers = self._pods.setdefault(uid, {})
        if containers.get(decision.container) != last:
            containers[decision.container] = last
            self._write(_LastPlacesFile(uid, containers))

    def pod_ended(self, pod: Pod) -> None:
        self._forget(pod.uid)

    def _write(self, file: _LastPlacesFile) -> None:
        try:
            if not self._folder.is_dir():
                self._folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._folder.mkdir(exist_ok=True)
            with open(self._path(file.uid), "wb") as stream:  # noqa: PTH123
                stream.write(msgspec.json.encode(file))
        except OSError as error:
            if not self._warned:
                log.warning("a container in back-off may move if the plugin restarts: %s", error)
            self._warned = True

    def _forget(self, uid: str) -> None:
        if self._pods.pop(uid, None):
            with suppress(OSError):
                os.unlink(self._path(uid))  # noqa: PTH108

    def _path(self, uid: str) -> str:
        """Return a pod's file as a string, since a Path would intern every UID."""
        return f"{self._folder}/{quote(uid, safe='')[:200]}.json"
