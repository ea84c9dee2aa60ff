"""Answers a runtime's calls, one at a time and in order, for as long as one connection lasts."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable

from google.protobuf.message import DecodeError

from nri_plugin.model.outputs import Notice, Topic, Update
from nri_plugin.model.pod import Pod
from nri_plugin.model.reasons import Refused
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.connection import Call, Connection, StatusCode
from nri_plugin.runtime.nri.events import METHODS, subscription
from nri_plugin.runtime.nri.frames import MAX_MESSAGE, ProtocolError
from nri_plugin.runtime.nri.registration import StoppingPods
from nri_plugin.runtime.nri.synchronize import Strays, fill_gaps, read_listing
from nri_plugin.runtime.nri.translate import (
    forgets_cpus,
    names_a_size,
    overlay,
    read_container,
    read_new_container,
    read_pod,
    write_adjustment,
    write_update,
)
from nri_plugin.runtime.version import CRI_O, Version
from nri_plugin.service.placer import DEFAULT_TIMEOUT
from nri_plugin.service.service import Service

log = logging.getLogger(__name__)

MAX_ERROR = 16 << 10  # characters
_ROOM = MAX_MESSAGE - (256 << 10)  # for others' updates in a reply, in bytes
_FIELD_HEADER = 5

Event = api.EventRequest | api.StateChangeEvent


class Session:
    """One connection's calls, each turned into a step of the placer and a reply."""

    def __init__(
        self,
        connection: Connection,
        service: Service,
        on_config: Callable[[str], None],
        stopping: StoppingPods,
        can_reconnect: bool,
    ) -> None:
        self.synchronized = asyncio.Event()
        self.runtime = Version()
        self.can_reconnect = can_reconnect
        self.strays = Strays(service)
        self._connection, self._on_config, self._stopping = connection, on_config, stopping
        self._service, self._placer, self._updates = service, service.placer, service.updates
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

    def must_wait(self, container_id: str) -> bool:
        """Return whether to withhold an update: CRI-O would block all NRI calls until it has stopped."""
        return self.runtime.is_a(CRI_O) and self._stopping.is_stopping(container_id)

    async def serve(self) -> None:
        """Answer calls until the connection ends, and raise the cause."""
        while True:
            call = await self._connection.next_call()
            self._idle_since = None
            self._updates.reply_applied()
            method = await self._answer(call)
            self._idle_since = time.perf_counter()
            if method:
                self._service.listener.replied(method, self._idle_since - call.received)

    async def _answer(self, call: Call) -> str | None:
        """Answer one call, and return its method's name, unless it is one that we do not know."""
        method, reply = call.method, b""
        try:
            if handler := self._requests.get(method):
                reply = await handler(call.payload)
            elif method == "StateChange":
                change = api.StateChangeEvent.FromString(call.payload)
                method = METHODS.get(change.event, method)
                await self._handle_event(method, change)
            elif method in METHODS.values():
                await self._handle_event(method, api.EventRequest.FromString(call.payload))
            elif method != "Shutdown":
                self._connection.fail(call, StatusCode.UNIMPLEMENTED, f"method {method[:100]}")
                return None
        except Refused as refusal:
            self._connection.fail(call, StatusCode.UNKNOWN, f"nri-topology: {refusal}"[:MAX_ERROR])
            return method
        except DecodeError:
            raise ProtocolError(f"a {method} request is not valid protobuf") from None
        except Exception as error:
            if method == "Configure":
                # A plugin that the runtime started has no log but the runtime's.
                self._connection.fail(call, StatusCode.UNKNOWN, f"nri-topology: {error}"[:MAX_ERROR])
                raise
            # An error would fail the container. An empty reply lets it run unadjusted.
            self._report_bug(method)
        self._connection.reply(call, reply)
        return method

    async def _configure(self, payload: bytes) -> bytes:
        request = api.ConfigureRequest.FromString(payload)
        self.runtime = Version(request.runtime_name, request.runtime_version)
        self._placer.connect(request.runtime_name, max(request.request_timeout, 0) / 1000 or DEFAULT_TIMEOUT)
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
        self.synchronized.set()
        listing = read_listing(parts, lambda: self._report_bug("Synchronize"))
        fill_gaps(listing, self.runtime, self._service)
        self._pods = listing.pods
        self.strays.found, self.strays.left_out = set(listing.pods), listing.left_out
        self._updates.set_starting(listing.unstarted)
        pods, elapsed = list(listing.pods.values()), time.perf_counter() - self._first_part_at
        updates = await self._placer.synchronize(pods, listing.containers, elapsed, self.can_reconnect)
        self._service.listener.noticed(
            Notice(Topic.RUNTIME, True, f"connected to {self.runtime} through NRI")
        )
        return api.SynchronizeResponse(update=self._fill_reply(updates)).SerializeToString()

    async def _create(self, payload: bytes) -> bytes:
        request = api.CreateContainerRequest.FromString(payload)
        spec = request.container
        pod = self._pods.get(spec.pod_sandbox_id) or read_pod(api.PodSandbox.FromString(request.pod))
        self.strays.idle.discard(pod.id)
        container = read_new_container(spec, pod.id)  # a record that it has already is none of ours
        reply = await self._placer.create(pod, container)
        self._updates.start(container.id)
        response = api.CreateContainerResponse(update=self._fill_reply(reply.others))
        if reply.own:
            # An environment can be thousands of variables long, and hardly ever has one of ours.
            may_clash = any(name.encode() in payload for name in reply.own.env)
            write_adjustment(reply.own, response.adjust, spec.env if may_clash else ())
        return response.SerializeToString()

    async def _resize(self, payload: bytes) -> bytes:
        request = api.EventRequest.FromString(payload)
        pod, container, update = request.pod, request.container, request.linux_resources
        if not names_a_size(update) and (ours := self._updates.echo(container.id)):
            return _updates_response([], ours)
        if forgets_cpus(update, self._pod(pod)):
            return _updates_response([], None)
        overlay(container.linux.resources, update)
        # The runtime has yet to get a wanted update, so the engine decides again from what it does have.
        reply = await self._placer.resize(read_container(container, pod))
        self._updates.resizing(reply.own or Update(container.id))
        return _updates_response(self._fill_reply(reply.others), reply.own)

    async def _stop(self, payload: bytes) -> bytes:
        await self._placer.stop(api.EventRequest.FromString(payload).container.id)
        return _updates_response(self._fill_reply(self._updates.take()), None)

    def _fill_reply(self, updates: Iterable[Update]) -> list[api.ContainerUpdate]:
        """Want `updates`, and return as many wanted updates as one reply can hold."""
        for update in updates:
            self._updates.want(update)
        messages, room = [], _ROOM
        for update in self._updates.wanted():
            if self.must_wait(update.container_id):
                continue
            # Another container's trouble must not fail the request that this reply answers.
            if message := write_update(update, ignore_failure=True):
                room -= message.ByteSize() + _FIELD_HEADER
                if room < 0:
                    break
                messages.append(message)
            self._updates.put_in_reply(update)
        return messages

    async def _handle_event(self, method: str, event: Event) -> None:
        match method:
            case "RunPodSandbox":
                pod = self._pods[event.pod.id] = read_pod(event.pod)
                self._placer.run_pod(pod)
            case "StopPodSandbox" | "RemovePodSandbox":
                self._pods.pop(event.pod.id, None)
                await self._placer.stop_pod(event.pod.id)
            case "PostStartContainer":
                self._started(event)
            case "RemoveContainer":
                await self._placer.stop(event.container.id)
            case "PostUpdateContainer" | "PostUpdatePodSandbox":
                self._updates.resized(event.container.id)
                self._placer.resized(self._pod(event.pod))

    def _started(self, event: Event) -> None:
        id_ = event.container.id
        if not self._updates.is_starting(id_):
            # It was being created when we connected, and Synchronize left it out.
            self._placer.found(self._pod(event.pod), read_container(event.container, event.pod))
        self._updates.started(id_)

    def _pod(self, sandbox: api.PodSandbox) -> Pod:
        return self._pods.get(sandbox.id) or read_pod(sandbox)

    def _report_bug(self, method: str) -> None:
        log.exception("could not handle %s, so what it concerns stays as it is", method)
        self._service.listener.failed(method)


def _updates_response(others: list[api.ContainerUpdate], own: Update | None) -> bytes:
    """Encode a reply. The runtime takes the last update in it for the container's own."""
    last = own and write_update(own, ignore_failure=False)
    return api.UpdatesResponse(update=[*others, last] if last else others).SerializeToString()
