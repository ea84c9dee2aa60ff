"""The short way for the usual container gives the grant that the rules would."""

import json
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from nri_plugin.engine import intake
from nri_plugin.engine._waiting import note_waiting
from nri_plugin.policy import placement
from nri_plugin.policy._plain import pin_plainly
from nri_plugin.policy._plan import PLAN_KEY, write_plan
from nri_plugin.policy.demand import Demand
from nri_plugin.policy.reasons import Refused
from nri_plugin.policy.request import read_request
from nri_plugin.topology.cpuset import CpuSet
from tests.policy.histories import machines
from tests.support.rig import BURSTABLE, GIB, Rig, resources

APART = {"anti-affinity": json.dumps([{"level": "l3", "matchLabels": {"app": "db"}}])}


@pytest.fixture
def short_ways(monkeypatch):
    """The grants that were made the short way. Each is checked against the rules' own as it is made."""
    grants = []

    def spy(request, ledger):
        grants.extend(filter(None, [grant := pin_plainly(request, ledger)]))
        return grant

    def both(request, ledger, *rest):
        monkeypatch.setattr(placement, "pin_plainly", spy)
        grant = placement.place(request, ledger, *rest)
        if grant in grants:
            monkeypatch.setattr(placement, "pin_plainly", lambda *_: None)
            assert fields(grant) == fields(placement.place(request, ledger, *rest))
            assert [rule.key for rule in Demand.of(request, ledger, {}).rules] == ["cpus", "memory"]
        return grant

    monkeypatch.setattr(intake, "place", both)
    return grants


def fields(grant):
    return {name: getattr(grant, name) for name in grant.__slots__}


def step(rig, chance, name):
    machine, pods = rig.machine, list(rig.pods.values())
    count, node = chance.randint(1, len(machine.online) // 3), machine.nodes[0].memory_bytes
    size, core = resources(count, node * chance.choice([3, 7, 15]) // 10), chance.choice(machine.cores)
    unusual = [
        lambda: rig.stop(chance.choice(list(rig.containers))),
        lambda: rig.resize(chance.choice(list(rig.containers)), count),
        lambda: rig.create(chance.choice(pods), 1, name),
        lambda: rig.start(name, chance.choice([0.5, 2]), BURSTABLE, wants={"align": "l3"}),
        lambda: rig.start(name, 1, wants=APART),
        lambda: rig.start(name, len(core), annotations={PLAN_KEY: write_plan({"main": core})}),
        lambda: rig.create(rig.pod(name), size),
        lambda: rig.create(rig.pod(name), replace(size, memory_request=0)),
        lambda: rig.start(name, count, hugepages={GIB: 3 * GIB}),
        lambda: rig.engine.withhold(CpuSet.of(chance.sample(list(machine.online), chance.choice([0, 2])))),
    ]
    if chance.random() < 0.4 or not rig.containers:
        rig.start(name, count, labels={"app": "db"})
    elif chance.random() < 0.5:
        rig.delete(chance.choice(pods))
    else:
        chance.choice(unusual)()


@pytest.mark.parametrize("machine", machines())
def test_on_busy_nodes(short_ways, machine):
    machine = replace(machine, nodes=tuple(replace(node, hugepages={GIB: 4}) for node in machine.nodes))
    for seed in range(60):
        chance, rig = Random(seed), Rig(machine)
        for number in range(16):
            with suppress(Refused):
                step(rig, chance, f"p{number}")
    assert len(short_ways) > 100 or machine.kinds


def test_a_pod_that_the_watch_announced_takes_it_unless_another_waits_too():
    rig = Rig()
    ledger = rig.engine.ledger
    own, other = (read_request(rig.pod(name), "main", resources(2), rig.config) for name in "ab")
    note_waiting(ledger.claims, own)
    assert len(pin_plainly(own, ledger).cpus) == 2
    note_waiting(ledger.claims, other)
    assert pin_plainly(own, ledger) is None
