"""A node's state as versioned JSON: all that an engine's next decision depends on."""

import lzma
from base64 import b64decode, b64encode
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct

from nri_plugin.model.devices import DeviceInventory
from nri_plugin.model.pod import QoS

# It rises only when an older reader would decide wrongly. New fields have defaults, and are skipped.
# Version 2 may be packed, and may list shared pods that have gone.
VERSION = 2
MAX_UNPACKED_BYTES = 8 << 20
_PACK_FROM_BYTES = 4 << 10  # a smaller state stays readable as it is
_LZMA = [{"id": lzma.FILTER_LZMA1, "dict_size": 64 << 10, "lc": 0, "pb": 0}]  # a fifth less than zlib

T = TypeVar("T")
ReasonStates = tuple[tuple[str, str], ...]  # each a code and a text


class BadState(Exception):
    """A state that this release cannot read."""


class _Data(Struct, omit_defaults=True, rename="camel", gc=False):
    pass


class SizeState(_Data):
    """What a container or a whole pod asks for."""

    millicpu: int = 0
    memory: int = 0
    memory_request: int | None = None
    hugepages: dict[int, int] = {}
    limit: int = 0  # in millicpu; 0 for none


class ContainerState(_Data):
    """A running container, with its grant. Sets of CPUs and nodes are cpulists."""

    name: str
    size: SizeState
    mode: str = "shared"  # the kind of CPUs that it asks for
    why: str = ""
    cpus: str = ""
    taken: str = ""  # if an exclusive container's differ from `cpus`
    held: str = ""  # if these differ from `taken`
    mems: str = ""
    free_before: str | None = None
    devices: dict[int, int] = {}  # how many are on each NUMA node
    notes: ReasonStates = ()  # its reasons, but for those that follow from its place
    unlocated_devices: tuple[str, ...] = ()
    memory_bound: bool = False
    preset: str = ""
    runs_on: str = ""  # if its cpuset is not ours to set
    domain: str = ""  # a mixed container runs on the shared CPUs among these, as well as on `cpus`


class PodState(_Data):
    """A pod, with what it holds and what it would like to have back."""

    uid: str
    namespace: str
    name: str
    qos: QoS
    located: bool = False  # whether it has or wants a place; only then are the next five given
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    namespace_labels: dict[str, str] | None = (
        None  # those that profiles ask for, if any do and they are known
    )
    handler: str = ""
    total: SizeState | None = None
    containers: list[ContainerState] = []
    stopped: dict[str, tuple[str, str, int, int]] = {}  # by container, the fields of LastPlace
    earmarked: str = ""
    for_replicas: str = ""
    refused: dict[str, ReasonStates] = {}  # by container
    watched: bool = False  # the node has it from the API server, so it has gone once that no longer has it
    abridged: bool = False  # its labels, annotations and reasons were too long, and are cut

    @property
    def plain(self) -> bool:
        """Whether it only runs on the shared pool, with nothing to be said of it."""
        shared = all(each.mode == "shared" and not each.notes for each in self.containers)
        return shared and not (self.located or self.stopped or self.refused)


class NodeState(_Data):
    """All that an engine's next decision depends on."""

    version: int
    # These three stay encoded, so that nodes that are alike can share what is built from them.
    machine: Raw
    config: Raw
    kubelet: Raw
    cgroups: bool = True
    withheld: str = ""
    free_hugepages: dict[int, dict[int, int]] = {}
    pods: list[PodState] = []
    requested: dict[str, int] = {}  # by all its pods together, as `requests_of` names the resources
    runtime: str = ""  # its name, in lower case
    # As in DeviceInventory: resource -> NUMA node, or -1 for none -> devices. Zeroes are left out.
    device_stock: dict[str, dict[int, int]] = {}
    free_devices: dict[str, dict[int, int]] = {}
    device_holders: dict[str, dict[str, dict[int, int]]] = {}  # by UID, also of pods that `pods` lacks
    unlocated_devices: tuple[str, ...] = ()
    claimable_devices: dict[str, dict[str, int]] = {}

    @property
    def devices(self) -> DeviceInventory:
        counts = self.device_stock, self.free_devices, self.device_holders
        return DeviceInventory(*counts, self.unlocated_devices, self.claimable_devices)


def encode(state: NodeState) -> str:
    return msgspec.json.encode(state).decode()


def pack(text: str) -> str:
    """Return an encoded state as it is published: through LZMA and base64, unless it is small."""
    if len(text) < _PACK_FROM_BYTES:
        return text
    return b64encode(lzma.compress(text.encode(), lzma.FORMAT_ALONE, filters=_LZMA)).decode()


class _Head(Struct):
    config: Raw


def decode(text: str) -> NodeState:
    """Read a state, packed or not. Raises BadState."""
    state = _decode(text, NodeState)
    check_version(state.version)
    return state


def config_in(text: str) -> bytes:
    """Return a state's config, still encoded, and skip the rest. Raises BadState."""
    return bytes(_decode(text, _Head).config)


def _decode(text: str, kind: type[T]) -> T:
    try:
        if text.lstrip().startswith("{"):
            return msgspec.json.decode(text, type=kind)
        unpacker = lzma.LZMADecompressor(lzma.FORMAT_ALONE, memlimit=MAX_UNPACKED_BYTES)
        return msgspec.json.decode(unpacker.decompress(b64decode(text), MAX_UNPACKED_BYTES), type=kind)
    except (ValueError, lzma.LZMAError, RecursionError) as error:
        raise BadState(f"its state cannot be read: {error}") from None


def check_version(version: int) -> None:
    if version > VERSION:
        raise BadState(f"its state has version {version}, and this release reads {VERSION}; upgrade it")
