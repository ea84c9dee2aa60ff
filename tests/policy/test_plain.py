"""The short way for the usual container gives the grant that the full one would."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from nri_plugin.engine._waiting import note_waiting
from nri_plugin.policy import placement
from nri_plugin.policy._plain import pin_plainly
from nri_plugin.policy._plan import PLAN_KEY, write_plan
from nri_plugin.policy.demand import Demand
from nri_plugin.policy.exclusive import pin
from nri_plugin.policy.reasons import Refused
from nri_plugin.policy.request import read_request
from nri_plugin.policy.search import Budget
from nri_plugin.topology.cpuset import CpuSet
from tests.policy.histories import KINDS, History, machines
from tests.support.rig import BURSTABLE, GIB, Rig, resources


@pytest.fixture
def compared(monkeypatch):
    """The grants that were made the short way. Each is checked against `pin` as it is made."""
    grants = []

    def both(demand):
        if short := pin_plainly(replace(demand, budget=Budget())):
            full = pin(demand, demand.previous)
            assert full and fields(short) == fields(full)
            grants.append(short)
        return short

    monkeypatch.setattr(placement, "pin_plainly", both)
    return grants


def fields(grant):
    return {name: getattr(grant, name) for name in grant.__slots__}


def test_in_the_recorded_histories(compared):
    for kind in KINDS:
        for seed in range(24):
            History(kind, seed).play()
    assert len(compared) > 200


@pytest.mark.parametrize("machine", machines())
def test_on_nodes_that_are_short_of_cpus_and_memory(compared, machine):
    chance, rig, cpus = Random(str(machine.online)), Rig(machine), list(machine.online)
    node_memory = machine.nodes[0].memory_bytes
    for step in range(250):
        name, count = f"p{step}", chance.randint(1, len(cpus) // 4)
        memory = chance.choice([GIB, GIB, *(int(node_memory * share) for share in (0.3, 0.7, 1.5, 20))])
        with suppress(Refused):
            match chance.randrange(10) if rig.containers else 9:
                case 0 | 1 | 2 | 3:
                    rig.delete(chance.choice(list(rig.pods.values())))
                case 4:
                    rig.start(name, chance.choice([0.5, 2]), BURSTABLE, wants={"align": "l3"})
                case 5:
                    rig.engine.withhold(CpuSet.of(chance.sample(cpus, chance.choice([0, 2]))))
                case 6:
                    core = chance.choice(machine.cores)
                    rig.start(name, len(core), annotations={PLAN_KEY: write_plan({"main": core})})
                case _:
                    rig.start(name, count, memory=memory)
    assert bool(compared) == (not machine.kinds)


def test_a_pod_that_the_watch_announced_takes_it_unless_another_waits_too():
    rig = Rig()
    ledger = rig.engine.ledger
    own, other = (read_request(rig.pod(name), "main", resources(2), rig.config) for name in "ab")
    note_waiting(ledger.claims, own)
    assert len(pin_plainly(Demand.of(own, ledger, {})).cpus) == 2
    note_waiting(ledger.claims, other)
    assert pin_plainly(Demand.of(own, ledger, {})) is None


def test_the_place_that_leaves_room_for_waiting_pods_is_kept(compared):
    rig = Rig()
    request = read_request(rig.pod("a"), "main", resources(2), rig.config)
    request.expected = CpuSet.of(list(rig.machine.online)[-2:])
    assert placement.place(request, rig.engine.ledger, {}).cpus == request.expected
