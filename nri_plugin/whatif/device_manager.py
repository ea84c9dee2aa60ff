"""kubelet's device manager: which devices a pod gets, by NUMA node.

A container gets those that its pod's init containers leave, then those on the nodes that the topology manager
names, then others. Within each group the pick is the device plugin's, or arbitrary, so there may be several.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product
from types import MappingProxyType
from typing import NamedTuple

from nri_plugin.model.devices import NO_NODE, DeviceCounts, add, is_dra_driver, subtract
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.pod import QoS
from nri_plugin.model.pod_spec import ContainerSpec, PodSpec, peak_use
from nri_plugin.policy.search.covers import fewest
from nri_plugin.topology.machine import Machine
from nri_plugin.whatif.topology_manager import MAX_NODES, Demand, Nodes, TopologyPolicy, hints

MAX_CHOICES = 16

# By PCI vendor: the resource that its device plugin offers each GPU as, unless it is set up otherwise.
_GPU_RESOURCES = {"10de": "nvidia.com/gpu", "1002": "amd.com/gpu"}


class Allocation(NamedTuple):
    """One way in which kubelet may serve a pod, or reject it."""

    containers: Mapping[str, DeviceCounts] = MappingProxyType({})  # by name, of those that have devices
    held: DeviceCounts = MappingProxyType({})  # until the pod ends, even those of its init containers
    scattered: bool = False  # some container's are on more nodes than they would need on the empty machine
    rejection: str = ""


class Choices(NamedTuple):
    """What kubelet may do with a pod."""

    allocations: tuple[Allocation, ...]  # the first is the one to assume
    complete: bool = True  # or else there are more than MAX_CHOICES


class _Step(NamedTuple):
    """An allocation after some of the pod's containers."""

    allocation: Allocation
    reusable: DeviceCounts
    pod_hint: Nodes | None  # in pod scope


@dataclass(frozen=True, slots=True)
class DeviceManager:
    """One kubelet's way with its devices. Extended resources that are not in `stock` are not its concern."""

    stock: DeviceCounts
    nodes: Nodes  # all of the machine's
    policy: TopologyPolicy
    pod_scope: bool = False
    static_memory: bool = False  # its memory manager has a say in a Guaranteed pod's nodes

    @classmethod
    def of(cls, stock: DeviceCounts, machine: Machine, kubelet: KubeletSettings) -> "DeviceManager":
        """A policy that cannot be seen counts as `none`, under which any choice is possible."""
        nodes = Nodes(node.id for node in machine.nodes)
        located = {name: Nodes(_located(counts)) for name, counts in stock.items() if not is_dra_driver(name)}
        return cls(
            {name: stock[name] for name, own in located.items() if own <= nodes and len(own) <= MAX_NODES},
            nodes,
            TopologyPolicy.named(kubelet.topology_policy, TopologyPolicy.NONE),
            kubelet.topology_scope == "pod",
            kubelet.static_memory_policy,
        )

    def serves(self, pod: PodSpec) -> bool:
        return any(name in self.stock for each in pod.containers for name in each.devices)

    def asked_by(self, pod: PodSpec) -> dict[str, int]:
        """Return how many devices of each resource the pod will hold."""
        return peak_use((self._asked(each), each.finishes) for each in pod.containers)

    def choices(self, pod: PodSpec, free: DeviceCounts) -> Choices:
        asked = self.asked_by(pod)
        for name, count in asked.items():
            if count > (left := sum(free.get(name, {}).values())):
                total = sum(self.stock[name].values())
                text = f"it asks for {count} {name}, and {left} of the machine's {total} are free"
                return Choices((Allocation(rejection=text),))
        most = MAX_CHOICES + 1 if self.static_memory and pod.qos is QoS.GUARANTEED else 1
        steps, complete = [_Step(Allocation(), {}, None)], True
        if self.pod_scope:
            if not (found := self._hints(asked, free, {}, most)):
                return Choices((self._rejected(asked),))
            steps = [_Step(Allocation(), {}, hint) for hint in found]
        for container in filter(self._asked, pod.containers):
            following = (each for step in steps for each in self._serve(container, step, free, most))
            steps = list(islice(following, MAX_CHOICES + 1))
            steps, complete = steps[:MAX_CHOICES], complete and len(steps) <= MAX_CHOICES
        admitted_first = sorted((step.allocation for step in steps), key=lambda each: bool(each.rejection))
        return Choices(tuple(admitted_first), complete)

    def recall(self, pod: PodSpec, held: DeviceCounts) -> Allocation:
        """Work out which container has which of the devices that kubelet has given a pod."""
        found = self.choices(pod, held).allocations[0]
        if found.rejection:  # as when one has become unhealthy
            found = Allocation({each.name: held for each in pod.containers if self._asked(each)})
        return found._replace(held=held)

    def _asked(self, container: ContainerSpec) -> dict[str, int]:
        return {name: count for name, count in container.device_counts.items() if name in self.stock}

    def _serve(self, container: ContainerSpec, step: _Step, free: DeviceCounts, most: int) -> Iterator[_Step]:
        before, reusable, pod_hint = step
        if before.rejection:
            yield step
            return
        asked, free = self._asked(container), subtract(free, before.held)
        found = self._hints(asked, free, reusable, most) if pod_hint is None else (pod_hint,)
        if not found:
            yield step._replace(allocation=self._rejected(asked))
        for hint in found:
            picks = (
                islice(_picks(count, reusable.get(name, {}), free.get(name, {}), hint), MAX_CHOICES + 1)
                for name, count in asked.items()
            )
            for picked in product(*picks):
                reused = {name: each[0] for name, each in zip(asked, picked, strict=True)}
                fresh = {name: each[1] for name, each in zip(asked, picked, strict=True)}
                given = add(reused, fresh)
                allocation = Allocation(
                    {**before.containers, container.name: given},
                    add(before.held, fresh),
                    before.scattered or self._is_scattered(given),
                )
                left = add(reusable, fresh) if container.finishes else subtract(reusable, reused)
                yield _Step(allocation, left, pod_hint)

    def _hints(
        self, asked: Mapping[str, int], free: DeviceCounts, reusable: DeviceCounts, most: int
    ) -> tuple[Nodes, ...]:
        at_hand = add(free, reusable)
        demands = (
            Demand(
                count,
                self._fewest_nodes(name, count),
                tuple(_located(at_hand.get(name, {})).items()),
                Nodes(_located(reusable.get(name, {}))),
            )
            for name, count in asked.items()
            if _located(self.stock[name])
        )
        return hints(tuple(demands), self.policy, self.nodes, most)

    def _fewest_nodes(self, resource: str, count: int) -> int:
        """Return how many nodes it takes to have so many devices. All, if they have too few."""
        sizes = sorted(_located(self.stock[resource]).values(), reverse=True)
        return min(fewest(sizes, count), len(sizes))

    def _is_scattered(self, given: DeviceCounts) -> bool:
        nodes = {node for counts in given.values() for node in _located(counts)}
        return len(nodes) > max(self._fewest_nodes(name, sum(each.values())) for name, each in given.items())

    def _rejected(self, asked: Mapping[str, int]) -> Allocation:
        devices = " and ".join(f"{count} {name}" for name, count in asked.items())
        return Allocation(
            rejection=f"kubelet would reject it with TopologyAffinityError, as its policy {self.policy} "
            f"finds no place for {devices}; best-effort would admit it"
        )


