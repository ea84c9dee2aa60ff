"""gRPC to a container runtime, whichever library carries it."""

from collections.abc import Callable
from typing import Protocol, TypeVar

from google.protobuf.message import Message

SERVICE = "/runtime.v1.RuntimeService"

Response = TypeVar("Response", bound=Message)


class CriError(Exception):
    """A call failed, or did not do what it was asked."""

    def __init__(self, text: str, code: str = "UNKNOWN") -> None:
        super().__init__(text)
        self.code = code  # gRPC's name for it, such as NOT_FOUND


class Channel(Protocol):
    """A gRPC connection to the runtime."""

    async def call(self, method: str, request: Message, response: type[Response], timeout: float) -> Response:
        """Make one call. Raises CriError."""

    async def follow(self, method: str, on_message: Callable[[], None]) -> None:
        """Read a stream to its end. Raises CriError."""

    async def close(self) -> None: ...
