"""The node's `alignment: restricted`: no more NUMA nodes than a container would need on an empty machine."""

from collections.abc import Iterator

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Alignment
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import MemoryNeed
from nri_plugin.policy.request.request import Isolation, Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.devices import sides_of
from nri_plugin.policy.rules.holds import suitable
from nri_plugin.policy.rules.mixed import offered_when_empty
from nri_plugin.policy.rules.wording import holders, short_of
from nri_plugin.policy.search.ideal import tightest_when_empty
from nri_plugin.policy.search.tightest import Spans
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class Restricted(Rule[None]):
    """Keeps a container to the fewest NUMA nodes. As in kubelet, those of its memory count too."""

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.alignment is Alignment.RESTRICTED

    def accepts(self, context: Context, spans: Spans) -> bool:
        if context.memory and not context.memory.fits_anywhere and _need_when_empty(context):
            return False
        return spans.nodes == 1 or spans.nodes <= _fewest_nodes(context)

    def name(self, context: Context, free: CpuSet) -> str:
        return "alignment: restricted"

    def lift(self, context: Context) -> Context:
        return context.asking(alignment=Alignment.BEST_EFFORT)

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, ledger, need = context.request, context.ledger, context.memory
        most = _fewest_nodes(context)
        wants = f"alignment: restricted wants it on {counted(most, 'NUMA node')}"
        parts = sorted(ledger.domains.numa.split(free.mask), key=lambda part: -part[1].bit_count())
        offered = sum(part.bit_count() for _, part in parts[:most])
        if offered < request.count:
            text = f"{wants}, and the roomiest offer {offered} of its {counted(request.count, 'CPU')}"
            text += holders(ledger, context.pool, request.pod)
            yield Reason(Code.ALIGNMENT, f"{text}; ask for fewer, or make room")
        roomy = [node.index for node, part in parts if part.bit_count() * most >= request.count]
        if not need or not roomy:
            return
        first = min(roomy, key=lambda node: (len(need.nodes_for((node,))), need.missing([node])))
        within = need.only([first, *(node for node in need.nodes_for((first,)) if node != first)][:most])
        if not within.fits_anywhere:
            text = f"{wants}, but {short_of(within, 'the best place with free CPUs has')}"
            yield Reason(Code.NO_MEMORY, f"{text}; ask for less, or set memory{OURS}: any")


def _fewest_nodes(context: Context) -> int:
    """Return how many it would span on the empty machine, given reservations, its rules and its devices."""
    request, ledger, need = context.request, context.ledger, _need_when_empty(context)
    pools = [context.pool, *[ledger.pools.isolated] * (request.isolation is Isolation.PREFERRED)]
    sides = ledger.domains.numa.indexes(context.beside_devices.mask) if len(sides_of(context)) > 1 else ()
    least = len(need.nodes_for(sides) if need and sides else sides)  # it is spread over its devices' nodes
    for pool in pools:
        cpus = suitable(context, offered_when_empty(request, ledger, pool))
        beside = cpus & context.beside_devices
        kept = beside if len(beside) >= request.count or sides else EMPTY
        if spans := tightest_when_empty(ledger.domains, cpus, request.count, kept, need):
            return max(spans.nodes, least)
    return len(ledger.domains.numa)  # it never fits, and that is for other rules to say


def _need_when_empty(context: Context) -> MemoryNeed | None:
    """Return its memory against the empty machine's, if it is counted and could ever fit."""
    need = context.memory and context.ledger.memory.need_when_empty(context.request.resources)
    return need if need and need.fits_anywhere else None
