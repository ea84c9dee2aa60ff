"""gRPC over a unix socket or TCP, by grpcio."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc
from google.protobuf.message import DecodeError, Message

from nri_plugin.runtime.cri.channel import SERVICE, CriError, Response

_OPTIONS = (
    ("grpc.default_authority", "localhost"),  # a socket's path is no valid authority
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel would inherit the last one's backoff
)


class SocketChannel:
    """A channel over a unix socket or TCP."""

    def __init__(self, target: str) -> None:
        self._channel = grpc.aio.insecure_channel(target, _OPTIONS)

    async def call(self, method: str, request: Message, response: type[Response], timeout: float) -> Response:
        with _as_cri_error(method):
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
            call = self._channel.unary_unary(f"{SERVICE}/{method}")
            return response.FromString(await call(request.SerializeToString(), timeout=timeout))

    async def follow(self, method: str, on_message: Callable[[], None]) -> None:
        with _as_cri_error(method):
            call: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
            call = self._channel.unary_stream(f"{SERVICE}/{method}")
            async for _ in call(b""):
                on_message()

    async def close(self) -> None:
        await self._channel.close(None)


@contextmanager
def _as_cri_error(method: str) -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        raise CriError(f"{method}: {error.details()}", error.code().name) from error
    except DecodeError as error:
        raise CriError(f"{method}: {error}") from error
