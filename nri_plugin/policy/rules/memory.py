"""`memory: local`: a container's memory is bound to the nodes of its CPUs, and as few others as it needs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.align import alignment_setting
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.wording import noun_of, short_of
from nri_plugin.topology.cpuset import CpuSet

if TYPE_CHECKING:
    from nri_plugin.policy.rules.context import Context


class LocalMemory(Rule):
    """Keeps a container where its memory fits, and off others' only node: memory nodes are a hard limit."""

    key = "memory"
    gives_way_to = "core_kind"  # a looser place is better than a neighbour's OOM kill
    passed_over = "its memory could have filled another pod's only node"

    def read(self, request: Request, annotations: Annotations) -> None:
        privileged = () if request.strict_memory else ("strict",)
        memory = annotations.choice(self.key, "local", "strict", "any", privileged=privileged)
        request.local_memory = memory != "any" if memory else not annotations.peer_flag("memory.preserve")
        request.strict_memory = (
            memory == "strict" if memory else request.strict_memory and request.local_memory
        )

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.local_memory

    def admits(self, context: Context, domain: CpuSet) -> bool:
        return context.fits_memory(domain)

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if endangered := context.would_fill(taken):
            numa = context.ledger.domains.numa
            yield free - CpuSet.union([endangered, *(context.would_fill(node.cpus) for node in numa)])
            yield free - endangered

    def complete(self, context: Context, grant: Grant) -> None:
        grant.memory_bound = context.request.strict_memory
        if context.memory and not context.memory.fits_anywhere:
            text = f"its memory may come from any node: {short_of(context.memory, 'the machine has')}"
            grant.notes += (Reason(Code.MISALIGNED, text),)
        elif grant.memory_bound and _may_run_short(grant, context.ledger):
            text = "it has no known request, and the limits that are bound to its nodes exceed their memory"
            grant.notes += (Reason(Code.UNKNOWN, f"it may run out of memory: {text}"),)

    def setting(self, context: Context, free: CpuSet) -> str:
        return "too little unpromised memory or too few huge pages beside it"

    def lift(self, context: Context) -> Context | None:
        return replace(context.asking(local_memory=False), memory=None) if context.aligned_levels else None

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, levels = context.request, context.aligned_levels
        cells = [cell.cpus for cell in context.ledger.domains.cells(levels).touching(free or context.pool)]
        roomy = [cell for cell in cells if len(cell & free) >= request.count] or cells
        if levels and roomy and not any(map(context.fits_memory, roomy)):
            best = max(
                filter(None, map(context.memory_in, roomy)), key=lambda each: sum(map(sum, each.rooms))
            )
            text = f"{alignment_setting(request)} wants its memory beside one {noun_of(levels)}"
            fix = f"ask for less, or set memory{OURS}: any"
            yield Reason(Code.NO_MEMORY, f"{text}: {short_of(best, 'the roomiest has')}; {fix}")


class AvailableMemory(Rule):
    """Avoids nodes whose memory others really use, promised or not, where another node is as tight."""

    passed_over = "its node had too little memory available"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.local_memory

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if taken & (short := context.short_of_memory):
            yield free - short


def _may_run_short(grant: Grant, ledger: Ledger) -> bool:
    size, domains = grant.request.resources, ledger.domains
    if size.counted_memory or not size.memory or grant.mems == domains.memory_nodes:
        return False
    return ledger.memory.overcommits(size, domains.cpus_near(grant.mems))
