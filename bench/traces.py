"""Pod churn: Guaranteed pods of 1 to 32 CPUs that come and go beside Burstable ones that stay."""

import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from pathlib import Path

from nri_plugin.model.pod import QoS
from nri_plugin.sim.kubelet import Kubelet, SimContainer
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape

FULLNESS = 0.85
SHARED_CPUS = 5  # what the Burstable pods request in all

Step = tuple[str, int]  # ("start", CPUs), or ("stop", K) for the Kth pod started


@dataclass(frozen=True)
class Trace:
    name: str
    shape: Shape
    reserved: CpuSet
    steps: list[Step]

    def first(self, starts: int) -> "Trace":
        at = [index for index, (verb, _) in enumerate(self.steps) if verb == "start"][starts:]
        return Trace(self.name, self.shape, self.reserved, self.steps[: at[0] if at else None])


def recorded() -> dict[str, Trace]:
    """The four traces on which kubelet's allocator was scored."""
    traces = {}
    for path in sorted((Path(__file__).parent / "traces").glob("*.json")):
        data = json.loads(path.read_text())
        shape = Shape(*(data[field.name] for field in fields(Shape)[:6]))
        steps = [(verb, number) for verb, number in data["steps"]]
        traces[path.stem] = Trace(path.stem, shape, CpuSet.parse(data["reserved"]), steps)
    return traces


def generate(name: str, shape: Shape, seed: int, starts: int) -> Trace:
    """A new trace with the same mix of sizes as the recorded ones."""
    machine = shape.build()
    reserved = CpuSet.union(machine.cores[:2])
    room = min(len(machine.online - reserved) * FULLNESS, len(machine.online) - SHARED_CPUS - 1)
    sizes = [n for trace in recorded().values() for verb, n in trace.steps if verb == "start" and n <= room]

    def steps() -> Iterator[Step]:
        chance = random.Random(f"{name} {seed}")
        live: dict[int, int] = {}
        for index in range(starts):
            size = chance.choice(sizes)
            while sum(live.values()) + size > room:
                del live[leaving := chance.choice(list(live))]
                yield "stop", leaving
            live[index] = size
            yield "start", size

    return Trace(f"{name}, seed {seed}", shape, reserved, list(steps()))


class Player:
    """Plays a trace on one node, a step at a time."""

    def __init__(self, kubelet: Kubelet, wants: Callable[[int], dict[str, str]] = lambda start: {}) -> None:
        self.kubelet, self.wants = kubelet, wants
        self.live: dict[int, SimContainer] = {}
        self.starts = 0

    async def add_shared(self, count: int) -> None:
        for index in range(count):
            await self.kubelet.start(f"shared-{index}", SHARED_CPUS / count, qos=QoS.BURSTABLE)

    async def play(self, step: Step) -> SimContainer | None:
        """Returns the container that it started, if any."""
        verb, number = step
        if verb == "stop":
            await self.live.pop(number).pod.delete()
            return None
        started = self.live[self.starts] = await self.kubelet.start(
            f"pinned-{self.starts}", number, wants=self.wants(self.starts)
        )
        self.starts += 1
        return started
