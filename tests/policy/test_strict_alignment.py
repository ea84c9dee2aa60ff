"""A strict `alignment` never refuses what is as tight as the empty machine, with its reservations, allows.

The yardstick is `best-effort`, which refuses nothing for its shape.
"""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.model.pod import DeviceReport
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from tests.support.rig import GIB, Rig

SHAPES = [(2, 1, 2, 4, 2), (2, 2, 2, 6, 2), (2, 4, 1, 8, 2), (2, 1, 1, 6, 1), (1, 3, 3, 6, 4)]
WANTS = [{}] * 4 + [{"smt": "whole-cores"}, {"smt": "single-thread"}, {"l3": "exclusive"}, {"memory": "any"}]
WANTS += [{"cpus": "mixed"}, {"spread": "l3"}]
HUGE = 2 << 20


class Case:
    """An uneven machine, a pod, and some neighbours."""

    def __init__(self, seed):
        random = Random(seed)
        machine = Shape(*random.choice(SHAPES), 16).build()
        cpus, pages = list(machine.online), [0, 0, 1024]
        nodes = tuple(
            replace(
                node, memory_bytes=random.choice([8, 16, 16]) * GIB, hugepages={HUGE: random.choice(pages)}
            )
            for node in machine.nodes
        )
        isolated = CpuSet.of(random.sample(cpus, random.choice([0, 0, 0, 2])))
        self.machine = replace(machine, nodes=nodes, isolated=isolated)
        self.reserved = CpuSet.of(random.sample(cpus, random.randint(1, len(cpus) // 3)))
        self.reserved |= nodes[0].cpus if random.random() < 0.1 else self.reserved
        self.devices = Counter(random.choices(range(len(nodes)), k=random.choice([0, 0, 1, 1, 3])))
        self.count = random.randint(1, len(cpus) * random.choice([1, 2]) // len(nodes))
        self.pod = {
            "wants": random.choice(WANTS),
            "memory": random.choice([1, 1, 1, 10, 20, 31]) * GIB,
            "hugepages": {HUGE: GIB} if random.random() < 0.2 else {},
        }
        self.neighbours = [random.randint(1, len(cpus) // len(nodes) - 1) for _ in nodes[1:]]

    def place(self, alignment, neighbours=()):
        """Returns the pod's CPUs and its width: whether its memory fits nowhere, and its nodes. Or None."""
        config = {"reservedCPUs": str(self.reserved)}
        probes = Probes(devices=lambda pod, _: DeviceReport(self.devices if pod.name == "pod" else {}))
        rig = Rig(self.machine, json.dumps(config), probes=probes)
        for count in neighbours:
            rig.start("neighbour", count)
        rig.reconfigure(json.dumps(config | {"alignment": alignment}))
        with suppress(Refused):
            told = rig.decision(rig.start("pod", self.count, namespace="kube-system", **self.pod))
            nodes = CpuSet.of(node.id for node in self.machine.nodes if node.cpus & told.held)
            nowhere = any("may come from any node" in each.text for each in told.reasons)
            nodes |= nodes if nowhere or "memory" in self.pod["wants"] else told.mems
            return (told.cpus, (nowhere, len(nodes))) if told.held else None
        return None

    def is_beside_every_device(self, cpus):
        sides = [self.machine.nodes[node].cpus for node in self.devices]
        return not sides or (cpus <= CpuSet.union(sides) and all(cpus & side for side in sides))


@pytest.mark.parametrize("alignment", ["restricted", "single-numa-node"])
def test_what_is_as_tight_as_it_could_ever_be_is_not_refused(alignment):
    tried = Counter()
    for seed in range(600):
        case = Case(seed)
        if not (ideal := case.place("best-effort")):
            continue
        if alignment == "single-numa-node" and (ideal[1] > (False, 1) or len(case.devices) > 1):
            continue
        assert case.place(alignment), seed
        tried["empty"] += 1
        busy = case.place("best-effort", case.neighbours)
        if busy and busy[1] <= ideal[1] and case.is_beside_every_device(busy[0]):
            assert case.place(alignment, case.neighbours), seed
            tried["busy"] += 1
    assert min(tried["empty"], tried["busy"]) > 80


def test_restricted_still_refuses_what_is_looser():
    refused = 0
    for seed in range(600):
        case = Case(seed)
        if not case.devices and (ideal := case.place("best-effort")):
            strict = case.place("restricted", case.neighbours)
            assert not strict or strict[1] <= ideal[1], seed
            refused += not strict and bool(case.place("best-effort", case.neighbours))
    assert refused > 10
