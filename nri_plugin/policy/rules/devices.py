"""Devices: a container goes beside its GPUs and NICs, with CPUs in proportion on each of their nodes."""

from collections.abc import Iterator

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Alignment
from nri_plugin.model.pod import NO_DEVICES, UNLISTED_DEVICES
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score, Shares
from nri_plugin.policy.rules.holds import suitable
from nri_plugin.policy.rules.memory import memory_nodes_of
from nri_plugin.policy.rules.mixed import offered_when_empty
from nri_plugin.policy.rules.shares import deal
from nri_plugin.policy.rules.wording import holders, noun_of, on_offer
from nri_plugin.policy.search.tightest import Spans
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed
from nri_plugin.topology.domains import Domains


class BesideDevices(Rule[None]):
    """Puts a container beside its devices: a preference, which `align` or `alignment` makes a requirement."""

    gives_way_to = Criterion.NODES
    passed_over = "its devices are on another socket"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(request.devices.counts or request.devices.unlocated)

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        if _unknown_and_needed(context):
            return EMPTY
        if not _must_be_beside(context):
            return free
        if _full_sides(context, free):
            return EMPTY
        if context.request.mode is Mode.EXCLUSIVE and not outgrows_devices(context):
            return free & context.beside_devices
        return free & context.cells.around(context.beside_devices)

    def admits(self, context: Context, domain: CpuSet) -> bool:
        return _reaches(context, domain)

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        if (beside := context.beside_devices) and context.request.mode is Mode.EXCLUSIVE:
            yield Criterion.DEVICES, lambda cpus: remoteness(context, cpus)
            yield Criterion.REMOTE_CPUS, lambda cpus: len(cpus - beside)
        elif beside:
            yield Criterion.DEVICES, lambda cpus: not cpus & beside

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        if context.beside_devices and not taken <= (
            sockets := context.ledger.domains.sockets.around(context.beside_devices)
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
        if grant.mems and grant.held and len(sides_of(context)) > 1:
            grant.mems |= context.request.devices.nodes & context.ledger.domains.memory_nodes

    def name(self, context: Context, free: CpuSet) -> str:
        return f"its devices on {listed('NUMA node', context.request.devices.nodes)}"

    def lift(self, context: Context) -> Context | None:
        if not (_must_be_beside(context) or _unknown_and_needed(context)):
            return None
        return context.asking(devices=NO_DEVICES)

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        request, ledger = context.request, context.ledger
        where = f"its devices are on {listed('NUMA node', request.devices.nodes)}"
        cells = context.cells
        if _unknown_and_needed(context):
            text = f"align{OURS} wants it beside its devices, but {_unknown(request)}"
            yield Reason(Code.DEVICES, f"{text}; mend that, or remove align")
        elif not any(_reaches(context, cell.cpus) for cell in cells):
            text = f"{where}, and no one {noun_of(context.aligned_levels)} is beside them all"
            yield Reason(Code.DEVICES, f"{text}; {_ways_to_span(context)}")
        elif full := _full_sides(context, free):
            text = f"{where}, and one of those has no CPU to give{holders(ledger, full, request.pod)}"
            yield Reason(Code.DEVICES, f"{text}; make room there, or relax its alignment")
        elif not free <= context.beside_devices:
            text = f"{where}, with {on_offer(request, free & context.beside_devices)}"
            text += holders(ledger, context.beside_devices, request.pod)
            yield Reason(Code.DEVICES, f"{text}; make room there, or relax its alignment")

    def may_move(self, grant: Grant, ledger: Ledger) -> CpuSet:
        return ledger.domains.cpus_near(grant.request.devices.nodes) or super().may_move(grant, ledger)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        request, domains = grant.request, ledger.domains
        if request.devices.unlocated and len(domains.numa) > 1:
            serious = request.align or request.devices.unlocated != UNLISTED_DEVICES
            yield Reason(
                Code.UNKNOWN if serious else Code.DETAIL,
                f"it may be far from its devices: {_unknown(request)}",
            )
        if not (beside := domains.cpus_near(request.devices.nodes)):
            return
        nodes = listed("NUMA node", request.devices.nodes)
        remote = CpuSet.of(
            n for n in request.devices.nodes if not grant.cpus & domains.cpus_near(CpuSet(1 << n))
        )
        if grant.held and not grant.cpus & beside:
            text = f"its CPUs are not beside its devices on {nodes}, which are remote"
            if grant.free_before is not None and (left := len(grant.free_before & beside)) < request.count:
                text += f": {left} of the {request.count} that it needs were free there"
            yield Reason(Code.MISALIGNED, text)
        elif grant.held and (away := grant.cpus - beside):
            text = f"{len(away)} of its CPUs are not beside its devices on {nodes}"
            were_full = grant.free_before is not None and not (grant.free_before & beside) - grant.held
            yield Reason(Code.MISALIGNED, f"{text}, which had no more to give" if were_full else text)
        elif remote:
            fix = _ways_to_reach(grant, ledger)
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


def sides_of(context: Context) -> list[CpuSet]:
    """Return the CPUs beside each of its devices' nodes."""
    near = (context.ledger.domains.cpus_near(CpuSet(1 << node)) for node in context.request.devices.counts)
    return list(filter(None, near))


def remoteness(context: Context, cpus: CpuSet) -> float:
    """Return how many NUMA nodes of these CPUs are not beside its devices. Straddling sockets outweighs all.

    So a few CPUs beside its devices are worth a split only where they spare it a whole remote node.
    """
    domains, beside = context.ledger.domains, context.beside_devices
    if not beside or cpus <= beside:
        return 0
    own_sockets = domains.sockets.around(beside)
    straddles = bool(cpus & own_sockets and cpus - own_sockets)
    remote = straddles * len(domains.numa) + len(domains.numa.touching(cpus - beside))
    if len(context.request.devices.counts) > 1 and len(domains.numa.touching(cpus)) > 1:
        return remote + len(cpus - beside) / (len(cpus) + 1)  # with devices on several, nearer beats fewer
    return remote


def outgrows_devices(context: Context) -> bool:
    """Return whether its CPUs could not all be beside its devices, even on the empty machine."""
    return context.request.count > len(_ever_free(context, context.beside_devices))


def _ever_free(context: Context, cpus: CpuSet) -> CpuSet:
    """Return those of these CPUs that it could take on the empty machine."""
    return suitable(context, offered_when_empty(context.request, context.ledger, context.pool) & cpus)


def _must_be_beside(context: Context) -> bool:
    """Return whether nearness is required. The node's `alignment` asks only for what could ever be had."""
    request, beside = context.request, context.beside_devices
    if not beside or request.align:
        return bool(beside)
    if request.alignment is Alignment.BEST_EFFORT or outgrows_devices(context):
        return False
    if not (context.aligned_levels and context.memory):
        return True
    need = context.ledger.memory.need_when_empty(request.resources)
    return need.fits(memory_nodes_of(context, beside))


def _reaches(context: Context, cpus: CpuSet) -> bool:
    """Return whether the aligned domain of these CPUs is beside every one of its devices."""
    return not _must_be_beside(context) or all(
        context.cells.around(cpus) & side for side in sides_of(context)
    )


def _sides(request: Request, domains: Domains) -> dict[CpuSet, int]:
    """Return the CPUs beside each of its devices' nodes, with how many devices are there."""
    sides: dict[CpuSet, int] = {}
    for node in request.devices.nodes:
        if side := domains.cpus_near(CpuSet(1 << node)):
            side = next((other for other in sides if other & side), side)
            sides[side] = sides.get(side, 0) + request.devices.counts[node]
    return sides


def _full_sides(context: Context, free: CpuSet) -> CpuSet:
    """Return those that have no CPU for a new container that should have some on each."""
    sides, request = _sides(context.request, context.ledger.domains), context.request
    if request.mode is not Mode.EXCLUSIVE or context.previous or not 1 < len(sides) <= request.count:
        return EMPTY
    full = (side for side in sides if not side & free)
    return CpuSet.union(side for side in full if _ever_free(context, side))


def _is_lopsided(grant: Grant, ledger: Ledger) -> bool:
    """Return whether one side has more than a core less than its share."""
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
    return bool(matters) and request.devices.unlocated not in ((), UNLISTED_DEVICES)


def _unknown(request: Request) -> str:
    return f"no NUMA node is known for {'; '.join(request.devices.unlocated[:4])}"


def _ways_to_span(context: Context) -> str:
    """Return advice for a container that is to lie in one domain, where its devices lie in several."""
    request, ledger = context.request, context.ledger
    if request.alignment is Alignment.SINGLE_NUMA_NODE:
        ways = ["give the node alignment: restricted", *[f"remove align{OURS}"] * bool(request.align)]
        fix = " and ".join(ways)
    else:
        one_socket = len(ledger.domains.sockets.touching(context.beside_devices)) == 1
        fix = f"{'widen' if one_socket else 'remove'} align{OURS}{' to socket' * one_socket}"
        fix += ", so that it runs beside them all"
    if ledger.pools.kubelet.topology_policy in ("", "none") and _one_node_may_do(request, ledger):
        policies = "topologyManagerPolicy: single-numa-node or best-effort"
        return f"{fix}; or, if one node has enough, have kubelet pick them together, with {policies}"
    return f"{fix}, or ask for fewer devices"


def _one_node_may_do(request: Request, ledger: Ledger) -> bool:
    """Return False if its pod is known to have more of some resource than any one NUMA node has."""
    stock, held = ledger.devices.stock, ledger.devices.holders.get(request.pod.uid, {})
    return all(sum(held[name].values()) <= max(stock.get(name, {}).values(), default=0) for name in held)


def _ways_to_reach(grant: Grant, ledger: Ledger) -> str:
    """Return advice for a container that has no CPU beside some of its devices."""
    if grant.held:
        return "ask for a CPU for each node, or make room there"
    several = len(_sides(grant.request, ledger.domains)) > 1
    return "its terms keep it in one domain, so remove them" if several else "give it align"
