"""What a placement rule can do. Each method's default does nothing, so a rule defines only what it needs."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, ClassVar, NamedTuple

if TYPE_CHECKING:
    from nri_plugin.model.reasons import Reason
    from nri_plugin.policy.ledger.grant import Grant
    from nri_plugin.policy.ledger.ledger import Ledger
    from nri_plugin.policy.request.annotations import Annotations
    from nri_plugin.policy.request.request import Request
    from nri_plugin.policy.rules.context import Context
    from nri_plugin.policy.search.tightest import Spans
    from nri_plugin.topology.cpuset import CpuSet

Shares = list[tuple["CpuSet", int]]  # each a set of CPUs, and how many to take from it


class Rank(NamedTuple):
    """The order in which placements are judged. Less is better."""

    given_up: int  # CPUs that a resized container loses
    away_from_devices: int
    core_kind: int
    nodes: int
    preferences_missed: int  # the weight of its preferred terms that are not met
    sockets: int
    l3s: int
    cores: int


class Rule:
    """One thing that decides where a container may go: its annotation, its test and its words."""

    key = ""
    """Its annotation is KEY.topology.nri.io."""
    gives_way_to: ClassVar[str] = "cores"
    """One of its `alternatives` must be no worse in this field of `Rank` and those before it."""
    divides: ClassVar[str] = "nodes"
    """Its `unevenness` counts just before this field of `Rank`."""
    passed_over = ""
    """What is wrong with a place that its `alternatives` leave out."""

    # Reading

    def read(self, request: Request, annotations: Annotations) -> None:
        """Note in `request` what its annotation asks for."""

    def applies(self, request: Request, ledger: Ledger) -> bool:
        """Whether this container has the rule. If not, nothing below is called."""
        return True

    # Placing. The reply waits for these, so they build no text.

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        """Drop the CPUs that can never do."""
        return free

    def admits(self, context: Context, domain: CpuSet) -> bool:
        """Whether a container that must be in one domain may be in this one."""
        return True

    def accepts(self, context: Context, rank: Rank) -> bool:
        """Whether a placement that ranks so will do."""
        return True

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterable[CpuSet]:
        """Parts of `free` to try instead of the choice `taken`, the best first."""
        return ()

    def divide(self, context: Context, free: CpuSet, tightest: CpuSet) -> Iterable[Shares]:
        """Ways to share as many CPUs as are in `tightest` among parts of `free`, the best first."""
        return ()

    def unevenness(self, context: Context, cpus: CpuSet) -> tuple[int, ...]:
        """How far these are from the shares that `divide` aims at. Less is better."""
        return ()

    def complete(self, context: Context, grant: Grant) -> None:
        """Add to a grant whose CPUs are chosen."""

    # Refusing and explaining

    def setting(self, context: Context, free: CpuSet) -> str:
        """What to call it, where it rules out these CPUs."""
        return self.key

    def lift(self, context: Context) -> Context | None:
        """The context as it would be without this rule. None if the rule never refuses it."""
        return None

    def why_not(self, context: Context, free: CpuSet) -> Iterable[Reason]:
        """Why none of `free` will do, with figures and a way out."""
        return ()

    # Running containers

    def is_met(self, grant: Grant, ledger: Ledger) -> bool:
        """Whether a container that was found running may stay where it is."""
        return True

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterable[Reason]:
        """What there is to say of a container that has its place."""
        return ()

    def ideal(self, grant: Grant, ledger: Ledger, actual: Spans, tightest: Spans) -> Spans:
        """The shape that counts as aligned, if the rule makes that looser than `tightest`."""
        return tightest
