"""The admin socket, from which `status` and `explain` read. It can change nothing.

A client sends one line of JSON and gets one back.
"""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from nri_plugin.formats.status import ContainerView, Explanation, LocalShares, encode
from nri_plugin.model.outputs import Decision
from nri_plugin.report.ports import LocalityReport

if TYPE_CHECKING:
    from nri_plugin.engine.view import NodeView

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 4096
CLIENT_SECONDS = 10.0
RETRY_SECONDS = 5.0

_Protocols = Callable[[], asyncio.Protocol]


class StatusRequest(msgspec.Struct, tag="status"):
    """Asks for the whole node."""


class ExplainRequest(msgspec.Struct, tag="explain"):
    """Asks why one pod's containers are where they are."""

    namespace: str
    pod: str


def default_admin_socket(host_root: Path) -> Path:
    if sys.platform == "win32":
        # Only administrators can create a pipe under this prefix, so nobody else can pose as the daemon.
        return Path(r"\\.\pipe\ProtectedPrefix\Administrators\nri-topology")
    return host_root / "run/nri-topology/admin.sock"


async def serve_admin(
    path: Path, view: "NodeView", local_shares: LocalShares, locality: LocalityReport
) -> None:
    """Serve until cancelled. While the socket cannot be had, as during an upgrade, keep trying."""

    def protocol() -> asyncio.Protocol:
        reader = asyncio.StreamReader(MAX_REQUEST_BYTES)
        answer = partial(_answer, view, local_shares, locality)
        return asyncio.StreamReaderProtocol(reader, partial(_talk, answer))

    warned = False
    while True:
        try:
            async with _listening(path, protocol):
                await asyncio.Future()
        except OSError as error:
            if not warned:
                log.warning("status and explain will not work: cannot listen on %s: %s", path, error)
            warned = True
        await asyncio.sleep(RETRY_SECONDS)


async def _talk(
    answer: Callable[[asyncio.StreamReader], Awaitable[object]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            writer.write(encode(await answer(reader)) + b"\n")
            # The client hangs up first: closing a named pipe could drop what it has not yet read.
            await reader.read(1)
    except (OSError, asyncio.CancelledError):
        pass  # asyncio would log a cancelled connection as an error
    except Exception:
        log.exception("cannot answer on the admin socket")
    finally:
        writer.transport.abort()


async def _answer(
    view: "NodeView", local_shares: LocalShares, locality: LocalityReport, reader: asyncio.StreamReader
) -> object:
    try:
        request = msgspec.json.decode(await reader.readline(), type=StatusRequest | ExplainRequest)
    except (ValueError, RecursionError):
        return {"error": f"send one line of JSON, of at most {MAX_REQUEST_BYTES} bytes, with a known type"}
    shares = await local_shares()

    def show(decision: Decision) -> ContainerView:
        return locality.describe(ContainerView.of(decision).measured(shares))

    if isinstance(request, StatusRequest):
        return msgspec.structs.replace(
            view.snapshot(map(show, view.decisions())), locality=locality.overview()
        )
    return [
        Explanation(show(decision), tuple(passed_over))
        for decision, passed_over in view.explain(request.namespace, request.pod)
    ]


if sys.platform == "win32":

    @asynccontextmanager
    async def _listening(path: Path, protocol: _Protocols) -> AsyncIterator[None]:
        # By default only administrators, SYSTEM and its creator may write to a pipe, and we answer only
        # those who write. asyncio asks for the first instance, so it cannot join another daemon's pipe.
        loop = asyncio.get_running_loop()
        assert isinstance(loop, asyncio.ProactorEventLoop)
        (server,) = await loop.start_serving_pipe(protocol, str(path))  # type: ignore[arg-type]
        with closing(server):
            yield

else:

    @asynccontextmanager
    async def _listening(path: Path, protocol: _Protocols) -> AsyncIterator[None]:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        _remove_if_stale(path)
        with socket.socket(socket.AF_UNIX) as listener:
            os.fchmod(listener.fileno(), 0o600)  # Linux gives the file this mode from the start
            listener.bind(str(path))
            try:
                with closing(await asyncio.get_running_loop().create_unix_server(protocol, sock=listener)):
                    yield
            finally:
                with suppress(OSError):
                    _remove_if_stale(path)

    def _remove_if_stale(path: Path) -> None:
        """Remove a socket on which nobody listens. Anything else stays, and makes the bind fail."""
        if not path.is_socket():
            return
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(path))
            except ConnectionRefusedError:
                path.unlink()
