"""Reads the kernel's CPU counters, and turns them into rates."""

import errno
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nri_plugin.host.files import read_file
from nri_plugin.locality.policy import Usage
from nri_plugin.model.pod import DEFAULT_PERIOD
from nri_plugin.topology.cpuset import CpuSet

_USAGE = re.compile(r"^usage_usec ([0-9]{1,20})$", re.MULTILINE)
_THROTTLED = re.compile(r"\nthrottled_usec ([0-9]{1,20})$", re.MULTILINE)
_PRESSURE = re.compile(r"some .*total=([0-9]{1,20})$", re.MULTILINE)


@dataclass(slots=True)
class PodCounters:
    """One pod's counters as last read, in microseconds."""

    folder: str  # of its cgroup
    read_at: float | None = None
    used: int = 0
    waited: int | None = None
    throttled: dict[str, int] = field(default_factory=dict)  # by the folder of the pod or of a container

    def read(self, now: float, limited: Iterable[str]) -> Usage | None:
        """Return its rates since the last reading, if there was one. Raises OSError or ValueError.

        `limited` has the folders of its containers that have a quota.
        """
        stat = read_file(f"{self.folder}/cpu.stat")
        used, waited = _number(_USAGE, stat), self._read_pressure()
        throttled = 0 if waited is None else self._read_throttling(stat, limited)  # PSI counts it as waiting
        before = self.read_at, self.used, self.waited
        self.read_at, self.used, self.waited = now, used, waited
        if before[0] is None or now <= before[0]:
            return None
        elapsed = (now - before[0]) * 1e6
        stalled = None if waited is None or before[2] is None else waited - before[2]
        if used < before[1] or (stalled or 0) < 0:
            raise ValueError("a counter went backwards")
        if stalled and throttled:
            # The kernel adds a throttled stretch only when it ends, so up to a period is not counted yet.
            stalled = max(0, stalled - throttled - DEFAULT_PERIOD)
        return Usage((used - before[1]) / elapsed, None if stalled is None else min(1.0, stalled / elapsed))

    def _read_pressure(self) -> int | None:
        """Return None where PSI is off: the file is then absent or, on older kernels, refuses to be read."""
        try:
            return _number(_PRESSURE, read_file(f"{self.folder}/cpu.pressure"))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.EOPNOTSUPP):
                return None
            raise

    def _read_throttling(self, own_stat: str, limited: Iterable[str]) -> int:
        """Return what was added since the last call. A pod's own counter leaves out its containers'."""
        stats = {self.folder: own_stat}
        for folder in limited:
            try:
                stats[folder] = read_file(f"{folder}/cpu.stat")
            except OSError:
                continue  # its throttling then passes for waiting, which errs on the wide side
        now = {folder: int(found[1]) for folder, stat in stats.items() if (found := _THROTTLED.search(stat))}
        before, self.throttled = self.throttled, now
        return sum([max(0, total - before.get(folder, total)) for folder, total in now.items()])


class CpuCounters:
    """Each CPU's busy and idle time, from `proc/stat`."""

    def __init__(self, host_root: Path) -> None:
        self.path = host_root / "proc/stat"
        self._ticks: dict[int, tuple[int, int]] = {}  # by CPU: idle, and all

    def read(self, groups: Sequence[CpuSet]) -> list[float] | None:
        """Return each group's busy CPUs since the last reading, if any. Raises OSError or ValueError."""
        ticks = {}
        with self.path.open("rb") as file:
            for line in file:
                if not line.startswith(b"cpu"):
                    break
                name, *fields = line.split()
                if name != b"cpu":
                    # What follows the first eight is guests' time, which `user` and `nice` have already.
                    user, nice, system, idle, iowait, *rest = map(int, fields[:8])
                    ticks[int(name[3:])] = idle + iowait, user + nice + system + idle + iowait + sum(rest)
        if missing := [cpu for cpu in CpuSet.union(groups) if cpu not in ticks]:
            raise ValueError(f"it does not list CPU {missing[0]}")
        before, self._ticks = self._ticks, ticks

        def busy(cpu: int) -> float:
            (idle, total), (was_idle, was_total) = ticks[cpu], before.get(cpu, ticks[cpu])
            return (
                min(max(1 - (idle - was_idle) / (total - was_total), 0.0), 1.0) if total > was_total else 0.0
            )

        return [sum(map(busy, cpus)) for cpus in groups] if before else None


def _number(pattern: re.Pattern[str], text: str) -> int:
    if not (found := pattern.search(text)):
        raise ValueError("a counter is missing")
    return int(found[1])
