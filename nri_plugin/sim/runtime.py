"""A container runtime that runs nothing, but speaks NRI over a real socket as containerd does."""

import asyncio
import contextlib
import socket as sockets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.connection import PLUGIN, RUNTIME, CallFailed, Connection
from nri_plugin.runtime.nri.frames import ProtocolError
from nri_plugin.runtime.nri.translate import overlay
from nri_plugin.sim.link import CONTAINERD_2_1, Link, PluginLost, Release


class Rejected(Exception):
    """The plugin answered with an error, so the operation failed."""


class Runtime:
    """Holds pods and containers, and serves one plugin at a time. With none, nothing is adjusted."""

    def __init__(self, socket: Path, release: Release = CONTAINERD_2_1, timeout: float = 2.0) -> None:
        self.socket, self.release, self.timeout = socket, release, timeout
        self.pods: dict[str, api.PodSandbox] = {}
        self.containers: dict[str, api.Container] = {}
        self.plugin: Link | None = None
        self.synchronizations = 0
        self.updates = 0  # of containers that a reply was not about: each would be a `runc update`
        self.faults: list[str] = []  # what the plugin did that a real runtime would punish
        self.timed: Callable[[str, float], None] = lambda method, seconds: None
        self._turn = asyncio.Condition()  # its lock makes requests go one at a time
        self._server: asyncio.Server | None = None
        self._attending: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        await self.listen()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def listen(self) -> None:
        self._server = await asyncio.get_running_loop().create_unix_server(self._accept, str(self.socket))

    async def close(self) -> None:
        """Stop as a runtime does: its containers live on, and it may listen again."""
        if self._server:
            self._server.close()
        self.socket.unlink(missing_ok=True)
        for task in self._attending:
            task.cancel()
        await asyncio.gather(*self._attending, return_exceptions=True)

    async def hand_over(self, config: str = "") -> sockets.socket:
        """Return a connected socket, as a plugin in the runtime's plugin folder gets in NRI_PLUGIN_SOCKET."""
        ours, theirs = sockets.socketpair()
        await asyncio.get_running_loop().create_connection(lambda: self._accept(config), sock=ours)
        return theirs

    async def synchronized(self, times: int = 1, timeout: float = 30) -> None:
        """Wait until a plugin is connected, and there have been this many synchronizations in all."""
        async with asyncio.timeout(timeout), self._turn:
            await self._turn.wait_for(lambda: self.plugin is not None and self.synchronizations >= times)

    async def run_pod(self, pod: api.PodSandbox) -> None:
        async with self._turn:
            self.pods[pod.id] = pod
            await self._send(api.RUN_POD_SANDBOX, pod.id)

    async def pod_resized(self, pod_id: str) -> None:
        async with self._turn:
            await self._send(api.POST_UPDATE_POD_SANDBOX, pod_id)

    async def stop_pod(self, pod_id: str) -> None:
        async with self._turn:
            await self._send(api.STOP_POD_SANDBOX, pod_id)

    async def remove_pod(self, pod_id: str) -> None:
        async with self._turn:
            await self._send(api.REMOVE_POD_SANDBOX, pod_id)
            del self.pods[pod_id]

    async def create(self, container: api.Container, *, start: bool = True) -> None:
        """Create a container, adjusting its message in place. Raises Rejected."""
        async with self._turn:
            pod_id = container.pod_sandbox_id
            try:
                reply = await self._send(api.CREATE_CONTAINER, pod_id, container)
            except Rejected:
                await self._stop(container)
                await self._send(api.REMOVE_CONTAINER, pod_id, container)
                raise
            response = api.CreateContainerResponse.FromString(reply)
            self._apply(response.update)
            _adjust(container, response.adjust)
            self.containers[container.id] = container
            container.state = api.CONTAINER_CREATED
            await self._send(api.POST_CREATE_CONTAINER, pod_id, container)
            if start:
                await self._start(container)

    async def start(self, container_id: str) -> None:
        async with self._turn:
            await self._start(self.containers[container_id])

    async def update(self, container_id: str, resources: api.LinuxResources) -> list[api.ContainerUpdate]:
        """Resize a container, and return the plugin's updates. Raises Rejected."""
        async with self._turn:
            container = self.containers[container_id]
            reply = await self._send(api.UPDATE_CONTAINER, container.pod_sandbox_id, container, resources)
            updates = list(api.UpdatesResponse.FromString(reply).update)
            own = updates[-1:] if updates and updates[-1].container_id == container_id else []
            self._apply(updates[: len(updates) - len(own)])
            overlay(container.linux.resources, resources)
            for update in own:
                self._write(update)
            await self._send(api.POST_UPDATE_CONTAINER, container.pod_sandbox_id, container)
            return updates

    async def stop(self, container_id: str) -> None:
        async with self._turn:
            container = self.containers[container_id]
            if container.state != api.CONTAINER_STOPPED:
                container.state = api.CONTAINER_STOPPED
                await self._stop(container)

    async def remove(self, container_id: str) -> None:
        async with self._turn:
            container = self.containers.pop(container_id)
            await self._send(api.REMOVE_CONTAINER, container.pod_sandbox_id, container)

    async def _start(self, container: api.Container) -> None:
        await self._send(api.START_CONTAINER, container.pod_sandbox_id, container)
        container.state = api.CONTAINER_RUNNING
        await self._send(api.POST_START_CONTAINER, container.pod_sandbox_id, container)

    async def _stop(self, container: api.Container) -> None:
        reply = await self._send(api.STOP_CONTAINER, container.pod_sandbox_id, container)
        self._apply(api.UpdatesResponse.FromString(reply).update)

    async def _send(
        self,
        event: api.Event,
        pod_id: str,
        container: api.Container | None = None,
        resources: api.LinuxResources | None = None,
    ) -> bytes:
        if self.plugin is None:
            return b""
        request = api.EventRequest(pod=self.pods[pod_id], container=container, linux_resources=resources)
        try:
            return await self.plugin.send(event, request)
        except CallFailed as error:
            raise Rejected(str(error)) from None
        except PluginLost:
            self.plugin = None
            return b""

    def _apply(self, updates: Iterable[api.ContainerUpdate]) -> None:
        for update in updates:
            self.updates += 1
            self._write(update)

    def _write(self, update: api.ContainerUpdate) -> None:
        if not update.linux.resources.ListFields():
            self.faults.append(f"a blank update of {update.container_id}")
        if container := self.containers.get(update.container_id):
            overlay(container.linux.resources, update.linux.resources)
        else:
            self.faults.append(f"an update of {update.container_id!r}, which does not exist")

    def _accept(self, config: str = "") -> Connection:
        connection = Connection(serves=RUNTIME, calls=PLUGIN)
        link = Link(connection, self.release, self.timeout, lambda *timing: self.timed(*timing))
        task = asyncio.create_task(self._attend(link, config))
        self._attending.add(task)
        task.add_done_callback(self._attending.discard)
        return connection

    async def _attend(self, link: Link, config: str) -> None:
        try:
            with contextlib.suppress(OSError, PluginLost):
                await link.register()
                await link.configure(config)
                await self._synchronize(link)
                call = await link.connection.next_call()
                self.faults.append(f"an unsolicited {call.method}, which can deadlock containerd")
        except (ProtocolError, CallFailed) as error:
            self.faults.append(str(error))
        finally:
            link.connection.close()
            if self.plugin is link:
                self.plugin = None

    async def _synchronize(self, link: Link) -> None:
        async with self._turn:
            # containerd lists them in no particular order.
            live = [
                each for _, each in sorted(self.containers.items()) if each.state != api.CONTAINER_STOPPED
            ]
            self._apply(await link.synchronize(list(self.pods.values()), live))
            self.plugin = link
            self.synchronizations += 1
            self._turn.notify_all()


def _adjust(container: api.Container, adjustment: api.ContainerAdjustment) -> None:
    overlay(container.linux.resources, adjustment.linux.resources)
    container.annotations.update(adjustment.annotations)
    container.env.extend(f"{each.key}={each.value}".encode() for each in adjustment.env)
    container.linux.cgroups_path = adjustment.linux.cgroups_path or container.linux.cgroups_path
