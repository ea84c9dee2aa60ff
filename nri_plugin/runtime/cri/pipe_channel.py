"""gRPC over a Windows named pipe, which grpcio cannot dial."""

import asyncio
from typing import Any, cast

import grpclib.client
from grpclib.protocol import H2Protocol

from nri_plugin.runtime.cri.grpclib_channel import GrpclibChannel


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


class PipeChannel(GrpclibChannel):
    """A `Channel` to the runtime at a named pipe."""

    def __init__(self, pipe: str) -> None:
        super().__init__(_Dialer(pipe))
