"""Memory and huge pages promised on each NUMA node, and the fewest nodes that can serve a request."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import NamedTuple

from nri_plugin.model.pod import Resources
from nri_plugin.policy.ledger.memory_flow import Promises, room_after
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Node

ORDINARY = 0  # stands for a page size
UNKNOWN_BYTES = 1 << 60
_SCARCITY_STEP = 256 << 20

# NUMA domains by index, in order
Nodes = tuple[int, ...]


class FreeMemory(NamedTuple):
    """What the kernel says is free now, by node id. A node that is left out was not looked at."""

    pages: Mapping[int, Mapping[int, int]] = {}  # huge pages, by their size
    available: Mapping[int, int] = {}  # bytes that are free or can be reclaimed


UNSEEN = FreeMemory()


def capacity(node: Node, page_size: int) -> int:
    if page_size != ORDINARY:
        return node.hugepages.get(page_size, 0) * page_size
    if node.memory_bytes is None:
        return UNKNOWN_BYTES
    return max(0, node.memory_bytes - sum(size * pages for size, pages in node.hugepages.items()))


class MemoryBook:
    """What is promised on each node. That depends on who runs and not on their order, so it is rebuilt."""

    def __init__(self, domains: Domains, headroom: float) -> None:
        self._domains = domains
        sizes = {
            size
            for own in domains.nodes_of
            for node in own
            for size, pages in node.hugepages.items()
            if pages
        }
        self.allocatable = {
            size: [sum(capacity(node, size) for node in own) for own in domains.nodes_of]
            for size in (ORDINARY, *sorted(sizes))
        }
        self.allocatable[ORDINARY] = [int(each * (1 - headroom)) for each in self.allocatable[ORDINARY]]
        self._promised: dict[int, Promises] = {size: {} for size in self.allocatable}
        self._rooms: dict[int, list[int]] = {}  # by page size, until the next charge
        self._only_nodes = frozenset[int]()  # as in MemoryNeed; worked out with the ordinary room
        self._beyond_requests: Counter[Nodes] = Counter()  # limits that nobody counted, by the nodes allowed
        self._nodes_of_mems: dict[int, Nodes] = {}

    def copy(self) -> "MemoryBook":
        twin = copy(self)
        twin._promised = {size: dict(promises) for size, promises in self._promised.items()}
        twin._rooms, twin._beyond_requests = dict(self._rooms), copy(self._beyond_requests)
        return twin

    def wants(self, resources: Resources) -> dict[int, int]:
        """Return bytes by page size. Even without a limit, a container needs some memory."""
        wants = {ORDINARY: max(resources.memory, 1)}
        for size, limit in resources.hugepages.items():
            if limit and size in self.allocatable:
                wants[size] = limit
        return wants

    def charge(self, resources: Resources, cpus: CpuSet, mems: CpuSet, sign: int) -> None:
        """Promise it what the scheduler counted. Pages are first touched beside the CPUs, so there first."""
        local, allowed = self._domains.numa.indexes(cpus.mask), self._allowed(mems.mask)
        wants, counted = self.wants(resources), resources.counted_memory
        if resources.memory > counted:
            self._beyond_requests[allowed] += sign * (resources.memory - counted)
        wants[ORDINARY] = counted or 1
        for size, wanted in wants.items():
            self._rooms.pop(size, None)
            promised = self._promised[size]
            for node in local:
                key = node, allowed
                if total := promised.pop(key, 0) + sign * (wanted // len(local)):
                    promised[key] = total

    def room(self, page_size: int) -> list[int]:
        """Return bytes left on each node, once every promise is on a node that its container may use."""
        if page_size not in self._rooms:
            promised, capacities = self._promised[page_size], self.allocatable[page_size]
            self._rooms[page_size] = room_after(promised, capacities, self._domains.distances)
            if page_size == ORDINARY:
                self._only_nodes = frozenset([allowed[0] for _, allowed in promised if len(allowed) == 1])
        return list(self._rooms[page_size])

    def _allowed(self, mems: int) -> Nodes:
        if mems not in self._nodes_of_mems:
            mems_of = self._domains.mems_of
            self._nodes_of_mems[mems] = tuple(n for n, own in enumerate(mems_of) if own.mask & mems)
        return self._nodes_of_mems[mems]

    def _room_on_return(self, page_size: int, home: Nodes, wanted: int) -> list[int]:
        """Return each node's room for a returning container, which others' spilt memory does not shut out."""
        room = self.room(page_size)
        if sum([room[node] for node in home]) >= wanted:
            return room
        capacities, distances = self.allocatable[page_size], self._domains.distances
        vacated = room_after(self._promised[page_size], capacities, distances, home, wanted)
        return vacated if sum([vacated[node] for node in home]) >= wanted else room

    def overcommits(self, resources: Resources, cpus: CpuSet) -> bool:
        """Return whether the limits that are bound to the nodes of `cpus`, with this one, exceed their
        memory.
        """
        nodes, room = {node.index for node in self._domains.numa.touching(cpus)}, self.room(ORDINARY)
        beyond = sum([size for allowed, size in self._beyond_requests.items() if nodes.issuperset(allowed)])
        return beyond + resources.memory > sum([room[node] for node in nodes])

    def need(self, resources: Resources, free_memory: FreeMemory, home: Nodes = ()) -> "MemoryNeed":
        """Return a container's need against today's room. `home` has the nodes that it ran on, if any."""
        wants, rooms = self.wants(resources), []
        for size, wanted in wants.items():
            rooms.append(room := self._room_on_return(size, home, wanted) if home else self.room(size))
            # Containers that we do not place use huge pages too, and only the kernel knows where.
            for index, own in enumerate(self._domains.nodes_of) if size != ORDINARY else ():
                known = [
                    free_memory.pages[node.id][size]
                    for node in own
                    if size in free_memory.pages.get(node.id, ())
                ]
                if known:
                    room[index] = min(room[index], sum(known) * size)
        available = self._by_index(free_memory.available)
        return MemoryNeed(wants, rooms, self._domains.distances, self._only_nodes, available)

    def _by_index(self, by_id: Mapping[int, int]) -> list[int]:
        nodes_of = self._domains.nodes_of if by_id else ()
        return [sum([by_id.get(node.id, UNKNOWN_BYTES) for node in own]) for own in nodes_of]

    def nearest(self, nodes: Nodes) -> Nodes:
        """Return `nodes`, and if none of them has memory, the nearest that has."""
        return self.need_when_empty(Resources()).nodes_for(nodes)

    def mems(self, cpus: CpuSet, need: "MemoryNeed") -> CpuSet:
        """Return the memory nodes for a container on `cpus`: all of them if it fits nowhere."""
        domains = self._domains
        nodes = domains.numa.indexes(cpus.mask)
        if not need.fits(nodes) and not need.fits(nodes := need.nodes_for(nodes)):
            return domains.memory_nodes
        mems = domains.cpuless_nodes.mask
        for node in nodes:
            mems |= domains.mems_of[node].mask
        return CpuSet(mems)

    def need_when_empty(self, resources: Resources) -> "MemoryNeed":
        wants = self.wants(resources)
        return MemoryNeed(wants, [self.allocatable[size] for size in wants], self._domains.distances)


@dataclass
class MemoryNeed:
    """One request's bytes of each page size, against each node's room for them."""

    wants: Mapping[int, int]
    rooms: Sequence[Sequence[int]]
    distances: Sequence[Sequence[int]]
    only_nodes: frozenset[int] = frozenset()  # those to which some other container is wholly bound
    available: Sequence[int] = ()  # ordinary bytes that each node really has, if that was looked at
    _known: dict[Nodes, Nodes] = field(default_factory=dict, init=False)

    def missing(self, nodes: Iterable[int]) -> list[int]:
        nodes = list(nodes)
        return [
            wanted - sum([room[node] for node in nodes])
            for wanted, room in zip(self.wants.values(), self.rooms, strict=True)
        ]

    def fits(self, nodes: Iterable[int]) -> bool:
        if len(self.rooms) == 1:  # no huge pages, as is usual
            return sum(map(self.rooms[0].__getitem__, nodes)) >= self.wants[ORDINARY]
        return max(self.missing(nodes)) <= 0

    def only(self, nodes: Iterable[int]) -> "MemoryNeed":
        allowed = set(nodes)
        rooms = [[left if node in allowed else 0 for node, left in enumerate(room)] for room in self.rooms]
        return MemoryNeed(self.wants, rooms, self.distances, self.only_nodes, self.available)

    def scarcity(self, nodes: Iterable[int]) -> int:
        """Return a figure that is lower the more memory these nodes really have, in coarse steps."""
        return -(sum([self.available[node] for node in nodes]) // _SCARCITY_STEP) if self.available else 0

    def nodes_for(self, local: Nodes) -> Nodes:
        """Return `local`, and as few others as it takes, the nearest of those that will do."""
        if local not in self._known:
            self._known[local] = local if self.fits(local) else tuple(sorted(self._spill(local)))
        return self._known[local]

    def _spill(self, local: Nodes) -> list[int]:
        """Return `local` and enough other nodes. It can fill the nearest, so others' only nodes come last."""
        nodes = self._widen(local)
        if len(nodes) > len(local) + 1 and self.only_nodes.intersection(nodes).difference(local):
            sparing = self.only(set(range(len(self.distances))) - (self.only_nodes - set(local)))
            if sparing.fits_anywhere:
                return sparing._widen(local)
        return nodes

    @property
    def fits_anywhere(self) -> bool:
        if len(self.rooms) == 1:
            return sum(self.rooms[0]) >= self.wants[ORDINARY]
        return all(sum(room) >= wanted for wanted, room in zip(self.wants.values(), self.rooms, strict=True))

    def _widen(self, local: Nodes) -> list[int]:
        far = {
            n: sum([self.distances[own][n] for own in local])
            for n in range(len(self.distances))
            if n not in local
        }
        missing = self.missing(local)

        def covered(node: int) -> float:
            return sum(
                [
                    min(room[node] / short, 1)
                    for room, short in zip(self.rooms, missing, strict=True)
                    if short > 0
                ]
            )

        def taking(node: int, sign: int = 1) -> list[int]:
            return [short - sign * room[node] for room, short in zip(self.rooms, missing, strict=True)]

        added = []
        for node in sorted(far, key=lambda node: (-covered(node), far[node])):
            if covered(node):
                added.append(node)
                missing = taking(node)

        # The roomiest nodes give the count; nearer ones then take their places wherever they suffice.
        spare = sorted(far.keys() - added, key=lambda node: (far[node], node))
        for node in sorted(added, key=far.__getitem__, reverse=True):
            missing = taking(node, -1)
            nearer = (other for other in spare if far[other] < far[node] and max(taking(other)) <= 0)
            added.remove(node)
            if max(missing) > 0:
                added.append(chosen := next(nearer, node))
                spare = [other for other in spare if other != chosen]
                missing = taking(chosen)
        return [*local, *added]
