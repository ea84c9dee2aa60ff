"""The NodePlacement object: a node's state, under a few figures that can be read without decoding it."""

from dataclasses import dataclass
from datetime import UTC, datetime

import msgspec

from nri_plugin.engine import _state
from nri_plugin.engine._state import BadState, NodeState
from nri_plugin.engine.changes import Class
from nri_plugin.engine.engine import Engine
from nri_plugin.kube._resources import Object, Resource
from nri_plugin.topology.domains import Level

PLACEMENTS = Resource("topology.nri.io/v1alpha1", "NodePlacement", "nodeplacements")

HEARTBEAT_SECONDS = 120.0
STALE_SECONDS = 300.0
MAX_STATE_BYTES = 1 << 20  # etcd takes 1.5 MiB

ACTIVE, DRY_RUN, DISABLED = "active", "dry-run", "disabled"


class _Status(msgspec.Struct, rename="camel"):
    """A NodePlacement's `status`, as the API server has it."""

    version: int
    updated: datetime
    mode: str = ACTIVE
    free_cpus: int = msgspec.field(default=0, name="freeCPUs")
    largest_aligned_cpus: int = msgspec.field(default=0, name="largestAlignedCPUs")
    exclusive: int = 0
    misaligned: int = 0
    refused: int = 0
    state: str = ""


@dataclass(frozen=True, slots=True)
class Placement:
    """What one node last published."""

    name: str
    version: int = 0
    updated: float = 0  # seconds since the epoch, by the node's clock
    mode: str = ACTIVE
    free_cpus: int = 0
    largest_aligned_cpus: int = 0
    exclusive: int = 0  # this and the next two count containers
    misaligned: int = 0
    refused: int = 0
    text: str = ""  # the state, still encoded

    def stale(self, now: float) -> bool:
        return now - self.updated > STALE_SECONDS

    def state(self) -> NodeState:
        """Raises BadState."""
        _state.check_version(self.version)
        if not self.text:
            raise BadState(
                "its NodePlacement has no state: it is too large, or was not written by the daemon"
            )
        return _state.decode(self.text)


def read_placement(api_object: Object) -> Placement:
    """Never raises. An object that makes no sense has no state, and counts as stale."""
    name = api_object["metadata"]["name"]
    try:
        status = msgspec.convert(api_object.get("status"), _Status)
    except msgspec.ValidationError:
        return Placement(name)
    version, updated, *figures = msgspec.structs.astuple(status)
    return Placement(name, version, updated.timestamp(), *figures)


def describe(node_name: str, node_uid: str, engine: Engine, text: str) -> Object:
    """The object for a node whose state encodes to `text`. The API server deletes it with its Node."""
    decisions, rooms = engine.decisions(), engine.cpu_room()
    status = _Status(
        _state.VERSION,
        datetime.now(UTC).replace(microsecond=0),
        DISABLED if engine.kubelet.static_cpu_policy else DRY_RUN if engine.config.dry_run else ACTIVE,
        min(sum(room.free for room in rooms if room.level == Level.SOCKET), engine.ledger.spare),
        max(room.largest_aligned for room in rooms),
        exclusive=sum(each.class_ is Class.EXCLUSIVE for each in decisions),
        misaligned=sum(each.aligned is False for each in decisions),
        refused=sum(each.class_ is Class.REFUSED for each in decisions),
        state=text if len(text.encode()) <= MAX_STATE_BYTES else "",
    )
    owner = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_uid}
    return {
        "metadata": {"name": node_name, "ownerReferences": [owner]},
        "status": msgspec.to_builtins(status),
    }
