"""Counts a node's devices, and those in use, from what each source has said."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nri_plugin.kubelet.podresources import Allocations, Checkpoint, ClaimedDevice, PluginDevice, PodName
from nri_plugin.model.devices import NO_NODE, SOFTWARE, DeviceCounts, DeviceInventory, is_dra_driver, tidied

MAX_RESOURCES = 64  # the rest are left out, so that the node's published state stays small
MAX_CLAIMABLE = 2048  # DRA devices that it names one by one, likewise
_UNKNOWN_POD = ""

DeviceId = tuple[str, str]  # a resource and an id, or a DRA driver and POOL/NAME


@dataclass(frozen=True)
class Census:
    """What is known of a node's devices at one time."""

    stock: Mapping[DeviceId, int]  # each healthy device's node
    listing: Sequence[tuple[PodName, Allocations]] = ()
    checkpoint: Checkpoint = field(default_factory=dict)
    pods: Mapping[str, PodName] = field(default_factory=dict)  # by UID, those that have not ended
    claimed: Mapping[str, Sequence[ClaimedDevice]] = field(
        default_factory=dict
    )  # by UID, from the API server

    def inventory(self) -> DeviceInventory:
        stock, users = self._count(self.stock), defaultdict[DeviceId, set[str]](set)
        for device, uid in self._uses():
            if device[0] in stock:
                users[device].add(uid)
        held: defaultdict[str, list[DeviceId]] = defaultdict(list)
        for device, uids in users.items():
            # A claim may be shared, and then no one pod's end frees its devices.
            if len(known := uids - {_UNKNOWN_POD}) == 1:
                held[known.pop()].append(device)
        holders = {uid: self._held(devices) for uid, devices in held.items()}
        free = self._count(self.stock.keys() - users.keys())
        return DeviceInventory(stock, free, holders, claimable=self._claimable())

    def _held(self, devices: Sequence[DeviceId]) -> DeviceCounts:
        """A resource is named even if they have all become unhealthy, to show that the pod needs no more."""
        counts = self._count(self.stock.keys() & devices)
        return {name: counts.get(name, {}) for name in sorted({name for name, _ in devices})}

    def _claimable(self) -> dict[str, dict[str, int]]:
        nodes: dict[str, dict[str, int]] = {}
        for driver, name in sorted(each for each in self.stock if is_dra_driver(each[0]))[:MAX_CLAIMABLE]:
            nodes.setdefault(driver, {})[name] = self.stock[driver, name]
        return nodes

    def _count(self, devices: Iterable[DeviceId]) -> DeviceCounts:
        counts: defaultdict[str, Counter[int]] = defaultdict(Counter)
        for device in devices:
            counts[device[0]][self.stock[device]] += 1
        return tidied(counts)

    def _uses(self) -> Iterator[tuple[DeviceId, str]]:
        """Yield the devices in use, each with its pod's UID. kubelet's list has names and no UIDs."""
        recorded = {
            uid: [(each.resource, each.id) for devices in containers.values() for each in devices]
            for uid, containers in self.checkpoint.items()
        }
        owners = {device: uid for uid, devices in recorded.items() for device in devices}
        namesakes = Counter([*self.pods.values(), *(name for name, _ in self.listing)])
        uids = {name: uid for uid, name in self.pods.items() if namesakes[name] == 2}
        active = set()
        for name, containers in self.listing:
            uid = uids.get(name, _UNKNOWN_POD)
            if containers.keys().isdisjoint(
                self.checkpoint.get(uid, ())
            ):  # else the list shows if it has ended
                active.add(uid)
            for allocation in containers.values():
                for device in ((each.resource, each.id) for each in allocation.devices):
                    active.add(owners.get(device, uid))
                    yield device, owners.get(device, uid)
                yield from ((each.id, uid) for claim in allocation.claims.values() for each in claim)
        # Only the checkpoint has init containers' devices, which their pod keeps. It also has ended pods'.
        yield from ((device, uid) for uid in active for device in recorded.get(uid, ()))
        yield from ((each.id, uid) for uid, devices in self.claimed.items() for each in devices)


def stock_of(offered: Iterable[PluginDevice], in_slices: Mapping[ClaimedDevice, int]) -> dict[DeviceId, int]:
    """Return each device's node, leaving out the slots of software such as /dev/fuse."""
    nodes = {(name, id_): near.first if len(near) == 1 else NO_NODE for name, id_, near in offered}
    nodes |= {device.id: node for device, node in in_slices.items()}
    located = {name for (name, _), node in nodes.items() if node != NO_NODE}
    unlocated = {name for name in {name for name, _ in nodes} - located if not SOFTWARE.fullmatch(name)}
    kept = {*[*sorted(located), *sorted(unlocated)][:MAX_RESOURCES]}
    return {device: node for device, node in nodes.items() if device[0] in kept}
