"""Stand-ins for both sides of the NRI edge: a placer that takes notes, and a runtime that sends raw bytes."""

import asyncio
import json
import lzma
from contextlib import asynccontextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

from nri_plugin.engine.engine import Engine
from nri_plugin.model.config import Config
from nri_plugin.runtime.cri.endpoint import UpdateSocket
from nri_plugin.runtime.nri import ttrpc_pb2 as ttrpc
from nri_plugin.runtime.nri.connection import PLUGIN
from nri_plugin.runtime.nri.frames import REQUEST, Decoder, Message, encode
from nri_plugin.runtime.nri.plugin import serve_nri
from nri_plugin.runtime.nri.registration import StoppingPods
from nri_plugin.service.ports import DeviceLookup, Host, Kernel, Listener
from nri_plugin.service.service import Service
from nri_plugin.topology.shapes import Shape

CAPTURES = sorted((Path(__file__).parents[1] / "runtime/nri/captures").glob("*.jsonl.xz"))


def captured_frames(capture, sender):
    lines = map(json.loads, lzma.decompress(capture.read_bytes()).splitlines())
    return [bytes.fromhex(line["hex"]) for line in lines if line["from"] == sender]


async def eventually(condition, timeout=20):
    async with asyncio.timeout(timeout):
        while not (result := condition()):
            await asyncio.sleep(0.005)
    return result


@asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    try:
        yield task
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


@asynccontextmanager
async def socket_path():
    # pytest's own directories can be too long for a socket's address.
    with TemporaryDirectory() as directory:
        yield Path(directory) / "nri.sock"


def service_of(engine, host=None, listeners=()):
    return Service(engine, host or Host(), DeviceLookup(), listeners, Kernel())


class NotingPlacer(Listener):
    """Notes each call, and answers with `own` and `others`, or raises `error`."""

    def __init__(self):
        self.calls, self.notices, self.failures, self.methods = [], [], [], []
        self.own, self.others, self.error = lambda container: None, [], None
        self.overdue, self.timeout = asyncio.Event(), None
        engine = Engine(grid(1, 4), Config())
        engine.take_updates = self._take
        self._service = service_of(engine, listeners=[self])
        self._service.placer = self
        self._service.updates.overdue = lambda patience: self.overdue.wait()

    def serve(self, path, on_config=print):
        """Serve NRI at `path`, on a node with no CRI socket."""
        service = self._service
        return serve_nri(service, path, on_config, UpdateSocket(path.parent), StoppingPods(service))

    def called(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    def _note(self, *call):
        self.calls.append(call)
        if self.error:
            raise self.error

    def _take(self):
        others, self.others = self.others, []
        self.overdue.clear()
        return others

    def connect(self, runtime_name, timeout):
        self.runtime_name, self.timeout = runtime_name, timeout

    def run_pod(self, pod):
        self._note("run_pod", pod)

    def resized(self, pod):
        self._note("resized", pod)

    def found(self, pod, container):
        self._note("found", pod, container)

    async def stop_pod(self, pod_id):
        self._note("stop_pod", pod_id)

    async def create(self, pod, container):
        self._note("create", pod, container)
        return SimpleNamespace(own=self.own(container), others=self._take())

    async def resize(self, container):
        self._note("resize", container)
        return SimpleNamespace(own=self.own(container), others=self._take())

    async def stop(self, container_id):
        self._note("stop", container_id)
        self._service.updates.forget(container_id)

    async def synchronize(self, pods, containers, elapsed, can_reconnect):
        self._note("synchronize", pods, containers)
        return self._take()

    def noticed(self, notice):
        self.notices.append(notice)

    def failed(self, where):
        self.failures.append(where)

    def replied(self, method, seconds):
        self.methods.append(method)


class RawPeer:
    """One accepted connection."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self._decoder, self._messages = Decoder(), []

    async def receive(self):
        while not self._messages:
            data = await self.reader.read(1 << 16)
            if not data:
                raise EOFError
            self._messages += self._decoder.feed(data)
        return self._messages.pop(0)

    async def call(self, method, payload=b"", service=PLUGIN.name):
        request = ttrpc.Request(service=service, method=method, payload=payload)
        self.writer.write(encode(Message(PLUGIN.channel, 1, REQUEST, request.SerializeToString())))
        return ttrpc.Response.FromString((await self.receive()).body)


@asynccontextmanager
async def raw_runtime(path):
    """Yields a queue of the connections that are made to `path`."""
    peers, writers = asyncio.Queue(), []

    def accept(reader, writer):
        writers.append(writer)
        peers.put_nowait(RawPeer(reader, writer))

    async with await asyncio.start_unix_server(accept, path):
        try:
            yield peers
        finally:
            for writer in writers:
                writer.close()


def grid(nodes, cpus, threads=1, gib=16):
    """`nodes` NUMA nodes of `cpus` CPUs, each a socket with one L3."""
    return Shape(nodes, 1, 1, cpus // threads, threads, gib).build()
