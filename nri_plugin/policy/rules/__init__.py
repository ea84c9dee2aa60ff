"""The placement rules, one to a file. Placing, refusing, explaining and adopting all walk this list."""

from nri_plugin.policy.rules.affinity import AFFINITY, ANTI_AFFINITY, OTHERS_ANTI_AFFINITY
from nri_plugin.policy.rules.affinity_room import RoomForJoiners
from nri_plugin.policy.rules.align import Align
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.devices import BesideDevices
from nri_plugin.policy.rules.l3 import OwnL3
from nri_plugin.policy.rules.memory import AvailableMemory, LocalMemory
from nri_plugin.policy.rules.pool import Pool
from nri_plugin.policy.rules.reservations import AvoidReservations
from nri_plugin.policy.rules.restricted import Restricted
from nri_plugin.policy.rules.scope import PodScope
from nri_plugin.policy.rules.smt import Threads
from nri_plugin.policy.rules.spread import SpreadOverL3, SpreadOverNuma

POOL = Pool()

# Each rule works on what those before it have left.
RULES: tuple[Rule, ...] = (
    POOL,
    AFFINITY,
    ANTI_AFFINITY,
    OTHERS_ANTI_AFFINITY,
    BesideDevices(),
    PodScope(),
    Threads(),
    OwnL3(),
    Align(),
    Restricted(),
    LocalMemory(),
    SpreadOverNuma(),
    SpreadOverL3(),
    RoomForJoiners(),
    AvoidReservations(),
    AvailableMemory(),
)
