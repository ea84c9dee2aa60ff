"""The real daemon, in this process, on a simulated node."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest

from nri_plugin.daemon import main as daemon
from nri_plugin.model.pod import QoS
from nri_plugin.report.admin_client import ask_status
from nri_plugin.report.log import DecisionLog
from nri_plugin.runtime.nri import plugin
from nri_plugin.sim.node import REAL_WORLD, sim_node
from nri_plugin.support.tasks import Clock
from tests.support.kube import StandInApi, write_kubeconfig
from tests.support.nri import eventually, running


class Node:
    def __init__(self, sim):
        self.sim, self.runtime, self.kubelet = sim, sim.runtime, sim.kubelet
        self.start = sim.kubelet.start
        self.clock = Clock()
        self._daemon = AsyncExitStack()

    def burstable(self, name, cpus=0.1, **details):
        return self.start(name, cpus, qos=QoS.BURSTABLE, **details)

    async def start_daemon(self):
        sim, times = self.sim, self.runtime.synchronizations + 1
        options = daemon.Options(
            config=sim.config,
            socket=self.runtime.socket,
            cri=None,
            host_root=sim.root,
            admin_socket=sim.admin_socket,
            listen=None,
            machine=None,
            clock=self.clock,
        )
        serving = await self._daemon.enter_async_context(running(daemon.serve(options)))
        synchronized = asyncio.create_task(self.runtime.synchronized(times))
        await next(asyncio.as_completed([serving, synchronized]))

    async def stop_daemon(self):
        await self._daemon.aclose()

    async def restart_daemon(self):
        await self.stop_daemon()
        await self.start_daemon()

    async def status(self):
        return await ask_status(self.sim.admin_socket)

    async def view(self, pod, container="main"):
        [view] = [
            each
            for each in (await self.status()).containers
            if (each.pod, each.container) == (pod, container)
        ]
        return view

    async def pinned(self):
        """The CPUs that are outside the shared pool."""
        return self.kubelet.machine.online - (await self.status()).shared


@pytest.fixture(autouse=True)
def nothing_real(monkeypatch):
    for name in [name for name in os.environ if name.startswith(REAL_WORLD)]:
        monkeypatch.delenv(name)


@pytest.fixture
def notices(monkeypatch):
    """What the daemon has said about the node, as its log and Events hear it."""
    heard = []
    monkeypatch.setattr(DecisionLog, "noticed", lambda self, notice: heard.append(notice))
    return heard


@pytest.fixture
def event(nothing_real, tmp_path, monkeypatch):
    """Gives the daemon an API server. `await event(pod, reason)` is the Event that reaches it."""
    api = StandInApi()
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "kubeconfig", api.url)))

    async def event(pod, reason):
        def matching():
            return [
                each
                for each in list(api.events.values())
                if (each["regarding"]["name"], each["reason"]) == (pod, reason)
            ]

        [only] = await eventually(matching)
        return only

    yield event
    api.stop()


@pytest.fixture
async def boot(caplog, monkeypatch):
    """Makes a node. Afterwards, the daemon must have broken no rule of NRI and swallowed no bug."""
    monkeypatch.setattr(plugin, "QUIET", 0.02)
    nodes = []
    async with AsyncExitStack() as stack:

        async def boot(machine, config="", *, daemon=True, **runtime):
            node = Node(await stack.enter_async_context(sim_node(machine, **runtime)))
            nodes.append(node)
            stack.push_async_callback(node.stop_daemon)
            node.sim.config.write_text(config)
            if daemon:
                await node.start_daemon()
            return node

        yield boot
    assert not [fault for node in nodes for fault in node.runtime.faults]
    assert not [record.getMessage() for record in caplog.get_records("call") if record.exc_info]
