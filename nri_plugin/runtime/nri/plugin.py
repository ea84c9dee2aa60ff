"""Keeps the plugin connected to its runtime."""

import asyncio
import logging
import os
import socket as sockets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tenacity import AsyncRetrying, retry_if_result, wait_exponential

from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.runtime.cri.endpoint import UpdateSocket
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.connection import PLUGIN, RUNTIME, CallFailed, Connection
from nri_plugin.runtime.nri.frames import ProtocolError
from nri_plugin.runtime.nri.registration import StoppingPods
from nri_plugin.runtime.nri.session import Session
from nri_plugin.runtime.nri.updates import Dispatcher
from nri_plugin.service.service import Service

log = logging.getLogger(__name__)

NAME = "nri-topology"
INDEX = "10"  # plugins are called in the order of their indexes

# All in seconds.
REGISTER_TIMEOUT = 5.0
SYNCHRONIZE_TIMEOUT = 30.0  # after which we say that the runtime is busy, and go on waiting
QUIET = 0.5  # without a call, before we reconnect of our own accord
STEADY = 10.0  # a connection that is lost sooner counts as a failed attempt
BACKOFF = wait_exponential(multiplier=0.05, max=1)  # short: containers start unplaced meanwhile


_BUSY = (
    "the runtime has yet to synchronize us: it waits for a container operation, such as a stop, and holds up "
    "all later ones meanwhile; hanging up would not end that"
)


async def serve_nri(
    service: Service,
    socket: Path,
    on_config: Callable[[str], None],
    update_socket: UpdateSocket,
    stopping: StoppingPods,
) -> None:
    """Serve until cancelled or, if the runtime started us, until it is gone."""
    link = _Link(service, socket, on_config, update_socket, stopping)
    if link.inherited:
        await link.attend()
        return
    while True:
        # Each good session starts the backoff afresh.
        await AsyncRetrying(retry=retry_if_result(lambda good: not good), wait=BACKOFF)(link.attend)


class _Link:
    """Connects to the runtime's NRI socket and registers, as often as it takes."""

    def __init__(
        self,
        service: Service,
        socket: Path,
        on_config: Callable[[str], None],
        sockets: UpdateSocket,
        stopping: StoppingPods,
    ) -> None:
        self.inherited = os.environ.get("NRI_PLUGIN_SOCKET")  # a file descriptor, which cannot be reopened
        self._service, self._socket, self._on_config = service, socket, on_config
        self._last_trouble = ""
        self._sockets, self._stopping = sockets, stopping

    async def attend(self) -> bool:
        """Serve one connection to its end, and say whether it was good enough to try again at once."""
        if not self.inherited and os.access(self._socket, os.F_OK):
            await self._stopping.wait_out(self._sockets)
        clock = asyncio.get_running_loop().time
        started = clock()
        try:
            connection = await self._connect()
        except (OSError, ValueError) as error:
            self._report(f"cannot reach NRI at {self._address}: {_describe(error)}. Is NRI enabled?")
            return False
        session = Session(connection, self._service, self._on_config, self._stopping, not self.inherited)
        # Configure may come before RegisterPlugin's reply, so we answer calls from the start.
        jobs = session.serve(), self._watch(connection, session), session.strays.run()
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await next(asyncio.as_completed(tasks))
            return True
        except (OSError, ProtocolError, CallFailed) as error:
            self._report(f"lost NRI at {self._address}: {_describe(error)}")
            return session.synchronized.is_set() and clock() - started >= STEADY
        finally:
            for task in tasks:
                task.cancel()
            connection.close()
            await asyncio.gather(*tasks, return_exceptions=True)

    @property
    def _address(self) -> str:
        return f"file descriptor {self.inherited}" if self.inherited else str(self._socket)

    async def _connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        connection = Connection(serves=PLUGIN, calls=RUNTIME)
        async with asyncio.timeout(REGISTER_TIMEOUT):
            if self.inherited:
                await loop.create_connection(
                    lambda: connection, sock=sockets.socket(fileno=int(self.inherited))
                )
            else:
                await loop.create_unix_connection(lambda: connection, str(self._socket))
        return connection

    async def _watch(self, connection: Connection, session: Session) -> None:
        """Register, then send overdue updates. Return when they need a reconnection."""
        name, index = os.environ.get("NRI_PLUGIN_NAME", NAME), os.environ.get("NRI_PLUGIN_IDX", INDEX)
        request = api.RegisterPluginRequest(plugin_name=name, plugin_idx=index).SerializeToString()
        registering = connection.call("RegisterPlugin", request)
        try:
            # Until it answers we hold nothing up. For an inherited socket, giving up would be for good.
            async with asyncio.timeout(None if self.inherited else REGISTER_TIMEOUT):
                await registering
        except TimeoutError:
            raise TimeoutError("the runtime fell silent before it had registered us") from None
        with suppress(TimeoutError):
            async with asyncio.timeout(SYNCHRONIZE_TIMEOUT):
                await session.synchronized.wait()
        if not session.synchronized.is_set():
            self._report(_BUSY)
            await session.synchronized.wait()
        self._last_trouble = ""
        self._stopping.registered()
        await Dispatcher(self._service.updates, session, self._stopping, self._sockets).run(QUIET)
        log.info("there is no CRI for updates: reconnecting, so that the reply to Synchronize can carry them")

    def _report(self, trouble: str) -> None:
        """Report each trouble once, however often we retry."""
        if trouble != self._last_trouble:
            self._last_trouble = trouble
            self._service.listener.noticed(Notice(Topic.RUNTIME, False, trouble))


def _describe(error: Exception) -> str:
    if isinstance(error, CallFailed):
        return f"the runtime would not register us: {error}"
    return getattr(error, "strerror", None) or str(error) or "no answer"
