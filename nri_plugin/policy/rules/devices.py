"""Devices: a container goes beside its GPUs and NICs, with CPUs in proportion on each of their nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.pod import UNLISTED_DEVICES
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Rule, Shares
from nri_plugin.policy.rules.shares import deal
from nri_plugin.policy.rules.wording import holders, noun_of, on_offer
from nri_plugin.policy.search.tightest import Spans
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed
from nri_plugin.topology.domains import Domains

if TYPE_CHECKING:
    from nri_plugin.policy.rules.context import Context


class BesideDevices(Rule):
    """Puts a container beside its devices: a preference, which `align` or `alignment` makes a requirement."""

    gives_way_to = "nodes"
    passed_over = "its devices are on another socket"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(request.devices.mask or request.unlocated_devices)

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        if _unknown_and_needed(context):
            return EMPTY
        if not context.needs_devices:
            return free
        if _full_sides(context, free):
            return EMPTY
        outgrows = context.aligned_levels and context.request.count > len(context.devices & context.pool)
        if context.request.mode is Mode.EXCLUSIVE and not outgrows:
            return free & context.devices
        return free & context.ledger.domains.cells(context.aligned_levels).around(context.devices)

    def admits(self, context: Context, domain: CpuSet) -> bool:
        return context.reaches_devices(domain)

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if context.devices and not taken <= (
            sockets := context.ledger.domains.sockets.around(context.devices)
        ):
            yield free & sockets

    def divide(self, context: Context, free: CpuSet, tightest: CpuSet) -> Iterator[Shares]:
        domains, sides = context.ledger.domains, _sides(context.request, context.ledger.domains)
        if len(sides) > 1 and (shares := deal(len(tightest), sides, free, domains, context.request)):
            yield shares

    def unevenness(self, context: Context, cpus: CpuSet) -> tuple[int, ...]:
        sides = _sides(context.request, context.ledger.domains)
        total = sum(sides.values())
        errors = (abs(len(cpus & side) * total - len(cpus) * devices) for side, devices in sides.items())
        return sum(not cpus & side for side in sides), sum(errors)

    def complete(self, context: Context, grant: Grant) -> None:
        if grant.mems and grant.held and len(context.device_sides) > 1:
            grant.mems |= context.request.devices & context.ledger.domains.memory_nodes

    def setting(self, context: Context, free: CpuSet) -> str:
        return f"its devices on {listed('NUMA node', context.request.devices)}"

    def lift(self, context: Context) -> Context | None:
        if not (context.needs_devices or _unknown_and_needed(context)):
            return None
        return replace(context.asking(devices=EMPTY, unlocated_devices=()), device_sides=[], devices=EMPTY)

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, ledger = context.request, context.ledger
        where = f"its devices are on {listed('NUMA node', request.devices)}"
        cells = ledger.domains.cells(context.aligned_levels)
        if _unknown_and_needed(context):
            text = f"align{OURS} wants it beside its devices, but {_unknown(request)}"
            yield Reason(Code.DEVICES, f"{text}; mend that, or remove align")
        elif not any(context.reaches_devices(cell.cpus) for cell in cells):
            text = f"{where}, and no one {noun_of(context.aligned_levels)} is beside them all"
            yield Reason(Code.DEVICES, f"{text}; {_kubelet_fix(ledger)}, or widen its alignment")
        elif full := _full_sides(context, free):
            text = f"{where}, and one of those has no CPU to give{holders(ledger, full, request.pod)}"
            yield Reason(Code.DEVICES, f"{text}; make room there, or relax its alignment")
        elif not free <= context.devices:
            text = f"{where}, with {on_offer(request, free & context.devices)}"
            text += holders(ledger, context.devices, request.pod)
            yield Reason(Code.DEVICES, f"{text}; make room there, or relax its alignment")

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        request, domains = grant.request, ledger.domains
        if request.unlocated_devices and len(domains.numa) > 1:
            serious = request.align or request.unlocated_devices != UNLISTED_DEVICES
            yield Reason(
                Code.UNKNOWN if serious else Code.DETAIL,
                f"it may be far from its devices: {_unknown(request)}",
            )
        if not (beside := domains.cpus_near(request.devices)):
            return
        nodes = listed("NUMA node", request.devices)
        remote = CpuSet.of(n for n in request.devices if not grant.cpus & domains.cpus_near(CpuSet(1 << n)))
        if grant.held and (away := grant.cpus - beside):
            text = f"{len(away)} of its CPUs are not beside its devices on {nodes}"
            were_full = grant.free_before is not None and not (grant.free_before & beside) - grant.held
            yield Reason(Code.MISALIGNED, f"{text}, which had no more to give" if were_full else text)
        elif remote:
            fix = "ask for a CPU for each node, or make room there" if grant.held else "give it align"
            text = f"its devices on {listed('NUMA node', remote)} are remote, as it has no CPU there; {fix}"
            yield Reason(Code.MISALIGNED, text)
        elif _is_lopsided(grant, ledger):
            shares = " + ".join(str(len(grant.taken & side)) for side in _sides(request, domains))
            text = f"its CPUs are not in proportion to its devices on {nodes}: {shares}; make room there"
            yield Reason(Code.MISALIGNED, text)
        else:
            yield Reason(Code.DETAIL, f"beside its devices on {nodes}")

    def ideal(self, grant: Grant, ledger: Ledger, actual: Spans, tightest: Spans) -> Spans:
        sides = _sides(grant.request, ledger.domains)
        if len(sides) < 2:
            return tightest
        nodes = len(ledger.domains.numa.touching(CpuSet.union(sides)))
        return actual._replace(nodes=max(tightest.nodes, nodes))


def _sides(request: Request, domains: Domains) -> dict[CpuSet, int]:
    """The CPUs beside each of its devices' nodes, with how many devices are there."""
    sides: dict[CpuSet, int] = {}
    for node in request.devices:
        if side := domains.cpus_near(CpuSet(1 << node)):
            side = next((other for other in sides if other & side), side)
            sides[side] = sides.get(side, 0) + request.device_counts.get(node, 1)
    return sides


def _full_sides(context: Context, free: CpuSet) -> CpuSet:
    """Those that have no CPU for a new container that should have some on each."""
    sides, request = _sides(context.request, context.ledger.domains), context.request
    if request.mode is not Mode.EXCLUSIVE or context.previous or not 1 < len(sides) <= request.count:
        return EMPTY
    return CpuSet.union(side for side in sides if not side & free)


def _is_lopsided(grant: Grant, ledger: Ledger) -> bool:
    """Whether one side has more than a core less than its share."""
    sides, width = _sides(grant.request, ledger.domains), ledger.domains.cores.width
    for side, devices in sides.items():
        share = len(grant.taken) * devices // sum(sides.values())
        if len(grant.taken & side) + width < min(share, len(side & ledger.pools.allocatable)):
            return True
    return False


def _unknown_and_needed(context: Context) -> bool:
    request = context.request
    matters = request.align and len(context.ledger.domains.numa) > 1 and not context.previous
    # One that may have no devices at all is placed now, and moved if kubelet lists some.
    return bool(matters) and request.unlocated_devices not in ((), UNLISTED_DEVICES)


def _unknown(request: Request) -> str:
    return f"no NUMA node is known for {'; '.join(request.unlocated_devices[:4])}"


def _kubelet_fix(ledger: Ledger) -> str:
    policy = ledger.pools.kubelet.topology_policy
    if policy in ("", "none"):
        return "have kubelet pick them together, with topologyManagerPolicy: single-numa-node or best-effort"
    return f"kubelet's topologyManagerPolicy {policy} found none together, so ask for fewer"
