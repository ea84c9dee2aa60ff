"""Answers a runtime's calls, one at a time and in order, for as long as one connection lasts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from google.protobuf.message import DecodeError

from nri_plugin.engine.changes import Change, Notice, Topic
from nri_plugin.policy.reasons import Refused
from nri_plugin.policy.workload import Container, Pod
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.connection import Call, Connection, Status
from nri_plugin.runtime.nri.events import METHODS, subscription
from nri_plugin.runtime.nri.frames import ProtocolError
from nri_plugin.runtime.nri.outbox import Outbox
from nri_plugin.runtime.nri.starts import Starts
from nri_plugin.runtime.nri.strays import Strays
from nri_plugin.runtime.nri.translate import (
    forgets_cpus,
    overlay,
    read_container,
    read_pod,
    write_adjustment,
    write_update,
)
from nri_plugin.runtime.placer import Placer

log = logging.getLogger(__name__)

DEFAULT_TIMEOUT = 2.0  # seconds, for runtimes that do not state theirs
MAX_ERROR = 16 << 10  # characters

Event = api.EventRequest | api.StateChangeEvent


class Session:
    def __init__(
        self,
        connection: Connection,
        placer: Placer,
        on_config: Callable[[str], None],
        starts: Starts | None = None,
    ) -> None:
        self.synchronized = asyncio.Event()
        self.outbox = Outbox()
        self.strays = Strays(placer)
        self._connection, self._placer, self._on_config = connection, placer, on_config
        self._starts = starts or Starts()
        self._runtime = "the runtime"
        self._idle_since: float | None = time.perf_counter()
        self._pods: dict[str, Pod] = {}  # read when their sandboxes start, so that no container waits for it
        self._parts: list[api.SynchronizeRequest] = []  # of a split Synchronize
        self._first_part_at = 0.0
        self._requests: dict[str, Callable[[bytes], Awaitable[bytes]]] = {
            "Configure": self._configure,
            "Synchronize": self._synchronize,
            "CreateContainer": self._create,
            "UpdateContainer": self._resize,
            "StopContainer": self._stop,
        }

    @property
    def idle(self) -> float:
        """Seconds since the last reply; 0 while a call is being answered."""
        return 0 if self._idle_since is None else time.perf_counter() - self._idle_since

    async def serve(self) -> None:
        """Ends only by raising what ended the connection."""
        while True:
            call = await self._connection.next_call()
            self._idle_since = None
            method = await self._answer(call)
            self._idle_since = time.perf_counter()
            if method:
                self._placer.listener.replied(method, self._idle_since - call.received)

    async def _answer(self, call: Call) -> str | None:
        """Returns the method's name, unless it is one that we do not know."""
        method, reply = call.method, b""
        try:
            if handler := self._requests.get(method):
                reply = await handler(call.payload)
            elif method == "StateChange":
                change = api.StateChangeEvent.FromString(call.payload)
                method = METHODS.get(change.event, method)
                await self._hear(method, change)
            elif method in METHODS.values():
                await self._hear(method, api.EventRequest.FromString(call.payload))
            elif method != "Shutdown":
                self._connection.fail(call, Status.UNIMPLEMENTED, f"method {method[:100]}")
                return None
        except Refused as refusal:
            self._connection.fail(call, Status.UNKNOWN, f"nri-topology: {refusal}"[:MAX_ERROR])
            return method
        except DecodeError:
            raise ProtocolError(f"a {method} request is not valid protobuf") from None
        except Exception as error:
            if method == "Configure":
                # A plugin that the runtime started has no log but the runtime's.
                self._connection.fail(call, Status.UNKNOWN, f"nri-topology: {error}"[:MAX_ERROR])
                raise
            # An error would fail the container. An empty reply lets it run unadjusted.
            self._report_bug(method)
        self._connection.reply(call, reply)
        return method

    async def _configure(self, payload: bytes) -> bytes:
        request = api.ConfigureRequest.FromString(payload)
        self._runtime = f"{request.runtime_name} {request.runtime_version}".strip() or self._runtime
        self._placer.introduce(request.runtime_name)
        self._placer.timeout = max(request.request_timeout, 0) / 1000 or DEFAULT_TIMEOUT
        if request.config.strip():
            self._on_config(request.config)
        return api.ConfigureResponse(events=subscription(request)).SerializeToString()

    async def _synchronize(self, payload: bytes) -> bytes:
        if not self._parts:
            self._first_part_at = time.perf_counter()
        part = api.SynchronizeRequest.FromString(payload)
        self._parts.append(part)
        if part.more:
            return api.SynchronizeResponse(more=True).SerializeToString()
        parts, self._parts = self._parts, []
        self.outbox = Outbox()
        self.synchronized.set()
        pods, containers = self._read_node(parts)
        self.strays.found = {pod.id for pod in pods}
        unstarted = {c.id for part in parts for c in part.containers if c.state == api.CONTAINER_CREATED}
        for container_id in self._starts.are_now(unstarted):
            self._placer.doubt(container_id)
        self._placer.reading_took = time.perf_counter() - self._first_part_at
        changes = await self._placer.synchronize(pods, containers)
        self._placer.notice(Notice(Topic.RUNTIME, True, f"connected to {self._runtime} through NRI"))
        return api.SynchronizeResponse(update=self._send(changes)).SerializeToString()

    def _read_node(self, parts: list[api.SynchronizeRequest]) -> tuple[list[Pod], list[Container]]:
        """The pods and the live containers, oldest first. One that cannot be read costs only itself."""
        sandboxes = {sandbox.id: sandbox for part in parts for sandbox in part.pods}
        pods = self._pods = {}
        for sandbox in sandboxes.values():
            try:
                pods[sandbox.id] = read_pod(sandbox)
            except ValueError:
                self._report_bug("Synchronize")
        containers = []
        for each in sorted((each for part in parts for each in part.containers), key=lambda c: c.created_at):
            if each.state != api.CONTAINER_STOPPED and each.pod_sandbox_id in pods:
                try:
                    containers.append(read_container(each, sandboxes[each.pod_sandbox_id]))
                except ValueError:
                    self._report_bug("Synchronize")
        return list(pods.values()), containers

    async def _create(self, payload: bytes) -> bytes:
        request = api.EventRequest.FromString(payload)
        pod = request.pod
        self.strays.idle.discard(pod.id)
        reply = await self._placer.create(self._pod(pod), read_container(request.container, pod))
        self._starts.begin(request.container.id)
        response = api.CreateContainerResponse(update=self._send(reply.others))
        if reply.own:
            write_adjustment(reply.own, response.adjust, request.container.env)
        return response.SerializeToString()

    async def _resize(self, payload: bytes) -> bytes:
        request = api.EventRequest.FromString(payload)
        pod, container = request.pod, request.container
        if forgets_cpus(request.linux_resources, self._pod(pod)):
            return api.UpdatesResponse().SerializeToString()
        overlay(container.linux.resources, request.linux_resources)
        reply = await self._placer.resize(read_container(container, pod))
        self.outbox.withdraw(container.id)
        updates = self._send(reply.others)
        if reply.own and (own := write_update(reply.own, ignore_failure=False)):
            updates.append(own)
        return api.UpdatesResponse(update=updates).SerializeToString()

    async def _stop(self, payload: bytes) -> bytes:
        container_id = api.EventRequest.FromString(payload).container.id
        changes = await self._placer.stop(container_id)
        self.outbox.withdraw(container_id)
        self._starts.end(container_id)
        return api.UpdatesResponse(update=self._send(changes)).SerializeToString()

    async def _hear(self, method: str, event: Event) -> None:
        match method:
            case "RunPodSandbox":
                pod = self._pods[event.pod.id] = read_pod(event.pod)
                self._placer.run_pod(pod)
            case "StopPodSandbox" | "RemovePodSandbox":
                self._pods.pop(event.pod.id, None)
                await self._placer.stop_pod(event.pod.id)
            case "PostStartContainer":
                if self._starts.end(event.container.id):
                    self._placer.doubt(event.container.id)
            case "RemoveContainer":
                self._starts.end(event.container.id)
                await self._placer.remove(event.container.id)
            case "PostUpdateContainer" | "PostUpdatePodSandbox":
                self._placer.resized(self._pod(event.pod))

    def _send(self, changes: list[Change]) -> list[api.ContainerUpdate]:
        updates = self.outbox.take(changes)
        self._starts.updated(update.container_id for update in updates)
        return updates

    def _pod(self, sandbox: api.PodSandbox) -> Pod:
        return self._pods.get(sandbox.id) or read_pod(sandbox)

    def _report_bug(self, method: str) -> None:
        log.exception("could not handle %s, so what it concerns stays as it is", method)
        self._placer.listener.failed(method)
