"""The embedded runtime catches what a real one would punish, or the tests that use it prove little."""

import asyncio
from contextlib import suppress

import pytest

from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.connection import PLUGIN, RUNTIME, Connection, StatusCode
from nri_plugin.sim.link import CONTAINERD_2_1, CONTAINERD_2_3
from nri_plugin.sim.node import sim_node
from tests.support.nri import eventually, grid, running


async def scripted_plugin(runtime, answers, heard, then_call=None):
    """`answers` maps methods to replies, to a Status, or to None for silence."""
    connection = Connection(serves=PLUGIN, calls=RUNTIME)
    await asyncio.get_running_loop().create_connection(lambda: connection, sock=await runtime.hand_over())
    with suppress(ConnectionError):
        await connection.call("RegisterPlugin", b"")
        while call := await connection.next_call():
            heard.append(call.method)
            answer = answers.get(call.method, api.UpdatesResponse())
            if isinstance(answer, StatusCode):
                connection.fail(call, answer, "no")
            elif answer is not None:
                connection.reply(call, answer.SerializeToString())
            if call.method == "Synchronize" and then_call:
                await connection.call(then_call, b"")
    connection.close()


async def test_a_late_plugin_is_dropped_and_the_container_runs_unadjusted():
    async with (
        sim_node(grid(1, 4), timeout=0.5) as node,
        running(scripted_plugin(node.runtime, {"CreateContainer": None}, [])),
    ):
        await node.runtime.synchronized()
        assert len((await node.kubelet.start("a", 1)).cpus) == 4
        assert node.runtime.plugin is None


async def test_a_newer_runtime_falls_back_to_state_change():
    heard = []
    async with (
        sim_node(grid(1, 4), CONTAINERD_2_3) as node,
        running(scripted_plugin(node.runtime, {"RunPodSandbox": StatusCode.UNIMPLEMENTED}, heard)),
    ):
        await node.runtime.synchronized()
        await node.kubelet.start("a", 1)
    assert heard[2:6] == ["RunPodSandbox", "StateChange", "CreateContainer", "PostCreateContainer"]


@pytest.mark.parametrize(
    ("answers", "then_call", "fault"),
    [
        ({"Configure": api.ConfigureResponse(events=1 << 12)}, None, "invalid plugin events: 0x1000"),
        ({"Synchronize": api.SynchronizeResponse(update=[{}])}, None, "a blank update"),
        ({}, "UpdateContainers", "an unsolicited UpdateContainers"),
    ],
)
async def test_faults_are_noted(answers, then_call, fault):
    async with (
        sim_node(grid(1, 4), CONTAINERD_2_1) as node,
        running(scripted_plugin(node.runtime, answers, [], then_call)),
    ):
        assert fault in (await eventually(lambda: node.runtime.faults))[0]
