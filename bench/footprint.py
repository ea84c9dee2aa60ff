"""What the scheduler costs to keep: a NodePlacement's size and writes, and the extender's memory."""

import asyncio
import json
import random
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web

from bench.cluster import objects
from bench.cluster.control_plane import control_plane, free_port
from bench.cluster.nodes import cluster
from bench.cluster.scheduler import Extender
from bench.memory import mib
from bench.results import Row, progress
from bench.scheduling import MIX
from nri_plugin.formats.kinds import Object
from nri_plugin.formats.node_placement import PLACEMENTS
from nri_plugin.formats.node_state import encode, pack
from nri_plugin.kube.informer import Informer
from nri_plugin.kube.publish.node_placement import describe
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import Config
from nri_plugin.topology.shapes import MACHINES
from nri_plugin.whatif.simulator import Simulator

PODS_A_NODE, PINNED_A_NODE = 30, 8  # on 5,000 nodes, Kubernetes' limit of 150,000 pods
CHANGES = 10


def _pod(chance: random.Random, pinned: bool, **spec: object) -> Object:
    app, revision = f"service-{chance.randrange(60)}", f"{chance.getrandbits(40):010x}"
    labels = {
        "app.kubernetes.io/name": app,
        "app.kubernetes.io/part-of": "shop",
        "pod-template-hash": revision,
    }
    name = f"{app}-{revision}-{chance.getrandbits(20):05x}"
    cpus = chance.choice([2, 4, 6]) if pinned else f"{chance.randrange(1, 40) * 10}m"
    return objects.pod(name, cpus, {"align": "numa"} if pinned else {}, labels, pinned, **spec)


async def _published(seed: int) -> tuple[int, int]:
    """Return a real daemon's NodePlacement in bytes, as stored, and its writes for one plain pod's life."""
    chance, sizes = random.Random(seed), []
    watch = Informer(PLACEMENTS, lambda found: found, on_change=lambda name, old, new: sizes.append(new))
    with TemporaryDirectory() as name, control_plane(Path(name), "publish.yaml") as plane:
        async with cluster(plane, {"node": MACHINES["epyc-9654-2p-nps1"].build()}) as found:
            watching = asyncio.create_task(watch.run(found.api))
            pods = [_pod(chance, number < 20, nodeName="node") for number in range(110)]
            await found.create(*pods)
            await found.running(*(each["metadata"]["name"] for each in pods))
            await asyncio.sleep(3)
            size, before = len(json.dumps(sizes[-1], separators=(",", ":"))), len(sizes)
            await found.create(objects.pod("web", "100m", guaranteed=False, nodeName="node"))
            await found.running("web")
            await asyncio.sleep(3)
            await found.delete("web")
            await asyncio.sleep(3)
            watching.cancel()
            return size, len(sizes) - before


class Feed:
    """Stands in for the API server, which would take many minutes over this many pods and changes."""

    def __init__(self, nodes: int, seed: int) -> None:
        self.nodes, self._changes = nodes, asyncio.Queue[bytes](64)
        chance, self._kinds = random.Random(seed), []
        for number in range(100):
            node = Simulator(MACHINES[MIX[number % len(MIX)]].build(), Config())
            pods = [_pod(chance, n < PINNED_A_NODE, nodeName="node-NUMBER") for n in range(PODS_A_NODE)]
            for each in pods:
                each["metadata"]["uid"] = f"NUMBER{str(uuid.UUID(int=chance.getrandbits(128)))[4:]}"
                each["status"] = {"phase": "Running"}
                node.start(read_pod(each))
            view = node.engine.view
            self._kinds.append(
                (describe("", "", view, "")["status"], encode(view.export()), json.dumps(pods))
            )

    def _placement(self, number: int, change: int) -> str:
        status, state, _ = self._kinds[number % len(self._kinds)]
        state = state.replace("NUMBER", str(number)).replace('"name":"service', f'"name":"{change}', 1)
        return json.dumps({"metadata": {"name": f"node-{number}"}, "status": status | {"state": pack(state)}})

    async def change_all(self, change: int) -> None:
        for number in range(self.nodes):
            await self._changes.put(
                f'{{"type":"MODIFIED","object":{self._placement(number, change)}}}\n'.encode()
            )

    async def serve(self, request: web.Request) -> web.StreamResponse:
        plural, first = request.path.rpartition("/")[2], int(request.query.get("continue", 0))
        if "watch" in request.query:
            await (response := web.StreamResponse()).prepare(request)
            with suppress(ConnectionError):
                while plural == "nodeplacements":
                    await response.write(await self._changes.get())
                await asyncio.Future()
            return response
        numbers = range(first, min(self.nodes, first + (200 // PODS_A_NODE if plural == "pods" else 200)))
        items = {
            "nodeplacements": (self._placement(n, 0) for n in numbers),
            "pods": (self._kinds[n % len(self._kinds)][2][1:-1].replace("NUMBER", str(n)) for n in numbers),
        }.get(plural)
        metadata = {
            "resourceVersion": "1",
            "continue": str(numbers.stop) * bool(items and numbers.stop < self.nodes),
        }
        return web.Response(text=f'{{"metadata":{json.dumps(metadata)},"items":[{",".join(items or ())}]}}')


async def _memory(nodes: int, seed: int) -> list[float]:
    """Return the extender's peak MiB at its start, and after each round of changes and filters."""
    feed, chance, port, app = Feed(nodes, seed), random.Random(seed), free_port(), web.Application()
    app.router.add_get("/{path:.*}", feed.serve)
    await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    config = {
        "current-context": "feed",
        "contexts": [{"name": "feed", "context": {"cluster": "feed"}}],
        "clusters": [{"name": "feed", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
    }
    with TemporaryDirectory() as name:
        (kubeconfig := Path(name, "kubeconfig")).write_text(json.dumps(config))
        await asyncio.to_thread((extender := Extender(kubeconfig, Path(name))).start)
        try:
            peaks = [mib(extender.process.pid, "VmHWM")]
            for change in progress(range(1, CHANGES + 1), f"Changing {nodes} nodes"):
                await feed.change_all(change)
                for number in range(20):
                    pod = _pod(chance, True)
                    pod["metadata"]["uid"] = f"{change}-{number}"
                    names = [f"node-{n}" for n in chance.sample(range(nodes), nodes // 10)]
                    await asyncio.to_thread(
                        extender.ask, "filter", json.dumps({"Pod": pod, "NodeNames": names}).encode()
                    )
                while "unprepared_nodes 0" not in await asyncio.to_thread(extender.ask, "metrics"):
                    await asyncio.sleep(0.5)
                peaks.append(mib(extender.process.pid, "VmHWM"))
        finally:
            extender.kill()
            await runner.cleanup()
    return peaks


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    size, writes = await _published(seed)
    yield Row("A NodePlacement with 110 containers, 20 of them pinned", size / 1000, "KB", 10)
    yield Row("NodePlacement writes in one plain shared pod's life", writes, limit=1)
    peaks = await _memory(nodes := 1000 if quick else 5000, seed)
    note = f"{peaks[0]:.0f} MiB at its start, and {peaks[3]:.0f} after three"
    what = f"Extender: peak memory, {nodes:,} nodes and {nodes * PODS_A_NODE:,} pods, after ten changes each"
    yield Row(what, peaks[-1], "MiB", 500, note)
