"""How confined containers share out the domains among them."""

from collections.abc import Iterator

from nri_plugin.policy.ledger.ledger import Ledger, sum_inside
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score
from nri_plugin.policy.rules.scope import PodScope
from nri_plugin.topology.cpuset import CpuSet


class Gathering(Rule[None]):
    """Spreads confined containers that can burst, and keeps the rest together to leave domains whole."""

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.mode is Mode.SHARED

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        request, ledger, size = context.request, context.ledger, context.request.resources
        unspoilt = ledger.pools.allocatable - ledger.held

        def per_cpu(amount: int, cpus: CpuSet) -> float:
            return amount / len(cpus & ledger.shared)

        yield Criterion.AWAY_FROM_POD, lambda cpus: not cpus & context.near
        yield Criterion.CROWDING, lambda cpus: max(1, ledger.crowding(cpus, size))
        if size.millicpu and not _spreads(request):
            yield Criterion.FRAGMENTATION, lambda cpus: not ledger.confined_load_in(cpus)
            yield Criterion.FRAGMENTATION, lambda cpus: cpus <= unspoilt
        yield Criterion.HINT, lambda cpus: cpus != request.hint
        yield Criterion.LIMITS, lambda cpus: ledger.crowding(cpus, size)
        yield Criterion.REQUESTS, lambda cpus: per_cpu(ledger.confined_load_in(cpus) + size.millicpu, cpus)
        yield Criterion.TENANTS, lambda cpus: per_cpu(sum_inside(ledger.tenants, cpus) + 1, cpus)


def _spreads(request: Request) -> bool:
    """Return whether it can use more than its request, and could later be moved out of a pinned pod's way."""
    size = request.resources
    anchored = PodScope.of(request) or any(term.attracts for term in request.terms)
    return not anchored and not 0 < size.limit_millicpu <= size.millicpu
