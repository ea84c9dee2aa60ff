"""`cpus: mixed`: a container's whole CPUs are exclusive, and it also runs on the shared CPUs near them."""

from collections.abc import Iterator
from enum import Enum, auto

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger, whole_cpus
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.holds import held_by, least_missed, suitable, usable
from nri_plugin.policy.rules.pool import Pool
from nri_plugin.policy.rules.wording import domains_of, holders, noun_of
from nri_plugin.policy.search.ideal import ideal_shape
from nri_plugin.policy.search.tightest import Spans
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains, Level

_SETTING = f"cpus{OURS}: mixed"


class Quota(Enum):
    """What becomes of a mixed container's CFS quota. Its cpuset no longer bounds its CPU time."""

    KEPT = auto()
    LIFTED = auto()  # as a pinned container's is


class Mixed(Rule[Quota]):
    """Adds the shared CPUs of its NUMA nodes to a pinned container, and leaves some there to be shared.

    What it requests beyond whole CPUs counts against those, as a confined container's request does.
    """

    def read(self, request: Request, annotations: Annotations) -> Quota | None:
        if Pool.of(request) != "mixed":
            return None
        # A profile's trust is not enough: `cpus: mixed` is a setting that profiles give to tenants.
        return Quota.LIFTED if annotations.config.trusts(request.pod.namespace) else Quota.KEPT

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        request, ledger, holding = context.request, context.ledger, context.rules_with(Rule.holds)
        own = held_by(holding, request, ledger.domains, context.previous)
        could_take = suitable(context, free)
        most = len(could_take) if holding else request.count
        for home in _homes(ledger, free):
            here, needed = ledger.shared & home, _needed_in(home, request, ledger)
            if len(here) < needed:
                free -= home
            elif len(here) - needed < most:
                at_risk = here & could_take & free
                free -= _to_leave(ledger.domains, at_risk, own, needed - len(here - at_risk))
        return free

    def shares(self, request: Request, domains: Domains, cpus: CpuSet) -> CpuSet:
        return domains.numa.around(cpus)

    def name(self, context: Context, free: CpuSet) -> str:
        return f"{_SETTING}, as too few shared CPUs would be left in the NUMA node"

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, left = context.request, self.narrow(context, free)
        room = max(context.cells.counts(usable(context, left)), default=0)
        if left != free and room < request.count:
            where = f" in one {noun_of(context.aligned_levels)}" if context.aligned_levels else ""
            text = (
                f"{_SETTING} wants {counted(request.count, 'exclusive CPU')} and shared ones in the same "
                f"NUMA node, but only {room} can be exclusive{where} if enough are to stay shared"
            ) + holders(context.ledger, free | context.ledger.held, request.pod)
            yield Reason(Code.NO_CPUS, f"{text}; ask for fewer, or make room")

    def ideal(self, grant: Grant, ledger: Ledger, actual: Spans, tightest: Spans) -> Spans:
        request, pool = grant.request, ledger.pools.allocatable
        if actual <= tightest or not grant.taken <= pool:
            return tightest
        return max(tightest, ideal_shape(request, ledger, offered_when_empty(request, ledger, pool)))

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        where, fraction = domains_of(ledger.domains, Level.NUMA, grant.domain), grant.request.fraction
        if not grant.domain & ledger.shared:
            text = f"no shared CPU is left in {where}, so it also runs on all the others; restart it"
            yield Reason(Code.OVERFLOWED, text)
        else:
            counts = f", where {fraction}m of its request counts" if fraction else ""
            yield Reason(Code.DETAIL, f"also runs on the shared CPUs of {where}{counts}")
        if self.of(grant.request) is Quota.KEPT:
            yield Reason(Code.DETAIL, "its CPU quota stays, as its namespace is not in trustedNamespaces")


def may_run_unthrottled(grant: Grant) -> bool:
    """Return whether `liftQuota` is for it: its cpuset bounds its CPU time, or the operator trusts it."""
    return bool(grant.exclusive.mask) and (not grant.domain.mask or Mixed.of(grant.request) is Quota.LIFTED)


def is_mixed(request: Request) -> bool:
    return request.mode is Mode.EXCLUSIVE and Mixed in request.settings


def offered_when_empty(request: Request, ledger: Ledger, pool: CpuSet) -> CpuSet:
    """Return what it could take of a pool on the empty machine. A mixed one leaves each NUMA node a CPU."""
    for node in ledger.domains.numa if is_mixed(request) else ():
        if not (node.cpus & ledger.pools.shareable) - pool:
            pool -= least_missed(ledger.domains, node.cpus & pool, 1)
    return pool


def _homes(ledger: Ledger, free: CpuSet) -> list[CpuSet]:
    """Return the domains in which its request could count: NUMA nodes, and then any that are around one."""
    numa = ledger.domains.numa
    nodes = [node.cpus for node in numa.touching(free)]
    around = [home for home in ledger.confined_load if home not in nodes and numa.inside(home) & free]
    return [*nodes, *sorted(around, key=len)]


def _needed_in(home: CpuSet, request: Request, ledger: Ledger) -> int:
    return max(1, whole_cpus(ledger.confined_load_in(home) + request.fraction))


def _to_leave(domains: Domains, cpus: CpuSet, own: CpuSet, count: int) -> CpuSet:
    """Return `count` of these CPUs, and its `own` only if there are no others."""
    others = least_missed(domains, cpus - own, count)
    return others | (least_missed(domains, cpus & own, count - len(others)) if own else EMPTY)
