"""The placement rules, one to a file. Placing, refusing, explaining and adopting all walk this list."""

from collections.abc import Callable
from functools import cache
from typing import Any

from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import UNSEEN, FreeMemory, Nodes
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.affinity import Affinity, AntiAffinity, OthersAntiAffinity, PreferredTerms
from nri_plugin.policy.rules.affinity_room import RoomForAffinity
from nri_plugin.policy.rules.align import Align
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.bounds import find_bounds
from nri_plugin.policy.rules.devices import BesideDevices
from nri_plugin.policy.rules.gathering import Gathering
from nri_plugin.policy.rules.idle_devices import RoomForDevices
from nri_plugin.policy.rules.l3 import OwnL3
from nri_plugin.policy.rules.memory import AvailableMemory, LocalMemory
from nri_plugin.policy.rules.mixed import Mixed
from nri_plugin.policy.rules.pool import Pool, WholePool
from nri_plugin.policy.rules.quiet import Quiet
from nri_plugin.policy.rules.reservations import AvoidReservations
from nri_plugin.policy.rules.restricted import Restricted
from nri_plugin.policy.rules.scope import PodScope
from nri_plugin.policy.rules.smt import SingleThread, WholeCores
from nri_plugin.policy.rules.spread import SpreadOverL3, SpreadOverNuma
from nri_plugin.topology.cpuset import EMPTY, CpuSet

POOL, OTHERS_ANTI_AFFINITY = Pool(), OthersAntiAffinity()
# Each rule works on what those before it have left.
RULES: tuple[Rule[Any], ...] = (
    POOL,
    Affinity(),
    AntiAffinity(),
    OTHERS_ANTI_AFFINITY,
    BesideDevices(),
    PodScope(),
    Mixed(),
    WholeCores(),
    SingleThread(),
    OwnL3(),
    Align(),
    Restricted(),
    LocalMemory(),
    SpreadOverNuma(),
    SpreadOverL3(),
    RoomForAffinity(),
    AvoidReservations(),
    AvailableMemory(),
    RoomForDevices(),
    PreferredTerms(),
    Gathering(),
    Quiet(),
    WholePool(),
)


@cache
def rules_with(hook: Callable[..., object]) -> tuple[Rule[Any], ...]:
    """Return the rules that override this method of `Rule`."""
    return tuple(rule for rule in RULES if hook.__name__ in rule.hooks)


def rules_of(request: Request, ledger: Ledger, hook: Callable[..., object] | None = None) -> list[Rule[Any]]:
    """Return the rules that apply to a request: all of them, or those with this hook."""
    return [rule for rule in (rules_with(hook) if hook else RULES) if rule.applies(request, ledger)]


def context_for(
    request: Request,
    ledger: Ledger,
    free_memory: FreeMemory = UNSEEN,
    *,
    near: CpuSet = EMPTY,
    previous: CpuSet = EMPTY,
    expected: CpuSet = EMPTY,
) -> Context:
    uid, reservations = request.pod.uid, ledger.reservations
    if (stopped := reservations.stopped_of(uid)) or uid in ledger.located:
        near = CpuSet.union([near, ledger.cpus_of(uid), reservations.places_of(uid)])
    home: Nodes = ()
    if before := reservations.former(uid, request.name).place if stopped and not previous else previous:
        levels = request.aligned_levels
        around = ledger.domains.cells(levels).around(before) if levels else before
        home = ledger.domains.numa.indexes(around.mask)
    memory = ledger.memory.need(request.resources, free_memory, home) if request.local_memory else None
    bounds = find_bounds(request, ledger)
    return Context(request, ledger, RULES, bounds, free_memory, memory, near, previous, expected)
