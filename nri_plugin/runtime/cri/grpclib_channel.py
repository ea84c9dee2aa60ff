"""gRPC by grpclib, which is light and takes any connection that asyncio can make."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import grpclib.client
from google.protobuf.message import DecodeError, Message
from grpclib.exceptions import GRPCError, ProtocolError, StreamTerminatedError

from nri_plugin.runtime.cri.channel import SERVICE, CriError, Response
from nri_plugin.runtime.cri.cri_pb2 import Empty

T = TypeVar("T")


class GrpclibChannel:
    """A `Channel` over one of grpclib's."""

    def __init__(self, channel: grpclib.client.Channel) -> None:
        self._channel = channel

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
    """grpclib ends a call by cancelling its task, and can mistake our cancellation for its own.

    So each call gets a task to itself.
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
