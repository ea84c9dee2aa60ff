"""Claims: CPUs that another pod is expected to want go to this one only when nothing as good is free."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.base import Rule
from nri_plugin.topology.cpuset import CpuSet

if TYPE_CHECKING:
    from nri_plugin.policy.rules.context import Context


class AvoidReservations(Rule):
    """Spares what stopped containers had, and the CPUs of the rest of a pod or of replicas to come."""

    passed_over = "another pod has a claim on them"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(ledger.reservations)

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        claimed = context.ledger.reservations.of_others(context.request.pod.uid)
        if taken & (claimed | context.claimed_for_memory) and context.claimed_for_memory:
            yield free - claimed - context.claimed_for_memory
        if taken & claimed:
            yield free - claimed
