"""The NodePlacement object: a node's state, under a few figures that can be read without decoding it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import msgspec

from nri_plugin.formats.kinds import MANAGER, Object, Resource
from nri_plugin.formats.node_state import BadState, NodeState, check_version, decode

PLACEMENTS = Resource("topology.nri.io/v1alpha1", "NodePlacement", "nodeplacements")

HEARTBEAT_SECONDS = 120.0
STALE_SECONDS = 300.0
MAX_STATE_BYTES = 1 << 20  # etcd takes 1.5 MiB

# Readers of every release take any mode but ACTIVE to mean that the node places nothing.
ACTIVE, DRY_RUN, DISABLED, DISCONNECTED = "active", "dry-run", "disabled", "disconnected"


class PlacementStatus(msgspec.Struct, rename="camel"):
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
    warned: int | None = None
    free_l3_caches: int | None = None
    largest_l3_cpus: int | None = msgspec.field(default=None, name="largestL3CPUs")
    largest_numa_cpus: int | None = msgspec.field(default=None, name="largestNumaCPUs")
    free_devices: dict[str, dict[int, int]] | None = None
    topology_policy: str | None = None


@dataclass(frozen=True, slots=True)
class Placement:
    """What one node last published."""

    name: str
    version: int = 0
    updated: float = 0  # seconds since the epoch, by the API server's clock if it says, and else the node's
    mode: str = ACTIVE
    free_cpus: int = 0
    largest_aligned_cpus: int = 0
    exclusive: int = 0  # this and the next two count containers
    misaligned: int = 0
    refused: int = 0
    text: str = ""  # the state, still encoded
    # The rest are None where the node's release does not publish them.
    warned: int | None = None  # running containers with a Warning
    free_l3_caches: int | None = None
    largest_l3_cpus: int | None = None
    largest_numa_cpus: int | None = None
    free_devices: dict[str, dict[int, int]] | None = None  # by resource and NUMA node, if it has any
    topology_policy: str | None = None  # kubelet's, if it has devices and that can be seen

    def stale(self, now: float) -> bool:
        return now - self.updated > STALE_SECONDS

    def state(self) -> NodeState:
        """Decode the state. Raises BadState."""
        check_version(self.version)
        if not self.text and self.mode == DISCONNECTED:
            raise BadState("its daemon is disconnected from the container runtime; see its log")
        if not self.text:
            raise BadState(
                "its NodePlacement has no state: it is too large, or was not written by the daemon"
            )
        return decode(self.text)


def read_placement(api_object: Object) -> Placement:
    """Read a NodePlacement. A malformed one has no state, and counts as stale."""
    name = api_object["metadata"]["name"]
    try:
        status = msgspec.convert(api_object.get("status"), PlacementStatus, str_keys=True)
    except msgspec.ValidationError:
        return Placement(name)
    version, updated, *figures = msgspec.structs.astuple(status)
    return Placement(name, version, _stored_at(api_object) or updated.timestamp(), *figures)


def _stored_at(api_object: Object) -> float:
    """Return when the API server stored the daemon's last write, or 0. A node's own clock may be wrong."""
    for entry in api_object["metadata"].get("managedFields") or ():
        if entry.get("manager") == MANAGER:
            with suppress(KeyError, TypeError, ValueError):
                return datetime.fromisoformat(entry["time"]).timestamp()
    return 0
