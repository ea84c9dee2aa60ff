"""The node's NodeResourceTopology object, as the scheduler plugin NodeResourceTopologyMatch reads it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from nri_plugin.formats.kinds import TOPOLOGIES, Object
from nri_plugin.kube.access import keep_trying
from nri_plugin.kube.publish.runtime_status import RuntimeStatus
from nri_plugin.model.outputs import DomainRoom, MemoryRoom

if TYPE_CHECKING:
    from nri_plugin.engine.view import NodeView
    from nri_plugin.kube.client import Api

DEBOUNCE_SECONDS = 1.0
REFRESH_SECONDS = 300.0  # brings the object back if someone deleted it

_Names = set[tuple[str, str]]  # of pods, each after its namespace


async def publish(
    api: Api, node_name: str, view: NodeView, runtime: RuntimeStatus, pods: Callable[[], _Names | None]
) -> None:
    """Write the object until cancelled. Changes that come close together make one write."""
    published, published_at = None, 0.0

    async def write_if_due() -> None:
        nonlocal published, published_at
        # Until the runtime has listed its containers, the node would look empty.
        if runtime.lost or (runtime.connected and not view.catching_up):
            body = describe(node_name, view, pods(), runtime.lost)
            if body != published or time.monotonic() - published_at > REFRESH_SECONDS:
                await api.apply(TOPOLOGIES, body)
                published, published_at = body, time.monotonic()

    while True:
        await keep_trying("publish the NodeResourceTopology (is its CRD installed?)")(write_if_due)
        await asyncio.sleep(DEBOUNCE_SECONDS)


def describe(
    node_name: str, view: NodeView, pods: _Names | None = None, disconnected: bool = False
) -> Object:
    """Return the object. `pods` are those that the scheduler counts: all on the node that are not Pending.

    A disconnected node offers no CPUs. With no object at all, the scheduler would send it any pod.
    """
    rooms = {room.id: room for room in view.cpu_room() if room.level == "numa"}
    memory = view.memory_room()
    distances = {node.id: node.distances for node in view.machine.nodes}
    attributes = {
        "topologyManagerPolicy": view.config.alignment.value,
        "topologyManagerScope": "container",
        "topologyManagerMaxNUMANodes": str(max([8, *(node + 1 for node in rooms)])),
        "nodeTopologyPodsFingerprint": fingerprint(_running_pods(view) if pods is None else pods),
        "nodeTopologyPodsFingerprintMethod": "all",
    }
    zones = [
        {
            "name": f"node-{node}",
            "type": "Node",
            "costs": [
                {"name": f"node-{other}", "value": distance}
                for other, distance in distances.get(node, {}).items()
                if other in rooms
            ],
            "resources": [_cpu(room, disconnected), *(_memory(each) for each in memory if each.node == node)],
        }
        for node, room in rooms.items()
    ]
    return {
        "metadata": {"name": node_name},
        "attributes": [{"name": name, "value": value} for name, value in attributes.items()],
        "zones": zones,
    }


def fingerprint(pods: Iterable[tuple[str, str]]) -> str:
    """Hash the pods' names. A scheduler that computes the same hash knows that our figures are current."""
    from xxhash import xxh64_hexdigest, xxh64_intdigest

    hashes = sorted(xxh64_intdigest(name.encode(), xxh64_intdigest(space.encode())) for space, name in pods)
    return "pfp0v001" + xxh64_hexdigest(b"".join(each.to_bytes(8, "little") for each in hashes))


def _running_pods(view: NodeView) -> _Names:
    """Estimate the pods past Pending from the runtime's. A pod stays Pending while a container is refused."""
    pending = {refusal.pod.uid for refusal in view.refusals()}
    return {(pod.namespace, pod.name) for pod in view.pods() if pod.uid not in pending}


def _cpu(room: DomainRoom, disconnected: bool) -> dict[str, str]:
    return _resource("cpu", len(room.cpus), room.allocatable, 0 if disconnected else room.free)


def _memory(room: MemoryRoom) -> dict[str, str]:
    name = f"hugepages-{_binary(room.page_size)}" if room.page_size else "memory"
    return _resource(name, room.capacity, room.allocatable, room.free)


def _resource(name: str, capacity: int, allocatable: int, free: int) -> dict[str, str]:
    figures = {"capacity": capacity, "allocatable": allocatable, "available": max(free, 0)}
    return {"name": name} | {key: str(figure) for key, figure in figures.items()}


def _binary(size: int) -> str:
    """Spell a page size as Kubernetes does in a resource's name."""
    for unit, shift in (("Gi", 30), ("Mi", 20)):
        if size % (1 << shift) == 0:
            return f"{size >> shift}{unit}"
    return f"{size >> 10}Ki"
