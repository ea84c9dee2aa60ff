"""`cpus`: which pool a container draws on, and that the pool has enough to give."""

from collections.abc import Iterator

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Isolation, Mode, Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.holds import held_back
from nri_plugin.policy.rules.wording import holders, noun_of
from nri_plugin.support.text import counted
from nri_plugin.topology.cpuset import CpuSet, listed

_PREFER_SHARED = "prefer-shared-cpus"


class Pool(Rule[str]):
    """Leaves the shared pool one CPU, and its containers' requests. It is the one rule never lifted."""

    key, values = "cpus", ("auto", "exclusive", "mixed", "shared", "isolated", "untouched")

    def read(self, request: Request, annotations: Annotations) -> str:
        privileged = ("isolated", "untouched")
        cpus = annotations.choice(
            self.key, *self.values, privileged=privileged, peer=lambda: _peer_cpus(annotations) != "auto"
        )
        if cpus in ("exclusive", "isolated"):
            annotations.need_exclusive(f"cpus{OURS}: {cpus}")
            request.isolation = Isolation.REQUIRED if cpus == "isolated" else Isolation.NEVER
        elif cpus == "mixed":
            # Under one CPU it has no whole ones, and the annotation is often for a pod with small sidecars.
            annotations.need_exclusive(f"cpus{OURS}: mixed", or_refuse=request.count > 0)
        elif not cpus:
            return _as_peer_asks(request, annotations)
        return cpus

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        if context.request.mode is Mode.EXCLUSIVE:
            yield from _too_few_cpus(context)
        elif free:
            yield from _too_little_shared(context, free)


class WholePool(Rule[bool]):
    """`locality: none` leaves a shared container's pod on the whole pool. Only locality reads the setting."""

    key, values = "locality", ("auto", "none")

    def read(self, request: Request, annotations: Annotations) -> bool | None:
        return annotations.choice(self.key, *self.values) == "none" or None

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return False


def _as_peer_asks(request: Request, annotations: Annotations) -> str:
    if (cpus := _peer_cpus(annotations)) not in ("exclusive", "isolated"):
        return cpus
    request.isolation = Isolation.PREFERRED if cpus == "isolated" else Isolation.NEVER
    fractional = request.count and request.fraction
    return "mixed" if fractional and annotations.peer_flag(_PREFER_SHARED) is False else cpus


def _peer_cpus(annotations: Annotations) -> str:
    """Return the `cpus` value that nri-plugins' annotations amount to, in its own order of precedence."""
    if not annotations.steered:
        return "auto"
    if annotations.peer_flag("cpu.preserve", privileged=True):
        return "untouched"
    if annotations.peer_flag("prefer-reserved-cpus", privileged=True):
        return "reserved"
    if shared := annotations.peer_flag(_PREFER_SHARED):
        return "shared"
    if annotations.peer_flag("prefer-isolated-cpus", privileged=True):
        return "isolated"
    return "auto" if shared is None else "exclusive"


def _too_few_cpus(context: Context) -> Iterator[Reason]:
    request, ledger, count = context.request, context.ledger, context.request.count
    pool, free = context.pool, context.free
    only_isolated = request.isolation is Isolation.REQUIRED
    wants = f"it needs {counted(count, 'isolated CPU' if only_isolated else 'exclusive CPU')}"
    in_use = holders(ledger, pool, request.pod)
    if returning := (pool & ledger.withheld) - ledger.held:
        in_use += f", and {listed('CPU', returning)} cannot be given out yet"
    if len(free) < count:
        if not only_isolated and (isolated := ledger.pools.isolated - ledger.held):
            in_use += f"; the kernel has isolated {listed('CPU', isolated)}, which takes cpus{OURS}: isolated"
        fix = "boot the node with more isolcpus" if only_isolated else "use another node"
        text = f"{wants}, but {len(free)} of {len(pool)} are free{in_use}"
        yield Reason(Code.NO_CPUS, f"{text}; ask for fewer, or {fix}")
        return
    spare = min(context.spare, len(free - held_back(ledger, free, count)))
    if spare < count and not only_isolated:
        for_mixed = ", and some near each mixed container" if ledger.mixed_tenants else ""
        text = (
            f"{wants}, but only {spare} can leave the shared pool, which keeps at least one CPU and the "
            f"{ledger.shared_millicpu + request.fraction}m that its containers requested{for_mixed}{in_use}"
        )
        yield Reason(Code.NO_CPUS, f"{text}; ask for fewer, or use another node")


def _too_little_shared(context: Context, free: CpuSet) -> Iterator[Reason]:
    request, ledger = context.request, context.ledger
    levels, millicpu = request.confining_levels[-1], request.resources.millicpu
    parts = ledger.domains.cells(levels).split(free.mask)
    rooms = {cell.cpus: 1000 * part.bit_count() - ledger.confined_load_in(cell.cpus) for cell, part in parts}
    roomiest = max(rooms, key=rooms.__getitem__)
    if rooms[roomiest] < millicpu:
        text = (
            f"it must share one {noun_of(levels)} and requests {millicpu}m, but the roomiest has "
            f"{max(0, rooms[roomiest])}m of shared CPU left{holders(ledger, roomiest, request.pod)}"
        )
        yield Reason(Code.ALIGNMENT, f"{text}; request less, widen the level, or make room")
