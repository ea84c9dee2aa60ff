"""The pods that `demo` starts, sized to suit the machine, and how it shows them."""

import asyncio
import contextlib
import logging
import os
import sys
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nri_plugin.cli.render.caches import draw_caches
from nri_plugin.cli.render.node import draw
from nri_plugin.cli.render.terminal import console, wrap
from nri_plugin.daemon import main as daemon
from nri_plugin.locality.caches import Caches
from nri_plugin.model.pod import QoS
from nri_plugin.report.admin_client import ask_status
from nri_plugin.sim.kubelet import Size
from nri_plugin.sim.load import SimLoad
from nri_plugin.sim.node import REAL_WORLD, SimNode, sim_node
from nri_plugin.sim.runtime import Rejected
from nri_plugin.support.tasks import Clock
from nri_plugin.support.text import counted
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
    async with sim_node(machine, listen=False) as node, _daemon_on(node, Clock()):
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
    if sys.platform != "win32":
        await _play_locality(machine)
    out.print()
    out.print(wrap("Try another server with --machine, or your own manifests with `plan`.", out.width))


async def _play_locality(machine: Machine) -> None:
    """Show ordinary pods follow their use, on a node of their own and in simulated time."""
    out, caches = console(), Caches(Domains(machine))
    if len(caches.cpus) < 2:
        return
    size = caches.size[-1]

    def say(text: str, pod: str) -> None:
        cpus = pods[pod].cpus
        where = counted(sum(bool(cpus & each) for each in caches.cpus), "cache")
        out.print(wrap(f"{text}: {where}, CPUs {cpus}", out.width, "> "))

    out.print()
    out.print(wrap("With locality.enabled, ordinary pods keep to few caches, by what they use.", out.width))
    out.print()
    async with sim_node(machine, listen=False) as node:
        load, pods = SimLoad(node.kubelet), {}
        async with _daemon_on(node, load, "locality: {enabled: true}"):
            for name, share in ("shop", 0.25), ("search", 0.2), ("cron", 0.01):
                pods[name] = await node.kubelet.start(name, 0.5, qos=QoS.BURSTABLE)
                load.use(pods[name], share * size)
            await load.run(2)
            say("shop has no limit, so it starts wide", "shop")
            await load.run(35)
            say(f"half a minute later it has used only {size / 4:g} CPUs, and is narrowed", "shop")
            load.use(pods["search"], 1.25 * size)
            await load.run(1)
            say(f"search bursts to {1.25 * size:g} CPUs, and a second later is widened", "search")
            home = pods["cron"].cpus
            with contextlib.suppress(Rejected):
                while home & pods["cron"].cpus:
                    await node.kubelet.start("db", size, wants={"align": "l3"})
                    await load.run(1)
                say(f"pinned pods arrive until one takes CPUs {home}, so cron moves", "cron")
            await load.run(1)
            if locality := (await ask_status(node.admin_socket)).locality:
                out.print("", *draw_caches(locality, out.width), "", sep="\n")
        say("the plugin stops, and shop has the whole shared pool again", "shop")


@contextlib.asynccontextmanager
async def _daemon_on(node: SimNode, clock: Clock, config: str = "") -> AsyncIterator[None]:
    """It gets its socket as from containerd's plugin folder, which needs no unix sockets on Windows."""
    for name in [name for name in os.environ if name.startswith(REAL_WORLD)]:
        del os.environ[name]
    os.environ["NRI_PLUGIN_SOCKET"] = str((await node.runtime.hand_over(config)).detach())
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
        clock=clock,
    )
    async with asyncio.TaskGroup() as tasks:
        serving = tasks.create_task(daemon.serve(options))
        await node.runtime.synchronized()
        yield
        serving.cancel()
