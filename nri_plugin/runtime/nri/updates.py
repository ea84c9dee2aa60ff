"""Delivers the changes that have no reply to ride on.

NRI's own UpdateContainers call can deadlock containerd, and a reconnection can hold up the node. CRI's
UpdateContainerResources does neither. It comes back to us as UpdateContainer.
"""

import asyncio
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from nri_plugin.model.outputs import Notice, Topic, Update
from nri_plugin.runtime.cri.channel import Channel, CriError
from nri_plugin.runtime.cri.sockets import UpdateSocket
from nri_plugin.runtime.nri.registration import Stops, describe
from nri_plugin.runtime.nri.session import Session
from nri_plugin.service.placer import Placer
from nri_plugin.service.update_queue import only_widens
from nri_plugin.service.update_sender import UpdateSender

# All in seconds.
PATIENCE = 0.1  # for a reply to ride on, where a call would do as well
LOOK_AGAIN = 10.0  # at what a reply had no room for
GIVE_UP = 10.0  # on sockets where no CRI answers

_NO_CRI = ("UNAVAILABLE", "UNIMPLEMENTED")
_NO_SOCKET = "there is no CRI socket for updates (--update-socket)"


class Dispatcher:
    """Sends waiting changes through CRI or, failing that, says when to reconnect. Lives for one session."""

    def __init__(self, placer: Placer, session: Session, stops: Stops, sockets: UpdateSocket | None) -> None:
        self._placer, self._session, self._stops, self._sockets = placer, session, stops, sockets
        self._deliveries = placer.deliveries
        self._courier = UpdateSender(self._deliveries, self._call)
        self._channels: dict[Path, Channel] = {}
        self._urgent: set[str] = set()  # ids of those whose wanted change does more than give CPUs back
        self._dead_since, self._why_not = 0.0, _NO_SOCKET

    async def run(self, quiet: float) -> None:
        """Returns only for a reconnection, after `quiet` seconds without a call."""
        placer, usual = self._placer, self._placer.patience
        try:
            while True:
                placer.patience = PATIENCE if self._paths() else usual
                await self._collect(quiet if self._deliveries.outstanding else LOOK_AGAIN)
                if not (wanted := [change.container_id for change in self._deliveries.wanted()]):
                    continue
                if self._paths() and not self._given_up:
                    self._dispatch(wanted)
                elif not self._hold(wanted) and self._session.idle >= quiet:
                    return
        finally:
            placer.patience = usual
            self._courier.recall_all()
            for channel in self._channels.values():
                await channel.close()

    async def _collect(self, timeout: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._placer.changes_stranded()
            self._urgent.intersection_update(change.container_id for change in self._deliveries.wanted())
            pending = self._placer.engine.view.pending_updates()
            self._urgent.update(old.id for old, new in pending if not only_widens(old, new))
            for change in self._placer.take_updates():
                self._deliveries.want(change)

    def _dispatch(self, ids: list[str]) -> None:
        for id_ in ids:
            if not self._session.must_wait(id_):
                self._courier.dispatch(id_)

    def _hold(self, ids: list[str]) -> bool:
        """With no CRI: whether even a reconnection is ruled out for now. If so, those who wait are told."""
        if not self._placer.can_reconnect:
            until = "some container starts or stops"
        elif stopping := self._stops.under_way():
            until = f"a reconnection would hold nothing up, and {describe(stopping)}"
        else:
            return False
        if urgent := self._urgent.intersection(ids):
            text = f"{self._why_not}, so changes wait until {until}"
            self._placer.notice(Notice(Topic.UPDATES, False, text))
            for id_ in urgent:
                self._deliveries.held_up(id_, text)
        return True

    def _paths(self) -> list[Path]:
        return self._sockets.found(self._session.runtime) if self._sockets else []

    @property
    def _given_up(self) -> bool:
        dead_for = time.monotonic() - self._dead_since if self._dead_since else 0
        return dead_for > GIVE_UP and self._placer.can_reconnect

    async def _call(self, change: Update) -> None:
        """Raises CriError."""
        if not self._channels:  # few nodes ever need the client, and no reply should wait while it loads
            await asyncio.to_thread(import_module, "nri_plugin.runtime.cri.unix")
        from nri_plugin.runtime.cri.unix import UnixChannel, update_cpus

        failure = CriError(_NO_SOCKET, "UNAVAILABLE")
        for path in self._paths():
            if path not in self._channels:
                self._channels[path] = UnixChannel(path)
            try:
                await update_cpus(self._channels[path], change)
            except CriError as error:
                if error.code not in _NO_CRI:
                    raise
                failure = CriError(f"no CRI answers at {path} ({error})", error.code)
            else:
                self._dead_since, self._why_not = 0.0, _NO_SOCKET
                return
        self._dead_since, self._why_not = self._dead_since or time.monotonic(), str(failure)
        raise failure
