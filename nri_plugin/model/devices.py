"""A node's GPUs, NICs and other devices: how many each NUMA node has, and which pods have them."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

NO_NODE = -1  # stands for the NUMA node of a device that is listed with none, or with several

# Resource -> NUMA node -> devices, with no zero. A DRA driver's devices are under its name.
DeviceCounts = Mapping[str, Mapping[int, int]]

# Resources and DRA drivers that stand for no hardware, so that having no NUMA node is no fault in them.
SOFTWARE = re.compile(
    r"compute-domain\.nvidia\.com"
    r"|(devices\.kubevirt\.io|[^/]*\.network\.kubevirt\.io|smarter-devices|squat\.ai|devic\.es|sgx\.[^/]*)/.*"
    r"|.*[/._-](fuse|kvm|tun|tap|vhost|vsock|tpm|tpmrm|sev|tdx)([._-].*|[0-9]*)"
)
ACCELERATOR = re.compile(
    r"(?<![a-z])([vp]?gpu|[intx]pu|dcu|mlu|mig|gaudi|neuron(core|device)?|ascend|fpga"
    r"|accel(erator)?)s?(?![a-z])",
    re.IGNORECASE,
)
_FEW = 4  # on each NUMA node: a device of unknown kind is then likely a whole card, and not a slot of one


@dataclass(frozen=True)
class DeviceInventory:
    """The healthy devices of a node. It never changes, so copies of an engine share it."""

    stock: DeviceCounts = field(default_factory=dict)
    free: DeviceCounts = field(default_factory=dict)
    # By pod UID, what is missing from `free` on its account. A holder whose UID is not known is left out.
    # One whose devices of a resource are all unhealthy has that resource with no count.
    holders: Mapping[str, DeviceCounts] = field(default_factory=dict)
    unlocated: tuple[str, ...] = ()  # resources whose devices on NO_NODE have a node that cannot be found
    # DRA driver -> POOL/NAME -> NUMA node, by which the scheduler judges a claim's allocation
    claimable: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    @cached_property
    def scarce(self) -> frozenset[str]:
        """The resources that deserve room beside them: the accelerators, or else any that are few."""
        most = {
            name: max((count for node, count in counts.items() if node != NO_NODE), default=0)
            for name, counts in self.stock.items()
        }
        located = [name for name in most if most[name] > 0 and not SOFTWARE.fullmatch(name)]
        accelerators = frozenset(filter(ACCELERATOR.search, located))
        return accelerators or frozenset(name for name in located if most[name] <= _FEW)

    @cached_property
    def scarce_by_node(self) -> Mapping[int, tuple[int, int]]:
        """For each NUMA node with scarce devices: how many it has, and how many of them are free."""
        stock, free = Counter[int](), Counter[int]()
        for name in self.scarce:
            stock.update(self.stock[name])
            free.update(self.free.get(name, {}))
        return {
            node: (has, min(has, max(0, free[node]))) for node, has in (+stock).items() if node != NO_NODE
        }

    def given_to(self, uid: str, devices: DeviceCounts) -> "DeviceInventory":
        """Return the inventory once a pod has these devices, in place of any that it had."""
        rest = self.without((uid,))
        if not devices:
            return rest
        return replace(self, free=subtract(rest.free, devices), holders={**rest.holders, uid: devices})

    def without(self, uids: Collection[str]) -> "DeviceInventory":
        """Return the inventory once these pods have given their devices back."""
        if not (leaving := [held for uid, held in self.holders.items() if uid in uids]):
            return self
        staying = {uid: held for uid, held in self.holders.items() if uid not in uids}
        return replace(self, free=add(self.free, *leaving), holders=staying)


NO_INVENTORY = DeviceInventory()


def is_dra_driver(name: str) -> bool:
    """Tell a driver's name from an extended resource's, as keys of DeviceCounts."""
    return "/" not in name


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
