"""Works out which devices a container has, and where they are, from what each source has said of its pod."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from nri_plugin.devices.dra_claims import Answer
from nri_plugin.devices.sysfs import count_by_node
from nri_plugin.kubelet.podresources import Allocations, ClaimedDevice, PluginDevice
from nri_plugin.model.devices import ACCELERATOR, SOFTWARE
from nri_plugin.model.pod import DeviceNode, DeviceReport
from nri_plugin.model.pod_spec import ContainerSpec, PodManifest, requests_of
from nri_plugin.topology.pci import is_address

WHOLE_POD = ""  # as a container's name

_NAMES_NONE, _WITHHELD = "its device plugin names none", "its device plugin withholds it"
_MOST_NAMED = 4


class Device(NamedTuple):
    """A device, or a group of them that is known only by what was asked for."""

    kind: str  # such as "nvidia.com/gpu device" or "claim"
    name: str
    node: int | str  # or why it is not known
    pool: str = ""
    number: int | None = 1  # in the group, if that is known


@dataclass(frozen=True)
class Evidence:
    """What is known of one pod's devices."""

    listed: Allocations | None  # None unless kubelet has listed the pod
    silence: Callable[[], str]  # why it has not
    checkpoint: Mapping[str, tuple[PluginDevice, ...]] | None  # None unless it has the pod
    manifest: PodManifest | None
    claim: Callable[[str], Answer]
    node_of_claimed: Callable[[ClaimedDevice], int | str]

    def devices(self, container: str) -> set[Device]:
        if container == WHOLE_POD:
            specs = self.manifest.spec.containers if self.manifest else ()
            names = {*(self.listed or ()), *(self.checkpoint or ()), *(spec.name for spec in specs)}
            return {device for name in names for device in self._own(name)}
        if self.listed and container not in self.listed and not self.manifest:
            return self._of_unseen_init(container)
        return self._own(container)

    def claims(self) -> set[str]:
        """Return the names of all of the pod's ResourceClaims."""
        listed = {claim for each in (self.listed or {}).values() for claim in each.claims}
        return listed | set(filter(None, self.manifest.claims.values() if self.manifest else ()))

    def _own(self, container: str) -> set[Device]:
        return {*self._from_plugins(container), *self._from_claims(container)}

    def _spec(self, container: str) -> ContainerSpec | None:
        return self.manifest.spec.container(container) if self.manifest else None

    def _of_unseen_init(self, container: str) -> set[Device]:
        """Return an unlisted init container's devices. It may have any of its pod's, if on one node."""
        possible = {device for name in self.listed or () for device in self._from_claims(name)}
        if self.checkpoint is None:
            possible |= {device for name in self.listed or () for device in self._from_plugins(name)}
        if len({device.node for device in possible}) > 1:
            why = "kubelet does not list an init container's, and the pod's spec has not been seen"
            possible = {Device("its devices", "", why, number=None)}
        return possible | self._own(container)

    def _from_plugins(self, container: str) -> Iterator[Device]:
        if self.listed and container in self.listed:
            yield from self._located(self.listed[container].devices)
        elif self.checkpoint is not None:
            yield from self._located(self.checkpoint.get(container, ()))
        elif spec := self._spec(container):
            for resource, count in spec.device_counts.items():
                if not SOFTWARE.fullmatch(resource):
                    yield from self._reused(resource, count)

    def _reused(self, resource: str, count: int) -> Iterable[Device]:
        """Infer an init container's devices from the later containers, to which kubelet hands them on."""
        assert self.manifest
        if self.listed is None:
            return [Device(f"its {resource} devices", "", self.silence(), number=count)]
        later = [
            device for each in self.listed.values() for device in each.devices if device.resource == resource
        ]
        peak = requests_of(self.manifest.spec)[resource]
        if len(later) == peak and (count == peak or len({device.nodes for device in later}) == 1):
            return self._located(later[:count])
        why = "kubelet does not list an init container's, and its checkpoint cannot be read"
        return [Device(f"its {resource} devices", "", why, number=count)]

    def _located(self, devices: Iterable[PluginDevice]) -> Iterator[Device]:
        """Yield the devices with their nodes, but none that is equally near to several."""
        for device in devices:
            resource, id_, nodes = device
            if len(nodes) == 1 or not (nodes or SOFTWARE.fullmatch(resource)):
                name = id_.partition("::")[0]  # NVIDIA numbers the time slices of one GPU after it
                why = _NAMES_NONE if is_unlocated(device) else _WITHHELD
                yield Device(f"{resource} device", name, nodes.first if nodes else why)

    def _from_claims(self, container: str) -> Iterator[Device]:
        for claim, request in self._references(container):
            answer = self._claimed(claim, request)
            if isinstance(answer, str):
                yield Device("the devices of claim", claim, answer, number=None)
                continue
            for each in answer:
                if not SOFTWARE.fullmatch(each.driver):
                    yield Device(f"{each.driver} device", each.name, self.node_of_claimed(each), each.pool)

    def _references(self, container: str) -> set[tuple[str, str]]:
        """Return a container's ResourceClaims, each with the one request that it takes, or "" for all."""
        listed = self.listed[container].claims if self.listed and container in self.listed else {}
        if not (self.manifest and self.manifest.claims and (spec := self._spec(container))):
            return {(claim, "") for claim in listed}
        others = listed.keys() - self.manifest.claims.values()
        return self.manifest.claims_of(spec) | {(claim, "") for claim in others}

    def _claimed(self, claim: str, request: str) -> Answer:
        answer = self.claim(claim)
        if not isinstance(answer, str):
            return tuple(each for each in answer if request in ("", each.request.partition("/")[0]))
        # kubelet lists the whole claim, whichever request a container takes.
        told = next((each.claims[claim] for each in (self.listed or {}).values() if claim in each.claims), ())
        return told if len(told) == 1 or (told and not request) else answer


def is_unlocated(device: PluginDevice) -> bool:
    """Return whether a device's missing node is a fault.

    Otherwise its plugin withholds the node, as SR-IOV's does under `excludeTopology`, so that the device may
    be anywhere. Only an accelerator's plugin is expected to name one, unless its ids show that it could.
    """
    return not device.nodes and bool(ACCELERATOR.search(device.resource)) and not is_address(device.id)


def summarise(devices: set[Device], host_root: Path, files: Sequence[DeviceNode]) -> DeviceReport:
    """Count a container's devices by node. Those behind its files are mostly the same, so none are added."""
    counts = Counter(device.node for device in devices if isinstance(device.node, int))
    lost = [device for device in devices if isinstance(device.node, str) and device.node != _WITHHELD]
    # Its files would give a withheld node away. Disks are its volumes.
    withheld = any(device.node == _WITHHELD for device in devices)
    if lost and not withheld and all(device.number for device in lost):
        # Unlisted hardware among its files accounts for them, if there is enough.
        unlisted = count_by_node(host_root, files, "c") - counts
        if unlisted.total() >= sum(device.number or 0 for device in lost):
            lost = []
    counts |= count_by_node(host_root, files, "b" if withheld else "bc")
    return DeviceReport(dict(sorted(counts.items())), tuple(_describe(lost)))


def _describe(lost: list[Device]) -> Iterator[str]:
    groups = defaultdict(list)
    for device in sorted(lost, key=lambda device: device[:3]):
        groups[device.kind, device.node].append(device.name)
    for (kind, why), names in groups.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        named = f"{kind}{'s' * (len(names) > 1)} {', '.join(names[:_MOST_NAMED])}{more}"
        yield f"{named.rstrip()} ({why})"
