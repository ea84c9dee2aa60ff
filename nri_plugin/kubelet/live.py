"""Asks the running kubelet for its settings, each time that it starts.

/configz has them all. Where that cannot be had, the PodResources API still shows the static policies.
"""

import math
import time
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import msgspec

from nri_plugin.kubelet.configz import fetch_config, has_account
from nri_plugin.kubelet.files import flatten
from nri_plugin.kubelet.podresources import manager_policies

# The last answer is saved, so that a plugin that restarts while the API server is down still has it.
_SAVED = "run/nri-topology/kubelet.json"
_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.5, 120.0
_POLL_SECONDS = 5.0  # where kubelet's restarts cannot be seen
_POLICY_SECONDS = 2.0
_STARTING_SECONDS = 10.0


class _Answer(msgspec.Struct):
    """What /configz said, and during which run of kubelet."""

    started: int = -1
    settings: dict[str, str] = {}


class LiveSettings:
    """The settings that kubelet itself reports, keyed as in `flatten`."""

    def __init__(self, host_root: Path, socket: Path, keys: Collection[str]) -> None:
        self._host_root, self._socket, self._keys = host_root, socket, keys
        self._answer = _Answer()
        with suppress(OSError, msgspec.DecodeError):
            self._answer = msgspec.json.decode((host_root / _SAVED).read_bytes(), type=_Answer)
        self._started = self._start_stamp()
        self._retry_at, self._pause = 0.0, _RETRY_SECONDS
        self.current = bool(self._started) and self._answer.started == self._started
        self.policies: dict[str, str] = {}  # from the PodResources API
        self.failure: OSError | None = None  # why /configz was not read

    @property
    def config(self) -> dict[str, str]:
        """The last answer of /configz. Unless `current` is set, it is from an earlier run of kubelet."""
        return self._answer.settings if self.current or has_account() else {}

    @property
    def refused(self) -> bool:
        """Whether /configz is off, forbidden or not to be trusted, so that waiting will not help."""
        return isinstance(self.failure, PermissionError)

    @property
    def due(self) -> bool:
        """Whether `refresh` has something to ask. This is cheap to read."""
        return self._start_stamp() != self._started or time.monotonic() >= self._retry_at

    def refresh(self, ask_policies: bool) -> None:
        """Ask kubelet if it has restarted, or if it is time to try again. Blocks."""
        if not self.due:
            return
        if (started := self._start_stamp()) != self._started:
            self._started, self.current, self._pause = started, False, _RETRY_SECONDS
        elif not started:
            self.current = False
        if not self.current and has_account():
            self._ask_configz()
        ask_policies = ask_policies and bool(started) and not self.current
        if ask_policies:
            self._ask_policies()

        if ask_policies or (has_account() and not self.current):
            self._retry_at = time.monotonic() + self._pause
            self._pause = min(1.5 * self._pause, _MAX_RETRY_SECONDS)
        else:
            self._retry_at = time.monotonic() + _POLL_SECONDS if self.current and not started else math.inf

    def _ask_configz(self) -> None:
        try:
            config = fetch_config(self._host_root)
        except OSError as error:
            self.failure = error
            return
        answer = _Answer(
            self._started, {key: str(value) for key, value in flatten(config) if key in self._keys}
        )
        if answer != self._answer:
            with suppress(OSError):
                (self._host_root / _SAVED).write_bytes(msgspec.json.encode(answer))
        self._answer, self.current, self.failure = answer, True, None

    def _ask_policies(self) -> None:
        # kubelet answers before its managers have started, and until then shows no policy as static.
        starting = time.time_ns() - self._started < _STARTING_SECONDS * 1e9
        kept = {key: policy for key, policy in self.policies.items() if starting and policy == "static"}
        with suppress(OSError):
            self.policies = manager_policies(self._socket, _POLICY_SECONDS) | kept

    def _start_stamp(self) -> int:
        """Return a number that changes as kubelet starts, when it makes its socket anew, or else 0."""
        with suppress(OSError):
            return self._socket.stat().st_ctime_ns
        return 0
