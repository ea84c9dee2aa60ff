"""The labels of the namespaces that have pods on this node, kept across a restart of the plugin."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from nri_plugin.host.files import RUN_FOLDER

SAVE_SECONDS = 1.0

_Labels = Mapping[str, str]

log = logging.getLogger(__name__)


class NamespaceLabels:
    """Answers from the watch, and until that knows a namespace, from a file under `run/`.

    Without the file, a restart while the API server is away would take running pods' profiles from them.
    """

    def __init__(
        self,
        host_root: Path,
        watched: Callable[[str], _Labels | None],
        in_use: Callable[[], Iterable[str]],
        on_change: Callable[[], None],
    ) -> None:
        """`in_use` names the namespaces whose labels matter now. `on_change` is called when those differ."""
        self._path = host_root / RUN_FOLDER / "namespaces.json"
        self._watched, self._in_use, self._on_change = watched, in_use, on_change
        self._known: dict[str, _Labels] = {}
        with suppress(OSError, msgspec.DecodeError):
            self._known = msgspec.json.decode(self._path.read_bytes(), type=dict[str, _Labels])
        self._saved = self._known
        self._answered: dict[str, _Labels | None] = {}  # what decisions may rest on: the oldest answers

    def get(self, namespace: str) -> _Labels | None:
        labels = self._latest(namespace)
        self._answered.setdefault(namespace, labels)
        return labels

    def _latest(self, namespace: str) -> _Labels | None:
        watched = self._watched(namespace)
        return self._known.get(namespace) if watched is None else watched

    def refresh(self) -> None:
        """Take in what the watch has."""
        in_use = set(self._in_use())
        now = {name: labels for name in in_use if (labels := self._latest(name)) is not None}
        # With none in use, the runtime may have yet to list its pods.
        self._known = now if in_use else self._known
        self._answered = {name: labels for name, labels in self._answered.items() if name in in_use}
        if any(labels != now.get(name) for name, labels in self._answered.items()):
            self._answered = {}
            self._on_change()

    async def run(self) -> None:
        """Keep the file up to date until cancelled."""
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            self.refresh()
            self._save()

    def _save(self) -> None:
        if self._known == self._saved:
            return
        self._saved = self._known
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = self._path.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(self._known))
            draft.replace(self._path)
        except OSError as error:
            log.warning("cannot keep namespaces' labels in %s: %s", self._path, error.strerror)
