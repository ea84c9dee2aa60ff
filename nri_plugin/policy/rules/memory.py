"""`memory`: a container's memory is counted on the nodes of its CPUs, and as few others as it needs."""

from collections.abc import Iterator
from dataclasses import replace

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import ORDINARY, MemoryNeed, Nodes
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.align import alignment_setting
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score
from nri_plugin.policy.rules.wording import noun_of, short_of
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class LocalMemory(Rule[bool]):
    """Keeps a container where its memory fits, and off others' only node. A true setting binds it."""

    key, values = "memory", ("local", "strict", "any")
    gives_way_to = Criterion.CORE_KIND  # a looser place is better than a neighbour's OOM kill
    passed_over = "its memory could have filled another pod's only node"

    def read(self, request: Request, annotations: Annotations) -> bool:
        by_default = annotations.config.strict_memory
        privileged = () if by_default else ("strict",)
        memory = annotations.choice(
            self.key,
            *self.values,
            privileged=privileged,
            peer=lambda: annotations.peer_flag("memory.preserve"),
        )
        request.local_memory = memory != "any" if memory else not annotations.peer_flag("memory.preserve")
        return memory == "strict" if memory else by_default and request.local_memory

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.local_memory

    def admits(self, context: Context, domain: CpuSet) -> bool:
        return fits_memory(context, domain)

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        if context.request.mode is not Mode.EXCLUSIVE:
            book, size = context.ledger.memory, context.request.resources
            yield Criterion.FILLS_A_NODE, lambda cpus: bool(_would_fill(context, cpus))
            yield Criterion.MEMORY_FITS, lambda cpus: not fits_memory_beside(context, cpus)
            yield Criterion.MEMORY_LIMITS, lambda cpus: book.overcommits(size, cpus)

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if endangered := _would_fill(context, taken):
            numa = context.ledger.domains.numa
            yield free - CpuSet.union([endangered, *(_would_fill(context, node.cpus) for node in numa)])
            yield free - endangered

    def complete(self, context: Context, grant: Grant) -> None:
        grant.memory_bound = bool(self.of(context.request))
        if context.memory and not context.memory.fits_anywhere:
            text = f"its memory may come from any node: {short_of(context.memory, 'the machine has')}"
            grant.notes += (Reason(Code.MISALIGNED, text),)
        elif grant.memory_bound and _may_run_short(grant, context.ledger):
            text = "it has no known request, and the limits that are bound to its nodes exceed their memory"
            grant.notes += (Reason(Code.UNKNOWN, f"it may run out of memory: {text}"),)

    def may_move(self, grant: Grant, ledger: Ledger) -> CpuSet:
        return ledger.domains.cpus_near(grant.mems) if grant.memory_bound else super().may_move(grant, ledger)

    def name(self, context: Context, free: CpuSet) -> str:
        return "too little unpromised memory or too few huge pages beside it"

    def lift(self, context: Context) -> Context | None:
        return replace(context.asking(local_memory=False), memory=None) if context.aligned_levels else None

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, levels = context.request, context.aligned_levels
        cells = [cell.cpus for cell in context.cells.touching(free or context.pool)]
        roomy = [cell for cell in cells if len(cell & free) >= request.count] or cells
        if levels and roomy and not any(fits_memory(context, cell) for cell in roomy):
            best = max(
                filter(None, (memory_in(context, cell) for cell in roomy)),
                key=lambda each: sum(map(sum, each.rooms)),
            )
            text = f"{alignment_setting(request)} wants its memory beside one {noun_of(levels)}"
            fix = f"ask for less, or set memory{OURS}: any"
            yield Reason(Code.NO_MEMORY, f"{text}: {short_of(best, 'the roomiest has')}; {fix}")


class AvailableMemory(Rule[None]):
    """Avoids nodes whose memory others really use, promised or not, where another node is as tight."""

    passed_over = "its node had too little memory available"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.local_memory

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        if context.request.mode is not Mode.EXCLUSIVE and (short := _short_nodes(context)):
            yield Criterion.MEMORY_AVAILABLE, lambda cpus: bool(cpus & short)

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if taken & (short := _short_nodes(context)):
            yield free - short


def _may_run_short(grant: Grant, ledger: Ledger) -> bool:
    size, domains = grant.request.resources, ledger.domains
    if size.counted_memory or not size.memory or grant.mems == domains.memory_nodes:
        return False
    return ledger.memory.overcommits(size, domains.cpus_near(grant.mems))


def memory_nodes_of(context: Context, cell: CpuSet) -> list[int]:
    """Return the nodes that may serve memory: all the aligned domain's, even if it gets only a part."""
    domains = context.ledger.domains
    nodes = [node.index for node in domains.numa.touching(context.cells.around(cell))]
    # A node with no memory of its own is served by its nearest neighbour.
    if not any(domains.mems_of[node] for node in nodes):
        return list(context.ledger.memory.nearest(tuple(nodes)))
    return nodes


def memory_in(context: Context, cell: CpuSet) -> MemoryNeed | None:
    """Return its memory, kept to the nodes of an aligned domain. Check `fits_memory` first."""
    return context.memory and context.memory.only(memory_nodes_of(context, cell))


def fits_memory(context: Context, cell: CpuSet) -> bool:
    return not context.memory or context.memory.fits(memory_nodes_of(context, cell))


def fits_memory_beside(context: Context, cpus: CpuSet) -> bool:
    return not context.memory or context.memory.fits(context.ledger.domains.numa.indexes(cpus.mask))


def nodes_for(context: Context, cpus: CpuSet) -> Nodes:
    """Return the NUMA nodes of these CPUs, and any others that its memory would need."""
    local, need = context.ledger.domains.numa.indexes(cpus.mask), context.memory
    return need.nodes_for(local) if need and need.fits_anywhere else local


def _would_fill(context: Context, cpus: CpuSet) -> CpuSet:
    """Return the CPUs of the nodes that its memory could fill from `cpus`, and are another's only one."""
    need = context.memory
    if not need or min(need.rooms[0]) >= need.wants[ORDINARY]:
        return EMPTY
    local, wanted = context.ledger.domains.numa.touching(cpus), need.wants[ORDINARY]
    short = [node for node in local if need.rooms[0][node.index] * len(local) < wanted]
    return CpuSet.union(node.cpus for node in short if node.index in need.only_nodes)


def _short_nodes(context: Context) -> CpuSet:
    """Return the CPUs of the nodes that really have less memory available than it may use."""
    need = context.memory
    if not (need and need.available) or context.previous:
        return EMPTY
    numa = context.ledger.domains.numa
    return CpuSet.union([node.cpus for node in numa if need.available[node.index] < need.wants[ORDINARY]])
