"""A simulated pod's devices: those that kubelet hands out, and those of its ResourceClaims."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping

from nri_plugin.model.devices import NO_NODE, DeviceCounts, DeviceInventory, add, is_dra_driver
from nri_plugin.model.pod import Container, DeviceReport, Pod
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.whatif.device_manager import Allocation, Choices, DeviceManager


def choices_for(pod: PodManifest, manager: DeviceManager, inventory: DeviceInventory) -> Choices:
    """Return the devices that the pod may get. There is one choice if the node says that it has them."""
    held = inventory.holders.get(pod.uid, {})
    if from_kubelet := {name: counts for name, counts in held.items() if name in manager.stock}:
        choices = Choices((manager.recall(pod.spec, from_kubelet),))
    else:
        choices = manager.choices(pod.spec, inventory.free)
    if not (claimed := _of_claims(pod, inventory)).held:
        return choices
    return choices._replace(allocations=tuple(_joined(each, claimed) for each in choices.allocations))


def _of_claims(pod: PodManifest, inventory: DeviceInventory) -> Allocation:
    def count(devices: Collection[tuple[str, str]]) -> DeviceCounts:
        nodes = ((driver, inventory.claimable.get(driver, {}).get(name)) for driver, name in devices)
        return add(*({driver: {node: 1}} for driver, node in nodes if node is not None))

    if pod.claimed:
        everything = {each for devices in pod.claimed.values() for each in devices}
        return Allocation({name: count(devices) for name, devices in pod.claimed.items()}, count(everything))
    # We did not bind it, or have forgotten, so only the whole pod's are known.
    held = {name: each for name, each in inventory.holders.get(pod.uid, {}).items() if is_dra_driver(name)}
    users = [each for each in pod.spec.containers if each.claims] or pod.spec.containers
    return Allocation({each.name: held for each in users}, held)


def _joined(one: Allocation, other: Allocation) -> Allocation:
    names = one.containers.keys() | other.containers.keys()
    containers = {name: add(one.containers.get(name, {}), other.containers.get(name, {})) for name in names}
    return one._replace(containers=containers, held=add(one.held, other.held))


def breaks_set(before: DeviceInventory, after: DeviceInventory) -> bool:
    """Return whether a NUMA node whose accelerators were all free is left with only some."""
    left = after.scarce_by_node
    return any(0 < left[node][1] < has == free for node, (has, free) in before.scarce_by_node.items())


def report_of(allocation: Allocation, container: str) -> DeviceReport:
    """A container with no name stands for the whole pod."""
    devices = allocation.containers.get(container, {}) if container else allocation.held
    counts = sum(map(Counter, devices.values()), Counter[int]())
    del counts[NO_NODE]
    return DeviceReport(dict(sorted(counts.items())))


def probe(
    allocations: Mapping[str, Allocation],
    others: Callable[[Pod, Container], DeviceReport],
    pod: Pod,
    container: Container,
) -> DeviceReport:
    """Answer the engine from pods' allocations, by UID, and from another probe."""
    found = others(pod, container)
    if not (allocation := allocations.get(pod.uid)):
        return found
    counts = Counter(found.counts) + Counter(report_of(allocation, container.name).counts)
    return DeviceReport(counts, found.unlocated)
