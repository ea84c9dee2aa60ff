"""The policy, alone and in the model."""

import random
from dataclasses import replace

import pytest

from bench.locality_model import balance, simulate
from nri_plugin.locality.policy import CALM, START, Cause, Needs, Policy, Usage
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.shapes import MACHINES, Shape

MACHINE = Shape(2, 1, 4, 16, 2, 64).build()  # two NUMA nodes, each with four caches of eight CPUs


class Node:
    """A policy whose pods' use is spread evenly over their caches."""

    def __init__(self, machine=MACHINE):
        self.machine, self.policy, self.now, self.use = machine, Policy(Domains(machine)), 0, {}
        self.caches = self.policy.caches

    def start(self, name, use=0.0, request=0.1, limit=0, allowed=None):
        needs = Needs(request, max(request, limit), bool(limit), allowed or self.machine.online)
        self.policy.start(name, needs, self.now)
        self.use[name] = use
        return self.policy.tenants[name]

    def run(self, seconds, waiting=(), others=()):
        for _ in range(int(seconds)):
            busy = [*others] or [0.0] * len(self.caches.cpus)
            for name, use in self.use.items():
                self.caches.spread(busy, self.policy.tenants[name].home, use)
            self.now += 1
            usage = {name: Usage(use, 0.5 * (name in waiting)) for name, use in self.use.items()}
            self.policy.step(self.now, 1, usage, busy)

    def nodes(self, tenant):
        return {self.caches.node[index] for index in tenant.home}


@pytest.mark.parametrize(
    ("asks", "caches"),
    [
        ({}, 1),
        ({"limit": 8}, 1),
        ({"limit": 9}, 2),
        ({"request": 17}, 3),
        ({"limit": 40}, 5),
        ({"limit": 57}, 0),
    ],
)
def test_an_idle_pod_gets_the_fewest_caches_that_cover_its_request_and_limit(asks, caches):
    node = Node()
    pod = node.start("a", **asks)
    node.run(START)
    assert len(pod.home) == caches and len(node.nodes(pod)) == -(-caches // 4)


@pytest.mark.parametrize("name", MACHINES)
def test_the_unit_is_the_l3_or_else_the_numa_node(name):
    node = Node(machine := MACHINES[name].build())
    pod = node.start("a")
    node.run(START)
    units = max(machine.l3, [each.cpus for each in machine.nodes], key=len)
    assert node.caches.cpus_of(pod.home) in units if len(units) > 1 else not pod.home


def test_pods_take_the_least_loaded_caches_and_idle_ones_spread():
    node = Node()
    pods = [node.start(str(n)) for n in range(12)]
    node.run(START, others=[3, 3, 0, 0, 3, 3, 0, 0])
    assert sorted(pod.home for pod in pods) == [(index,) for index in (2, 3, 6, 7) for _ in range(3)]


@pytest.mark.parametrize(
    "oddity",
    [
        {"kinds": (MACHINE.nodes[1].cpus, MACHINE.nodes[0].cpus)},
        {"nodes": (replace(MACHINE.nodes[0], memory_bytes=0), MACHINE.nodes[1])},
    ],
)
def test_no_pod_is_narrowed_onto_slow_cores_or_a_node_without_memory(oddity):
    node = Node(replace(MACHINE, **oddity))
    pods = [node.start(str(n)) for n in range(8)]
    node.run(START)
    assert all(node.nodes(pod) == {1} for pod in pods)


def test_a_pod_is_not_packed_onto_siblings_though_its_limit_fits():
    node = Node()
    pod = node.start("a", limit=8)
    node.run(START)
    node.use["a"] = 7
    node.run(1)
    assert (len(pod.home), pod.cause) == (2, Cause.CROWDED)
    node.run(10 * CALM)
    assert len(pod.home) == 2


def test_waiting_widens_within_the_node_then_frees_and_narrowing_backs_off():
    node = Node()
    pod, wide_for = node.start("a", 1), []
    node.run(START)
    for _ in range(3):
        node.run(1, waiting=["a"])
        assert len(pod.home) == 4 and len(node.nodes(pod)) == 1
        node.run(1, waiting=["a"])
        assert not pod.home
        since = node.now
        while not pod.home:
            node.run(1)
        wide_for.append(node.now - since)
    assert wide_for == [2 * CALM, 4 * CALM, 8 * CALM]


def test_a_pod_that_waits_on_the_whole_pool_is_not_narrowed():
    node = Node()
    pod = node.start("a", 1)
    node.run(3 * START, waiting=["a"])
    assert not pod.home


@pytest.mark.parametrize("seed", range(10))
def test_no_history_leaves_a_pod_short_or_outside_what_it_is_allowed(seed):
    node, rng = Node(), random.Random(seed)
    for step in range(150):
        name = str(rng.randrange(12))
        if name not in node.use:
            allowed = rng.choice([MACHINE.online, MACHINE.nodes[1].cpus, CpuSet()])
            node.start(name, 0, rng.choice([0, 1, 10]), rng.choice([0, 2, 20]), allowed)
        elif rng.random() < 0.1:
            node.policy.remove(name)
            del node.use[name]
        elif rng.random() < 0.2:
            pinned = CpuSet.union(rng.sample([*MACHINE.l3, *MACHINE.cores], rng.randrange(8)))
            node.policy.share(MACHINE.online - pinned)
        else:
            node.use[name] = rng.expovariate(0.5)
            node.run(rng.randrange(8), waiting=[name] * (step % 7 == 0))
        for pod in node.policy.tenants.values():
            if cpus := node.caches.cpus_of(pod.home):
                assert len(cpus & node.caches.pool) >= max(pod.needs.least, 1) and cpus <= pod.needs.allowed


def test_the_model_balances_work_inside_the_cpusets():
    loads, levels = balance({(0,): 10, (0, 1): 4, (0, 1, 2): 2}, 3)
    assert loads == [10, 4, 2] and levels[0, 1] == 4


@pytest.mark.parametrize("psi", [True, False])
def test_in_the_model_it_narrows_and_delays_little(psi):
    scores = simulate(Domains(MACHINES["epyc-9654-2p-nps1"].build()), 0.2, "bursty", 1, 200, psi)
    ours = scores["by use"]
    assert ours.caches < scores["by limit"].caches / 2 and scores["unplaced"].caches == pytest.approx(24)
    assert ours.delayed < 0.002 * ours.work and 0 < ours.moves < ours.pod_minutes
