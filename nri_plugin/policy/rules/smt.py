"""`smt`: whether a container shares cores, and how many of each core's threads it runs on."""

from collections.abc import Iterator
from enum import Enum, StrEnum, auto
from math import ceil
from typing import ClassVar, TypeVar

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.holds import too_few_whole
from nri_plugin.policy.search.tightest import lowest
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed
from nri_plugin.topology.domains import Domains

S = TypeVar("S")

_HIDE = "hide-hyperthreads"


class Smt(StrEnum):
    """How a container uses the threads of its cores."""

    AUTO = "auto"
    WHOLE_CORES = "whole-cores"
    SINGLE_THREAD = "single-thread"


class IdleSiblings(Enum):
    """What becomes of the threads that a container's count leaves over in its last core."""

    HELD = auto()
    LENT = auto()  # to pods that would else have no room


class _Threads(Rule[S]):
    """A value of `smt` that needs whole cores to be free."""

    key, values = "smt", tuple(Smt)
    value: ClassVar[Smt]

    def asked(self, annotations: Annotations) -> str | None:
        smt = annotations.choice(self.key, *self.values, peer=lambda: annotations.peer_flag(_HIDE))
        if smt == self.value:
            # Meaningless on shared CPUs rather than unmet, and often set for a pod with small sidecars.
            annotations.need_exclusive(f"smt{OURS}: {smt}", or_refuse=False)
        return smt or (Smt.SINGLE_THREAD if annotations.peer_flag(_HIDE) else None)

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        whole = context.ledger.domains.cores.inside(free)
        return whole if self.of(context.request) is IdleSiblings.HELD else whole | self._own(context, free)

    def _own(self, context: Context, free: CpuSet) -> CpuSet:
        """Return the CPUs that it had, or just those that were planned for it, if it can still have them.

        With an odd count it does not keep the whole of its last core, so another may have started there.
        """
        request, domains = context.request, context.ledger.domains
        planned = (e for e in (context.expected, request.hint) if e.mask and free <= domains.cores.around(e))
        own = (context.previous or next(planned, EMPTY)) & free
        if len(own) != request.count or domains.cores.count(own) > ceil(request.count / domains.cores.width):
            return EMPTY
        return own if self.takes(request, domains, self.runs_on(request, domains, own)) == own else EMPTY

    def name(self, context: Context, free: CpuSet) -> str:
        return f"smt{OURS}: {self.value}, as too few whole cores are free"

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        width = context.ledger.domains.cores.width if self.value is Smt.WHOLE_CORES else 1
        return too_few_whole(context, free, self.narrow(context, free), "whole cores", width, self.key)


class WholeCores(_Threads[IdleSiblings]):
    """Shares no core with another container."""

    value = Smt.WHOLE_CORES

    def read(self, request: Request, annotations: Annotations) -> IdleSiblings | None:
        by_default = annotations.config.whole_cores
        smt = self.asked(annotations) if annotations.steered else None
        if smt != self.value and (smt or not by_default):
            return None
        # The scheduler counts no idle sibling, so only the operator can set one aside for good.
        return IdleSiblings.HELD if by_default or annotations.trusts(self.key) else IdleSiblings.LENT

    def settle(self, request: Request, annotations: Annotations) -> None:
        if annotations.config.whole_cores and self.of(request) and request.mode is Mode.EXCLUSIVE:
            request.node_insists = True

    def holds(self, request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
        return domains.cores.around(taken)

    def lends(self, request: Request) -> bool:
        return self.of(request) is IdleSiblings.LENT

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        if shared := ledger.domains.cores.around(grant.taken) - grant.held:
            why = (
                "the scheduler does not count idle siblings"
                if self.lends(grant.request)
                else "it was found so"
            )
            text = f"it shares a core, as others may use {listed('CPU', shared)}: {why}"
            yield Reason(Code.UNMET, f"{text}; ask for a multiple of {ledger.domains.cores.width} CPUs")


class SingleThread(_Threads[bool]):
    """Runs on one thread of each core that it takes."""

    value = Smt.SINGLE_THREAD

    def read(self, request: Request, annotations: Annotations) -> bool | None:
        return (annotations.steered and self.asked(annotations) == self.value) or None

    def is_met(self, grant: Grant, ledger: Ledger) -> bool:
        return not grant.held or ledger.domains.cores.count(grant.cpus) == len(grant.cpus)

    def runs_on(self, request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
        return CpuSet(domains.cores.leaders(taken.mask))

    def takes(self, request: Request, domains: Domains, cpus: CpuSet) -> CpuSet:
        taken = cpus
        for cpu in cpus:
            siblings = domains.cores.around(CpuSet(1 << cpu)) - taken
            taken |= CpuSet(lowest(siblings.mask, max(0, request.count - len(taken))))
        return taken


def splits_cores(request: Request) -> bool:
    return not (WholeCores.of(request) or SingleThread.of(request))
