"""Reservations: CPUs that another pod will want go to this one only when nothing as good is free."""

from collections import Counter
from collections.abc import Iterator

from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import ORDINARY
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domain


class AvoidReservations(Rule[None]):
    """Avoids what stopped containers had, and the CPUs of the rest of a pod or of replicas to come."""

    passed_over = "they are reserved for another pod"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(ledger.reservations)

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        request, ledger, millicpu = context.request, context.ledger, context.request.resources.millicpu
        if request.mode is Mode.EXCLUSIVE:
            return
        if for_memory := _reserved_for_memory(context):
            yield Criterion.RESERVED_MEMORY, lambda cpus: bool(cpus & for_memory)
        if millicpu and (reserved := ledger.reservations.of_others(request.pod.uid)):
            rest = ledger.shared - reserved
            yield (
                Criterion.RESERVED_CPUS,
                lambda cpus: ledger.confined_load_in(cpus) + millicpu > 1000 * len(cpus & rest),
            )

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        reserved = context.ledger.reservations.of_others(context.request.pod.uid)
        if (for_memory := _reserved_for_memory(context)) and taken & (reserved | for_memory):
            yield free - reserved - for_memory
        if taken & reserved:
            yield free - reserved


def _reserved_for_memory(context: Context) -> CpuSet:
    """Return the CPUs of the nodes where it would take the memory that a stopped container will want back."""
    if not context.memory:
        return EMPTY
    numa, reserved = context.ledger.domains.numa, Counter[Domain]()
    for last in context.ledger.reservations.stopped_of_others(context.request.pod.uid):
        for node in (nodes := numa.touching(last.place)):
            reserved[node] += last.memory // len(nodes)
    room, wanted = context.memory.rooms[0], context.memory.wants[ORDINARY]
    return CpuSet.union(node.cpus for node in reserved if 0 <= room[node.index] - reserved[node] < wanted)
