"""kubelet's topology manager: the NUMA nodes from which it takes a container's devices, or a whole pod's.

Each resource offers every set of nodes that has enough of it free, and prefers those that are as small as on
the empty machine. The lowest set that all prefer wins. Failing that, the strict policies reject the pod, and
`best-effort` takes an intersection of offers, which need not hold enough of anything.
"""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

MAX_NODES = 16  # that have devices of one resource. Every set of them may be tried.
_MAX_INTERSECTED = 8  # kubelet's own limit on a machine's nodes, by default

Nodes = frozenset[int]
ANYWHERE = Nodes()  # the hint under which any device will do


class TopologyPolicy(StrEnum):
    """kubelet's topologyManagerPolicy."""

    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"

    @property
    def is_strict(self) -> bool:
        return self in (TopologyPolicy.RESTRICTED, TopologyPolicy.SINGLE_NUMA_NODE)

    @classmethod
    def named(cls, name: str, otherwise: "TopologyPolicy") -> "TopologyPolicy":
        return next((each for each in cls if each == name), otherwise)


class Demand(NamedTuple):
    """What is asked of one resource whose devices have NUMA nodes."""

    devices: int
    fewest: int  # nodes that would hold them on the empty machine
    at_hand: tuple[tuple[int, int], ...]  # by node, the devices that are free or that can be used again
    bound_to: Nodes  # those of the devices that the pod's init containers leave

    @property
    def nodes(self) -> Nodes:
        return Nodes(node for node, _ in self.at_hand)

    def is_met_by(self, nodes: Nodes) -> bool:
        there = sum([count for node, count in self.at_hand if node in nodes])
        return there >= self.devices and self.bound_to <= nodes


@lru_cache(maxsize=4096)
def hints(
    demands: tuple[Demand, ...], policy: TopologyPolicy, machine: Nodes, most: int
) -> tuple[Nodes, ...]:
    """Return up to `most` sets of nodes that would do, kubelet's choice first. Empty if it rejects."""
    if policy is TopologyPolicy.NONE or not demands:
        return (ANYWHERE,)
    size, found = demands[0].fewest, set[Nodes]()
    too_wide = size > 1 and policy is TopologyPolicy.SINGLE_NUMA_NODE
    if not too_wide and all(each.fewest == size for each in demands):
        found = {nodes for nodes in _offers(demands[0], size) if all(e.is_met_by(nodes) for e in demands)}
    if not (found or policy.is_strict):
        found = _compromises([each for each in demands if each.is_met_by(each.nodes)], machine)
    return tuple(sorted(found, key=_mask)[:most])


def _compromises(demands: Sequence[Demand], machine: Nodes) -> set[Nodes]:
    """Return intersections of one offer of each, filled up to the size that the widest demand has to have."""
    if len(demands) == 1:
        return set(next(filter(None, _offers_by_size(demands[0]))))
    if not demands or any(len(each.nodes) > _MAX_INTERSECTED for each in demands):
        return {ANYWHERE}
    common, size = {machine}, 0
    for demand in demands:
        offers = [each for same_size in _offers_by_size(demand) for each in same_size]
        least = [each for each in offers if not any(demand.is_met_by(each - {node}) for node in each)]
        common, size = {one & other for one in common for other in least}, max(size, len(offers[0]))
    return {each.union(sorted(machine - each)[: size - len(each)]) for each in common if len(each) <= size}


def _offers_by_size(demand: Demand) -> Iterator[list[Nodes]]:
    return (_offers(demand, size) for size in range(1, len(demand.nodes) + 1))


def _offers(demand: Demand, size: int) -> list[Nodes]:
    """A node with none of its devices is left out: no smallest offer has one."""
    return list(filter(demand.is_met_by, map(Nodes, combinations(demand.nodes, size))))


def _mask(nodes: Nodes) -> int:
    return sum(1 << node for node in nodes)
