"""Jobs on ten eight-GPU servers that are 80% full, under the stock kube-scheduler with and without us.

Both get the same pods at the same rounds, on nodes with the real daemon. A pod that has not started by the
end of its round is withdrawn. No GPU is real, and kubelet is bench/cluster/device_kubelet.py.
"""

import random
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from bench.cluster import objects
from bench.cluster.control_plane import ControlPlane, control_plane
from bench.cluster.device_kubelet import DeviceKubelet
from bench.cluster.nodes import Cluster, cluster, until
from bench.cluster.scheduler import scheduler
from bench.results import Row, progress
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.shapes import MACHINES, Shape

GPU = "example.com/gpu"
# Each is a machine, and its GPUs' NUMA nodes.
TWO_NODES = Shape(2, 1, 1, 56, 2, 1024).build(), [0, 0, 0, 0, 1, 1, 1, 1]
FOUR_NODES = MACHINES["xeon-8592-2p-snc2"].build(), [0, 0, 1, 1, 2, 2, 3, 3]
EIGHT_NODES = MACHINES["epyc-7742-2p-nps4"].build(), [1, 1, 3, 3, 5, 5, 7, 7]
ASKED_GPUS = 80  # Not every job finds a server, so all of them are asked for to keep 80% in use.
ENDING = 0.25  # of the pods, in each round
WARM_UP = 4
PATIENCE = 3.0  # seconds for a pod that the extender turned away; it may be waiting for a node's next write


class Scenario(NamedTuple):
    name: str
    policy: str  # kubelet's
    servers: list[tuple[Machine, list[int]]]
    cpus_a_gpu: tuple[int, ...]
    other_cpus: int  # that CPU-only pods ask for
    most_remote: float | None = 0.2


# In the first two, 80% of the CPUs are asked for as well. Their policies are those that admit an eight-GPU
# job and keep devices together. The last has no target for remote CPUs: its largest jobs cannot be beside
# their GPUs even on some empty servers, and they are bound there when no other has room.
SCENARIOS = (
    Scenario("best-effort", "best-effort", [TWO_NODES] * 10, (4, 8, 12, 16), 1000),
    Scenario("restricted", "restricted", [TWO_NODES] * 10, (4, 8, 12, 16), 1000),
    Scenario(
        "mixed servers",
        "best-effort",
        [TWO_NODES] * 6 + [FOUR_NODES, EIGHT_NODES] * 2,
        (8, 12, 16, 24),
        600,
        None,
    ),
)


class Job(NamedTuple):
    name: str
    gpus: int
    cpus: int
    align: bool = False
    pinned: bool = True

    def manifest(self) -> dict[str, object]:
        pod = objects.pod(
            self.name, self.cpus, {"align": "numa"} if self.align else {}, guaranteed=self.pinned
        )
        found: dict[str, object] = objects.with_devices(pod, gpu=self.gpus)
        return found


def rounds(scenario: Scenario, seed: int) -> Iterator[tuple[list[Job], list[Job]]]:
    """Yields the jobs that end and those that come, whatever has become of the earlier ones."""
    chance, live, names = random.Random(seed), list[Job](), (f"pod-{n}" for n in count())
    while True:
        ending, before = [job for job in live if chance.random() < ENDING], set(live)
        live = [job for job in live if job not in ending]
        while sum(job.gpus for job in live) < ASKED_GPUS:
            gpus = chance.choice([1, 1, 1, 1, 2, 2, 2, 4, 4, 8])
            cpus, align = gpus * chance.choice(scenario.cpus_a_gpu), gpus < 8 and chance.random() < 0.3
            live.append(Job(next(names), gpus, cpus, align, pinned=chance.random() < 0.9))
        while sum(job.cpus for job in live if not job.gpus) < scenario.other_cpus:
            live.append(Job(next(names), 0, chance.choice([4, 8, 16, 24, 32, 48])))
        coming = [job for job in live if job not in before]
        yield ending, chance.sample(coming, len(coming))


@dataclass
class Tally:
    jobs: int = 0  # with GPUs
    refused: int = 0
    failed: int = 0
    pinned: int = 0  # the pinned jobs with GPUs that started
    remote: int = 0
    gpu_rounds: int = 0


