"""`scope: pod`: all of a pod's containers get the same aligned domain, one with room for them all."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.pod import QoS, Resources
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger, whole_cpus
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.wording import holders, noun_of, on_offer
from nri_plugin.policy.search.tightest import lowest
from nri_plugin.support.text import describe_size
from nri_plugin.topology.cpuset import EMPTY, CpuSet

if TYPE_CHECKING:
    from nri_plugin.policy.rules.context import Context


class PodScope(Rule):
    """Keeps a pod in one domain. Its first container picks that, and earmarks CPUs there for the rest."""

    key = "scope"
    gives_way_to = "nodes"
    passed_over = "the rest of its pod might not fit there"

    def read(self, request: Request, annotations: Annotations) -> None:
        request.pod_scope = annotations.choice(self.key, "container", "pod") == "pod"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.pod_scope and bool(request.aligned_levels)

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        return free & (context.pod_domain or free)

    def admits(self, context: Context, domain: CpuSet) -> bool:
        if not context.opens_pod or context.previous:
            return True
        return fits_pod(context, context.ledger.domains.cells(context.aligned_levels).around(domain))

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        """After an init container as large as the pod, the rest may be as large again."""
        request, ledger, total = context.request, context.ledger, context.request.pod.total
        if context.opens_pod and not request.lasting and _still_to_run(request, ledger) != total:
            cells = ledger.domains.cells(context.aligned_levels).touching(free)
            roomy = CpuSet.union(cell.cpus for cell in cells if fits_pod(context, cell.cpus, total))
            if not taken <= roomy:
                yield free & roomy

    def setting(self, context: Context, free: CpuSet) -> str:
        what = "its pod is elsewhere" if context.pod_domain else "the whole pod does not fit there"
        return f"scope{OURS}: pod, as {what}"

    def lift(self, context: Context) -> Context:
        return context.asking(pod_scope=False)

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, ledger, noun = context.request, context.ledger, noun_of(context.aligned_levels)
        cells = ledger.domains.cells(context.aligned_levels).touching(free)
        if context.pod_domain:
            text = f"scope{OURS}: pod keeps it in its pod's {noun}, with "
            text += on_offer(request, free & context.pod_domain) + holders(
                ledger, context.pod_domain, request.pod
            )
        elif not any(fits_pod(context, cell.cpus) for cell in cells):
            total = _still_to_run(request, ledger)
            text = (
                f"scope{OURS}: pod wants all of its {total.millicpu}m and {describe_size(total.memory)} "
                f"in one {noun}, and none has that much room"
            ) + holders(ledger, ledger.pools.for_pods, request.pod)
        else:
            return
        yield Reason(Code.ALIGNMENT, f"{text}; ask for less, or use scope: container")


def fits_pod(context: Context, cell: CpuSet, total: Resources | None = None) -> bool:
    """Whether the whole pod would fit in `cell`, beside other such pods that are still starting."""
    request, ledger, pod = context.request, context.ledger, context.request.pod
    total = total or _still_to_run(request, ledger)
    isolated = ledger.pools.isolated - ledger.held if request.isolated else EMPTY
    cpus = ((ledger.shared | isolated) & cell) - ledger.reservations.earmarked_by_others(pod.uid)
    if len(cpus) * 1000 - ledger.confined_load_in(cell) < total.millicpu:
        return False
    # Any of a Guaranteed pod's containers may turn out to be exclusive, whatever this one is.
    exclusive, whole = cpus - ledger.pools.reserved, total.millicpu // 1000
    if context.roomy:
        cores, count = ledger.domains.cores, request.count
        exclusive, whole = cores.inside(exclusive), whole * -(-count // cores.width) * cores.width // count
    if pod.qos is QoS.GUARANTEED and len(exclusive) < whole:
        return False
    return not context.memory or ledger.memory.need(total, context.free_memory).fits(context.nodes_of(cell))


def rest_of_pod(grant: Grant, ledger: Ledger) -> CpuSet:
    """Under `scope: pod`, CPUs to claim for the containers still to come, once `grant` is in the ledger."""
    request = grant.request
    if not (request.pod_scope and request.aligned_levels and grant.cpus):
        return EMPTY
    started = sum(each.request.resources.millicpu for each in ledger.located[request.pod.uid])
    rest = whole_cpus(_still_to_run(request, ledger).millicpu - started)
    domain = ledger.domains.cells(request.aligned_levels).around(grant.cpus)
    free = (domain & ledger.pools.allocatable) - ledger.held - ledger.reservations.of_others(request.pod.uid)
    return CpuSet(lowest(free.mask, max(0, rest)))


def _still_to_run(request: Request, ledger: Ledger) -> Resources:
    """The pod's total, unless that was the size of an init container, which has finished."""
    if request.lasting:
        return request.lasting
    pod = request.pod
    finished = [
        last.millicpu
        for name, last in ledger.reservations.stopped_of(pod.uid).items()
        if name != request.name
    ]
    running = [each.request for each in ledger.located.get(pod.uid, ())]
    sidecars = sum(each.resources.millicpu for each in running if each.name != request.name)
    return request.resources if finished and max(finished) + sidecars >= pod.total.millicpu else pod.total
