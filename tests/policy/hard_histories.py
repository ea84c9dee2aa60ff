"""The histories that `histories.py` leaves out: harder cases, with every reason's text.

After a change that is meant to alter a decision or its words, record them again:

    python -m tests.policy.hard_histories > tests/policy/hard_histories.json
"""

import json
import zlib
from contextlib import suppress
from functools import cache
from random import Random

from nri_plugin.engine.environment import Probes
from nri_plugin.model.pod import DeviceReport, QoS, Resources
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.shapes import Shape
from tests.policy.histories import LEVELS, History
from tests.support.rig import GIB, Rig, resources

SEEDS = 100
STEPS = 20
KINDS = {
    "affinity": ("affinity", "anti-affinity", "align"),
    "busy-confined": ("busy-confined", "align"),
    "confined-affinity": ("busy-confined", "affinity", "anti-affinity"),
    "spilt-memory": ("memory", "align", "busy-confined"),
    "strict-memory": ("memory", "align", "busy-confined", "trusted", "strict-memory"),
    "several-devices": ("devices", "align", "strict", "spread"),
    "spread": ("spread", "cores", "memory"),
    "full-nodes": ("full", "cores", "trusted", "align", "scope", "unseen"),
    "idle-siblings": ("full", "cores", "busy-confined", "unseen"),
    "quiet": ("quiet", "trusted", "cores", "align"),
}


@cache
def machines():
    shapes = [(2, 1, 2, 4, 2), (2, 2, 2, 4, 2), (1, 1, 4, 16, 2), (2, 4, 1, 8, 2), (2, 1, 1, 12, 1)]
    return [Shape(*shape, 16).build() for shape in shapes]


class HardHistory(History):
    def __init__(self, kind, seed):
        self.random, self.has = Random(f"{kind} {seed}"), set(KINDS[kind])
        self.machine = machines()[seed % len(machines())]
        self.devices, self.log = {}, []
        config = {"strictReservation": self.chance(0.2), "reservedCores": self.random.choice([0, 1, 1, 2])}
        if self.chance(0.4, "strict"):
            config["alignment"] = self.random.choice(["restricted", "single-numa-node"])
        probes = Probes(devices=lambda pod, container: self.devices.get(pod.name, DeviceReport()))
        self.rig = Rig(self.machine, json.dumps(config), fence=self.chance(0.7), probes=probes)

    def play(self):
        steps = [self.start] * 7 + [self.delete, self.crash, self.resize, self.restart_plugin]
        steps += [self.find_running] * 2 * ("unseen" in self.has)
        while len(self.log) < STEPS:
            try:
                (self.random.choice(steps) if self.rig.containers else self.start)()
                self.log.append(self.state())
            except Refused as refusal:
                self.log.append([f"{reason.code}: {reason.text}" for reason in refusal.reasons])
        return [*self.log, self.explanations()]

    def state(self):
        rig = self.rig
        return [
            f"{told.pod.name} {told.class_} {rig.cpus(id_)} {told.held} {told.mems} {rig.bound_mems(id_)} "
            f"{rig.quota(id_)} {[f'{reason.code}: {reason.text}' for reason in told.reasons]}"
            for id_, told in ((id_, rig.decision(id_)) for id_ in rig.containers)
        ]

    def explanations(self):
        engine = self.rig.engine
        return [
            why for pod in self.rig.pods.values() for _, why in engine.view.explain(pod.namespace, pod.name)
        ]

    def size(self, wants):
        share = self.random.choice([2, 3, 4] if "full" in self.has else [3, 6, 8, 8])
        return self.random.randint(1, len(self.machine.online) // share)

    def wants(self):
        wants, choice = super().wants(), self.random.choice
        if self.chance(0.5):
            wants.pop("cpus", None)
        if self.chance(0.4, "affinity"):
            wants["affinity"] = self.terms()
        if self.chance(0.5, "spread"):
            wants["spread"] = choice(["numa", "l3"])
        if self.chance(0.5, "quiet"):
            wants["quiet"] = choice(["all", "interrupts", "balancing, c-states", "loud"])
        if self.chance(0.6, "strict-memory"):
            wants["memory"] = "strict"
        return wants

    def start(self):
        random, name, wants, qos = self.random, f"p{len(self.log)}", self.wants(), QoS.GUARANTEED
        memory = GIB * (random.choice([1, 3, 6, 9, 20]) if "memory" in self.has else 1)
        sizes = [resources(self.size(wants), memory) for _ in range(random.choice([1, 1, 2]))]
        if self.chance(0.5, "busy-confined"):
            wants = {key: value for key, value in wants.items() if key not in ("cpus", "l3")}
            wants |= {"align": random.choice(LEVELS)} if self.chance(0.7) else {}
            request, limit = random.choice([0.1, 0.5, 1, 3]), random.choice([0, 4, 8])
            qos, sizes = QoS.BURSTABLE, [Resources(round(request * 1000), limit * 100_000, memory=memory)]
        if self.chance(0.6, "devices"):
            nodes = random.choices([node.id for node in self.machine.nodes], k=random.choice([1, 2, 4]))
            lost = ("a GPU (its device plugin names none)",) * self.chance(0.1)
            self.devices[name] = DeviceReport({node: nodes.count(node) for node in sorted(nodes)}, lost)
        pod = self.rig.pod(
            name,
            qos,
            namespace="kube-system" if self.chance(0.8, "trusted") else "default",
            wants=wants,
            labels={"app": random.choice("abc")},
            total=resources(sum(size.millicpu for size in sizes) / 1000, memory * len(sizes)),
        )
        for index, size in enumerate(sizes):
            self.create(pod, size, f"c{index}", memory)

    def crash(self):
        container = self.any_container()
        pod, size = self.rig.pod_of(container.id), container.resources
        self.rig.stop(container.id)
        if self.chance(0.6):
            with suppress(Refused):
                self.start()
        cpu = size.millicpu / 1000 if pod.qos is QoS.GUARANTEED else size
        self.create(pod, cpu, container.name, size.memory)


def digest(kind, seed):
    return f"{zlib.crc32(repr(HardHistory(kind, seed).play()).encode()) >> 8:06x}"


if __name__ == "__main__":
    digests = {kind: "".join(digest(kind, seed) for seed in range(SEEDS)) for kind in KINDS}
    print(json.dumps(digests, indent=0))
