"""A grant in words: where it is, how tight, and why each better place lost."""

from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.rules import rules_of
from nri_plugin.policy.rules.wording import domains_of
from nri_plugin.policy.search.ideal import actual_and_ideal
from nri_plugin.policy.search.tightest import Spans
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed
from nri_plugin.topology.domains import Level

_SHAPE_NOUNS = ("NUMA node", "socket", "L3 cache", "core")


def runs_on(grant: Grant, ledger: Ledger) -> CpuSet:
    if grant.exclusive.mask:
        return grant.exclusive | shared_part(grant, ledger) if grant.domain.mask else grant.exclusive
    if grant.request.mode in (Mode.PLATFORM, Mode.RESERVED):
        return ledger.pools.reserved or ledger.shared
    return (grant.domain & ledger.shared) or ledger.shared


def shared_part(grant: Grant, ledger: Ledger) -> CpuSet:
    """Return the shared CPUs of a mixed container. Empty for any other."""
    return (grant.domain & ledger.shared) or ledger.shared if grant.mixed else EMPTY


def describe(grant: Grant, ledger: Ledger) -> tuple[list[Reason], bool | None]:
    """Return its reasons, and for an exclusive container whether it is as tight as it could ever be."""
    request, aligned = grant.request, None
    if grant.exclusive:
        reasons = [*_pinned(grant, ledger), *_remarks(grant, ledger)]
        aligned = all(reason.code is not Code.MISALIGNED for reason in (*reasons, *grant.notes))
        if aligned and request.devices.unlocated and len(ledger.domains.numa) > 1:
            aligned = None
    elif grant.confined:
        reasons = [*_confined(grant, ledger), *_remarks(grant, ledger)]
    elif request.mode is Mode.UNTOUCHED:
        reasons = [Reason(Code.UNTOUCHED, f"left alone: {request.why}")]
    elif grant.only_shared:
        reasons = [Reason(Code.SHARED, f"shares CPUs: {request.why}")] if request.why else []
    else:
        code = Code.PLATFORM if request.mode is Mode.PLATFORM else Code.SHARED
        where = f"reserved {listed('CPU', ledger.pools.reserved)}" if ledger.pools.reserved else "shared CPUs"
        reasons = [Reason(code, f"runs on the {where}: {request.why}")]
    return reasons, aligned


def _remarks(grant: Grant, ledger: Ledger) -> list[Reason]:
    return [remark for rule in rules_of(grant.request, ledger) for remark in rule.remarks(grant, ledger)]


def _pinned(grant: Grant, ledger: Ledger) -> list[Reason]:
    domains = ledger.domains
    actual, ideal = actual_and_ideal(grant, ledger)
    for rule in rules_of(grant.request, ledger):
        ideal = rule.ideal(grant, ledger, actual, ideal)
    where = ", ".join(domains_of(domains, level, grant.cpus) for level in (Level.L3, Level.NUMA))
    text = (
        f"pinned to {listed('CPU', grant.cpus)}: {counted(actual.cores, 'core')} in {where}; {_memory(grant)}"
    )
    reasons = [Reason(Code.PINNED, text)]
    if idle := grant.held - grant.cpus:
        reasons.append(Reason(Code.DETAIL, f"also holds {listed('CPU', idle)}, idle"))
    if actual > ideal:
        reasons.append(Reason(Code.MISALIGNED, _looser(actual, ideal)))
    return reasons


def _looser(actual: Spans, ideal: Spans) -> str:
    spans = [
        f"{counted(has, noun)} (not {could})"
        for noun, has, could in zip(_SHAPE_NOUNS, actual, ideal, strict=True)
        if has > could
    ]
    return (
        f"misaligned: it spans {', '.join(spans)}, more than on an empty node; restart it when there is room"
    )


def _confined(grant: Grant, ledger: Ledger) -> list[Reason]:
    levels = [level for level in Level if is_confined_at(level, grant, ledger)]
    where = ", ".join(domains_of(ledger.domains, level, grant.cpus) for level in levels)
    reasons = [Reason(Code.CONFINED, f"confined to the shared CPUs of {where}; {_memory(grant)}")]
    left = len(grant.cpus & ledger.shared)
    if not left:
        text = f"pinned pods have filled {where}, so it runs on all shared CPUs; give it a CPU request"
        reasons.append(Reason(Code.OVERFLOWED, text))
    elif grant.request.resources.millicpu and ledger.confined_load_in(grant.cpus) > 1000 * left:
        text = (
            f"{where} has {counted(left, 'shared CPU')} left, too few for the requests in it; restart the pod"
        )
        reasons.append(Reason(Code.NEEDS_RESTART, text))
    return reasons


def is_confined_at(level: Level, grant: Grant, ledger: Ledger) -> bool:
    return level in grant.request.confining_levels[0] and len(ledger.domains[level].touching(grant.cpus)) == 1


def _memory(grant: Grant) -> str:
    if not grant.mems:
        return "memory from any node"
    nodes = listed("node", grant.mems)
    return f"memory from {nodes} only" if grant.memory_bound else f"memory from {nodes} first"
