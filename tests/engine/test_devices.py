"""Containers whose devices' nodes are full, or smaller than they are."""

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.model.pod import DeviceReport
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.shapes import Shape
from tests.support.rig import Rig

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
