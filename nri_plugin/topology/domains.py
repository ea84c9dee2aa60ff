"""A machine tidied for placement: at each level, every online CPU is in exactly one domain."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import StrEnum

from nri_plugin.topology.cores import Cores
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine, Node

_LOCAL_DISTANCE = 10
_SAME_SOCKET_DISTANCE = 12
_REMOTE_DISTANCE = 21


class Level(StrEnum):
    """A kind of domain."""

    L3 = "l3"
    NUMA = "numa"
    SOCKET = "socket"

    @property
    def noun(self) -> str:
        return {"l3": "L3 cache", "numa": "NUMA node", "socket": "socket"}[self]


ALL_LEVELS = frozenset(Level)


@dataclass(frozen=True, slots=True, eq=False)
class Domain:
    """One L3 cache, NUMA node or socket, or the CPUs that several of them have in common."""

    index: int  # its place in its partition
    id: int  # what people call it: a node's own id, else the index
    cpus: CpuSet


class Partition:
    """Disjoint domains, found from their CPUs without a scan."""

    def __init__(self, sets: Iterable[CpuSet], ids: Iterable[int] = ()) -> None:
        names = dict(enumerate(ids))
        self.domains = tuple(Domain(i, names.get(i, i), cpus) for i, cpus in enumerate(sets))
        self._all = CpuSet.union(domain.cpus for domain in self.domains).mask
        self._of = {cpu: domain for domain in self.domains for cpu in domain.cpus}

    def __iter__(self) -> Iterator[Domain]:
        return iter(self.domains)

    def __len__(self) -> int:
        return len(self.domains)

    def of(self, cpu: int) -> Domain:
        return self._of[cpu]

    def split(self, mask: int) -> list[tuple[Domain, int]]:
        """Return each domain that has some of these CPUs, with its part of them."""
        parts = []
        mask &= self._all
        while mask:
            domain = self._of[mask.bit_length() - 1]
            part = mask & domain.cpus.mask
            parts.append((domain, part))
            mask ^= part
        if len(parts) > 1:
            parts.sort(key=lambda part: part[0].index)
        return parts

    def indexes(self, mask: int) -> tuple[int, ...]:
        """Return the indexes of the domains that have some of these CPUs."""
        last = self._of.get(mask.bit_length() - 1)
        if last and mask & last.cpus.mask == mask:
            return (last.index,)
        return tuple([domain.index for domain, _ in self.split(mask)])

    def counts(self, cpus: CpuSet) -> list[int]:
        """Return how many of these CPUs each domain has, for those that have any."""
        return [part.bit_count() for _, part in self.split(cpus.mask)]

    def touching(self, cpus: CpuSet) -> list[Domain]:
        return [domain for domain, _ in self.split(cpus.mask)]

    def around(self, cpus: CpuSet) -> CpuSet:
        """Return all CPUs of the domains that have any of these."""
        return CpuSet.union(domain.cpus for domain in self.touching(cpus))

    def inside(self, cpus: CpuSet) -> CpuSet:
        """Return all CPUs of the domains that have none but these."""
        return CpuSet.union(domain.cpus for domain, part in self.split(cpus.mask) if part == domain.cpus.mask)


class Domains:
    """A machine's sockets, NUMA nodes, L3 caches and cores, each level as a partition of its CPUs.

    Where no L3 is visible its socket stands in; NUMA nodes that claim the same CPUs count as one.
    """

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.sockets = Partition(_complete(machine.sockets, [machine.online]))
        self.l3 = Partition(_complete(machine.l3, [socket.cpus for socket in self.sockets]))

        nodes = machine.nodes or (Node(0, machine.online),)
        sets = _complete(_merged(node.cpus for node in nodes), [machine.online])
        self.nodes_of = [tuple(node for node in nodes if node.cpus & cpus) for cpus in sets]
        unused_id = min(set(range(len(nodes) + 1)) - {node.id for node in nodes})
        self.numa = Partition(sets, (own[0].id if own else unused_id for own in self.nodes_of))
        self.memory_nodes = CpuSet.of(node.id for node in nodes if node.memory_bytes != 0)
        self.cpuless_nodes = CpuSet.of(node.id for node in nodes if not node.cpus) & self.memory_nodes
        self._lend_cpuless_memory()
        self.mems_of = [CpuSet.of(node.id for node in own) & self.memory_nodes for own in self.nodes_of]
        self.distances = [[self._distance(a, b) for b in self.numa] for a in self.numa]

        self._cells: dict[frozenset[Level], Partition] = {}
        cells = self.cells(ALL_LEVELS)
        self.finest = [
            (c.cpus.mask, self.l3.of(c.cpus.first).index, self.numa.of(c.cpus.first).index) for c in cells
        ]
        """Each cell of all three levels: its mask, and the indexes of its L3 and its node."""
        cores = _complete(
            machine.cores, [CpuSet(1 << cpu) for cpu in machine.online - CpuSet.union(machine.cores)]
        )
        self.cores = Cores(part for core in cores for _, part in cells.split(core.mask))

    def __getitem__(self, level: Level) -> Partition:
        return self.l3 if level is Level.L3 else self.numa if level is Level.NUMA else self.sockets

    def cells(self, levels: frozenset[Level]) -> Partition:
        """Return the largest sets of CPUs that lie in one domain of each of these levels."""
        if levels not in self._cells:
            masks = [self.machine.online.mask]
            for level in levels:
                masks = [part for mask in masks for _, part in self[level].split(mask)]
            self._cells[levels] = Partition(sorted(map(CpuSet, masks), key=lambda cpus: cpus.first))
        return self._cells[levels]

    def cpus_near(self, node_ids: CpuSet) -> CpuSet:
        """Return the CPUs of these nodes. A node with none borrows those of its nearest neighbours."""
        return CpuSet.union(
            node.cpus or self._nearest(node) for node in self.machine.nodes if node.id in node_ids
        )

    def _lend_cpuless_memory(self) -> None:
        """Let each node without CPUs serve the nearest CPUs, where all memory is on such nodes."""
        if self.cpuless_nodes != self.memory_nodes:
            return
        for node in (node for node in self.machine.nodes if node.id in self.cpuless_nodes):
            far = [
                (node.distances.get(d.id, _REMOTE_DISTANCE), len(self.nodes_of[d.index])) for d in self.numa
            ]
            self.nodes_of[far.index(min(far))] += (node,)

    def _nearest(self, node: Node) -> CpuSet:
        far = {other: node.distances.get(other.id, _REMOTE_DISTANCE) for other in self.numa}
        nearest = min(far.values())
        return CpuSet.union(other.cpus for other, distance in far.items() if distance == nearest)

    def _distance(self, a: Domain, b: Domain) -> int:
        own = self.nodes_of[a.index]
        if own and b.id in own[0].distances:
            return own[0].distances[b.id]
        if a is b:
            return _LOCAL_DISTANCE
        return _SAME_SOCKET_DISTANCE if self.sockets.around(a.cpus) & b.cpus else _REMOTE_DISTANCE


def _complete(sets: Iterable[CpuSet], fillers: Iterable[CpuSet]) -> list[CpuSet]:
    """Return `sets` made disjoint, then what they leave of each filler."""
    parts, covered = [], EMPTY
    for cpus in (*sets, *fillers):
        if rest := cpus - covered:
            parts.append(rest)
            covered |= rest
    return parts


def _merged(sets: Iterable[CpuSet]) -> list[CpuSet]:
    merged: list[CpuSet] = []
    for cpus in sets:
        joined = CpuSet.union([cpus, *(other for other in merged if other & cpus)])
        merged = [other for other in merged if not other & cpus] + [joined]
    return merged
