"""The placement rules, one to a file. Placing, refusing, explaining and adopting all walk this list."""

from nri_plugin.policy._rules.affinity import AFFINITY, ANTI_AFFINITY, OTHERS_ANTI_AFFINITY
from nri_plugin.policy._rules.align import Align
from nri_plugin.policy._rules.base import Rule
from nri_plugin.policy._rules.claims import SpareClaims
from nri_plugin.policy._rules.devices import BesideDevices
from nri_plugin.policy._rules.joiners import RoomForJoiners
from nri_plugin.policy._rules.l3 import OwnL3
from nri_plugin.policy._rules.memory import LocalMemory
from nri_plugin.policy._rules.pool import Pool
from nri_plugin.policy._rules.restricted import Restricted
from nri_plugin.policy._rules.scope import PodScope
from nri_plugin.policy._rules.smt import Threads
from nri_plugin.policy._rules.spread_l3 import SpreadOverL3
from nri_plugin.policy._rules.spread_numa import SpreadOverNuma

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
    SpareClaims(),
)
