"""Containers whose devices' nodes are full, or smaller than they are."""

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.model.devices import DeviceInventory
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.pod import DeviceReport
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from tests.support.rig import BURSTABLE, Rig

TWO_NODES, EIGHT_NODES = Shape(2, 1, 4, 32, 2, 256).build(), Shape(2, 4, 2, 8, 2, 64).build()


def server(machine, config="", **devices):
    """`devices` gives each pod's counts by node."""
    return Rig(machine, config, probes=Probes(devices=lambda pod, _: DeviceReport(devices[pod.name])))


def test_one_that_cannot_be_on_its_devices_node_stays_on_that_socket():
    rig = server(EIGHT_NODES, first={5: 1}, second={5: 1})
    rig.start("first", len(EIGHT_NODES.nodes[5].cpus))
    assert rig.cpus(rig.start("second", 4)) <= EIGHT_NODES.sockets[1]


def test_a_restart_brings_it_to_its_devices_once_there_is_room():
    rig = server(TWO_NODES, first={1: 1}, second={1: 1})
    first, second = rig.start("first", 64), rig.start("second", 16)
    pod, remote = rig.pod_of(second), rig.cpus(second)
    rig.stop(second)
    second = rig.create(pod, 16)
    assert rig.cpus(second) == remote
    rig.delete(first)
    rig.stop(second)
    second = rig.create(pod, 16)
    assert rig.mems(second) == "1" and not rig.warnings(second)


def test_a_strict_alignment_wants_cpus_on_each_side():
    rig = server(TWO_NODES, "alignment: restricted", first={1: 1}, second={0: 4, 1: 4})
    rig.start("first", 64)
    with pytest.raises(Refused, match="one of those has no CPU to give"):
        rig.start("second", 32)


def test_lopsided_shares_are_a_warning():
    rig = server(TWO_NODES, first={1: 1}, second={0: 4, 1: 4})
    rig.start("first", 60)
    assert "28 + 4" in rig.warnings(rig.start("second", 32))[Code.MISALIGNED]


def test_align_socket_lets_it_outgrow_its_devices_node():
    rig = server(EIGHT_NODES, large={5: 1})
    node = EIGHT_NODES.nodes[5].cpus
    assert (
        node
        <= rig.cpus(rig.start("large", len(node) + 4, wants={"align": "socket"}))
        <= EIGHT_NODES.sockets[1]
    )


def reserving(machine, cores):
    """The config that reserves so many cores of each socket."""
    first = ([core for core in machine.cores if core <= socket][:cores] for socket in machine.sockets)
    return f"reservedCPUs: '{CpuSet.union(core for each in first for core in each)}'"


@pytest.mark.parametrize("nodes_a_socket", [1, 2, 4])
@pytest.mark.parametrize("first", range(8, 39, 3))
def test_one_that_cannot_lie_beside_its_device_lies_whole_on_the_other_socket(nodes_a_socket, first):
    machine = Shape(2, nodes_a_socket, 1, 20, 2, 64).build()
    rig = server(machine, reserving(machine, 1), first={0: 1}, second={0: 1})
    assert rig.cpus(rig.start("first", first)) <= machine.sockets[0]
    second = rig.start("second", 32)
    assert rig.cpus(second) <= machine.sockets[1]
    assert "devices on NUMA node 0, which are remote" in str(rig.decision(second).reasons)
    assert rig.restart_plugin() == []


def test_one_that_needs_two_nodes_anyway_takes_all_that_its_devices_node_has():
    rig = server(TWO_NODES, first={1: 1}, second={1: 1})
    rig.start("first", 16)
    assert len(rig.cpus(rig.start("second", 80)) & TWO_NODES.nodes[1].cpus) == 48


def test_scraps_beside_several_devices_are_not_worth_a_split_either():
    rig = server(EIGHT_NODES, a={5: 1}, b={6: 1}, both={5: 1, 6: 1})
    rig.start("a", 3), rig.start("b", 3)
    assert rig.cpus(rig.start("both", 4)) in (EIGHT_NODES.nodes[4].cpus, EIGHT_NODES.nodes[7].cpus)


GPUS = {"nvidia.com/gpu": {0: 4, 1: 4}}


@pytest.mark.parametrize("policy", ["", "none", "best-effort", "restricted"])
def test_the_advice_to_a_burstable_pod_with_every_gpu_works(policy):
    probes = Probes(devices=lambda pod, _: DeviceReport(GPUS["nvidia.com/gpu"]))
    rig = Rig(TWO_NODES, probes=probes, kubelet=KubeletSettings(topology_policy=policy))
    rig.engine.set_devices(DeviceInventory(GPUS, GPUS).given_to("train", GPUS))
    with pytest.raises(Refused, match=r"remove align\.topology\.nri\.io") as refusal:
        rig.start("train", 32, BURSTABLE, wants={"align": "numa"}, uid="train")
    assert "topologyManagerPolicy" not in str(refusal.value)
    again = rig.start("train", 32, BURSTABLE)
    assert rig.cpus(again) == TWO_NODES.online and not rig.warnings(again)


def test_so_does_the_advice_where_one_socket_is_beside_them_all():
    rig = server(EIGHT_NODES, train={4: 2, 5: 2})
    with pytest.raises(Refused, match=r"widen align\.topology\.nri\.io to socket"):
        rig.start("train", 4, BURSTABLE, wants={"align": "numa"})
    assert rig.cpus(rig.start("train", 4, BURSTABLE, wants={"align": "socket"})) == EIGHT_NODES.sockets[1]
