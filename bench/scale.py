"""The extender on large clusters. The nodes are only objects, each with a state of its own."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory
from typing import Any

from bench.cluster import objects
from bench.cluster.control_plane import ControlPlane, control_plane
from bench.cluster.nodes import admin, reserved, until
from bench.cluster.scheduler import Extender, scheduler
from bench.joining import held_cpus
from bench.memory import mib
from bench.results import Row, progress
from bench.scheduling import MIX
from nri_plugin.formats.kinds import NODES, PODS, Object
from nri_plugin.formats.node_placement import PLACEMENTS
from nri_plugin.formats.node_state import encode
from nri_plugin.kube.client import Api
from nri_plugin.kube.informer import Informer
from nri_plugin.kube.publish.node_placement import describe
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import Config
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.shapes import MACHINES
from nri_plugin.whatif.simulator import Simulator

SIZES = (1, 2, 2, 4, 4, 6, 8, 8, 12, 16, 24, 32)
TIMEOUT_MS = 5000  # kube-scheduler's, for the extender
LIFTED_QPS = 5000  # kube-scheduler's own limit on calls to the API server is 50 a second


def draw_pod(name: str, chance: random.Random) -> Object:
    """Half are shared, a quarter are pinned, and a quarter have a requirement too."""
    kind, labels = chance.randrange(4), {"app": f"app-{chance.randrange(10)}"}
    if kind < 2:
        return objects.pod(name, "100m", labels=labels, guaranteed=False)
    return objects.pod(name, chance.choice(SIZES), {"align": "numa"} if kind == 3 else {}, labels)


def _states(machine: Machine, chance: random.Random) -> Iterator[Simulator]:
    """One node that is 60% full, after each step of its churn."""
    model, uids = Simulator(machine, Config()), []
    while True:
        found = draw_pod("pod", chance)
        found["metadata"]["uid"] = found["metadata"]["name"] = uid = f"{chance.getrandbits(128):032x}"
        model.start(read_pod(found))
        uids.append(uid)
        while len(held_cpus(model)) > 0.6 * len(machine.online) or len(uids) > 60:
            model.engine.stop_pod(uids.pop(chance.randrange(len(uids))))
        if len(held_cpus(model)) > 0.4 * len(machine.online):
            yield model


async def in_batches(calls: Iterable[Coroutine[Any, Any, object]]) -> None:
    calls = iter(calls)
    while batch := list(islice(calls, 8)):
        await asyncio.gather(*batch)


async def publish(api: Api, count: int, seed: int, with_nodes: bool = False) -> None:
    chance = random.Random(seed)
    sources = cycle([_states(MACHINES[name].build(), chance) for name in MIX])

    async def one(name: str) -> None:
        engine = (model := next(next(sources))).engine
        placement, machine = (
            describe(name, "", engine.view, encode(engine.view.export())),
            engine.view.machine,
        )
        del placement["metadata"]["ownerReferences"]
        taken = held_cpus(model)  # by pods that the API server does not have
        await api.apply(PLACEMENTS, placement)
        if with_nodes:
            await api.create(NODES, objects.node(name, machine, reserved(machine) | taken))

    await in_batches(one(f"node-{number}") for number in progress(range(count), f"Publishing {count} nodes"))


async def _binds_a_second(
    plane: ControlPlane, api: Api, count: int, seed: int, stock: bool, qps: int
) -> float:
    """The pods wait before the scheduler starts, so that making them is not part of the time."""
    chance, times = random.Random(seed), []
    await in_batches(api.create(PODS, draw_pod(f"pod-{number}", chance)) for number in range(count))
    bound = Informer(
        PODS, bool, fields="spec.nodeName!=", on_change=lambda *_: times.append(time.monotonic())
    )
    watching = asyncio.create_task(bound.run(api))
    kubeconfig = plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
    with scheduler(kubeconfig, plane.folder, stock=stock, qps=qps):
        await until(lambda: len(times) == count, 600)
    watching.cancel()
    await asyncio.gather(watching, return_exceptions=True)
    await in_batches(api.delete(PODS, f"pod-{n}", "default", {"gracePeriodSeconds": 0}) for n in range(count))
    return count / (times[-1] - times[0])


def _filtering(plane: ControlPlane, nodes: int, seed: int) -> tuple[float, float]:
    """The p99 in milliseconds, and the peak memory. Every node is offered, and no two pods are alike."""
    chance, times = random.Random(seed), []
    names = [f"node-{number}" for number in range(nodes)]
    extender = Extender(plane.kubeconfig_of("kube-system", "nri-topology-scheduler"), plane.folder)
    extender.start()
    try:
        for number in progress(range(300), f"Filtering {nodes} nodes"):
            pod = objects.pod(
                "pod", chance.choice(SIZES), {"align": chance.choice(["numa", "l3"])}, {"n": str(number)}
            )
            pod["metadata"]["uid"] = str(number)
            body = json.dumps({"Pod": pod, "NodeNames": chance.sample(names, nodes)}).encode()
            start = time.monotonic()
            answer = json.loads(extender.ask("filter", body))
            times.append(1000 * (time.monotonic() - start))
            if not answer.get("NodeNames"):
                raise RuntimeError(f"no node passed: {str(answer)[:500]}")
            time.sleep(0.05)  # the extender builds its models between requests
        return quantiles(times, n=100)[-1], mib(extender.process.pid, "VmHWM")
    finally:
        extender.kill()


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    few, some, many = (100, 200, 1000) if quick else (500, 1000, 5000)
    with TemporaryDirectory() as name, control_plane(Path(name), "publish.yaml", "scheduler.yaml") as plane:
        api = admin(plane)
        await publish(api, few, seed)
        small = _filtering(plane, few, seed)
        await publish(api, some, seed, with_nodes=True)
        rates = {}
        for limit, qps in ("default", 0), ("lifted", LIFTED_QPS):
            await publish(api, some, seed)  # or the states would go stale
            rates[limit] = [
                await _binds_a_second(plane, api, some, seed, stock, qps) for stock in (True, False)
            ]
        await publish(api, many, seed)
        large = _filtering(plane, many, seed)
        await api.aclose()

    for limit, (stock, ours) in rates.items():
        what = f"Time for each bound pod, {some:,} nodes, against the stock scheduler, {limit} rate limit"
        yield Row(what, stock / ours, "x", 2, f"{ours:.0f} against {stock:.0f} pods a second")
    yield Row(f"Extender: filter p99, {many:,} nodes", large[0], "ms", TIMEOUT_MS / 10)
    yield Row(f"Extender: peak memory, {many:,} nodes", large[1], "MiB", 500)
    for what, index, unit in ("filter p99", 0, "ms"), ("peak memory", 1, "MiB"):
        note = f"{small[index]:.0f} {unit} with {few}"
        yield Row(
            f"Extender: {what}, against a tenth of the nodes", large[index] / small[index], "x", 10, note
        )
