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
        memory = annotations.choice(self.key, "local", "any")
        request.local_memory = memory == "local" if memory else not annotations.peer_flag("memory.preserve")

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.local_memory

    def admits(self, demand: Context, domain: CpuSet) -> bool:
        return demand.fits_memory(domain)

    def alternatives(self, demand: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if endangered := demand.would_fill(taken):
            numa = demand.ledger.domains.numa
            yield free - CpuSet.union([endangered, *(demand.would_fill(node.cpus) for node in numa)])
            yield free - endangered

    def complete(self, demand: Context, grant: Grant) -> None:
        if demand.memory and not demand.memory.fits_anywhere:
            text = f"its memory may come from any node: {short_of(demand.memory, 'the machine has')}"
            grant.notes += (Reason(Code.MISALIGNED, text),)
        elif _may_run_short(grant, demand.ledger):
            text = "it has no known request, and the limits that are bound to its nodes exceed their memory"
            grant.notes += (Reason(Code.UNKNOWN, f"it may run out of memory: {text}"),)

    def setting(self, demand: Context, free: CpuSet) -> str:
        return "too little unpromised memory or too few huge pages beside it"

    def lift(self, demand: Context) -> Context | None:
        return replace(demand.asking(local_memory=False), memory=None) if demand.aligned_levels else None

    def why_not(self, demand: Context, free: CpuSet) -> Iterator[Reason]:
        request, levels = demand.request, demand.aligned_levels
        cells = [cell.cpus for cell in demand.ledger.domains.cells(levels).touching(free or demand.pool)]
        roomy = [cell for cell in cells if len(cell & free) >= request.count] or cells
        if levels and roomy and not any(map(demand.fits_memory, roomy)):
            best = max(filter(None, map(demand.memory_in, roomy)), key=lambda each: sum(map(sum, each.rooms)))
            text = f"{alignment_setting(request)} wants its memory beside one {noun_of(levels)}"
            fix = f"ask for less, or set memory{OURS}: any"
            yield Reason(Code.NO_MEMORY, f"{text}: {short_of(best, 'the roomiest has')}; {fix}")


def _may_run_short(grant: Grant, ledger: Ledger) -> bool:
    size, domains = grant.request.resources, ledger.domains
    if size.counted_memory or not size.memory or grant.mems == domains.memory_nodes:
        return False
    return ledger.memory.overcommits(size, domains.cpus_near(grant.mems))
