"""How confined containers share out the domains among them."""

from collections.abc import Iterator

from nri_plugin.policy.ledger.ledger import Ledger, sum_inside
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score
from nri_plugin.topology.cpuset import CpuSet


class Gathering(Rule[None]):
    """Keeps confined containers together, which leaves whole domains to pinned ones."""

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.mode is Mode.SHARED

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        request, ledger, millicpu = context.request, context.ledger, context.request.resources.millicpu
        unspoilt = ledger.pools.allocatable - ledger.held

        def per_cpu(amount: int, cpus: CpuSet) -> float:
            return amount / len(cpus & ledger.shared)

        yield Criterion.AWAY_FROM_POD, lambda cpus: not cpus & context.near
        if millicpu:
            yield Criterion.FRAGMENTATION, lambda cpus: not ledger.confined_load_in(cpus)
            yield Criterion.FRAGMENTATION, lambda cpus: cpus <= unspoilt
        yield Criterion.HINT, lambda cpus: cpus != request.hint
        yield Criterion.REQUESTS, lambda cpus: per_cpu(ledger.confined_load_in(cpus) + millicpu, cpus)
        yield Criterion.TENANTS, lambda cpus: per_cpu(sum_inside(ledger.tenants, cpus) + 1, cpus)