def gpus_of(machine: Machine) -> DeviceCounts:
    """Count the machine's GPUs. A vendor's are left out if any has no node, as the count would be wrong."""
    found: defaultdict[str, list[int | None]] = defaultdict(list)
    for device in machine.pci:
        resource = _GPU_RESOURCES.get(device.id.partition(":")[0])
        if resource and device.kind in ("gpu", "accelerator") and device.driver != "vfio-pci":
            found[resource].append(device.node)
    return {
        resource: Counter(node for node in nodes if node is not None)
        for resource, nodes in found.items()
        if None not in nodes and len(set(nodes)) <= MAX_NODES
    }


def _located(devices: Mapping[int, int]) -> dict[int, int]:
    return {node: count for node, count in devices.items() if node != NO_NODE}


def _picks(
    count: int, reusable: Mapping[int, int], free: Mapping[int, int], hint: Nodes
) -> Iterator[tuple[Mapping[int, int], Mapping[int, int]]]:
    """Yield each way to take so many devices of one resource, as those used again and the fresh ones."""
    if count <= sum(reusable.values()):
        yield from ((each, {}) for each in _deals(reusable, count))
        return
    count -= sum(reusable.values())
    aligned = {node: n for node, n in free.items() if node in hint}
    if count <= sum(aligned.values()):
        yield from ((reusable, each) for each in _deals(aligned, count))
    else:
        others = {node: n for node, n in free.items() if node not in hint}
        yield from ((reusable, aligned | each) for each in _deals(others, count - sum(aligned.values())))


def _deals(devices: Mapping[int, int], count: int) -> Iterator[dict[int, int]]:
    """Yield each way to take so many: in even shares, then all that each node can give, then the rest."""
    nodes = sorted(devices, key=lambda node: (devices[node], node))
    even: dict[int, int] = {}
    for position, node in enumerate(nodes):
        even[node] = min(devices[node], -(-(count - sum(even.values())) // (len(nodes) - position)))
    yield even
    seen = [even]
    for first in range(len(nodes)):
        if (corner := next(_splits(devices, nodes[first:] + nodes[:first], count))) not in seen:
            seen.append(corner)
            yield corner
    yield from (each for each in _splits(devices, nodes, count) if each not in seen)


def _splits(devices: Mapping[int, int], nodes: list[int], count: int) -> Iterator[dict[int, int]]:
    if not nodes:
        yield {}
        return
    first, *rest = nodes
    least = max(0, count - sum(devices[node] for node in rest))
    for share in range(min(count, devices[first]), least - 1, -1):
        yield from ({first: share} | each for each in _splits(devices, rest, count - share))
