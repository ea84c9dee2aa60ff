"""`scope: pod`: all of a pod's containers get the same aligned domain, one with room for them all."""

from collections.abc import Iterator
from typing import NamedTuple

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.pod import QoS, Resources
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger, whole_cpus
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Isolation, Request
from nri_plugin.policy.rules.base import Context, Criterion, Rule
from nri_plugin.policy.rules.memory import memory_nodes_of
from nri_plugin.policy.rules.mixed import is_mixed
from nri_plugin.policy.rules.smt import WholeCores
from nri_plugin.policy.rules.wording import holders, noun_of, on_offer
from nri_plugin.policy.search.tightest import lowest
from nri_plugin.support.text import describe_size
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class WholePod(NamedTuple):
    """The setting of `scope: pod`."""

    lasting: Resources | None = None  # the pod's size, if the spec shows that its init containers are done
    padded: bool = False  # leave room for its containers' idle siblings too


class PodScope(Rule[WholePod]):
    """Keeps a pod in one domain. Its first container picks that, and reserves CPUs there for the rest."""

    key, values = "scope", ("container", "pod")
    gives_way_to = Criterion.NODES
    passed_over = "the rest of its pod might not fit there"

    def read(self, request: Request, annotations: Annotations) -> WholePod | None:
        if annotations.choice(self.key, *self.values) != "pod":
            return None
        return WholePod(annotations.spec.lasting_from(request.name) if annotations.spec else None)

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(self.of(request) and request.aligned_levels)

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        return free & (pod_domain(context) or free)

    def admits(self, context: Context, domain: CpuSet) -> bool:
        if not _opens_pod(context) or context.previous:
            return True
        return _fits_pod(context, context.cells.around(domain))

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        """Prefer room for the whole pod: after an init container as large as the pod, the rest may be too."""
        request, ledger, total = context.request, context.ledger, context.request.pod.total
        if _opens_pod(context) and not _setting(request).lasting and _still_to_run(request, ledger) != total:
            cells = context.cells.touching(free)
            roomy = CpuSet.union(cell.cpus for cell in cells if _fits_pod(context, cell.cpus, total))
            if not taken <= roomy:
                yield free & roomy

    def reserve(self, grant: Grant, ledger: Ledger) -> None:
        request, uid, rest = grant.request, grant.request.pod.uid, 0
        if grant.cpus:
            started = sum(each.request.resources.millicpu for each in ledger.located[uid])
            rest = max(0, whole_cpus(_still_to_run(request, ledger).millicpu - started))
        domain = ledger.domains.cells(request.aligned_levels).around(grant.cpus)
        free = (domain & ledger.pools.allocatable) - ledger.held - ledger.reservations.of_others(uid)
        ledger.reservations.earmark(uid, CpuSet(lowest(free.mask, rest)))

    def may_move(self, grant: Grant, ledger: Ledger) -> CpuSet:
        return grant.cpus

    def name(self, context: Context, free: CpuSet) -> str:
        what = "its pod is elsewhere" if pod_domain(context) else "the whole pod does not fit there"
        return f"scope{OURS}: pod, as {what}"

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, ledger, noun = context.request, context.ledger, noun_of(context.aligned_levels)
        cells = context.cells.touching(free)
        if pod_domain(context):
            text = f"scope{OURS}: pod keeps it in its pod's {noun}, with "
            text += on_offer(request, free & pod_domain(context)) + holders(
                ledger, pod_domain(context), request.pod
            )
        elif not any(_fits_pod(context, cell.cpus) for cell in cells):
            total = _still_to_run(request, ledger)
            text = (
                f"scope{OURS}: pod wants all of its {total.millicpu}m and {describe_size(total.memory)} "
                f"in one {noun}, and none has that much room"
            ) + holders(ledger, ledger.pools.for_pods, request.pod)
        else:
            return
        yield Reason(Code.ALIGNMENT, f"{text}; ask for less, or use scope: container")


def pod_domain(context: Context) -> CpuSet:
    """Return the domain of the pod's running containers, if it must join them."""
    if not (context.aligned_levels and PodScope.of(context.request)):
        return EMPTY
    return context.cells.around(context.ledger.cpus_of(context.request.pod.uid))


def with_padding(context: Context) -> Context | None:
    """Return the context that leaves room for its whole pod's idle siblings, if it picks the pod's domain."""
    request = context.request
    if not (WholeCores.of(request) and _opens_pod(context)):
        return None
    return context.asking(settings=request.settings | {PodScope: _setting(request)._replace(padded=True)})


def _setting(request: Request) -> WholePod:
    return PodScope.of(request) or WholePod()


def _opens_pod(context: Context) -> bool:
    return bool(context.aligned_levels and PodScope.of(context.request)) and not pod_domain(context)


def _fits_pod(context: Context, cell: CpuSet, total: Resources | None = None) -> bool:
    """Return whether the whole pod would fit in `cell`, beside other such pods that are still starting."""
    request, ledger, pod = context.request, context.ledger, context.request.pod
    total = total or _still_to_run(request, ledger)
    isolated = ledger.pools.isolated - ledger.held if request.isolation is not Isolation.NEVER else EMPTY
    cpus = ((ledger.shared | isolated) & cell) - ledger.reservations.earmarked_by_others(pod.uid)
    if len(cpus) * 1000 - ledger.confined_load_in(cell) < total.millicpu:
        return False
    # Any of a Guaranteed pod's containers may turn out to be exclusive, whatever this one is.
    exclusive, whole = cpus - ledger.pools.reserved, total.millicpu // 1000
    if _setting(request).padded:
        cores, count = ledger.domains.cores, request.count
        exclusive, whole = cores.inside(exclusive), whole * -(-count // cores.width) * cores.width // count
    if pod.qos is QoS.GUARANTEED and len(exclusive) < whole:
        return False
    if is_mixed(request) and len((ledger.shared | isolated) & ledger.domains.numa.around(cell)) <= whole:
        return False  # no shared CPU would be left beside it
    return not context.memory or ledger.memory.need(total, context.free_memory).fits(
        memory_nodes_of(context, cell)
    )


def _still_to_run(request: Request, ledger: Ledger) -> Resources:
    """Return the pod's total, unless that was the size of an init container, which has finished."""
    if lasting := _setting(request).lasting:
        return lasting
    pod = request.pod
    finished = [
        last.millicpu
        for name, last in ledger.reservations.stopped_of(pod.uid).items()
        if name != request.name
    ]
    running = [each.request for each in ledger.located.get(pod.uid, ())]
    sidecars = sum(each.resources.millicpu for each in running if each.name != request.name)
    return request.resources if finished and max(finished) + sidecars >= pod.total.millicpu else pod.total
