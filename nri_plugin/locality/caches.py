"""The machine's caches as locality sees them: how many shared CPUs each has, and how busy those are."""

from collections.abc import Iterable, Sequence

from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains, Level

Home = tuple[int, ...]  # indexes of caches, in order. An empty one stands for the whole shared pool.

_ROOM_WITHOUT_SMT = 0.7  # of its CPUs; past that, threads begin to queue


class Caches:
    """Figures by cache index. A cache is the part of one L3 that lies in one NUMA node.

    So where a socket has a single L3, or none, a cache is a NUMA node. All loads are in CPUs.
    """

    def __init__(self, domains: Domains) -> None:
        self.domains = domains
        self.cpus = [cell.cpus for cell in domains.cells(frozenset({Level.L3, Level.NUMA}))]
        self.node = [domains.numa.of(cpus.first).index for cpus in self.cpus]
        # On slow cores alone, or in a node that has no memory, a pod would do worse than on the whole pool.
        fastest = domains.machine.kinds[0] if domains.machine.kinds else domains.machine.online
        self.suitable = [
            bool(cpus & fastest and domains.mems_of[node])
            for cpus, node in zip(self.cpus, self.node, strict=True)
        ]
        self.measured: Sequence[float] = [0.0] * len(self.cpus)
        self.busy = [0.0] * len(self.cpus)  # the same, corrected for each move since
        self.usual = [0.0] * len(self.cpus)  # the same, smoothed
        self.share(domains.machine.online)

    def share(self, pool: CpuSet) -> None:
        """Take note of the shared pool."""
        self.pool = pool
        self.size = [len(cpus & pool) for cpus in self.cpus]
        cores = (self.domains.cores.leaders((cpus & pool).mask).bit_count() for cpus in self.cpus)
        # The load that a cache takes before SMT siblings have to share, or threads to queue.
        self.room = [min(n, _ROOM_WITHOUT_SMT * size) for n, size in zip(cores, self.size, strict=True)]
        self.open = [index for index, size in enumerate(self.size) if size]

    def measure(self, busy: Sequence[float], weight: float) -> None:
        """Take new loads. `weight` is their share in the smoothed ones."""
        self.measured, self.busy = busy, list(busy)
        self.usual = [old + weight * (new - old) for old, new in zip(self.usual, busy, strict=True)]

    def size_of(self, home: Iterable[int]) -> int:
        return sum([self.size[index] for index in home])

    def span_of(self, home: Home) -> tuple[int, int]:
        """Return how many caches and NUMA nodes these are."""
        caches = home or self.open
        return len(caches), len({self.node[index] for index in caches})

    def heat_of(self, home: Home) -> float:
        """Return the share of these caches' shared CPUs that is busy."""
        return sum([self.busy[index] for index in home]) / (self.size_of(home) or 1)

    def cpus_of(self, home: Home) -> CpuSet:
        return CpuSet.union(self.cpus[index] for index in home)

    def spread(self, loads: list[float], home: Home, load: float) -> None:
        """Add a load to `loads`, over these caches by their sizes."""
        caches = home or self.open
        each = load / (self.size_of(caches) or 1)
        for index in caches:
            loads[index] += each * self.size[index]
