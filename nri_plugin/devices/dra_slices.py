"""This node's ResourceSlices, in which DRA drivers say where their devices are."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from nri_plugin.formats.kinds import Object, Resource
from nri_plugin.kube.access import ApiFailure, api_is_configured
from nri_plugin.kube.informer import Informer
from nri_plugin.kubelet.podresources import ClaimedDevice
from nri_plugin.model.devices import NO_NODE
from nri_plugin.topology.cpuset import MAX_ID
from nri_plugin.topology.pci import node_of_address, node_of_root

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

VERSIONS = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1beta1")
UNSERVED_SECONDS = 300.0
MAX_REMEMBERED = 20_000
NO_API = "the plugin has no access to the Kubernetes API"


def _named_node(host_root: Path, text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) < 10 and int(text) <= MAX_ID else None


# The attributes that tell a device's node, best first: in lower case, and under any driver's domain.
# The kernel comes before a driver's own figure, which may be a 0 that means "unknown".
_ATTRIBUTES: Mapping[str, Callable[[Path, str], int | None]] = {
    "resource.kubernetes.io/numanode": _named_node,
    "pcibusid": node_of_address,  # standard
    "pciebusid": node_of_address,  # NVIDIA, earlier
    "pciaddress": node_of_address,  # DRANET, SR-IOV, Intel
    "pciaddr": node_of_address,  # AMD
    "parentpciaddr": node_of_address,  # AMD's partitions, earlier
    "numanode": _named_node,  # AMD, DRANET, SR-IOV
    "numa": _named_node,  # NVIDIA's VFIO devices, earlier
    "pcieroot": node_of_root,  # standard
}

log = logging.getLogger(__name__)

Attributes = Mapping[str, str]  # those of _ATTRIBUTES that a device has


class Slice(NamedTuple):
    """One ResourceSlice: a part of a driver's pool of devices."""

    driver: str
    pool: str
    generation: int  # of its pool
    devices: Mapping[str, Attributes]
    overlapping: frozenset[
        str
    ]  # those that are ways to carve up one piece of hardware, and so cannot be counted


def read_slice(found: Object) -> Slice:
    spec = found["spec"]
    # v1beta1 has a device's fields one level down.
    listed = {device["name"]: device.get("basic") or device for device in spec.get("devices") or ()}
    return Slice(
        spec["driver"],
        spec["pool"]["name"],
        int(spec["pool"].get("generation", 0)),
        {name: dict(_read_attributes(each.get("attributes") or {})) for name, each in listed.items()},
        frozenset(name for name, each in listed.items() if each.get("consumesCounters")),
    )


def _read_attributes(attributes: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, str]]:
    for name, typed in attributes.items():
        key = name.lower() if name.lower() in _ATTRIBUTES else name.lower().rpartition("/")[2]
        # A list of nodes starts with the device's own, and goes on with its neighbours.
        values = typed.get("ints") or typed.get("strings") or [typed.get("int", typed.get("string"))]
        if key in _ATTRIBUTES and values[0] is not None:
            yield key, str(values[0])


def _node(host_root: Path, attributes: Attributes) -> int:
    found = (find(host_root, attributes[key]) for key, find in _ATTRIBUTES.items() if key in attributes)
    return next((node for node in found if node is not None), NO_NODE)


def locate(host_root: Path, slices: Sequence[Slice]) -> dict[ClaimedDevice, int]:
    """Return the node of each device that can be counted, in the newest generation of its pool. Blocks."""
    newest = {
        (each.driver, each.pool): each.generation for each in sorted(slices, key=lambda e: e.generation)
    }
    return {
        ClaimedDevice(each.driver, each.pool, name): _node(host_root, attributes)
        for each in slices
        if each.generation == newest[each.driver, each.pool]
        for name, attributes in each.devices.items()
        if name not in each.overlapping
    }


class Slices:
    """Finds the NUMA node of a claimed device, from a watch that runs in the background."""

    def __init__(self, host_root: Path, on_change: Callable[[], None]) -> None:
        self.version = VERSIONS[0]  # the one that the cluster serves
        self.current: tuple[Slice, ...] = ()
        self._host_root, self._on_change = host_root, on_change
        # A device outlives its slice here, as kubelet deletes them all whenever it or a driver restarts.
        self._devices: dict[tuple[str, str, str], Attributes] = {}
        self._trouble = "the ResourceSlices have not been listed yet" if api_is_configured() else NO_API
        self.listed = asyncio.Event()  # set once there is no first answer to wait for
        if not api_is_configured():
            self.listed.set()

    def node_of(self, device: ClaimedDevice) -> int | str:
        """Return a device's NUMA node, or why that cannot be told."""
        attributes = self._devices.get((device.driver, device.pool, device.name))
        if attributes is None:
            return self._trouble or "no ResourceSlice of this node lists it"
        if (node := _node(self._host_root, attributes)) != NO_NODE:
            return node
        if places := [value for key, value in attributes.items() if key.startswith(("pci", "parent"))]:
            return f"the kernel gives none for {places[0]}"
        return "its ResourceSlice gives no NUMA node or PCI address"

    async def run(self, api: Api, node_name: str) -> None:
        """Watch the slices, in whichever version the cluster serves, until cancelled."""
        while True:
            for version in VERSIONS:
                self.version = version
                await self._watch_while_served(api, node_name)
            self._trouble = "the API server has no ResourceSlices"
            self.listed.set()
            await asyncio.sleep(UNSERVED_SECONDS)

    async def _watch_while_served(self, api: Api, node_name: str) -> None:
        unserved = asyncio.Event()

        def on_state(failure: ApiFailure | None) -> None:
            self._trouble = f"the ResourceSlices cannot be watched: {failure}" if failure else ""
            if failure and failure.status == 404:
                unserved.set()
                return
            self.listed.set()
            if failure:
                log.warning("DRA devices cannot be found while %s", self._trouble)

        def on_change(key: str, old: Slice | None, new: Slice | None) -> None:
            self.current = tuple(cache.items.values())
            if new:
                self._remember(new, self.current)
                self._on_change()

        resource = Resource(self.version, "ResourceSlice", "resourceslices")
        fields = f"spec.nodeName={node_name}"
        cache = Informer(resource, read_slice, fields=fields, on_change=on_change, on_state=on_state)
        async with asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(cache.run(api))
            await unserved.wait()
            watch.cancel()

    def _remember(self, new: Slice, current: Sequence[Slice]) -> None:
        overflowing = len(self._devices) > MAX_REMEMBERED
        if overflowing:
            self._devices = {}
        # The whole pool again, so that its newest generation has the last word.
        slices = (
            each for each in current if overflowing or (each.driver, each.pool) == (new.driver, new.pool)
        )
        for each in sorted(slices, key=lambda each: each.generation):
            self._devices |= {(each.driver, each.pool, name): found for name, found in each.devices.items()}
