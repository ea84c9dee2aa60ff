"""Estimates against trials, on the states of random histories."""

import random
import weakref
from collections import Counter
from dataclasses import replace

import pytest

from bench.cluster.objects import container, pod
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import parse_config
from nri_plugin.topology.shapes import MACHINES, Shape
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


def test_an_engine_is_freed_without_the_garbage_collector():
    node = Simulator(Shape(2, 1, 2, 8, 2, 64).build(), parse_config("")).copy()
    node.start(read_pod(pod("db", 2, SETTINGS[-1])))
    summarize(node)
    engine = weakref.ref(node.engine)
    del node
    assert engine() is None
