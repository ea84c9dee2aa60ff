"""The contract between the allocator and the rules: what a rule sees, and what it may say."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, auto
from typing import Any, ClassVar, Generic, TypeVar

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import FreeMemory, MemoryNeed
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Isolation, Mode, Request
from nri_plugin.policy.rules.bounds import Bounds
from nri_plugin.policy.search.tightest import Budget, Spans
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains, Partition

S = TypeVar("S")
Shares = list[tuple[CpuSet, int]]  # each a set of CPUs, and how many to take from it
Score = Callable[[CpuSet], float]  # of a pinned container's CPUs, or a confined one's domain; less is better


class Criterion(IntEnum):
    """The order in which places are judged. Each decides only where all those before it tie."""

    MOVED = 0  # from where it runs, or ran
    UNFORESEEN = auto()  # not where it leaves room for pending containers
    DEVICES = auto()  # domains that are not beside its devices
    CORE_KIND = auto()
    FILLS_A_NODE = auto()  # whose memory another container depends on
    NODES = auto()
    REMOTE_CPUS = auto()  # CPUs that are not beside its devices
    OWN_TERMS = auto()
    SOCKETS = auto()
    L3S = auto()
    CORES = auto()
    # The rest are for confined containers. For pinned ones, the search and `alternatives` settle such ties.
    MEMORY_FITS = auto()
    RESERVED_MEMORY = auto()
    MEMORY_LIMITS = auto()
    RESERVED_CPUS = auto()
    AFFINITY_ROOM = auto()
    MEMORY_AVAILABLE = auto()
    AWAY_FROM_POD = auto()
    OTHERS_TERMS = auto()
    IDLE_DEVICES = auto()
    CROWDING = auto()
    FRAGMENTATION = auto()
    HINT = auto()
    LIMITS = auto()
    REQUESTS = auto()
    TENANTS = auto()


@dataclass
class Context:
    """A request, with all that bears on it while it is being placed."""

    request: Request
    ledger: Ledger
    all_rules: Sequence["Rule[Any]"]
    bounds: Bounds
    free_memory: FreeMemory
    memory: MemoryNeed | None  # None: any node will do
    near: CpuSet  # where the pod's other containers are or were
    previous: CpuSet  # where it runs, or ran before it stopped
    expected: CpuSet  # where it would leave room for pending containers
    budget: Budget = field(default_factory=Budget)

    def __post_init__(self) -> None:
        request, ledger = self.request, self.ledger
        self.rules = tuple([rule for rule in self.all_rules if rule.applies(request, ledger)])
        self.aligned_levels = request.aligned_levels
        self.beside_devices = (
            ledger.domains.cpus_near(request.devices.nodes) if request.devices.counts else EMPTY
        )

    def asking(self, **changes: Any) -> "Context":
        """Return the same, but for these fields of its request."""
        return replace(self, request=replace(self.request, **changes))

    @property
    def pool(self) -> CpuSet:
        pools = self.ledger.pools
        return pools.isolated if self.request.isolation is Isolation.REQUIRED else pools.allocatable

    @property
    def free(self) -> CpuSet:
        """What it could have, were it not for its rules."""
        if self.request.mode is not Mode.EXCLUSIVE:
            return self.ledger.shared
        return self.ledger.free(self.pool, self.previous)

    @property
    def spare(self) -> int:
        """How many CPUs the shared pool can give it. The rest of a mixed container's request stays there."""
        return self.ledger.spare_beside(self.request.fraction)

    @property
    def cells(self) -> Partition:
        """The domains, of which it must lie in one. With no alignment, that is the whole machine."""
        return self.ledger.domains.cells(self.aligned_levels)

    def rules_with(self, hook: Callable[..., object]) -> list["Rule[Any]"]:
        """Return those of its rules that override this method of `Rule`."""
        return [rule for rule in self.rules if hook.__name__ in rule.hooks]

    def narrow(self, free: CpuSet) -> CpuSet:
        for rule in self.rules:
            free = rule.narrow(self, free)
        return free

    def admits(self, domain: CpuSet) -> bool:
        return all(rule.admits(self, domain) for rule in self.rules)

    def scores(self) -> list[tuple[Criterion, Score]]:
        return [each for rule in self.rules for each in rule.scores(self)]