class Churn:
    """Plays the rounds, and judges by the containers' cpusets and kubelet's devices alone."""

    def __init__(self, found: Cluster, scenario: Scenario, seed: int) -> None:
        self._machines = {f"node-{n}": machine for n, (machine, _) in enumerate(scenario.servers)}
        self.tally, self._found, self._rounds, self._running = (
            Tally(),
            found,
            rounds(scenario, seed),
            set[Job](),
        )

    async def round(self) -> None:
        ending, coming = next(self._rounds)
        await self._found.delete(*(job.name for job in ending if job in self._running))
        for job in coming:
            await self._found.create(job.manifest())
        await until(lambda: all(self._is_judged(job) for job in coming))
        deadline = time.monotonic() + PATIENCE
        await until(lambda: all(self._is_judged(job, patient=time.monotonic() < deadline) for job in coming))
        started = set(filter(self._count, coming))
        await self._found.delete(*(job.name for job in coming if job not in started))
        self._running = self._running.difference(ending) | started
        self.tally.gpu_rounds += sum(job.gpus for job in self._running)

    def _is_judged(self, job: Job, patient: bool = False) -> bool:
        if resident := self._found.resident(job.name):
            return bool(resident.running or resident.refused or resident.failed)
        conditions = (self._found.pod(job.name) or {}).get("status", {}).get("conditions")
        return bool(conditions) and not (patient and "nri-topology" in conditions[0].get("message", ""))

    def _count(self, job: Job) -> bool:
        """Returns whether it runs."""
        tally = self.tally
        tally.jobs += bool(job.gpus)
        if not (resident := self._found.resident(job.name)):
            return False
        tally.refused += resident.refused
        tally.failed += resident.failed
        if resident.running and job.gpus and job.pinned:
            nodes = self._found.devices[resident.node].nodes_of(self._found.pod(job.name)["metadata"]["uid"])
            sides, cpus = (
                [self._machines[resident.node].nodes[n].cpus for n in nodes],
                resident.containers["main"].cpus,
            )
            tally.pinned += 1
            tally.remote += not (cpus <= CpuSet.union(sides) and all(cpus & side for side in sides))
        return bool(resident.running)


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    length = 10 if quick else 40
    with (
        TemporaryDirectory() as name,
        control_plane(Path(name), "publish.yaml", "scheduler.yaml") as plane,
    ):
        for scenario in SCENARIOS:
            ours, stock = [await _play(plane, scenario, seed, length, stock) for stock in (False, True)]
            for row in _rows(scenario, length, ours, stock):
                yield row


async def _play(plane: ControlPlane, scenario: Scenario, seed: int, length: int, stock: bool) -> Tally:
    machines, devices = {}, {}
    for number, (machine, gpus) in enumerate(scenario.servers):
        machines[name := f"node-{number}"] = machine
        devices[name] = DeviceKubelet({GPU: gpus}, len(machine.nodes), scenario.policy, random.Random(seed))
    kubeconfig = plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
    async with cluster(plane, machines, devices=devices) as found:
        with scheduler(kubeconfig, plane.folder, stock=stock):
            churn = Churn(found, scenario, seed)
            what = f"GPUs, {scenario.name}, {'stock' if stock else 'with the extender'}"
            for number in progress(range(WARM_UP + length), what):
                if number == WARM_UP:  # a refusal counts whenever it comes
                    churn.tally = Tally(refused=churn.tally.refused, failed=churn.tally.failed)
                await churn.round()
    return churn.tally


def _rows(scenario: Scenario, length: int, ours: Tally, stock: Tally) -> Iterator[Row]:
    what, against = scenario.name, f"{scenario.name}, against the stock scheduler"
    note = f"of {ours.jobs} jobs; stock: {stock.refused} refused and {stock.failed} failed"
    yield Row(
        f"GPU pods bound where they are refused or failed, {what}", ours.refused + ours.failed, "", 0, note
    )
    note = f"{ours.remote} of {ours.pinned}; stock: {stock.remote} of {stock.pinned}"
    share = ours.remote / max(1, stock.remote)
    yield Row(f"GPU pods with remote CPUs, {against}", share, "x", scenario.most_remote, note)
    note = f"{ours.gpu_rounds / length:.1f} of {ASKED_GPUS}; stock: {stock.gpu_rounds / length:.1f}"
    yield Row(f"GPUs in use, {against}", ours.gpu_rounds / stock.gpu_rounds, "x", 0.97, note, at_least=True)
