"""Estimates against trials, on the states of random histories."""

import random
import weakref
from collections import Counter
from dataclasses import replace

import pytest

from bench.cluster.objects import container, pod, with_devices
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import parse_config
from nri_plugin.model.devices import DeviceInventory
from nri_plugin.model.kubelet import DEFAULT_KUBELET
from nri_plugin.topology.shapes import MACHINES, Shape
from nri_plugin.whatif.device_manager import DeviceManager
from nri_plugin.whatif.estimate import Estimator
from nri_plugin.whatif.node_model import summarize
from nri_plugin.whatif.simulator import Simulator
from nri_plugin.whatif.verdict import Candidate, judge

SETTINGS = [{}] * 3 + [{"align": level} for level in ("l3", "numa", "socket")] * 2
SETTINGS += [{"cpus": "exclusive"}, {"smt": "whole-cores"}, {"memory": "any"}, {"scope": "pod"}]
SETTINGS += [{"cpus": "mixed"}, {"cpus": "mixed", "align": "numa"}]
SETTINGS += [{"anti-affinity": "[{level: l3, matchLabels: {app: a}}]"}]
CONFIGS = ["", "", "wholeCores: true", "alignment: single-numa-node", "exclusive: annotated"]


def draw(chance, name):
    cpus = chance.choice([0.5, 1, 1, 2, 3, 4, 5, 6, 8, 9, 12, 16, 20, 33])
    found = pod(name, cpus, chance.choice(SETTINGS), {"app": chance.choice("ab")})
    found["spec"]["containers"][0]["resources"]["limits"]["memory"] = (
        f"{chance.choice([1, 1, 1, 8, 20, 50])}Gi"
    )
    found["spec"]["containers"] += [container("helper", chance.choice([0.3, 2.5, 2]))] * (
        chance.random() < 0.3
    )
    found["metadata"]["namespace"] = chance.choice(["default", "other"])
    return replace(read_pod(found), uid=name)


@pytest.mark.parametrize("machine", [Shape(2, 1, 2, 8, 2, 64), *list(MACHINES.values())[::5]])
def test_an_estimate_agrees_with_the_trial_on_passing_and_never_scores_higher(machine):
    chance, scores = random.Random(1), Counter()
    for config in CONFIGS:
        node, running = Simulator(machine.build(), parse_config(config)), []
        for number in range(80):
            candidate, after = Candidate(draw(chance, f"p{number}")), node.copy()
            verdict = judge(after.start(candidate.manifest), candidate)
            if guess := Estimator(candidate)(summarize(node)):
                assert bool(guess.refusal) == bool(verdict.refusal), (config, number)
                assert guess.score <= verdict.score, (config, number)
                scores[guess.score, bool(guess.refusal)] += 1
            if not verdict.refusal:
                node, running = after, [*running, candidate.manifest.uid]
            if running and chance.random() < 0.3:
                node.end([running.pop(chance.randrange(len(running)))])
    assert scores[10, False] and scores[0, True]


@pytest.mark.parametrize("shape", [Shape(2, 1, 2, 8, 2, 64), Shape(2, 2, 4, 16, 2, 64)])
def test_nor_does_it_beside_idle_devices(shape):
    chance, scores, machine = random.Random(1), Counter(), shape.build()
    stock = {"example.com/gpu": {each.id: 4 for each in machine.nodes}}
    node, running = Simulator(machine, parse_config("")), []
    node.set_devices(DeviceInventory(stock, stock), DeviceManager.of(stock, machine, DEFAULT_KUBELET))
    for number in range(600):
        job = read_pod(with_devices(pod("job", chance.choice([1, 2]), {}), gpu=chance.choice([1, 2, 4])))
        manifest = replace(job, uid=f"p{number}") if number % 2 else draw(chance, f"p{number}")
        candidate, after = Candidate(manifest), node.copy()
        verdict = judge(after.start(manifest), candidate)
        if guess := Estimator(candidate)(summarize(node)):
            assert bool(guess.refusal) == bool(verdict.refusal) and guess.score <= verdict.score, number
            scores[guess.score] += bool(node.engine.view.inventory.free)
        if not verdict.refusal:
            node, running = after, [*running, manifest.uid]
        while len(running) > 2 * len(machine.nodes):
            node.end([running.pop(chance.randrange(len(running)))])
    assert scores[10] > 5


def test_an_engine_is_freed_without_the_garbage_collector():
    node = Simulator(Shape(2, 1, 2, 8, 2, 64).build(), parse_config("")).copy()
    node.start(read_pod(pod("db", 2, SETTINGS[-1])))
    summarize(node)
    engine = weakref.ref(node.engine)
    del node
    assert engine() is None
