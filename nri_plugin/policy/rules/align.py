"""`align`, and the node's `alignment: single-numa-node`: a container lies in one domain."""

from collections.abc import Iterator

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Alignment
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.holds import usable
from nri_plugin.policy.rules.wording import holders, noun_of
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Level


class Align(Rule[None]):
    """Keeps a container in one domain. The search offers it one of its `aligned_levels` at a time."""

    key, values = "align", ("auto", *Level)

    def read(self, request: Request, annotations: Annotations) -> None:
        align = annotations.choice(self.key, *self.values)
        request.align = Level(align) if align and align != "auto" else None

    def settle(self, request: Request, annotations: Annotations) -> None:
        if request.mode is Mode.EXCLUSIVE:
            request.alignment = annotations.config.alignment
            request.node_insists |= request.alignment is not Alignment.BEST_EFFORT

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(request.aligned_levels)

    def name(self, context: Context, free: CpuSet) -> str:
        return alignment_setting(context.request)

    def lift(self, context: Context) -> Context:
        restricted = context.request.alignment is Alignment.RESTRICTED
        return context.asking(
            align=None, alignment=Alignment.RESTRICTED if restricted else Alignment.BEST_EFFORT
        )

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, ledger, count = context.request, context.ledger, context.request.count
        cells = [cell.cpus for cell in context.cells.touching(context.pool)]
        if request.mode is not Mode.EXCLUSIVE or not cells:
            return
        offers = {cell: len(usable(context, free & cell)) for cell in cells}
        roomiest, largest = (
            max(offers, key=offers.__getitem__),
            max(len(cell & context.pool) for cell in cells),
        )
        asked = f"{alignment_setting(request)} wants its {counted(count, 'CPU')} in one "
        asked += noun_of(context.aligned_levels)
        if largest < count:
            text = f"{asked}, but the largest has {largest} that can be exclusive; ask for fewer, or widen it"
            yield Reason(Code.ALIGNMENT, text)
        elif offers[roomiest] < count:
            which = "the roomiest" if free == context.free else "the roomiest that its other rules allow"
            text = (
                f"{asked}, but {which} has {offers[roomiest]} to give{holders(ledger, roomiest, request.pod)}"
            )
            yield Reason(Code.ALIGNMENT, f"{text}; ask for fewer, widen it, or make room")

    def is_met(self, grant: Grant, ledger: Ledger) -> bool:
        align = grant.request.align
        return not align or len(ledger.domains[align].touching(grant.cpus)) == 1

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        if not self.is_met(grant, ledger):
            text = f"{alignment_setting(grant.request)} is not met: it was found pinned across several"
            yield Reason(Code.UNMET, f"{text}; restart it")


def alignment_setting(request: Request) -> str:
    return f"align{OURS}: {request.align}" if request.align else f"alignment: {request.alignment}"
