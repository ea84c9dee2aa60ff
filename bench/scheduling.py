"""Bursts of pods on ten mixed nodes that are 80% full, under the stock kube-scheduler with and without us."""

import random
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.alignment import Judge
from bench.cluster import objects
from bench.cluster.control_plane import control_plane
from bench.cluster.nodes import Cluster, cluster, reserved, until
from bench.cluster.scheduler import scheduler
from bench.results import Row, progress
from bench.traces import recorded
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import MACHINES

MIX = (
    "epyc-7742-2p-nps4",
    "epyc-7763-1p-nps1",
    "epyc-9355-2p-nps2",
    "xeon-8480-2p-snc4",
    "epyc-9654-2p-nps1",
)
NODES = {f"node-{number}": MACHINES[MIX[number % len(MIX)]].build() for number in range(10)}
FULLNESS = 0.8
BURST = 10
PATIENCE = 20.0  # seconds for a Pending pod that has room; kube-scheduler backs off for up to 10


@dataclass
class Tally:
    starts: int = 0
    required: int = 0
    refused: int = 0
    misaligned: int = 0
    stranded: int = 0


class Churn:
    """Keeps the cluster full: random pods leave, and a burst of new ones comes."""

    def __init__(self, found: Cluster, seed: int) -> None:
        self.tally, self._found, self._chance = Tally(), found, random.Random(seed)
        self._sizes = [n for trace in recorded().values() for verb, n in trace.steps if verb == "start"]
        self._live: dict[str, tuple[int, str]] = {}  # by name: its CPUs, and its `align`
        self._room = FULLNESS * sum(len(each.online - reserved(each)) for each in NODES.values())
        self._judges = {name: Judge(each, each.online - reserved(each)) for name, each in NODES.items()}
        self._serial = 0

    async def fill(self) -> None:
        while self._used() < 0.95 * self._room:
            await self.burst()
        self.tally = Tally()

    async def burst(self) -> None:
        coming = {f"pod-{self._serial + n}": self._draw() for n in range(BURST)}
        self._serial += BURST
        leaving = []
        while self._used() + sum(cpus for cpus, _ in coming.values()) > self._room:
            del self._live[name := self._chance.choice(list(self._live))]
            leaving.append(name)
        await self._found.delete(*leaving)
        pods = (
            objects.pod(name, cpus, {"align": align} if align else {})
            for name, (cpus, align) in coming.items()
        )
        await self._found.create(*pods)
        with suppress(TimeoutError):
            deadline = time.monotonic() + PATIENCE
            await until(lambda: all(self._settled(name, *coming[name], deadline) for name in coming))
        await self._found.delete(*[name for name in coming if not self._count(name, *coming[name])])

    def _draw(self) -> tuple[int, str]:
        """Two pods in five have a requirement."""
        cpus = self._chance.choice(self._sizes)
        return cpus, self._chance.choice(["", "", "", "numa", "l3" if cpus <= 16 else "numa"])

    def _used(self) -> int:
        return sum(cpus for cpus, _ in self._live.values())

    def _settled(self, name: str, cpus: int, align: str, deadline: float) -> bool:
        if resident := self._found.resident(name):
            return resident.running or resident.refused
        turned_away = (self._found.pod(name) or {}).get("status", {}).get("conditions")
        return time.monotonic() > deadline or (bool(turned_away) and not self._has_room(cpus, align))

    def _has_room(self, cpus: int, align: str) -> bool:
        """By the nodes' own cpusets, with none of the plugin's code."""
        for name, machine in NODES.items():
            residents = [each for each in self._found.residents.values() if each.node == name]
            asked = (self._found.pod(each.name)["spec"]["containers"][0] for each in residents)
            counted = sum(int(each["resources"]["limits"]["cpu"]) for each in asked)
            free = machine.online - reserved(machine)
            if counted + cpus > len(free):
                continue
            running = [each.containers["main"] for each in residents if each.running]
            free -= CpuSet.union(each.cpus for each in running if each.quota < 0)
            domains = {"l3": machine.l3, "numa": [node.cpus for node in machine.nodes], "": [free]}[align]
            if any(len(domain & free) >= cpus for domain in domains):
                return True
        return False

    def _count(self, name: str, cpus: int, align: str) -> bool:
        """Returns whether it runs."""
        tally, resident = self.tally, self._found.resident(name)
        tally.required += bool(align)
        if not resident:
            tally.stranded += self._has_room(cpus, align)
            return False
        tally.refused += resident.refused
        if resident.running:
            got = resident.containers["main"].cpus
            tally.starts += 1
            tally.misaligned += len(got) != cpus or not self._judges[resident.node].aligned(got)
            self._live[name] = cpus, align
        return resident.running


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    tallies: dict[tuple[bool, bool], Tally] = {}
    with (
        TemporaryDirectory() as name,
        control_plane(folder := Path(name), "publish.yaml", "scheduler.yaml") as plane,
    ):
        kubeconfig = plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
        for packing, stock in (False, True), (False, False), (True, True), (True, False):
            what = f"{'Packing' if packing else 'Spreading'}, {'stock' if stock else 'with the extender'}"
            async with cluster(plane, NODES) as found:
                with scheduler(kubeconfig, folder, stock=stock, packing=packing):
                    await (churn := Churn(found, seed)).fill()
                    for _ in progress(range(10 if quick else 60), what):
                        await churn.burst()
            tallies[packing, stock] = churn.tally

    for packing, what in (False, "spreading"), (True, "packing"):
        ours, stock = tallies[packing, False], tallies[packing, True]
        note = f"of {ours.required} with a requirement; stock: {stock.refused}"
        yield Row(f"Pods bound to a node that refuses them, {what}", ours.refused, limit=0, note=note)
        note = f"{ours.misaligned} of {ours.starts}; stock: {stock.misaligned} of {stock.starts}"
        yield Row(f"Misaligned starts, {what}", 100 * ours.misaligned / ours.starts, "%", 0.5, note)
        share = ours.misaligned / max(1, stock.misaligned)
        yield Row(f"Misaligned starts, {what}, against the stock scheduler", share, "x", 0.15)
        yield Row(f"Pods left Pending although a node had room, {what}", ours.stranded, limit=0)
