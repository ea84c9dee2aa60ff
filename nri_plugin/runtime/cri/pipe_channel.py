"""gRPC over a Windows named pipe, by grpclib, since grpcio cannot dial one."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

import grpclib.client
from google.protobuf.message import DecodeError, Message
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError
from grpclib.protocol import H2Protocol

from nri_plugin.runtime.cri.channel import SERVICE, CriError, Response
from nri_plugin.runtime.cri.cri_pb2 import Empty

T = TypeVar("T")


class _Dialer(grpclib.client.Channel):
    """grpclib's channel, connected to a pipe."""

    def __init__(self, pipe: str) -> None:
        super().__init__("localhost")
        self._pipe = pipe

    async def _create_connection(self) -> H2Protocol:
        loop: Any = asyncio.get_running_loop()  # only Windows' loop has pipes
        _, protocol = await loop.create_pipe_connection(self._protocol_factory, self._pipe)
        await asyncio.sleep(0)  # unlike a socket's, a pipe's protocol has not yet heard of its connection
        return cast(H2Protocol, protocol)


class PipeChannel:
    """A `Channel` to the runtime at a named pipe."""

    def __init__(self, pipe: str) -> None:
        self._channel = _Dialer(pipe)

    async def call(self, method: str, request: Message, response: type[Response], timeout: float) -> Response:
        call = grpclib.client.UnaryUnaryMethod(self._channel, f"{SERVICE}/{method}", type(request), response)
        return await _finish(method, call(request, timeout=timeout))

    async def follow(self, method: str, on_message: Callable[[], None]) -> None:
        call = grpclib.client.UnaryStreamMethod(self._channel, f"{SERVICE}/{method}", Empty, Empty)

        async def read() -> None:
            async with call.open() as stream:
                await stream.send_message(Empty(), end=True)
                async for _ in stream:
                    on_message()

        await _finish(method, read())

    async def close(self) -> None:
        self._channel.close()


async def _finish(method: str, call: Coroutine[Any, Any, T]) -> T:
    """Run a call in a task of its own, and turn its errors into CriError.

    grpclib ends a call by cancelling its task, and can mistake our cancellation for its own.
    """
    task = asyncio.create_task(call)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # or asyncio would log it
    try:
        return await asyncio.shield(task)
    except GRPCError as error:
        raise CriError(f"{method}: {error.message}", error.status.name) from error
    except TimeoutError as error:
        raise CriError(f"{method}: no answer in time", "DEADLINE_EXCEEDED") from error
    except (OSError, ProtocolError, StreamTerminatedError) as error:
        raise CriError(f"{method}: {error}", "UNAVAILABLE") from error
    except DecodeError as error:
        raise CriError(f"{method}: {error}") from error
    finally:
        task.cancel()
