"""`l3: exclusive`: no other container runs on its L3 caches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules import supply
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.smt import too_few_whole
from nri_plugin.topology.cpuset import CpuSet, listed

if TYPE_CHECKING:
    from nri_plugin.policy.rules.context import Context


class OwnL3(Rule):
    """It takes only caches that are wholly free, and keeps their other CPUs idle."""

    key = "l3"

    def read(self, request: Request, annotations: Annotations) -> None:
        if annotations.choice(self.key, "shared", "exclusive", privileged=("exclusive",)) == "exclusive":
            request.own_l3 = True
            annotations.need_exclusive(f"l3{OURS}: exclusive")

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return request.own_l3 and request.mode is Mode.EXCLUSIVE

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        return supply.in_whole_l3s(context.ledger, free)

    def setting(self, context: Context, free: CpuSet) -> str:
        return f"l3{OURS}: exclusive, as some of the cache's CPUs are in use or reserved"

    def lift(self, context: Context) -> Context:
        return context.asking(own_l3=False)

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        size, units = min(len(l3.cpus) for l3 in context.ledger.domains.l3), "L3 caches that nobody else uses"
        return too_few_whole(context, free, self.narrow(context, free), units, size, self.key)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        if shared := ledger.domains.l3.around(grant.taken) - grant.held:
            text = (
                f"l3{OURS}: exclusive is not met: it was found where others may use {listed('CPU', shared)}"
            )
            yield Reason(Code.UNMET, f"{text}; restart it")
