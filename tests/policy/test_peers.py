"""Placement on other projects' data, which is read from beside the checkout when it is there."""

import json
from pathlib import Path

import pytest

from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine, Node
from nri_plugin.topology.sysfs import read_machine
from tests.support.machines import REAL_MACHINES, real_root
from tests.support.rig import Rig, cpus

CASES = Path(__file__).parents[3] / "shared/kubelet-cases.json"


@pytest.mark.skipif(not CASES.exists(), reason="kubelet's cases are not beside the checkout")
def test_never_looser_than_kubelet():
    data = json.loads(CASES.read_text())
    assert data["cases"]
    for case in data["cases"]:
        sets = {
            level: tuple(map(cpus, lists)) for level, lists in data["topologies"][case["topology"]].items()
        }
        online, free = CpuSet.union(sets["cores"]), cpus(case["free"])
        # One more CPU, on a socket of its own, keeps the shared pool from ever being the limit.
        extra = CpuSet(1 << online.mask.bit_length())
        nodes = tuple(Node(id_, each) for id_, each in enumerate((*sets["numa"], extra)))
        machine = Machine(
            online | extra, (*sets["cores"], extra), (*sets["l3"], extra), (*sets["sockets"], extra), nodes
        )
        rig = Rig(machine, f"reservedCPUs: '{machine.online - free}'")

        ours = rig.cpus(rig.start("pod", case["cpus"]))

        def shape(chosen, sets=sets):
            return [
                sum(bool(each & chosen) for each in sets[level])
                for level in ("numa", "sockets", "l3", "cores")
            ]

        assert len(ours) == case["cpus"] and ours <= free
        assert shape(ours) <= shape(cpus(case["kubelet"])), case


@pytest.mark.parametrize("name", REAL_MACHINES)
def test_a_real_machine_fills_up_and_survives_a_restart(name):
    machine = read_machine(real_root(name))
    rig, taken = Rig(machine, "strictMemory: true"), CpuSet()  # so that the runtime shows the nodes
    allocatable = rig.engine.view.pools.allocatable
    for count in [2, 1, 4, 3, 8] * 40:
        if count > len(allocatable - taken):
            continue
        id_ = rig.start("pod", count, memory=1 << 20)
        assert len(rig.cpus(id_)) == count and rig.cpus(id_) <= allocatable - taken
        assert rig.containers[id_].mems <= CpuSet.of(node.id for node in machine.nodes)
        assert CpuSet.of(node.id for node in machine.nodes if not node.cpus) <= rig.containers[id_].mems
        if not taken:
            assert rig.decision(id_).aligned, rig.decision(id_).reasons
        taken |= rig.cpus(id_)
    assert taken == allocatable and not taken & machine.isolated
    assert rig.restart_plugin() == []
