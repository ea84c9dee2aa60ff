"""CPUs over several domains: by `spread`, and beside several devices."""

from dataclasses import replace

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.model.pod import DeviceReport
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Node
from nri_plugin.topology.shapes import Shape
from tests.support.rig import FLAT, GIB, Rig, planned

# Two nodes of 64 CPUs, in L3 caches of 16.
EPYC = Shape(2, 1, 4, 32, 2, 256).build()


def shares(cpus, domains):
    return sorted(len(cpus & each) for each in domains if cpus & each)


def per_node(cpus):
    return [len(cpus & node.cpus) for node in EPYC.nodes]


def with_devices(counts=None, unlocated=()):
    return Rig(EPYC, probes=Probes(devices=lambda pod, container: DeviceReport(counts or {}, unlocated)))


@pytest.mark.parametrize(("count", "expected"), [(8, [8]), (80, [40, 40]), (82, [40, 42]), (81, [40, 41])])
def test_spread_numa_gives_equal_shares_of_the_nodes_that_it_needs(count, expected):
    rig = Rig(EPYC)
    id_ = rig.start("db", count, wants={"spread": "numa"})
    assert shares(rig.cpus(id_), [node.cpus for node in EPYC.nodes]) == expected
    assert rig.decision(id_).aligned and not rig.warnings(id_)


@pytest.mark.parametrize(("count", "expected"), [(2, [2]), (4, [2, 2]), (16, [4] * 4), (10, [2, 2, 2, 4])])
def test_spread_l3_uses_many_caches_of_one_node(count, expected):
    rig = Rig(EPYC)
    id_ = rig.start("stream", count, wants={"spread": "l3"})
    assert (shares(rig.cpus(id_), EPYC.l3), len(rig.decision(id_).mems)) == (expected, 1)
    assert rig.decision(id_).aligned and rig.restart_plugin() == []


@pytest.mark.parametrize(
    ("counts", "claimed", "wants", "expected"),
    [
        ({0: 2, 1: 2}, 60, {}, [8, 8]),
        ({0: 3, 1: 1}, 60, {}, [12, 4]),
        ({}, 28, {"spread": "numa"}, [40, 40]),
    ],
)
def test_shares_do_not_give_way_to_a_stopped_containers_claim(counts, claimed, wants, expected):
    rig = Rig(EPYC, probes=Probes(devices=lambda pod, _: DeviceReport(counts if pod.name == "wide" else {})))
    stopped = rig.start("stopped", claimed)
    assert per_node(rig.cpus(stopped)) == [claimed, 0]
    rig.stop(stopped)
    assert per_node(rig.cpus(rig.start("wide", sum(expected), wants=wants))) == expected


@pytest.mark.parametrize(
    ("sizes", "stops", "count", "spread"),
    [
        ([12], 0, 20, "numa"),
        ([4, 20], 1, 20, "numa"),
        ([12, 12, 4, 6], 2, 16, "l3"),
        ([8, 6, 6, 10], 2, 36, ""),
    ],
)
def test_a_claim_is_spared_where_the_shares_are_as_good_without_it(sizes, stops, count, spread):
    devices = {} if spread else {0: 1, 1: 1}
    rig = Rig(EPYC, probes=Probes(devices=lambda pod, _: DeviceReport(devices if pod.name == "wide" else {})))
    stopped = [rig.start(f"pod-{n}", size) for n, size in enumerate(sizes)][stops]
    claimed = rig.cpus(stopped)
    rig.stop(stopped)
    wide = rig.start("wide", count, wants={"spread": spread or "none"})
    assert not rig.cpus(wide) & claimed and rig.decision(wide).aligned


@pytest.mark.parametrize(
    ("spread", "devices", "plan", "followed"),
    [
        ("numa", {}, "8-9,72-73", True),
        ("numa", {}, "8,10,12,14", False),
        ("l3", {}, "8,16,72,80", True),
        ("l3", {}, "8-9,16-17", False),
        ("l3", {}, "8-9,72-73", False),
        ("l3", {}, "1,8,16,24", False),
        ("none", {0: 1, 1: 1}, "8,16,24,40,48,56", False),
        ("none", {0: 1, 1: 1}, "8,40,72,104", True),
        ("none", {0: 1, 1: 1}, "8-9,40-41", False),
        ("none", {0: 1, 1: 1}, "8-9,72-73", False),
    ],
)
def test_a_plan_must_be_as_good_in_its_shares_and_in_all_else(spread, devices, plan, followed):
    rig = with_devices(devices)
    cpus = rig.cpus(
        rig.start("db", len(CpuSet.parse(plan)), wants={"spread": spread}, annotations=planned(plan))
    )
    assert (str(cpus) == plan) is followed


def test_spread_l3_does_not_give_way_to_a_stopped_containers_claim():
    rig = Rig(EPYC)
    rig.start("filler", 64)
    rig.stop(rig.start("stopped", 32))
    assert shares(rig.cpus(rig.start("stream", 16, wants={"spread": "l3"})), EPYC.l3) == [4] * 4


@pytest.mark.parametrize(
    ("counts", "expected"), [({0: 4, 1: 4}, [8, 8]), ({0: 1, 1: 3}, [4, 12]), ({1: 2}, [0, 16])]
)
def test_cpus_follow_the_devices_in_proportion(counts, expected):
    rig = with_devices(counts)
    id_ = rig.start("train", 16)
    assert per_node(rig.cpus(id_)) == expected
    assert set(rig.decision(id_).mems) == set(counts) and not rig.warnings(id_)
    assert rig.restart_plugin() == [] and not rig.warnings(id_)


def test_a_remote_device_is_a_warning():
    rig = with_devices({0: 1, 1: 1})
    assert "remote" in rig.warnings(rig.start("train", 1))[Code.MISALIGNED]


def test_devices_that_kubelet_parted_are_refused_with_its_fix():
    with pytest.raises(Refused, match="topologyManagerPolicy: single-numa-node"):
        with_devices({0: 1, 1: 1}).start("train", 2, wants={"align": "numa"})


def test_a_device_with_no_known_node_is_a_warning_or_under_align_a_refusal():
    rig = with_devices(unlocated=("gpu-0",))
    assert "gpu-0" in rig.warnings(rig.start("lenient", 2))[Code.UNKNOWN]
    with pytest.raises(Refused, match="gpu-0"):
        rig.start("strict", 2, wants={"align": "numa"})


def test_cpus_with_no_memory_of_their_own_use_the_nearest():
    distances = {0: 20, 1: 30, 2: 10, 3: 12}
    empty = [Node(id_, EMPTY, 5 * GIB, distances={2: distances[id_], id_: 10}) for id_ in (0, 1, 3)]
    nodes = sorted([*empty, Node(2, FLAT.online, 0, distances=distances)], key=lambda node: node.id)
    rig = Rig(replace(FLAT, nodes=tuple(nodes), sockets=(FLAT.online,)))
    assert 3 in rig.decision(rig.start("db", 2, memory=GIB // 4, wants={"align": "numa"})).mems
