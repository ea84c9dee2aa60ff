"""Simulated time and CPU use: writes the counters that a kernel would, for locality to read."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from nri_plugin.sim.hostroot import write_files
from nri_plugin.sim.kubelet import Kubelet, SimContainer
from nri_plugin.support.tasks import Clock


@dataclass
class Demand:
    """What one container would use, in CPUs, and its pod's counters so far, in seconds."""

    cpus: float
    used: float = 0.0
    waited: float = 0.0
    throttled: float = 0.0


class SimLoad(Clock):
    """A clock that stands still until `run` is called. A container's work is spread evenly over its CPUs."""

    def __init__(self, kubelet: Kubelet, *, psi: bool = True) -> None:
        self._kubelet, self._psi = kubelet, psi
        self.demands: dict[SimContainer, Demand] = {}  # for one container of each pod
        self._busy: Counter[int] = Counter()  # by CPU, in hundredths of a second
        self._now = 0
        self._ticked, self._asleep = asyncio.Event(), asyncio.Event()
        self.advance(0)

    def now(self) -> float:
        return self._now

    async def tick(self, period: float) -> None:
        self._asleep.set()
        await self._ticked.wait()

    def use(self, container: SimContainer, cpus: float) -> None:
        self.demands.setdefault(container, Demand(cpus)).cpus = cpus
        self.advance(0)

    async def run(self, seconds: int) -> None:
        """Let time pass, and the daemon act on each second."""
        await self._asleep.wait()
        for _ in range(seconds):
            self.advance(1)
            ticked, self._ticked = self._ticked, asyncio.Event()
            self._asleep.clear()
            ticked.set()
            await self._asleep.wait()
            for _ in range(2 * len(self.demands) + 8):  # the host's worker yields after each pod
                await asyncio.sleep(0)

    def advance(self, seconds: int) -> None:
        """Write the counters as they would be so much later."""
        self._now += seconds
        running = {each: demand for each, demand in self.demands.items() if each.pod.cgroup.exists()}
        wanted = {each: min(d.cpus, _limit(each) or d.cpus) for each, d in running.items()}
        places = {each: list(each.cpus) for each in running}
        loads = dict.fromkeys(self._kubelet.machine.online, 0.0)
        for each, cpus in places.items():
            for cpu in cpus:
                loads[cpu] += wanted[each] / len(cpus)
        for each, demand in running.items():
            served = sum(1 / max(loads[cpu], 1) for cpu in places[each]) / len(places[each])
            throttled = 1 - wanted[each] / demand.cpus if demand.cpus else 0
            demand.used += seconds * wanted[each] * served
            demand.throttled += seconds * throttled
            demand.waited += seconds * (max(throttled, 1 - served) if demand.cpus else 0)
            stat = f"usage_usec {demand.used * 1e6:.0f}\nthrottled_usec {demand.throttled * 1e6:.0f}"
            pressure = f"some avg10=0.00 avg60=0.00 avg300=0.00 total={demand.waited * 1e6:.0f}"
            write_files(
                each.pod.cgroup, {"cpu.stat": stat} | ({"cpu.pressure": pressure} if self._psi else {})
            )
        self._busy.update({cpu: round(100 * seconds * min(load, 1)) for cpu, load in loads.items()})
        lines = (
            f"cpu{cpu} {busy} 0 0 {100 * self._now - busy} 0 0 0 0 0 0" for cpu, busy in self._busy.items()
        )
        write_files(self._kubelet.root / "proc", {"stat": "\n".join(lines)})


def _limit(container: SimContainer) -> float:
    return max(container.quota, 0) / container.spec.linux.resources.cpu.period.value
