"""The runtime's end of one plugin's connection."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.connection import CallFailed, Connection, StatusCode
from nri_plugin.runtime.nri.events import METHODS
from nri_plugin.runtime.nri.frames import MAX_MESSAGE, ProtocolError

_REGISTRATION_TIMEOUT = 30.0  # more than containerd's 5 s, as a test's machine may be busy
_ANSWERED = (api.CREATE_CONTAINER, api.UPDATE_CONTAINER, api.STOP_CONTAINER)


@dataclass(frozen=True)
class Release:
    """What differs between runtimes."""

    name: str
    version: str
    last_event: int = api.REMOVE_CONTAINER
    states_timeout: bool = True
    nri_version: str = ""  # those that state it also call a method for each event


CONTAINERD_1_7 = Release("containerd", "1.7.24", states_timeout=False)
CONTAINERD_2_1 = Release("containerd", "2.1.9")
CONTAINERD_2_3 = Release("containerd", "2.3.0", api.POST_UPDATE_POD_SANDBOX, nri_version="v0.12.0")


class PluginLost(Exception):
    """The plugin has gone, or was dropped for being late or for breaking the protocol."""


class Link:
    """The calls that the runtime makes to one plugin."""

    def __init__(
        self, connection: Connection, release: Release, timeout: float, timed: Callable[[str, float], None]
    ) -> None:
        self.connection = connection
        self.name = ""
        self._release, self._timeout, self._timed = release, timeout, timed
        self._events = 0

    async def register(self) -> None:
        async with asyncio.timeout(_REGISTRATION_TIMEOUT):
            call = await self.connection.next_call()
        request = api.RegisterPluginRequest.FromString(call.payload)
        self.name = f"{request.plugin_idx}-{request.plugin_name}"
        self.connection.reply(call)

    async def configure(self, config: str) -> None:
        release = self._release
        request = api.ConfigureRequest(
            config=config,
            runtime_name=release.name,
            runtime_version=release.version,
            request_timeout=round(self._timeout * 1000) if release.states_timeout else 0,
            nri_version=release.nri_version,
        )
        reply = await self._call("Configure", request.SerializeToString())
        known = (1 << release.last_event) - 1
        self._events = api.ConfigureResponse.FromString(reply).events or known
        if self._events & ~known:
            raise ProtocolError(f"invalid plugin events: {self._events & ~known:#x}")

    async def synchronize(
        self, pods: Sequence[api.PodSandbox], containers: Sequence[api.Container]
    ) -> Sequence[api.ContainerUpdate]:
        parts = [(part.SerializeToString(), part.more) for part in _split(pods, containers)]
        started = time.perf_counter()
        for payload, more in parts:
            response = api.SynchronizeResponse.FromString(await self._call("Synchronize", payload))
            if more and (response.update or not response.more):
                raise ProtocolError("the plugin does not handle split Synchronize requests")
        self._timed("Synchronize, all parts", time.perf_counter() - started)
        return response.update

    async def send(self, event: api.Event, request: api.EventRequest) -> bytes:
        """Call the plugin. Raises CallFailed if it answers with an error, or PluginLost."""
        if not self._events >> (event - 1) & 1:
            return b""
        if event in _ANSWERED or self._release.nri_version:
            try:
                return await self._call(METHODS[event], request.SerializeToString())
            except CallFailed as error:
                if event in _ANSWERED or error.status != StatusCode.UNIMPLEMENTED:
                    raise
        change = api.StateChangeEvent(event=event, pod=request.pod, container=request.container)
        return await self._call("StateChange", change.SerializeToString())

    async def _call(self, method: str, payload: bytes) -> bytes:
        try:
            async with asyncio.timeout(self._timeout):
                started = time.perf_counter()
                reply = await self.connection.call(method, payload)
                self._timed(method, time.perf_counter() - started)
                return reply
        except (OSError, ProtocolError) as error:
            self.connection.close()
            raise PluginLost(f"{method}: {error!r}") from error


def _split(
    pods: Sequence[api.PodSandbox], containers: Sequence[api.Container]
) -> Iterator[api.SynchronizeRequest]:
    """Split a Synchronize. Each part has a share of both lists, so a container can precede its pod."""
    whole = api.SynchronizeRequest(pods=pods, containers=containers)
    size = whole.ByteSize()
    count = 1 if size < MAX_MESSAGE * 0.9 else size // (MAX_MESSAGE // 2) + 1
    for index in range(count):
        yield api.SynchronizeRequest(
            pods=pods[len(pods) * index // count : len(pods) * (index + 1) // count],
            containers=containers[len(containers) * index // count : len(containers) * (index + 1) // count],
            more=index < count - 1,
        )
