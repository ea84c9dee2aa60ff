"""The ways to a runtime's CRI, and NRI mode's use of it while it waits to register."""

import asyncio
import sys

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.model.config import Config
from nri_plugin.model.outputs import Topic
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import Client
from nri_plugin.runtime.cri.endpoint import Endpoint, UpdateSocket
from nri_plugin.runtime.nri.registration import StoppingPods
from nri_plugin.runtime.version import Version
from tests.support.cri import linux, until
from tests.support.machines import write_files
from tests.support.nri import grid, running, service_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix sockets")


def socket_of(runtime):
    return UpdateSocket(None, runtime.endpoint).found(Version())[0]


async def test_a_sockets_path_may_have_characters_that_a_uri_reserves(runtime, tmp_path_factory):
    (path := tmp_path_factory.mktemp("odd") / "a %41?#.sock").symlink_to(socket_of(runtime))
    async with Endpoint.unix(path).open() as channel:
        assert (await Client.connect(channel)).runtime.name == "containerd"


async def test_the_pipe_channel_calls_and_fails_as_the_socket_channel_does(runtime, monkeypatch):
    loop = asyncio.get_running_loop()
    monkeypatch.setattr(loop, "create_pipe_connection", loop.create_unix_connection, raising=False)
    runtime.faults["ListContainers", ""] = "fail"
    async with Endpoint(str(socket_of(runtime)), pipe=True).open() as channel:
        client = await Client.connect(channel)
        assert client.runtime.name == "containerd"
        with pytest.raises(CriError, match="ListContainers: the shim is sulking"):
            await client.containers()


@pytest.mark.parametrize("own", ["run/k0s/containerd.sock", "var/snap/microk8s/common/run/containerd.sock"])
def test_a_distributions_own_socket_comes_before_dockers(tmp_path, own):
    write_files(tmp_path, {own: "", "run/containerd/containerd.sock": ""})
    assert UpdateSocket(tmp_path).found(Version("containerd", "1.7.27"))[0] == tmp_path / own


async def test_containers_are_placed_through_cri_until_the_stopping_pod_has_gone(runtime):
    slow = runtime.run("slow", linux(0.5), "burstable")
    service = service_of(Engine(grid(1, 8), Config()))
    stopping = StoppingPods(service, lambda: {"uid-slow": "default/slow"})
    async with running(stopping.wait_out(UpdateSocket(None, runtime.endpoint))) as waiting:
        await runtime.listed()
        db = runtime.run("db", linux(2))
        await until(lambda: len(db.cpus) == 2)
        assert not (waiting.done() or service.listener.is_ok(Topic.RUNTIME))
        del runtime.containers[slow.id]
        await waiting
    await service.close()
