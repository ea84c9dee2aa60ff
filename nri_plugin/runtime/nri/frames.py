"""NRI's two layers of framing, with no I/O: ttrpc messages, cut into the frames of a multiplexer."""

from struct import Struct
from typing import NamedTuple

PLUGIN_CHANNEL = 1  # the runtime calls the plugin
RUNTIME_CHANNEL = 2  # the plugin calls the runtime
REQUEST = 1
RESPONSE = 2
MAX_MESSAGE = 4 << 20

_FRAME_HEADER = Struct(">II")  # channel, length
_MESSAGE_HEADER = Struct(">IIBx")  # length, stream, kind, flags
_MAX_FRAME = _MESSAGE_HEADER.size + MAX_MESSAGE
_FIRST_FRAME = 4096


class ProtocolError(Exception):
    """The peer sent something that is not NRI. Nothing after it can be trusted."""


class Message(NamedTuple):
    """One ttrpc request or response."""

    channel: int
    stream: int  # pairs a response with its request
    kind: int
    body: bytes


def encode(message: Message) -> bytes:
    """Cut a message into frames as the runtime does, which drops a peer that cuts them otherwise."""
    channel, stream, kind, body = message
    data = _MESSAGE_HEADER.pack(len(body), stream, kind) + body
    first, rest = data[:_FIRST_FRAME], data[_FIRST_FRAME:]
    encoded = _FRAME_HEADER.pack(channel, len(first)) + first
    return encoded + _FRAME_HEADER.pack(channel, len(rest)) + rest if rest else encoded


class Decoder:
    """Turns bytes into whole messages. Each header is checked before its body is awaited."""

    def __init__(self) -> None:
        self._unframed = bytearray()
        self._channels = {PLUGIN_CHANNEL: bytearray(), RUNTIME_CHANNEL: bytearray()}

    @property
    def unfinished(self) -> bool:
        return bool(self._unframed) or any(self._channels.values())

    def feed(self, data: bytes | memoryview) -> list[Message]:
        """Return the messages that these bytes complete. Raises ProtocolError."""
        messages: list[Message] = []
        unframed = self._unframed
        unframed += data
        while len(unframed) >= _FRAME_HEADER.size:
            channel, length = _FRAME_HEADER.unpack_from(unframed)
            if length > _MAX_FRAME:
                raise ProtocolError(f"a frame of {length} bytes is past ttrpc's limit of 4 MiB")
            if channel not in self._channels:
                raise ProtocolError(f"a frame is for connection {channel}, and NRI has only 1 and 2")
            end = _FRAME_HEADER.size + length
            if len(unframed) < end:
                break
            self._channels[channel] += unframed[_FRAME_HEADER.size : end]
            del unframed[:end]
            while message := self._take_message(channel):
                messages.append(message)
        return messages

    def _take_message(self, channel: int) -> Message | None:
        joined = self._channels[channel]
        if len(joined) < _MESSAGE_HEADER.size:
            return None
        length, stream, kind = _MESSAGE_HEADER.unpack_from(joined)
        if length > MAX_MESSAGE:
            raise ProtocolError(f"a message of {length} bytes is past ttrpc's limit of 4 MiB")
        if kind not in (REQUEST, RESPONSE):
            raise ProtocolError(f"a message has type {kind}, which is neither a request nor a response")
        end = _MESSAGE_HEADER.size + length
        if len(joined) < end:
            return None
        body = bytes(joined[_MESSAGE_HEADER.size : end])
        del joined[:end]
        return Message(channel, stream, kind, body)
