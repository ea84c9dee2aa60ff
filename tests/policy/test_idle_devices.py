"""Pods with no device take the CPUs and memory beside idle devices last."""

from contextlib import suppress
from random import Random

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.formats.node_state import decode, encode
from nri_plugin.model.devices import NO_NODE, DeviceInventory
from nri_plugin.model.pod import Container, DeviceReport, Pod, QoS
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.shapes import Shape
from nri_plugin.whatif.restore import restore
from tests.support.rig import BURSTABLE, GIB, Rig, cpus, planned, resources

GPU = "nvidia.com/gpu"
SERVER = Shape(2, 1, 4, 16, 2, 128).build()  # two nodes of four caches of 8
NODES = [node.cpus for node in SERVER.nodes]


def server(stock, free=None, machine=SERVER, config="reservedCores: 0"):
    """A pod named `gpu-N` has a device on node N."""

    def devices(pod, container):
        return DeviceReport({int(pod.name[4:]): 1} if pod.name.startswith("gpu-") else {})

    rig = Rig(machine, config, probes=Probes(devices=devices))
    rig.engine.set_devices(DeviceInventory(stock, stock if free is None else free))
    return rig


def on_nodes(rig, ids):
    return [sum(len(rig.cpus(id_) & node) for id_ in ids) for node in NODES]


@pytest.mark.parametrize("idle", [0, 1])
def test_the_other_node_is_filled_first_even_across_caches_and_nobody_is_refused(idle):
    rig = server({GPU: {0: 4, 1: 4}}, {GPU: {idle: 4}})
    first = [rig.start("cpu", 6, wants={"cpus": "exclusive"}) for _ in range(5)]
    assert on_nodes(rig, first)[idle] == 0
    last = [rig.start("cpu", 6, wants={"cpus": "exclusive"}) for _ in range(5)]
    assert on_nodes(rig, last)[idle] == 30


def test_what_is_kept_is_in_proportion_to_the_idle_devices():
    rig = server({GPU: {0: 4, 1: 4}}, {GPU: {0: 1, 1: 3}})
    pods = [rig.start("cpu", 4) for _ in range(8)]
    assert on_nodes(rig, pods) == [24, 8]  # which leaves 8 for each
    pods += [rig.start("cpu", 2) for _ in range(8)]
    assert on_nodes(rig, pods) == [28, 20]  # and now 4


@pytest.mark.parametrize("idle", [0, 1])
def test_memory_is_kept_too(idle):
    rig = server({GPU: {0: 4, 1: 4}}, {GPU: {idle: 3, 1 - idle: 1}})
    assert rig.mems(rig.start("cache", 2, memory=60 * GIB)) == str(1 - idle)


@pytest.mark.parametrize("idle", [0, 1])
def test_a_pod_that_needs_both_nodes_takes_no_more_than_it_must(idle):
    rig = server({GPU: {idle: 2}})
    assert on_nodes(rig, [rig.start("wide", 36)])[idle] == 4


def test_no_pod_is_split_for_it():
    rig = server({GPU: {0: 4}}, {GPU: {0: 3}})
    rig.start("cpu", 24)
    assert on_nodes(rig, [rig.start("cpu", 12)]) == [12, 0]


@pytest.mark.parametrize("idle", [0, 1])
def test_a_confined_pod_keeps_away_too(idle):
    rig = server({GPU: {idle: 2}})
    pods = [rig.start("web", 2, BURSTABLE, wants={"align": "numa"}) for _ in range(3)]
    assert on_nodes(rig, pods)[idle] == 0


def test_a_stopped_containers_place_counts_for_more():
    rig = server({GPU: {0: 2}})
    crashing = rig.start("crashing", 28)
    pod, place = rig.pod_of(crashing), rig.cpus(crashing)
    rig.stop(crashing)
    assert rig.cpus(rig.start("cpu", 8)) <= NODES[0]
    assert rig.cpus(rig.create(pod, 28)) == place


@pytest.mark.parametrize("node", [0, 1])
def test_a_device_whose_pod_waits_for_its_cpus_counts_as_idle(node):
    rig = server({GPU: {node: 1}})
    filler = rig.start(f"gpu-{node}", 32)
    rig.engine.set_devices(rig.engine.view.inventory.given_to("waiting", {GPU: {node: 1}}))
    with pytest.raises(Refused):
        rig.start(f"gpu-{node}", 16, wants={"align": "numa"}, uid="waiting")
    rig.delete(filler)
    assert rig.cpus(rig.start("cpu", 8)) <= NODES[1 - node]


