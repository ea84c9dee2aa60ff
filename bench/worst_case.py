"""The slowest replies at the stated limits: 8,192 CPUs, 64 NUMA nodes, 2,000 containers, 64 terms a pod."""

import json
import random
from collections.abc import AsyncIterator
from contextlib import suppress

from bench.results import Row, check_health, progress
from nri_plugin.model.pod import QoS
from nri_plugin.sim.kubelet import Kubelet, SimContainer
from nri_plugin.sim.link import CONTAINERD_1_7
from nri_plugin.sim.node import sim_node
from nri_plugin.sim.runtime import Rejected
from nri_plugin.topology.shapes import Shape

SHAPE = Shape(
    sockets=16, numa_per_socket=4, l3_per_socket=32, cores_per_socket=256, threads=2, gib_per_numa=256
)
CONTAINERS = 2000
WORKLOADS = 100  # each has its own 64 terms, which its replicas share
RESTARTS = 5
LIMIT = 500  # milliseconds: a quarter of the runtime's default timeout
SYNCHRONIZE_LIMIT = 300


def _terms(chance: random.Random) -> dict[str, str]:
    """Two required terms, which can usually be met, and 62 preferences."""

    def term(required: bool) -> dict[str, object]:
        level = "l3" if required else chance.choice(["l3", "numa", "socket"])
        weight = {} if required else {"weight": chance.randint(1, 100)}
        labels = {"app": f"app-{chance.randrange(WORKLOADS)}"}
        return {"level": level, "matchLabels": labels, "required": required, **weight}

    return {
        "affinity": json.dumps([term(False) for _ in range(32)]),
        "anti-affinity": json.dumps([term(index < 2) for index in range(32)]),
    }


async def _fill(kubelet: Kubelet, seed: int, count: int, what: str) -> list[SimContainer]:
    """Three pods in four are pinned, and every other pod has terms."""
    chance = random.Random(seed)
    terms = [_terms(chance) for _ in range(WORKLOADS)]
    started = []
    for index in progress(range(count), what):
        app = chance.randrange(WORKLOADS)
        cpus, qos = (0.1, QoS.BURSTABLE) if chance.random() < 0.25 else (chance.randint(1, 8), QoS.GUARANTEED)
        details = {"labels": {"app": f"app-{app}"}, "wants": terms[app] if index % 2 else None}
        with suppress(Rejected):
            started.append(await kubelet.start(f"pod-{index}", cpus, qos=qos, **details))
    return started


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    count = CONTAINERS // 5 if quick else CONTAINERS
    slowest: dict[str, float] = {}

    def timed(method: str, seconds: float) -> None:
        slowest[method] = max(slowest.get(method, 0), seconds * 1000)

    async def restart(what: str) -> list[Row]:
        """A pod arrives at once, so that work which is only put off until after the reply still shows."""
        slowest.clear()
        for _ in progress(range(RESTARTS), f"Worst case: Synchronize, {what}"):
            connections = node.runtime.synchronizations + 1
            async with node.process():
                with suppress(Rejected):  # kubelet would try again
                    await (await node.kubelet.start("next", 2)).pod.delete()
                check_health(node, connections)
        synchronize, note = slowest.pop("Synchronize, all parts"), f"the slowest of {RESTARTS}"
        del slowest["Synchronize"], slowest["Configure"]
        method = max(slowest, key=slowest.__getitem__)
        return [
            Row(f"Worst case: Synchronize, {what}", synchronize, "ms", SYNCHRONIZE_LIMIT, note),
            Row(f"Worst case: the next pod, {what}", slowest[method], "ms", LIMIT, f"{method}; {note}"),
        ]

    # This release states no timeout, so the daemon works to the default 2 s while the runtime waits longer.
    async with sim_node(SHAPE.build(), CONTAINERD_1_7) as node:
        node.runtime.timed = timed
        async with node.process():
            started = await _fill(node.kubelet, seed, count, "Worst case: filling")
            running = len(started)
            for cpus in 129, 500, 1000, 8000:
                for wants in None, {"align": "socket"}, _terms(random.Random(seed)):
                    with suppress(Rejected):
                        await (await node.kubelet.start("large", cpus, wants=wants)).pod.delete()
            for container in [each for each in started if each.pod.qos is QoS.GUARANTEED][:20]:
                with suppress(Rejected):
                    await container.resize(container.size.cpus + 3)
                    await container.restart()
            check_health(node)
        method = max(slowest, key=slowest.__getitem__)
        yield Row(
            "Worst case: slowest reply", slowest[method], "ms", LIMIT, f"{method}; {running} containers"
        )

        for row in await restart("after a restart"):
            yield row
        for container in started:
            await container.pod.delete()
        await _fill(node.kubelet, seed, count, "Worst case: filling, with no plugin")
        for row in await restart("with every container to adopt"):
            yield row
