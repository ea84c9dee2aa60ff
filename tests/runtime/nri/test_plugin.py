"""Staying connected to runtimes that are absent, silent or broken."""

import asyncio
import socket
import struct

import pytest

from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri import connection, plugin
from nri_plugin.runtime.nri import ttrpc_pb2 as ttrpc
from nri_plugin.runtime.nri.frames import REQUEST, RESPONSE, Message, encode
from nri_plugin.sim.runtime import Runtime
from tests.support.nri import NotingPlacer, RawPeer, eventually, raw_runtime, running, socket_path

REGISTERED = encode(Message(2, 1, RESPONSE, b""))
NOT_REGISTERED = ttrpc.Response(status={"code": 2, "message": "bad name"}).SerializeToString()
NOT_PROTOBUF = ttrpc.Request(service=connection.PLUGIN.name, method="CreateContainer", payload=b"\xff")


@pytest.fixture
async def path():
    async with socket_path() as path:
        yield path


@pytest.fixture
def placer():
    return NotingPlacer()


async def test_it_waits_for_the_runtime_and_outlives_it(path, placer):
    runtime = Runtime(path)
    async with running(placer.serve(path)):
        await eventually(lambda: placer.notices)
        for times in 1, 2:
            async with runtime:
                await runtime.synchronized(times)
    assert [notice.ok for notice in placer.notices][:3] == [False, True, False]
    assert f"cannot reach NRI at {path}: No such file" in placer.notices[0].text
    assert "containerd 2.1.9" in placer.notices[1].text


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (struct.pack(">II", 1, 1 << 31), "past ttrpc's limit of 4 MiB"),
        (b"HTTP/1.1 400 Bad Request\r\n", "past ttrpc's limit of 4 MiB"),
        (encode(Message(1, 1, REQUEST, b"\xff")), "not valid ttrpc"),
        (encode(Message(2, 1, REQUEST, b"")), "wrong way"),
        (
            encode(Message(1, 1, REQUEST, NOT_PROTOBUF.SerializeToString())),
            "CreateContainer request is not valid",
        ),
        (encode(Message(2, 1, RESPONSE, NOT_REGISTERED)), "would not register us: bad name"),
    ],
)
async def test_bad_bytes_give_a_clear_error_and_a_reconnect(path, placer, data, error):
    async with raw_runtime(path) as peers, running(placer.serve(path)):
        (await peers.get()).writer.write(data)
        await peers.get()
    assert error in placer.notices[0].text


@pytest.mark.parametrize(
    ("module", "limit", "data", "error"),
    [
        (plugin, "REGISTER_TIMEOUT", b"", "fell silent"),
        (connection, "STALL_TIMEOUT", REGISTERED[:-1], "broke off"),
    ],
)
async def test_a_silent_runtime_is_given_up_on(path, placer, monkeypatch, module, limit, data, error):
    monkeypatch.setattr(module, limit, 0.1)
    async with raw_runtime(path) as peers, running(placer.serve(path)):
        (await peers.get()).writer.write(data)
        await peers.get()
        await eventually(lambda: any(error in notice.text for notice in placer.notices))


async def test_a_busy_runtime_is_waited_for_and_never_hung_up_on(path, placer, monkeypatch):
    monkeypatch.setattr(plugin, "SYNCHRONIZE_TIMEOUT", 0.01)
    async with raw_runtime(path) as peers, running(placer.serve(path)):
        peer = await peers.get()
        await peer.receive()
        peer.writer.write(REGISTERED)
        await eventually(lambda: placer.notices)
        await peer.call("Synchronize")
        assert peers.empty()
    assert [notice.ok for notice in placer.notices] == [False, True]
    assert "waits for a container operation" in placer.notices[0].text


async def test_a_runtime_that_hangs_up_as_it_registers_us_is_retried(path, placer, monkeypatch):
    monkeypatch.setattr(plugin, "SYNCHRONIZE_TIMEOUT", None)
    async with raw_runtime(path) as peers, running(placer.serve(path)):
        for goodbye in b"", b"\xff" * 8:
            peer = await peers.get()
            await peer.receive()
            peer.writer.write(REGISTERED + goodbye)
            peer.writer.close()
        await peers.get()
    assert [notice.ok for notice in placer.notices] == [False, False]


async def test_configure_may_come_first_and_unknown_calls_are_unimplemented(path, placer):
    async with raw_runtime(path) as peers, running(placer.serve(path)):
        peer = await peers.get()
        await peer.receive()
        assert api.ConfigureResponse.FromString((await peer.call("Configure")).payload).events
        assert (await peer.call("Dance")).status.code == 12
        assert (await peer.call("Configure", service="other")).status.code == 12
        assert (await peer.call("StateChange", b"\x08\x63")).status.code == 0
        assert (await peer.call("Shutdown")).status.code == 0
    assert "Dance" not in placer.methods


@pytest.fixture
async def launcher(monkeypatch):
    ours, theirs = socket.socketpair()
    monkeypatch.setenv("NRI_PLUGIN_SOCKET", str(theirs.detach()))
    monkeypatch.setenv("NRI_PLUGIN_NAME", "pin")
    monkeypatch.setenv("NRI_PLUGIN_IDX", "42")
    peer = RawPeer(*await asyncio.open_unix_connection(sock=ours))
    yield peer
    peer.writer.close()


async def test_when_launched_it_takes_name_and_config_and_ends_with_the_runtime(path, placer, launcher):
    configs = []
    async with running(placer.serve(path, configs.append)) as serving:
        request = ttrpc.Request.FromString((await launcher.receive()).body)
        assert request.payload == b"\x0a\x03pin\x12\x0242"
        launcher.writer.write(REGISTERED)
        await launcher.call("Configure", api.ConfigureRequest(config="dryRun: true").SerializeToString())
        launcher.writer.close()
        await serving
    assert configs == ["dryRun: true"]


async def test_when_launched_a_rejected_config_is_told_to_the_runtime(path, placer, launcher):
    def reject(config):
        raise ValueError("unknown key")

    serving = asyncio.create_task(placer.serve(path, reject))
    await launcher.receive()
    response = await launcher.call("Configure", api.ConfigureRequest(config="x: 1").SerializeToString())
    assert response.status.message == "nri-topology: unknown key"
    with pytest.raises(ValueError, match="unknown key"):
        await serving
