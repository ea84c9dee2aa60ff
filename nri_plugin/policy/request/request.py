"""What a container asks for, as data. `allocator/read.py` makes one from the pod and the config."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from nri_plugin.model.config import Alignment
from nri_plugin.model.pod import NO_DEVICES, DeviceReport, Pod, Resources
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.request.terms import Term
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Level

_NO_LEVELS = frozenset[Level]()


class Mode(Enum):
    """The kind of CPUs that a container asks for. Its grant says what it has."""

    EXCLUSIVE = auto()
    SHARED = auto()
    RESERVED = auto()  # shares the reserved CPUs
    PLATFORM = auto()  # the same, in the platform cgroup
    UNTOUCHED = auto()


class Isolation(Enum):
    """Whether a container draws on the kernel's isolated CPUs."""

    NEVER = auto()
    PREFERRED = auto()
    REQUIRED = auto()


@dataclass(slots=True)
class Request:
    """One container's size, the kind of CPUs that it wants, and its rules' settings.

    A setting has a field here only if the ledger or the search depends on it. All others are in `settings`.
    """

    pod: Pod
    name: str
    resources: Resources
    mode: Mode = Mode.SHARED
    why: str = ""  # why it has this mode, unless that is EXCLUSIVE
    insists: bool = False  # refuse it rather than run it shared
    node_insists: bool = False  # the same, by the config
    isolation: Isolation = Isolation.NEVER
    align: Level | None = None
    alignment: Alignment = Alignment.BEST_EFFORT
    local_memory: bool = True  # its memory is counted on particular nodes
    terms: tuple[Term, ...] = ()
    terms_unread: bool = False
    devices: DeviceReport = NO_DEVICES
    hint: CpuSet = EMPTY  # where the scheduler expects it
    settings: dict[type, Any] = field(default_factory=dict)  # by rule; read one with `Rule.of`
    warnings: tuple[Reason, ...] = ()
    problems: tuple[Reason, ...] = ()  # any of these refuses it

    @property
    def count(self) -> int:
        return self.resources.millicpu // 1000

    @property
    def fraction(self) -> int:
        """The millicpu that it requests beyond whole CPUs."""
        return self.resources.millicpu % 1000

    @property
    def confining_levels(self) -> list[frozenset[Level]]:
        """If it runs shared, it is in one domain of all the levels that it names, or else of the required."""
        align = [self.align] if self.align else []
        named = frozenset(align + [term.level for term in self.terms])
        required = frozenset(align + [term.level for term in self.terms if term.required])
        return [named] if required in (named, frozenset()) else [named, required]

    @property
    def aligned_levels(self) -> frozenset[Level]:
        """The levels at which `align` or the node's `alignment` wants it in a single domain."""
        if self.alignment is Alignment.BEST_EFFORT and not self.align:
            return _NO_LEVELS
        single_node = self.alignment is Alignment.SINGLE_NUMA_NODE
        return frozenset(filter(None, (self.align, Level.NUMA if single_node else None)))

    @property
    def located(self) -> bool:
        """Whether it asks to be in particular domains."""
        return self.mode is Mode.EXCLUSIVE or (self.mode is Mode.SHARED and bool(self.align or self.terms))

    @property
    def lenient_warnings(self) -> tuple[Reason, ...]:
        """Its warnings and its problems, for a container that is not to be refused over them."""
        return self.warnings + tuple(Reason(Code.IGNORED, f"ignored: {each.text}") for each in self.problems)

    @property
    def requires_place(self) -> bool:
        return self.align is not None or any(term.required for term in self.terms)