class Rule(Generic[S]):
    """One thing that decides where a container may go. `S` is the type of its setting.

    Each hook's default does nothing, so a rule defines only those that it needs. They are called in the
    order in which they stand here, for each rule in the order of `RULES`.
    """

    key: ClassVar[str] = ""
    """Its annotation is KEY.topology.nri.io."""
    values: ClassVar[tuple[str, ...]] = ()
    """The words that its annotation may have, the default first. The chart's checks are made from these."""
    takes_list: ClassVar[bool] = False
    """Whether its annotation may have several of those words, with commas between."""
    gives_way_to: ClassVar[Criterion] = Criterion.CORES
    """One of its `alternatives` is taken only if it is no worse by this criterion and those before it."""
    divides: ClassVar[Criterion] = Criterion.NODES
    """Its `unevenness` counts just before this criterion."""
    passed_over: ClassVar[str] = ""
    """What is wrong with a place that its `alternatives` leave out."""
    hooks: ClassVar[frozenset[str]] = frozenset()  # the names that it overrides

    def __init_subclass__(cls) -> None:
        cls.hooks = cls.hooks.union(vars(cls))

    @classmethod
    def of(cls, request: Request) -> S | None:
        """Return the setting that this rule read for a request."""
        setting: S | None = request.settings.get(cls)
        return setting

    # 1. Reading, for every container

    def read(self, request: Request, annotations: Annotations) -> S | None:
        """Return its setting, from the annotations or the config."""
        return None

    def settle(self, request: Request, annotations: Annotations) -> None:
        """Finish the request, now that its `mode` is known."""

    def applies(self, request: Request, ledger: Ledger) -> bool:
        """Return whether the hooks below are called. By default: for a pinned container with its setting."""
        return type(self) in request.settings and request.mode is Mode.EXCLUSIVE

    # 2. Choosing. The runtime waits for these, so they build no text.

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        """Drop the CPUs that can never do."""
        return free

    def admits(self, context: Context, domain: CpuSet) -> bool:
        """Return whether a container that must lie in one domain may lie in this one."""
        return True

    def scores(self, context: Context) -> Iterable[tuple[Criterion, Score]]:
        """Yield how it judges a place, and at which point of the order."""
        return ()

    def accepts(self, context: Context, spans: Spans) -> bool:
        """Return whether CPUs that span so many domains will do."""
        return True

    def divide(self, context: Context, free: CpuSet, tightest: CpuSet) -> Iterable[Shares]:
        """Yield ways to share as many CPUs as are in `tightest` among parts of `free`, the best first."""
        return ()

    def unevenness(self, context: Context, cpus: CpuSet) -> tuple[int, ...]:
        """Return how far these are from the shares that `divide` aims at. Less is better."""
        return ()

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterable[CpuSet]:
        """Yield parts of `free` to try instead of the choice `taken`, the best first."""
        return ()

    # 3. Holding, both for CPUs that were just chosen and for those of a container that is found running

    def runs_on(self, request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
        """Return those of the CPUs that it takes which its cpuset has."""
        return taken

    def takes(self, request: Request, domains: Domains, cpus: CpuSet) -> CpuSet:
        """Undo `runs_on`."""
        return cpus

    def holds(self, request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
        """Return all that is kept from others for its sake. `narrow` must leave only CPUs where it can be."""
        return taken

    def shares(self, request: Request, domains: Domains, cpus: CpuSet) -> CpuSet:
        """Return the domain on whose shared CPUs it runs as well as on these exclusive ones."""
        return EMPTY

    def lends(self, request: Request) -> bool:
        """Return whether what it `holds` beyond its own CPUs goes to pods that would else have no room."""
        return False

    # 4. Granting

    def complete(self, context: Context, grant: Grant) -> None:
        """Add to a grant whose CPUs are chosen."""

    def reserve(self, grant: Grant, ledger: Ledger) -> None:
        """Reserve room for containers that will follow this one, which is now in the ledger."""

    # 5. Refusing, if no place was found

    def lift(self, context: Context) -> Context | None:
        """Return the context as it would be without this rule. None if the rule never stands in the way."""
        if not (self.of(context.request) and self.hooks & {"narrow", "admits", "accepts"}):
            return None
        settings = context.request.settings.items()
        return context.asking(settings={rule: each for rule, each in settings if rule is not type(self)})

    def why_not(self, context: Context, free: CpuSet) -> Iterable[Reason]:
        """Yield why none of `free` will do, with figures and a way out."""
        return ()

    def name(self, context: Context, free: CpuSet) -> str:
        """Return what to call it, where it rules out these CPUs."""
        return self.key + OURS

    def insists(self, context: Context) -> bool:
        """Return whether a container that could run shared is refused instead."""
        return False

    # 6. While the container runs

    def is_met(self, grant: Grant, ledger: Ledger) -> bool:
        """Return whether a container that was found running may stay where it is."""
        return True

    def may_move(self, grant: Grant, ledger: Ledger) -> CpuSet:
        """Return the CPUs to which a confined container may be moved."""
        return ledger.domains.machine.online

    def ideal(self, grant: Grant, ledger: Ledger, actual: Spans, tightest: Spans) -> Spans:
        """Return the spans that count as aligned, if the rule makes those looser than `tightest`."""
        return tightest

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterable[Reason]:
        """Yield what there is to say of its place. By default, a warning unless it `is_met`."""
        if not self.is_met(grant, ledger):
            what = self.key + OURS if self.key else "a requirement of other pods' or of the node's"
            yield Reason(Code.UNMET, f"{what} is not met where it was found running; restart it")
