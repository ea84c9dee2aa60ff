"""Just enough HTTP for Prometheus and kubelet's probes: one GET a connection, on the event loop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

MAX_CLIENTS = 64
MAX_REQUEST_BYTES = 16 << 10
CLIENT_SECONDS = 10.0
REBIND_SECONDS = 5.0

log = logging.getLogger(__name__)


class Response(NamedTuple):
    """A page, as it is served."""

    status: HTTPStatus
    body: bytes
    content_type: str = "text/plain; charset=utf-8"


Pages = Mapping[str, Callable[[], Awaitable[Response]]]


def parse_listen(listen: str) -> tuple[str, int]:
    """Parse `HOST:PORT`, `[IPv6]:PORT`, or `:PORT` for every address. Raises ValueError."""
    with suppress(ValueError):
        address = urlsplit(f"//{listen.strip()}")
        if address.port is not None and not address.path:
            return address.hostname or "", address.port
    raise ValueError(f"{listen!r} is not an address to listen on: write HOST:PORT, as in 127.0.0.1:9847")


class HttpServer:
    """Serves a few fixed pages."""

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._clients: dict[asyncio.StreamWriter, None] = {}  # oldest first

    async def serve(self, listen: str) -> None:
        """Until cancelled."""
        server = await self._bind(listen)
        try:
            await asyncio.Future()
        finally:
            server.close()
            for client in self._clients:
                client.transport.abort()

    async def _bind(self, listen: str) -> asyncio.Server:
        """Keeps trying, since during an upgrade the port is busy only until the old daemon has gone."""
        host, port = parse_listen(listen)
        level = logging.WARNING
        while True:
            try:
                return await asyncio.start_server(self._talk, host, port, limit=MAX_REQUEST_BYTES)
            except OSError as error:
                log.log(level, "no metrics or health checks until %s can be listened on: %s", listen, error)
                level = logging.DEBUG
            await asyncio.sleep(REBIND_SECONDS)

    async def _talk(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            # The oldest gives way, so that idle connections cannot shut out a liveness probe.
            self._hang_up(next(iter(self._clients)))
        self._clients[writer] = None
        try:
            with suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(CLIENT_SECONDS):
                    writer.write(await self._answer(await reader.readuntil(b"\r\n\r\n")))
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._hang_up(writer)

    def _hang_up(self, writer: asyncio.StreamWriter) -> None:
        self._clients.pop(writer, None)
        writer.transport.abort()

    async def _answer(self, request: bytes) -> bytes:
        method, _, rest = request.decode("latin-1").partition(" ")
        page = self._pages.get(rest.partition(" ")[0].partition("?")[0])
        if method not in ("GET", "HEAD"):
            response = Response(HTTPStatus.NOT_IMPLEMENTED, b"only GET and HEAD are served\n")
        elif page is None:
            response = Response(HTTPStatus.NOT_FOUND, f"try {', '.join(self._pages)}\n".encode())
        else:
            response = await page()
        head = (
            f"HTTP/1.1 {response.status.value} {response.status.phrase}\r\n"
            f"Content-Type: {response.content_type}\r\n"
            f"Content-Length: {len(response.body)}\r\n"
            "Connection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == "HEAD" else response.body)
