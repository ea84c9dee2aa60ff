"""The whole daemon, between the embedded runtime and the real API server."""

import asyncio
import tempfile
from pathlib import Path

import pytest

from nri_plugin.daemon import main as daemon
from nri_plugin.sim.hostroot import write_host_root
from nri_plugin.sim.kubelet import Kubelet, Size
from nri_plugin.sim.runtime import Rejected, Runtime
from tests.support.kube import TWO_NODES, running


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory() as short:  # a socket's path has room for 107 bytes
        write_host_root(Path(short), TWO_NODES)
        yield Path(short)


async def test_each_change_is_told_once_through_retries_a_restart_and_an_outage(server, root, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "node-d")
    options = daemon.Options(None, root / "nri.sock", None, root, root / "admin.sock", None)

    async def told(name):
        async with asyncio.timeout(90):
            while not await asyncio.to_thread(server.reasons, name):
                await asyncio.sleep(0.1)

    async def refuse(pod):
        with pytest.raises(Rejected):
            await pod.start("main", Size(4))

    async with Runtime(options.socket, timeout=30) as runtime:
        kubelet = Kubelet(runtime, TWO_NODES, root)
        async with running(daemon.serve(options)):
            await runtime.synchronized()
            fillers = [await kubelet.start(f"filler-{number}", 3) for number in range(3)]
            await kubelet.start("ordinary", 0.5)
            waiting = await kubelet.run_pod("waiting", Size(4), wants={"align": "l3"})
            await refuse(waiting)
            await refuse(waiting)
            await kubelet.start("scattered", 4)
            await told("scattered")
        of_node = server.reasons("node-d")

        async with running(daemon.serve(options)):
            await runtime.synchronized(2)
            await refuse(waiting)
            await fillers[0].restart()
            await kubelet.start("after-restart", 0.5, wants={"align": "numa"})
            await told("after-restart")

            server.kill()
            try:
                for filler in fillers[1:]:
                    await filler.pod.delete()
                assert len((await waiting.start("main", Size(4))).cpus) == 4
            finally:
                await asyncio.to_thread(server.start)
            await kubelet.start("after-outage", 0.5, wants={"align": "numa"})
            await told("after-outage")

    assert server.reasons("filler-0") == ["Pinned"]
    assert server.reasons("ordinary") == []
    assert server.reasons("scattered") == ["Misaligned"]
    assert server.reasons("waiting") == ["Refused", "Pinned"]
    assert "PlacementEnabled" in of_node
    assert server.reasons("node-d") == of_node


async def test_the_node_placement_follows_the_runtimes_socket(cluster_plane, root, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(cluster_plane.admin))
    monkeypatch.setenv("NODE_NAME", "node-e")
    cluster_plane.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-e"}})
    (config := root / "config.yaml").write_text("publishState: true")
    options = daemon.Options(config, root / "nri.sock", None, root, root / "admin.sock", None)

    async def becomes(mode):
        async with asyncio.timeout(60):
            while True:
                found = await asyncio.to_thread(cluster_plane.get, "nodeplacement", "node-e")
                if found and found["status"]["mode"] == mode:
                    return found["status"]["freeCPUs"]

    async with running(daemon.serve(options)):
        for _ in range(2):
            assert await becomes("disconnected") == 0
            async with Runtime(options.socket, timeout=30):
                assert await becomes("active") > 0
