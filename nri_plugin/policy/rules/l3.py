"""`l3: exclusive`: no other container runs on its L3 caches."""

from collections.abc import Iterator

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.holds import in_free_domains, too_few_whole
from nri_plugin.topology.cpuset import CpuSet, listed
from nri_plugin.topology.domains import Domains, Level


class OwnL3(Rule[bool]):
    """It takes only caches that are wholly free, and keeps their other CPUs idle."""

    key, values = "l3", ("shared", "exclusive")

    def read(self, request: Request, annotations: Annotations) -> bool | None:
        if annotations.choice(self.key, *self.values, privileged=("exclusive",)) != "exclusive":
            return None
        annotations.need_exclusive(f"l3{OURS}: exclusive")
        return True

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        return in_free_domains(Level.L3, context.ledger, free)

    def holds(self, request: Request, domains: Domains, taken: CpuSet) -> CpuSet:
        return domains.l3.around(taken)

    def name(self, context: Context, free: CpuSet) -> str:
        return f"l3{OURS}: exclusive, as some of the cache's CPUs are in use or reserved"

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        size, units = min(len(l3.cpus) for l3 in context.ledger.domains.l3), "L3 caches that nobody else uses"
        return too_few_whole(context, free, self.narrow(context, free), units, size, self.key)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        if shared := ledger.domains.l3.around(grant.taken) - grant.held:
            text = (
                f"l3{OURS}: exclusive is not met: it was found where others may use {listed('CPU', shared)}"
            )
            yield Reason(Code.UNMET, f"{text}; restart it")
