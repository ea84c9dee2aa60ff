"""Devices: a container goes beside its GPUs and NICs, with CPUs in proportion on each of their nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from nri_plugin.model.annotation_keys import OURS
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

    def narrow(self, demand: Context, free: CpuSet) -> CpuSet:
        if _unknown_and_needed(demand):
            return EMPTY
        if not demand.needs_devices:
            return free
        if _full_sides(demand, free):
            return EMPTY
        outgrows = demand.aligned_levels and demand.request.count > len(demand.devices & demand.pool)
        if demand.request.mode is Mode.EXCLUSIVE and not outgrows:
            return free & demand.devices
        return free & demand.ledger.domains.cells(demand.aligned_levels).around(demand.devices)

    def admits(self, demand: Context, domain: CpuSet) -> bool:
        return demand.reaches_devices(domain)

    def alternatives(self, demand: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if demand.devices and not taken <= (sockets := demand.ledger.domains.sockets.around(demand.devices)):
            yield free & sockets

    def divide(self, demand: Context, free: CpuSet, tightest: CpuSet) -> Iterator[Shares]:
        domains, sides = demand.ledger.domains, _sides(demand.request, demand.ledger.domains)
        if len(sides) > 1 and (shares := deal(len(tightest), sides, free, domains, demand.request)):
            yield shares

    def unevenness(self, demand: Context, cpus: CpuSet) -> tuple[int, ...]:
        sides = _sides(demand.request, demand.ledger.domains)
        total = sum(sides.values())
        errors = (abs(len(cpus & side) * total - len(cpus) * devices) for side, devices in sides.items())
        return sum(not cpus & side for side in sides), sum(errors)

    def complete(self, demand: Context, grant: Grant) -> None:
        if grant.mems and grant.held and len(demand.device_sides) > 1:
            grant.mems |= demand.request.devices & demand.ledger.domains.memory_nodes

    def setting(self, demand: Context, free: CpuSet) -> str:
        return f"its devices on {listed('NUMA node', demand.request.devices)}"

    def lift(self, demand: Context) -> Context | None:
        if not (demand.needs_devices or _unknown_and_needed(demand)):
            return None
        return replace(demand.asking(devices=EMPTY, unlocated_devices=()), device_sides=[], devices=EMPTY)

    def why_not(self, demand: Context, free: CpuSet) -> Iterator[Reason]:
        request, ledger = demand.request, demand.ledger
        where = f"its devices are on {listed('NUMA node', request.devices)}"
        cells = ledger.domains.cells(demand.aligned_levels)
        if _unknown_and_needed(demand):
            text = f"align{OURS} wants it beside its devices, but {_unknown(request)}"
            yield Reason(Code.DEVICES, f"{text}; mend that, or remove align")
        elif not any(demand.reaches_devices(cell.cpus) for cell in cells):
            text = f"{where}, and no one {noun_of(demand.aligned_levels)} is beside them all"
            yield Reason(Code.DEVICES, f"{text}; {_kubelet_fix(ledger)}, or widen its alignment")
        elif full := _full_sides(demand, free):
            text = f"{where}, and one of those has no CPU to give{holders(ledger, full, request.pod)}"
            yield Reason(Code.DEVICES, f"{text}; make room there, or relax its alignment")
        elif not free <= demand.devices:
            text = f"{where}, with {on_offer(request, free & demand.devices)}"
            text += holders(ledger, demand.devices, request.pod)
            yield Reason(Code.DEVICES, f"{text}; make room there, or relax its alignment")

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        request, domains = grant.request, ledger.domains
        if request.unlocated_devices and len(domains.numa) > 1:
            yield Reason(Code.UNKNOWN, f"it may be far from its devices: {_unknown(request)}")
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


def _full_sides(demand: Context, free: CpuSet) -> CpuSet:
    """Those that have no CPU for a new container that should have some on each."""
    sides, request = _sides(demand.request, demand.ledger.domains), demand.request
    if request.mode is not Mode.EXCLUSIVE or demand.previous or not 1 < len(sides) <= request.count:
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


def _unknown_and_needed(demand: Context) -> bool:
    request = demand.request
    matters = request.align and len(demand.ledger.domains.numa) > 1 and not demand.previous
    return bool(request.unlocated_devices and matters)


def _unknown(request: Request) -> str:
    return f"no NUMA node is known for {'; '.join(request.unlocated_devices[:4])}"


def _kubelet_fix(ledger: Ledger) -> str:
    policy = ledger.pools.kubelet.topology_policy
    if policy in ("", "none"):
        return "have kubelet pick them together, with topologyManagerPolicy: single-numa-node or best-effort"
    return f"kubelet's topologyManagerPolicy {policy} found none together, so ask for fewer"
