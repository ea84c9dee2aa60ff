"""Whether affinity works in practice: for a second replica on a churned node, and after a reboot."""

import json
import random
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from itertools import count

from bench.cluster import objects
from bench.results import Row, progress
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Probes
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import Config
from nri_plugin.model.pod import Container
from nri_plugin.model.pod_spec import PodManifest, as_pod
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.shapes import MACHINES
from nri_plugin.whatif.simulator import Simulator, container_id

NAMES = ("epyc-7763-1p-nps1", "epyc-7742-2p-nps4", "epyc-9654-2p-nps1", "xeon-8480-2p-snc4")
SIZES = (1, 1, 2, 2, 3, 4, 4, 6, 8, 8, 11, 12, 16, 24, 32)
CONFIG = Config(reserved_cores=2)


class Node:
    """An engine under churn, and the pods that run on it."""

    def __init__(self, machine: Machine, chance: random.Random) -> None:
        self.model, self.chance, self.running = Simulator(machine, CONFIG), chance, dict[str, PodManifest]()
        self._serial = count()

    @property
    def fullness(self) -> float:
        return len(held_cpus(self.model)) / len(self.model.engine.view.pools.allocatable)

    def start(self, cpus: int, wants: dict[str, str] | None = None, app: str = "") -> str:
        """Its UID; empty if it was refused or ran shared, and so was deleted."""
        uid = f"pod-{next(self._serial)}"
        pod = self.running[uid] = replace(
            read_pod(objects.pod(uid, cpus, wants, {"app": app or uid})), uid=uid
        )
        if (fit := self.model.start(pod)).refusals or fit.fell_back:
            self.delete(uid)
        return uid if uid in self.running else ""

    def delete(self, uid: str) -> None:
        self.model.engine.stop_pod(self.running.pop(uid).uid)


def _together(level: str, app: str) -> dict[str, str]:
    return {"affinity": json.dumps([{"level": level, "matchLabels": {"app": app}}])}


def second_replicas(machine: Machine, seed: int, pairs: int) -> int:
    """How many are refused, of pairs like that of deploy/examples/affinity.yaml on a half-full node."""
    node, refused = Node(machine, chance := random.Random(seed)), 0
    for _ in range(pairs):
        for _ in range(5):
            node.start(chance.choice(SIZES))
            while node.fullness > 0.5:
                node.delete(chance.choice(list(node.running)))
        uids = [node.start(1, _together("l3", "pair"), "pair") for _ in range(2)]
        refused += not all(uids)
        for uid in filter(None, uids):
            node.delete(uid)
    return refused


def stuck_after_reboot(machine: Machine, seed: int) -> int:
    """Fills a node to 85%, half with requirements, and starts its pods again in random order."""
    node = Node(machine, chance := random.Random(seed))
    while node.fullness < 0.85:
        kind, cpus = chance.random(), chance.choice(SIZES)
        if kind < 0.2 and node.running:
            target = chance.choice(list(node.running.values())).labels["app"]
            node.start(min(cpus, 4), _together(chance.choice(["l3", "numa", "numa"]), target))
        else:
            node.start(cpus, {"align": chance.choice(["l3", "numa"])} if kind < 0.5 else None)

    pods = node.running
    engine = Engine(machine, CONFIG, probes=Probes(manifest=pods.get, manifests=pods.values))
    engine.synchronize([], [])
    waiting = chance.sample(list(pods), len(pods))
    for _ in range(10):  # kubelet tries again
        for uid in list(waiting):
            with suppress(Refused):
                spec = pods[uid].spec.containers[0]
                engine.create(
                    as_pod(pods[uid], uid), Container(container_id(uid, "main"), uid, "main", spec.resources)
                )
                waiting.remove(uid)
            engine.catch_up()
    return len(waiting)


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    machines = [MACHINES[name].build() for name in NAMES]
    pairs, reboots = (100, 5) if quick else (1000, 50)
    refused = sum(second_replicas(machine, seed, pairs) for machine in progress(machines, "Replicas"))
    total = pairs * len(machines)
    yield Row(
        "Second replicas refused, half-full nodes", 100 * refused / total, "%", 1, f"{refused} of {total}"
    )
    runs = [(machine, 1000 * seed + number) for machine in machines for number in range(reboots)]
    stuck = sum(bool(stuck_after_reboot(*run)) for run in progress(runs, "Reboots"))
    yield Row(
        "Reboots that leave a pod stuck, 85% full", 100 * stuck / len(runs), "%", 5, f"{stuck} of {len(runs)}"
    )


def held_cpus(model):
    view = model.engine.view
    return view.pools.shareable - view.shared_pool
