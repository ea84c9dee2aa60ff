"""A node's GPUs, NICs and other devices: how many each NUMA node has, and which pods have them."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

NO_NODE = -1  # stands for the NUMA node of a device that is listed with none, or with several

# Resource -> NUMA node -> devices, with no zero. A DRA driver's devices are under its name, which has no "/".
DeviceCounts = Mapping[str, Mapping[int, int]]


@dataclass(frozen=True)
class DeviceInventory:
    """The healthy devices of a node. It never changes, so copies of an engine share it."""

    stock: DeviceCounts = field(default_factory=dict)
    free: DeviceCounts = field(default_factory=dict)
    # By pod UID, what is missing from `free` on its account. A holder whose UID is not known is left out.
    holders: Mapping[str, DeviceCounts] = field(default_factory=dict)

    def given_to(self, uid: str, devices: DeviceCounts) -> "DeviceInventory":
        """Return the inventory once a pod has these devices, in place of any that it had."""
        rest = self.without((uid,))
        if not devices:
            return rest
        return DeviceInventory(self.stock, subtract(rest.free, devices), {**rest.holders, uid: devices})

    def without(self, uids: Collection[str]) -> "DeviceInventory":
        """Return the inventory once these pods have given their devices back."""
        if not (leaving := [held for uid, held in self.holders.items() if uid in uids]):
            return self
        staying = {uid: held for uid, held in self.holders.items() if uid not in uids}
        return DeviceInventory(self.stock, add(self.free, *leaving), staying)


NO_INVENTORY = DeviceInventory()


def add(*parts: DeviceCounts) -> dict[str, dict[int, int]]:
    total: dict[str, Counter[int]] = {}
    for part in parts:
        for resource, counts in part.items():
            total.setdefault(resource, Counter()).update(counts)
    return tidied(total)


def subtract(whole: DeviceCounts, part: DeviceCounts) -> dict[str, dict[int, int]]:
    return tidied({name: Counter(counts) - Counter(part.get(name, {})) for name, counts in whole.items()})


def tidied(devices: DeviceCounts) -> dict[str, dict[int, int]]:
    """Return the counts in order, and with no zero, so that equal ones are published alike."""
    positive = {name: dict(sorted((+Counter(devices[name])).items())) for name in sorted(devices)}
    return {name: counts for name, counts in positive.items() if counts}
