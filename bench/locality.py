"""Locality: its policy in a model of several machines and loads, and what it costs the real daemon."""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from itertools import product
from statistics import mean

import psutil

from bench.locality_model import DEMANDS, Score, simulate
from bench.memory import mib
from bench.results import Row, check_health, progress
from nri_plugin.locality import policy
from nri_plugin.model.pod import QoS
from nri_plugin.report.admin_client import ask_status
from nri_plugin.sim.hostroot import write_files
from nri_plugin.sim.kubelet import SimContainer
from nri_plugin.sim.node import SimNode, sim_node
from nri_plugin.support.tasks import next_tick
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.shapes import MACHINES

MODELLED = ("epyc-9654-2p-nps1", "epyc-7742-2p-nps4", "xeon-8480-2p-snc4")
LOADS = (0.2, 0.4, 0.7)

_Run = dict[str, Score]


def _beyond_unplaced(runs: list[_Run], name: str, field: str) -> float:
    """Return, in percent of all work, how much more of something there was than on the unplaced node."""
    more = sum(getattr(run[name], field) - getattr(run["unplaced"], field) for run in runs)
    return max(0.0, round(100 * more / sum(run[name].work for run in runs), 3))


def _caches(runs: list[_Run], name: str) -> float:
    return mean(run[name].caches for run in runs)


def _model(seed: int, quick: bool) -> Iterator[Row]:
    seeds, seconds = range(seed, seed + (2 if quick else 4)), 200 if quick else 600
    domains = {name: Domains(MACHINES[name].build()) for name in MODELLED}
    runs = {
        # Every other seed runs without PSI.
        (name, load, kind): [
            simulate(domains[name], load, kind, each, seconds, each % 2 == 1) for each in seeds
        ]
        for name, load, kind in progress(list(product(MODELLED, LOADS, DEMANDS)), "Locality, the model")
    }
    for load in LOADS:
        at, light = f"{load:.0%} load", load <= 0.4
        for name in MODELLED:
            own = [run for kind in DEMANDS for run in runs[name, load, kind]]
            by_kind = ", ".join(f"{kind} {_caches(runs[name, load, kind], 'by use'):.1f}" for kind in DEMANDS)
            by_limit = _caches(own, "by limit")
            note = f"{by_kind}; by limit {by_limit:.1f}; unplaced {_caches(own, 'unplaced'):.0f}"
            limit = by_limit / 2 if light else None
            yield Row(f"Caches for a pod, {name}, {at}", _caches(own, "by use"), "", limit, note)
        cases = [runs[name, load, kind] for name, kind in product(MODELLED, DEMANDS)]
        for what, field, limit in (
            ("Work delayed", "delayed", 0.2),
            ("Work on SMT siblings", "on_siblings", None),
        ):
            ours, theirs = (
                max(_beyond_unplaced(c, each, field) for c in cases) for each in ("by use", "by limit")
            )
            note = f"beyond unplaced, in the worst case; by limit {theirs:.2f}%"
            yield Row(f"{what}, {at}", ours, "%", limit, note)
        moves = [mean(run["by use"].moves / run["by use"].pod_minutes for run in case) for case in cases]
        note = f"in the worst case; on average {mean(moves):.2f}"
        yield Row(f"Moves of a pod in a minute, {at}", max(moves), "", 1 if light else None, note)


async def _count(node: SimNode, containers: list[SimContainer]) -> None:
    """Keep the counters going, for pods that use a fifth of the machine between them."""
    cpus, loop = node.kubelet.machine.online, asyncio.get_running_loop()
    while True:
        await next_tick(1)
        await asyncio.sleep(0.3)  # so that the daemon seldom finds a file half written
        now = loop.time()
        used, waited, ticks = (
            round(now * 2e5 * len(cpus) / len(containers)),
            round(now * 1e3),
            round(now * 20),
        )
        lines = (f"cpu{cpu} {ticks} 0 0 {4 * ticks} 0 0 0 0 0 0" for cpu in cpus)
        write_files(node.root / "proc", {"stat": "\n".join(lines)})
        stat = f"usage_usec {used}\nuser_usec {used}\nsystem_usec 0\nnr_throttled 0\nthrottled_usec 0"
        pressure = "\n".join(
            f"{kind} avg10=0.00 avg60=0.00 avg300=0.00 total={waited}" for kind in ("some", "full")
        )
        for each in containers:
            _overwrite(f"{each.pod.cgroup}/cpu.stat", stat)
            _overwrite(f"{each.pod.cgroup}/cpu.pressure", pressure)


def _overwrite(path: str, text: str) -> None:
    """Write a file that only ever grows, with no moment at which it is empty."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, text.encode())
    os.close(descriptor)


async def _cost(pods: int, seconds: float) -> tuple[float, float, float]:
    """Return the daemon's CPU in percent with locality off and on, and the MiB that it gains."""
    async with sim_node(MACHINES[MODELLED[0]].build()) as node, node.process() as daemon:
        process, containers = psutil.Process(daemon.pid), []
        for number in range(pods):
            # Three in five have a limit, and so a third file to read.
            qos = QoS.GUARANTEED if number % 5 < 3 else QoS.BURSTABLE
            containers.append(each := await node.kubelet.start(f"pod-{number}", 0.1, qos=qos))
            write_files(each.pod.cgroup / each.spec.id, {"cpu.stat": "usage_usec 0\nthrottled_usec 0"})

        async def percent() -> float:
            before = sum(process.cpu_times()[:2])
            await asyncio.sleep(seconds)
            return 100 * (sum(process.cpu_times()[:2]) - before) / seconds

        await asyncio.sleep(3)
        off, memory = await percent(), mib(daemon.pid, "VmRSS")
        counting = asyncio.create_task(_count(node, containers))
        try:
            node.config.write_text("locality: {enabled: true}")
            await asyncio.sleep(policy.START + 5 + pods / 200)
            on, gained = await percent(), mib(daemon.pid, "VmRSS") - memory
            locality = (await ask_status(node.admin_socket)).locality
        finally:
            counting.cancel()
        check_health(node)
        if not locality or len(locality.wide) > pods / 10:
            raise RuntimeError(f"of {pods} pods, too few were narrowed for this to be a fair measure")
        return off, on, gained


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    for row in _model(seed, quick):
        yield row
    for pods in progress((250,) if quick else (250, 2000), "Locality, the daemon"):
        off, on, gained = await _cost(pods, 10 if quick else 20)
        note = f"of one CPU, on plain files; {off:.2f}% with locality off"
        yield Row(f"The daemon's CPU with locality, {pods} pods", on, "%", 3 * pods / 250, note)
        yield Row(f"Memory that locality adds, {pods} pods", gained, "MiB", 5 if pods == 250 else None)
