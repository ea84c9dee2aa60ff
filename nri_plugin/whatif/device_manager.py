"""kubelet's choice of devices, for `plan`: its device and topology managers, in container scope."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import StrEnum
from itertools import combinations

from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.pod_spec import PodSpec
from nri_plugin.topology.machine import Machine

MAX_NODES = 16  # every set of them may be tried, as in kubelet, whose own default limit is 8

# By PCI vendor: the resource that its device plugin offers each GPU as, unless it is set up otherwise.
_GPU_RESOURCES = {"10de": "nvidia.com/gpu", "1002": "amd.com/gpu"}

Stock = Mapping[str, Counter[int]]  # resource -> NUMA node -> devices


class TopologyPolicy(StrEnum):
    """kubelet's topologyManagerPolicy."""

    NONE = "none"
    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"

    @classmethod
    def of(cls, kubelet: KubeletSettings) -> "TopologyPolicy":
        """Return kubelet's policy, or the one that we advise if that is not known."""
        return next((each for each in cls if each == kubelet.topology_policy), cls.BEST_EFFORT)


class NotAdmitted(Exception):
    """The pod would not reach the runtime. Its arguments are the reasons."""


def gpus_of(machine: Machine) -> Stock:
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


class DeviceManager:
    """A server's devices, and which are still free."""

    def __init__(self, stock: Stock, policy: TopologyPolicy) -> None:
        self._stock, self._policy = stock, policy
        self._free = dict(stock)
        self._nodes = sorted({node for counts in stock.values() for node in counts})

    def admit(self, pod: PodSpec) -> dict[str, Counter[int]]:
        """Return each container's devices by node, and the whole pod's under "". Raises NotAdmitted."""
        free = dict(self._free)
        reusable = {resource: Counter[int]() for resource in free}  # left by its init containers
        given = {}
        for container in pod.containers:
            asked = {resource: n for resource, n in container.device_counts.items() if resource in free}
            given[container.name] = Counter[int]()
            nodes = self._choose_nodes(asked, free, reusable) if asked else ()
            for resource, count in asked.items():
                reused = _deal(reusable[resource], count, nodes)
                fresh = _deal(free[resource], count - reused.total(), nodes)
                free[resource] = free[resource] - fresh
                reusable[resource] = (
                    reusable[resource] + fresh if container.finishes else reusable[resource] - reused
                )
                given[container.name] += reused + fresh
        given[""] = sum((self._free[resource] - free[resource] for resource in free), Counter[int]())
        self._free = free
        return given

    def _choose_nodes(self, asked: Mapping[str, int], free: Stock, reusable: Stock) -> tuple[int, ...]:
        """Choose the fewest nodes that have all that is asked, and of those the lowest."""
        at_hand = {resource: free[resource] + reusable[resource] for resource in asked}
        for resource, count in asked.items():
            if count > (left := at_hand[resource].total()):
                total = self._stock[resource].total()
                raise NotAdmitted(
                    f"it asks for {count} {resource}, and {left} of the machine's {total} are free"
                )
        if self._policy is TopologyPolicy.NONE:
            return tuple(self._nodes)

        def suffice(nodes: tuple[int, ...]) -> bool:
            return all(
                reusable[resource].keys() <= set(nodes) and sum(at_hand[resource][n] for n in nodes) >= count
                for resource, count in asked.items()
            )

        for size in self._sizes_admitted(asked):
            if found := list(filter(suffice, combinations(self._nodes, size))):
                return min(found, key=lambda nodes: nodes[::-1])
        devices = " and ".join(f"{count} {resource}" for resource, count in asked.items())
        raise NotAdmitted(
            f"kubelet would reject it with TopologyAffinityError, as its policy {self._policy} finds no "
            f"place for {devices}; best-effort would admit it"
        )

    def _sizes_admitted(self, asked: Mapping[str, int]) -> range:
        """The strict policies want every resource on the same nodes, and on no more than it ever needs."""
        if self._policy is TopologyPolicy.BEST_EFFORT:
            return range(1, len(self._nodes) + 1)
        least = {_fewest_nodes(self._stock[resource], count) for resource, count in asked.items()}
        most = 1 if self._policy is TopologyPolicy.SINGLE_NUMA_NODE else min(least)
        return range(max(least), most + 1)


def _fewest_nodes(devices: Counter[int], count: int) -> int:
    largest = sorted(devices.values(), reverse=True)
    return next(size for size in range(1, len(largest) + 1) if sum(largest[:size]) >= count)


def _deal(devices: Counter[int], count: int, nodes: tuple[int, ...]) -> Counter[int]:
    """Take up to `count` from these nodes. kubelet takes any of them, and here the shares are even."""
    dealt = Counter[int]()
    for position, node in enumerate(sorted(nodes, key=lambda node: (devices[node], node))):
        dealt[node] = min(devices[node], -(-(count - dealt.total()) // (len(nodes) - position)))
    return +dealt
