"""Delivers the updates that no reply has carried: through CRI, or else by reconnecting.

NRI's own UpdateContainers call can deadlock containerd, and a reconnection can hold up the node. CRI's
UpdateContainerResources does neither. It comes back to us as UpdateContainer.
"""

import asyncio
import time
from contextlib import closing, suppress
from pathlib import Path

from nri_plugin.model.outputs import Update
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import update_cpus
from nri_plugin.runtime.cri.endpoint import Endpoint, UpdateSocket
from nri_plugin.runtime.cri.sender import UpdateSender
from nri_plugin.runtime.nri.registration import StoppingPods, describe
from nri_plugin.runtime.nri.session import Session
from nri_plugin.service.update_queue import UpdateQueue

# All in seconds.
BEFORE_CALL = 0.1  # that an update waits for a reply, where a call would do as well
BEFORE_RECONNECTING = 1.0  # that it waits where there is no CRI
LOOK_AGAIN = 10.0  # at what a reply had no room for
GIVE_UP = 10.0  # on sockets where no CRI answers

_NO_CRI = ("UNAVAILABLE", "UNIMPLEMENTED")
_NO_SOCKET = "there is no CRI socket for updates (--update-socket)"


class Dispatcher:
    """Chooses the way for overdue updates, for as long as one session lasts."""

    def __init__(
        self, updates: UpdateQueue, session: Session, stopping: StoppingPods, sockets: UpdateSocket
    ) -> None:
        self._updates, self._session, self._stopping, self._sockets = updates, session, stopping, sockets
        self._dead_since, self._why_no_cri = 0.0, _NO_SOCKET

    async def run(self, quiet: float) -> None:
        """Send updates. Return when they need a reconnection, and no call has come for `quiet` seconds."""
        updates, session = self._updates, self._session
        with closing(UpdateSender(updates, self._call)) as sender:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(quiet if updates.outstanding else LOOK_AGAIN):
                        await updates.overdue(BEFORE_CALL if self._paths() else BEFORE_RECONNECTING)
                    updates.collect()
                if not (wanted := updates.wanted()):
                    continue
                if self._paths() and not self._given_up:
                    for update in wanted:
                        if not session.must_wait(update.container_id):
                            sender.send(update.container_id)
                elif until := self._no_reconnection_until():
                    updates.block(f"{self._why_no_cri}, so changes wait until {until}")
                elif session.idle >= quiet:
                    return

    def _no_reconnection_until(self) -> str:
        """Return what updates have to wait for, if even a reconnection is ruled out for now."""
        if not self._session.can_reconnect:
            return "some container starts or stops"
        names = self._stopping.under_way()
        return f"a reconnection would hold nothing up, and {describe(names)}" if names else ""

    def _paths(self) -> list[Path]:
        return self._sockets.found(self._session.runtime)

    @property
    def _given_up(self) -> bool:
        dead_for = time.monotonic() - self._dead_since if self._dead_since else 0
        return dead_for > GIVE_UP and self._session.can_reconnect

    async def _call(self, update: Update) -> None:
        """Send an update to the first socket at which CRI answers. Raises CriError."""
        failure = CriError(_NO_SOCKET, "UNAVAILABLE")
        for path in self._paths():
            try:
                async with Endpoint.unix(path).open() as channel:
                    await update_cpus(channel, update)
            except CriError as error:
                if error.code not in _NO_CRI:
                    raise
                failure = CriError(f"no CRI answers at {path} ({error})", error.code)
            else:
                self._dead_since, self._why_no_cri = 0.0, _NO_SOCKET
                return
        self._dead_since, self._why_no_cri = self._dead_since or time.monotonic(), str(failure)
        raise failure
