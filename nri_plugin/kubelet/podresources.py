"""What kubelet says that it has given each container: over its PodResources API, and in its checkpoint.

kubelet allocates devices before the sandbox runs. We call List, which needs no feature gate; Get is off by
default before 1.34. Neither shows plain init containers, and only the checkpoint does.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec

from nri_plugin.kubelet.files import under
from nri_plugin.topology.cpuset import EMPTY, MAX_ID, CpuSet

if TYPE_CHECKING:
    from nri_plugin.kubelet import podresources_pb2

SOCKET = "pod-resources/kubelet.sock"  # in kubelet's root directory
LIST = "/v1.PodResourcesLister/List"
ALLOCATABLE = "/v1.PodResourcesLister/GetAllocatableResources"
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"  # whatever its root directory

T = TypeVar("T")
PodName = tuple[str, str]  # namespace and name: List does not give the UID


class PluginDevice(NamedTuple):
    """A device from a device plugin."""

    resource: str
    id: str
    nodes: CpuSet = EMPTY  # as its plugin names them


class ClaimedDevice(NamedTuple):
    """A device that was allocated to a ResourceClaim."""

    driver: str
    pool: str
    name: str
    request: str = ""  # the claim's request that it answers, which only the API server knows

    @property
    def id(self) -> tuple[str, str]:
        """Its driver, and POOL/NAME."""
        return self.driver, f"{self.pool}/{self.name}"


class Allocation(NamedTuple):
    """One container's devices."""

    devices: tuple[PluginDevice, ...]
    claims: Mapping[str, tuple[ClaimedDevice, ...]]  # by the ResourceClaim's name


Allocations = Mapping[str, Allocation]  # a pod's, by container
Checkpoint = Mapping[str, Mapping[str, tuple[PluginDevice, ...]]]  # by pod UID and container


def socket_of(host_root: Path, root_dir: str) -> Path:
    """Return the path of the PodResources socket of a kubelet with this root directory."""
    return under(host_root, f"{root_dir}/{SOCKET}")


def _call(socket: Path, method: str, parse: Callable[[bytes], T], timeout: float) -> T:
    """Blocks. Raises TimeoutError, BlockingIOError when kubelet is rate-limiting, or another OSError."""
    import grpc

    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", 16 << 20)]
    # A channel for each call, so that no back-off outlasts a restart of kubelet.
    with grpc.insecure_channel(f"unix:{quote(str(socket))}", options) as channel:
        try:
            reply: T = channel.unary_unary(method, bytes, parse)(b"", timeout=timeout)
        except grpc.RpcError as error:
            kinds = {
                grpc.StatusCode.DEADLINE_EXCEEDED: TimeoutError,
                grpc.StatusCode.RESOURCE_EXHAUSTED: BlockingIOError,
            }
            raise kinds.get(error.code(), ConnectionError)(error.details()) from None
    return reply


def manager_policies(socket: Path, timeout: float) -> dict[str, str]:
    """Return the CPU and memory policies in force, keyed as in kubelet's config. Raises OSError."""
    from nri_plugin.kubelet.podresources_pb2 import Allocatable

    reply = _call(socket, ALLOCATABLE, Allocatable.FromString, timeout)
    return {
        "cpuManagerPolicy": "static" if reply.cpu_ids else "none",
        "memoryManagerPolicy": "static" if reply.memory else "none",
    }


def list_allocatable(socket: Path, timeout: float) -> tuple[PluginDevice, ...]:
    """Return device plugins' healthy devices, whether free or not. Raises as `_call` does."""
    from nri_plugin.kubelet.podresources_pb2 import Allocatable

    return _devices(_call(socket, ALLOCATABLE, Allocatable.FromString, timeout).devices)


def list_pods(socket: Path, timeout: float) -> list[tuple[PodName, Allocations]]:
    """Return the devices of each pod's containers. Raises as `_call` does."""
    from nri_plugin.kubelet.podresources_pb2 import Listing

    return [
        ((pod.namespace, pod.name), {each.name: _allocation(each) for each in pod.containers})
        for pod in _call(socket, LIST, Listing.FromString, timeout).pods
    ]


def list_allocations(socket: Path, timeout: float) -> dict[PodName, Allocations]:
    """Return `list_pods` by name."""
    pods = list_pods(socket, timeout)
    # A deleted pod can linger beside its namesake, and then there is no telling whose devices are whose.
    namesakes = Counter(name for name, _ in pods)
    return {name: allocations for name, allocations in pods if namesakes[name] == 1}


def _devices(entries: Iterable["podresources_pb2.Device"]) -> tuple[PluginDevice, ...]:
    return _joined(
        (device.resource, id_, [node.id for node in device.topology.nodes])
        for number, device in enumerate(entries)
        for id_ in device.ids or [str(number)]
    )


def _allocation(container: "podresources_pb2.Container") -> Allocation:
    claims = {
        claim.name: tuple(ClaimedDevice(d.driver, d.pool, d.name) for d in claim.devices if d.name)
        for claim in container.claims
    }
    return Allocation(_devices(container.devices), claims)


def _joined(entries: Iterable[tuple[str, str, list[int]]]) -> tuple[PluginDevice, ...]:
    """Merge the entries of each device, which may have one for each of its NUMA nodes."""
    nodes: defaultdict[tuple[str, str], list[int]] = defaultdict(list)
    for resource, id_, named in entries:
        nodes[resource, id_] += (node for node in named if 0 <= node <= MAX_ID)
    return tuple(PluginDevice(*key, CpuSet.of(named)) for key, named in nodes.items())


class _Entry(msgspec.Struct):
    """One container's devices of one resource, in the checkpoint."""

    pod: str = msgspec.field(name="PodUID")
    container: str = msgspec.field(name="ContainerName")
    resource: str = msgspec.field(name="ResourceName")
    ids: dict[int, list[str]] = msgspec.field(name="DeviceIDs")  # by node, or under -1


class _CheckpointData(msgspec.Struct, rename="pascal"):
    """The checkpoint's payload."""

    pod_device_entries: list[_Entry] | None = None


def read_checkpoint(path: Path) -> Checkpoint:
    """Return device plugins' devices, by pod UID and container.

    The format is private to kubelet, so a file that is absent or has another format gives no devices.
    """
    try:
        parts = msgspec.json.decode(path.read_bytes(), type=dict[str, msgspec.Raw])
        entries = msgspec.json.decode(parts["Data"], type=_CheckpointData).pod_device_entries or []
    except (OSError, KeyError, msgspec.DecodeError):
        return {}
    pods: defaultdict[str, dict[str, tuple[PluginDevice, ...]]] = defaultdict(dict)
    for entry in entries:
        devices = _joined((entry.resource, id_, [node]) for node, ids in entry.ids.items() for id_ in ids)
        pods[entry.pod][entry.container] = pods[entry.pod].get(entry.container, ()) + devices
    return dict(pods)
