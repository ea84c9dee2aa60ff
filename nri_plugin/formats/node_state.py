"""A node's state as versioned JSON: all that an engine's next decision depends on."""

from collections.abc import Collection

import msgspec
from msgspec import Raw, Struct

from nri_plugin.model.pod import QoS

# It rises only when an older reader would decide wrongly. New fields have defaults, and are skipped.
VERSION = 1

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

    def without(self, uids: Collection[str]) -> "NodeState":
        return msgspec.structs.replace(self, pods=[pod for pod in self.pods if pod.uid not in uids])


def encode(state: NodeState) -> str:
    return msgspec.json.encode(state).decode()


def decode(text: str) -> NodeState:
    """Decode a published state. Raises BadState."""
    try:
        state = msgspec.json.decode(text, type=NodeState)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadState(f"its state cannot be read: {error}") from None
    check_version(state.version)
    return state


def check_version(version: int) -> None:
    if version > VERSION:
        raise BadState(f"its state has version {version}, and this release reads {VERSION}; upgrade it")