@pytest.mark.parametrize(
    ("plan", "got"),
    [("4-7,36-39", "4-7,36-39"), ("2-5,34-37", "0-3,32-35"), ("14-17,46-49", "16-19,48-51")],
    ids=["as tight", "over two caches", "over two nodes"],
)
def test_the_schedulers_plan_chooses_the_node_but_loosens_nothing(plan, got):
    rig = server({GPU: {0: 4}})
    assert str(rig.cpus(rig.start("cpu", 8, annotations=planned(plan)))) == got


@pytest.mark.parametrize(("plan", "followed"), [("0-9,16-23,32-41,48-55", True), ("0-31,32-35", False)])
def test_a_plan_across_nodes_says_how_many_each_gives_but_splits_no_core(plan, followed):
    rig = server({GPU: {0: 4}})
    assert (str(rig.cpus(rig.start("wide", 36, annotations=planned(plan)))) == str(cpus(plan))) == followed


def test_a_confined_pod_keeps_to_its_plan_too():
    rig = server({GPU: {0: 4}})
    web = rig.start("web", 2, BURSTABLE, wants={"align": "numa"}, annotations=planned(NODES[0]))
    assert rig.cpus(web) == NODES[0]


def test_it_is_explained():
    rig = server({GPU: {0: 2}})
    reasons = rig.decision(rig.start("cpu", 4)).reasons
    assert "leaves the CPUs and memory of NUMA node 0 to the idle devices" in str(reasons)
    assert not any(each.warning for each in reasons)
    [(_, why)] = rig.engine.view.explain("default", "cpu")
    assert "L3 cache 0: had 8 free CPUs, but they are kept for the idle devices beside them" in why


@pytest.mark.parametrize(
    ("stock", "scarce"),
    [
        ({GPU: {0: 4}, "nvidia.com/rdma": {1: 4}}, {GPU}),
        ({"nvidia.com/gpu.shared": {0: 400}}, {"nvidia.com/gpu.shared"}),
        ({"nvidia.com/mig-1g.10gb": {0: 28}}, {"nvidia.com/mig-1g.10gb"}),
        ({"gpu.nvidia.com": {0: 8}, "dra.net": {0: 2}}, {"gpu.nvidia.com"}),
        ({"huawei.com/Ascend910": {0: 8}}, {"huawei.com/Ascend910"}),
        ({"example.com/card": {0: 1, 1: 1}}, {"example.com/card"}),
        ({"intel.com/sriov_netdevice": {0: 64}}, set()),
        ({"example.com/input": {0: 64}, "example.com/output": {0: 64}}, set()),
        ({"squat.ai/fuse": {0: 1}}, set()),
        ({GPU: {NO_NODE: 8}}, set()),
    ],
)
def test_which_devices_deserve_room(stock, scarce):
    assert DeviceInventory(stock, stock).scarce == scarce


def play(rig, random):
    for _ in range(12):
        wants = random.choice([{}, {}, {"align": "l3"}, {"smt": "whole-cores"}, {"spread": "numa"}])
        with suppress(Refused):
            id_ = rig.start("cpu", random.randint(1, 12), memory=random.choice([1, 20]) * GIB, wants=wants)
            yield rig.cpus(id_)
            if random.random() < 0.3:
                rig.delete(id_)


def test_idle_slots_and_busy_gpus_change_nothing():
    slots = {"intel.com/vf": {0: 64}, "squat.ai/fuse": {NO_NODE: 1000}}
    for seed in range(20):
        rigs = server({}), server(slots), server({GPU: {0: 4}}, {})
        plain, *others = ([*play(rig, Random(seed))] for rig in rigs)
        assert others == [plain, plain]


def test_a_copy_of_the_published_state_agrees_and_refuses_no_more_than_without_devices():
    machine = Shape(2, 2, 4, 16, 2, 64).build()
    for seed in range(60):
        random = Random(seed)
        free = {GPU: {node: count for node in range(4) if (count := random.randint(0, 2))}}
        rig = server({GPU: dict.fromkeys(range(4), 2)}, free, machine)
        assert [*play(rig, random)]
        state = decode(encode(rig.engine.view.export()))
        copy, blind = restore(state).engine, restore(state).engine
        blind.set_devices(DeviceInventory())
        pod = Pod("next", "next", "default", "next", QoS.GUARANTEED, cgroup_parent="/kubepods/podnext")
        container = Container("next", "next", "main", resources(random.randint(1, 20)))
        for engine in rig.engine, copy, blind:
            engine.create(pod, container)
        real, copied, without = (each.view.decision("next") for each in (rig.engine, copy, blind))
        assert (copied.cpus, copied.reasons) == (real.cpus, real.reasons)
        assert (real.class_, len(real.mems)) == (without.class_, len(without.mems))
