"""How often a pod starts on more NUMA nodes, L3 caches or cores than it would on an empty machine."""

from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from itertools import accumulate, combinations
from statistics import mean

from bench.results import Row, check_health, progress
from bench.traces import Player, Trace, generate, recorded
from nri_plugin.sim.node import sim_node
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.shapes import MACHINES

# Percent of starts misaligned by kubelet's own allocator, with the best of its settings for each trace.
KUBELET = {
    "epyc-7742-2p-nps4": 15.1,
    "epyc-7763-1p-nps1": 5.6,
    "epyc-9654-2p-nps1": 6.7,
    "xeon-8480-2p-snc4": 8.1,
}
SEVEN_MACHINES = (*KUBELET, "epyc-9355-2p-nps2", "epyc-9755-2p-nps4", "xeon-6972p-2p-snc3")


class Judge:
    """Scores placements on a regular machine of one or two threads a core, with none of the plugin's code."""

    def __init__(self, machine: Machine, allocatable: CpuSet) -> None:
        self._cores, self._allocatable = machine.cores, allocatable
        levels = [tuple(node.cpus for node in machine.nodes), machine.l3 or machine.sockets]
        self._outer, self._inner = sorted(levels, key=len)

    def aligned(self, cpus: CpuSet) -> bool:
        levels = self._outer, self._inner, self._cores
        return all(
            sum(1 for each in level if each & cpus) <= self._fewest(level, len(cpus)) for level in levels
        )

    def aligned_was_free(self, count: int, free: CpuSet) -> bool:
        """Whether some choice of the fewest domains has enough whole cores, and a thread for any odd CPU."""
        threads = len(self._cores[0])
        whole = CpuSet.union(core for core in self._cores if core <= free)
        for outer in map(CpuSet.union, combinations(self._outer, self._fewest(self._outer, count))):
            rooms = [(len(each & whole), len(each & free)) for each in self._inner if each <= outer]
            best = sorted(rooms, reverse=True)[: self._fewest(self._inner, count)]
            in_whole_cores, in_all = map(sum, zip(*best, strict=True))
            if in_whole_cores >= count - count % threads and in_all >= count:
                return True
        return False

    def _fewest(self, level: Iterable[CpuSet], count: int) -> int:
        sizes = sorted((len(each & self._allocatable) for each in level), reverse=True)
        return next(index for index, total in enumerate(accumulate(sizes), 1) if total >= count)


@dataclass
class Score:
    starts: int = 0
    misaligned: int = 0
    needlessly: int = 0
    updates: int = 0

    @property
    def percent(self) -> float:
        return 100 * self.misaligned / self.starts


async def score(trace: Trace) -> Score:
    machine = trace.shape.build()
    judge = Judge(machine, machine.online - trace.reserved)
    result = Score()
    async with sim_node(machine) as node:
        node.config.write_text(f"reservedCPUs: '{trace.reserved}'")
        async with node.process():
            player = Player(node.kubelet)
            await player.add_shared(50)
            held: dict[int, CpuSet] = {}
            for verb, number in progress(trace.steps, f"Churn on {trace.name}"):
                if not (started := await player.play((verb, number))):
                    del held[number]
                    continue
                free = machine.online - trace.reserved - CpuSet.union(held.values())
                cpus = held[result.starts] = started.cpus
                if len(cpus) != number or not cpus <= free:
                    raise RuntimeError(f"a pod of {number} CPUs got {cpus} when {free} were free")
                result.starts += 1
                if not judge.aligned(cpus):
                    result.misaligned += 1
                    result.needlessly += judge.aligned_was_free(number, free)
            check_health(node)
        result.updates = node.runtime.updates
    return result


async def measure(seed: int, quick: bool) -> AsyncIterator[Row]:
    starts = 150 if quick else 1000
    scores = {name: await score(trace.first(starts)) for name, trace in recorded().items()}
    for name, result in scores.items():
        yield Row(
            f"Misaligned starts, {name}", result.percent, "%", note=f"kubelet's best: {KUBELET[name]} %"
        )
    points, kubelet = sum(result.percent for result in scores.values()), sum(KUBELET.values())
    note = f"{points:.1f} against {kubelet:.1f} points"
    if not quick:  # the start of a trace is its easiest part
        yield Row("Misaligned starts, all four, against kubelet's best", points / kubelet, "x", 0.40, note)

    seeds, percents = range(seed, seed + (1 if quick else 10)), []
    for name in SEVEN_MACHINES:
        traces = [generate(name, MACHINES[name], each, starts) for each in seeds]
        scores |= {trace.name: await score(trace) for trace in traces}
        percents.append(mean(own := [scores[trace.name].percent for trace in traces]))
        note = f"from {min(own):.1f} to {max(own):.1f} %"
        yield Row(f"Misaligned starts, {name}, mean of {len(seeds)} seeds", percents[-1], "%", note=note)
    yield Row("Misaligned starts, mean of the seven machines", mean(percents), "%")
    total = sum(result.starts for result in scores.values())
    needlessly = sum(result.needlessly for result in scores.values())
    yield Row("Misaligned when an aligned place was free", needlessly, limit=0, note=f"of {total} starts")
    updates = sum(result.updates for result in scores.values())
    yield Row("Container updates for each pinned pod", updates / total, limit=0, note="50 shared containers")
