"""Calls in both directions over one NRI socket. The plugin and the simulated runtime each use one end."""

import asyncio
import itertools
import time
from collections import deque
from enum import IntEnum
from typing import NamedTuple, cast

from google.protobuf.message import DecodeError

from nri_plugin.runtime.nri import ttrpc_pb2 as ttrpc
from nri_plugin.runtime.nri.frames import (
    PLUGIN_CHANNEL,
    REQUEST,
    RESPONSE,
    RUNTIME_CHANNEL,
    Decoder,
    Message,
    ProtocolError,
    encode,
)

STALL_TIMEOUT = 5.0  # seconds of silence in the middle of a message


class TtrpcService(NamedTuple):
    """One of NRI's two ttrpc services, and its channel of the multiplexer."""

    name: str
    channel: int


PLUGIN = TtrpcService("nri.pkg.api.v1alpha1.Plugin", PLUGIN_CHANNEL)
RUNTIME = TtrpcService("nri.pkg.api.v1alpha1.Runtime", RUNTIME_CHANNEL)


class StatusCode(IntEnum):
    """The gRPC status codes that we answer with."""

    UNKNOWN = 2
    UNIMPLEMENTED = 12


class CallFailed(Exception):
    """The peer answered a call with an error."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


class Call(NamedTuple):
    """A call from the peer that awaits our answer."""

    stream: int
    method: str
    payload: bytes
    received: float  # by time.perf_counter


class Connection(asyncio.BufferedProtocol):
    """One end of an NRI socket. When it ends, all who wait get a ConnectionError or a ProtocolError."""

    def __init__(self, *, serves: TtrpcService, calls: TtrpcService) -> None:
        self._serves, self._calls = serves, calls
        self._loop = asyncio.get_running_loop()
        # A plain Protocol would allocate 256 KiB for every read.
        self._buffer = memoryview(bytearray(64 << 10))
        self._decoder = Decoder()
        self._streams = itertools.count(1, 2)  # ttrpc's callers use odd ids
        self._incoming: deque[Call] = deque()
        self._activity = asyncio.Event()
        self._outgoing: dict[int, asyncio.Future[ttrpc.Response | None]] = {}
        self._stall: asyncio.TimerHandle | None = None
        self._ended: Exception | None = None

    async def call(self, method: str, payload: bytes) -> bytes:
        """Call the peer, and return its answer. Raises CallFailed. The caller sets the deadline."""
        if self._ended:
            raise self._ended
        stream = next(self._streams)
        request = ttrpc.Request(service=self._calls.name, method=method, payload=payload)
        self._outgoing[stream] = self._loop.create_future()
        self._send(Message(self._calls.channel, stream, REQUEST, request.SerializeToString()))
        try:
            response = await self._outgoing[stream]
        finally:
            del self._outgoing[stream]
        if response is None:
            raise cast(Exception, self._ended)
        if response.status.code:
            raise CallFailed(response.status.code, response.status.message)
        return response.payload

    async def next_call(self) -> Call:
        while not self._ended:
            if self._incoming:
                return self._incoming.popleft()
            self._activity.clear()
            await self._activity.wait()
        raise self._ended

    def reply(self, call: Call, payload: bytes = b"") -> None:
        self._respond(call.stream, ttrpc.Response(payload=payload))

    def fail(self, call: Call, status: StatusCode, text: str) -> None:
        self._respond(call.stream, ttrpc.Response(status=ttrpc.Status(code=status, message=text)))

    def close(self, cause: Exception | None = None) -> None:
        if self._ended:
            return
        self._ended = cause or ConnectionError("the connection was closed")
        self._activity.set()
        for answered in self._outgoing.values():
            if not answered.done():
                answered.set_result(None)
        if self._stall:
            self._stall.cancel()
        # close() would wait for a peer that may never read.
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        received = time.perf_counter()
        if self._stall:
            self._stall.cancel()
            self._stall = None
        try:
            for message in self._decoder.feed(self._buffer[:nbytes]):
                self._accept(message, received)
        except ProtocolError as error:
            self.close(error)
        except DecodeError:
            self.close(ProtocolError("a message is not valid ttrpc"))
        else:
            if self._decoder.unfinished:
                stalled = ProtocolError(f"a message broke off for {STALL_TIMEOUT:g} s")
                self._stall = self._loop.call_later(STALL_TIMEOUT, self.close, stalled)

    def _accept(self, message: Message, received: float) -> None:
        channel, stream, kind, body = message
        if (kind == REQUEST) != (channel == self._serves.channel):
            raise ProtocolError(f"a message goes the wrong way on connection {channel}")
        if kind == REQUEST:
            request = ttrpc.Request.FromString(body)
            call = Call(stream, request.method, request.payload, received)
            if request.service == self._serves.name:
                self._incoming.append(call)
                self._activity.set()
            else:
                self.fail(call, StatusCode.UNIMPLEMENTED, f"service {request.service[:100]}")
        elif (answered := self._outgoing.get(stream)) and not answered.done():
            answered.set_result(ttrpc.Response.FromString(body))

    def _respond(self, stream: int, response: ttrpc.Response) -> None:
        self._send(Message(self._serves.channel, stream, RESPONSE, response.SerializeToString()))

    def _send(self, message: Message) -> None:
        if not self._ended:
            self._transport.write(encode(message))
