"""How long a plain pod waits behind a costly tenant or a crowd of Pending pods, with us and without."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.cluster import objects
from bench.cluster.control_plane import ControlPlane, control_plane
from bench.cluster.nodes import admin, reserved, until
from bench.cluster.scheduler import scheduler
from bench.results import Row
from bench.scale import LIFTED_QPS, in_batches
from nri_plugin.formats.kinds import NODES, PODS, Object
from nri_plugin.formats.node_placement import PLACEMENTS
from nri_plugin.formats.node_state import encode
from nri_plugin.kube.client import Api
from nri_plugin.kube.informer import Informer
from nri_plugin.kube.publish.node_placement import describe
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import Config
from nri_plugin.topology.shapes import MACHINES
from nri_plugin.whatif.simulator import Simulator

MACHINE = MACHINES["epyc-7763-1p-nps1"].build()
NODE_COUNT = 100


def _apart(number: int) -> Object:
    """Only a trial shows that no node takes it, and no two are alike."""
    terms = [{"level": "socket", "matchLabels": {"app": "db"}}, {"matchLabels": {"app": f"a{number}"}}]
    return objects.pod(f"crowd-{number}", 1, {"anti-affinity": json.dumps(terms)})


def _too_large(pod: Object) -> Object:
    """The stock scheduler knows nothing of terms, so its crowd is kept Pending by its size."""
    crowd = pod["metadata"]["name"].startswith("crowd")
    return pod | {"spec": pod["spec"] | {"containers": [objects.container("main", 1000)]}} if crowd else pod


def _huge() -> Object:
    containers = [{"name": f"c{n}", "image": "none"} for n in range(1000)]
    return objects.pod("huge", 0, {"align": "l3"}, containers=containers)


async def _publish(api: Api, with_nodes: bool) -> None:
    async def one(name: str) -> None:
        node = Simulator(MACHINE, Config())
        for number in range(10):
            node.start(replace(read_pod(objects.pod("db", 4, labels={"app": "db"})), uid=f"{name}-{number}"))
        placement = describe(name, "", node.engine.view, encode(node.engine.view.export()))
        del placement["metadata"]["ownerReferences"]
        await api.apply(PLACEMENTS, placement)
        if with_nodes:
            await api.create(NODES, objects.node(name, MACHINE, reserved(MACHINE)))

    await in_batches(one(f"node-{number}") for number in range(NODE_COUNT))


async def _wait_behind(
    plane: ControlPlane, api: Api, others: list[Object], rounds: int, stock: bool
) -> float:
    """Return the median seconds until a plain pod is bound, which is made right after the others."""
    bound: dict[str, float] = {}
    watch = Informer(
        PODS,
        bool,
        fields="spec.nodeName!=",
        on_change=lambda key, *_: bound.setdefault(key, time.monotonic()),
    )
    watching, waits = asyncio.create_task(watch.run(api)), []

    async def plain(name: str) -> float:
        await api.create(PODS, objects.pod(name, "100m", guaranteed=False))
        await until(lambda: f"default/{name}" in bound, 600)
        return bound[f"default/{name}"]

    await _publish(api, with_nodes=False)
    kubeconfig = plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
    with scheduler(kubeconfig, plane.folder, stock=stock, qps=LIFTED_QPS):
        for number in range(rounds):
            await plain(f"first-{number}")  # it leads by then
            await in_batches(api.create(PODS, _too_large(each) if stock else each) for each in others)
            made = time.monotonic()
            waits.append(await plain(f"plain-{number}") - made)
            plane.kubectl("delete", "--raw", "/api/v1/namespaces/default/pods?gracePeriodSeconds=0")
    watching.cancel()
    await asyncio.gather(watching, return_exceptions=True)
    return median(waits)


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    crowd = 300 if quick else 1000
    cases = {
        "twenty pods of ten containers with 128 terms": (
            [objects.costly_pod(f"c-{n}", n) for n in range(20)],
            5,
        ),
        "a pod of 1,000 containers": ([_huge()], 5),
        f"{crowd:,} distinct Pending pods": ([_apart(n) for n in range(crowd)], 1),
    }
    with TemporaryDirectory() as name, control_plane(Path(name), "publish.yaml", "scheduler.yaml") as plane:
        await _publish(api := admin(plane), with_nodes=True)
        for what, (others, rounds) in cases.items():
            stock, ours = [await _wait_behind(plane, api, others, rounds, stock) for stock in (True, False)]
            note = f"{1000 * ours:.0f} against {1000 * stock:.0f} ms"
            yield Row(
                f"A plain pod's wait behind {what}, against the stock scheduler", ours / stock, "x", 3, note
            )
        await api.aclose()
