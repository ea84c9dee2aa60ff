"""The pods that `demo` starts, sized to suit the machine, and how it shows them."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nri_plugin.cli.render.node import draw
from nri_plugin.cli.render.terminal import console, wrap
from nri_plugin.daemon import main as daemon
from nri_plugin.model.pod import QoS
from nri_plugin.report.admin_client import ask_status
from nri_plugin.sim.kubelet import Size
from nri_plugin.sim.node import REAL_WORLD, SimNode, sim_node
from nri_plugin.sim.runtime import Rejected
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine


class DemoPod(NamedTuple):
    """A pod that the demo starts, and what it says of it."""

    name: str
    cpus: float
    story: str
    details: dict[str, Any]


def arrivals(machine: Machine) -> Iterator[DemoPod]:
    nodes = Domains(machine).numa
    numa = max(len(node.cpus) for node in nodes)
    cache = max(min([numa // 2, 16, *map(len, machine.l3)]), 1)
    small = max(cache // 2, 1)
    yield DemoPod("web", 0.5, "is Burstable, so it shares", {"qos": QoS.BURSTABLE})
    yield DemoPod("db", cache, "is Guaranteed, with no annotations", {})
    yield DemoPod("cache", small, "is too", {"labels": {"app": "cache"}})
    if len(nodes) > 1:
        avoid = {"anti-affinity": "[{level: numa, matchLabels: {app: cache}}]"}
        yield DemoPod("batch", cache + small, "must keep off the NUMA node of cache", {"wants": avoid})
    yield DemoPod("giant", numa + 2, "must fit in one NUMA node", {"wants": {"align": "numa"}})


async def play(name: str, machine: Machine) -> None:
    out = console()
    out.print(wrap(f"The real daemon, talking NRI to an embedded runtime on a simulated {name}.", out.width))
    out.print()
    async with sim_node(machine, listen=False) as node, _daemon_on(node):
        started = {}
        for arrival in arrivals(machine):
            size = Size(arrival.cpus)
            pod = await node.kubelet.run_pod(arrival.name, size, **arrival.details)
            try:
                started[arrival.name] = await pod.start("main", size)
                outcome = f"CPUs {started[arrival.name].cpus}"
            except Rejected:
                outcome = "refused"
            text = f"{arrival.name} ({arrival.cpus:g} CPU) {arrival.story}: {outcome}"
            out.print(wrap(text, out.width, "> "))
        out.print()
        out.print(draw(await ask_status(node.admin_socket), out.width, reasons=True))
        left = len(machine.online - started["web"].cpus)
        text = f"web has left {left} CPUs, which took {node.runtime.updates} updates of running containers."
    out.print()
    out.print(wrap(text, out.width))
    out.print(wrap("Try another server with --machine, or your own manifests with `plan`.", out.width))


@contextlib.asynccontextmanager
async def _daemon_on(node: SimNode) -> AsyncIterator[None]:
    """It gets its socket as from containerd's plugin folder, which needs no unix sockets on Windows."""
    for name in [name for name in os.environ if name.startswith(REAL_WORLD)]:
        del os.environ[name]
    os.environ["NRI_PLUGIN_SOCKET"] = str((await node.runtime.hand_over()).detach())
    logging.disable(logging.WARNING)  # the picture says it all
    if sys.platform == "win32":
        node.admin_socket = Path(rf"\\.\pipe\nri-topology-demo-{os.getpid()}")
    options = daemon.Options(
        config=None,
        socket=node.runtime.socket,
        cri=None,
        host_root=node.root,
        admin_socket=node.admin_socket,
        listen=None,
        machine=node.kubelet.machine,
    )
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(daemon.serve(options))
        await node.runtime.synchronized()
        yield
        serving.cancel()
