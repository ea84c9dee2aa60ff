"""`smt`: whether a container shares cores, and how many of each core's threads it runs on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request, Smt
from nri_plugin.policy.rules import supply
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.wording import holders
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import CpuSet, listed

if TYPE_CHECKING:
    from nri_plugin.policy.rules.context import Context


class Threads(Rule):
    """`whole-cores` keeps a core's spare threads idle. `single-thread` runs on one thread of each core."""

    key = "smt"

    def read(self, request: Request, annotations: Annotations) -> None:
        if smt := annotations.choice(self.key, *Smt):
            # The scheduler counts no spare thread, so only the operator can set one aside for good.
            request.lends_spares = smt == Smt.WHOLE_CORES != request.smt and not annotations.trusted
            request.smt = Smt(smt)
            if smt != Smt.AUTO:
                # Meaningless on shared CPUs rather than unmet, and often set for a pod with small sidecars.
                annotations.need_exclusive(f"smt{OURS}: {smt}", or_refuse=False)
        elif annotations.peer_flag("hide-hyperthreads"):
            request.smt = Smt.SINGLE_THREAD

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.smt is not Smt.AUTO and request.mode is Mode.EXCLUSIVE

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        return supply.in_whole_cores(context.request, context.ledger, free, context.previous)

    def setting(self, context: Context, free: CpuSet) -> str:
        return f"smt{OURS}: {context.request.smt}, as too few whole cores are free"

    def lift(self, context: Context) -> Context:
        return context.asking(smt=Smt.AUTO)

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        width = context.ledger.domains.cores.width if context.request.smt is Smt.WHOLE_CORES else 1
        return too_few_whole(context, free, self.narrow(context, free), "whole cores", width, self.key)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        shared = ledger.domains.cores.around(grant.taken) - grant.held
        if grant.request.smt is Smt.WHOLE_CORES and shared:
            why = (
                "the scheduler does not count idle spares"
                if grant.request.lends_spares
                else "it was found so"
            )
            text = f"it shares a core, as others may use {listed('CPU', shared)}: {why}"
            yield Reason(Code.UNMET, f"{text}; ask for a multiple of {ledger.domains.cores.width} CPUs")


def too_few_whole(
    context: Context, free: CpuSet, whole: CpuSet, units: str, size: int, key: str
) -> Iterator[Reason]:
    """For a rule that takes only whole units of `size` CPUs, and keeps the rest of the last one idle."""
    request, ledger = context.request, context.ledger
    wants, rounded = f"it needs {counted(request.count, 'exclusive CPU')}", -(-request.count // size) * size
    if len(whole) < request.count:
        text = f"{wants} in {units}, but only {len(whole)} of the {len(free)} free CPUs qualify"
        text += holders(ledger, ledger.domains.cores.around(free) - free, request.pod)
    elif request.count <= ledger.spare < rounded:
        text = f"{wants} ({rounded} with idle spares), but only {ledger.spare} can leave the shared pool"
    else:
        return
    yield Reason(Code.NO_CPUS, f"{text}; ask for fewer, or change {key}{OURS}")
