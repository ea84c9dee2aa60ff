"""Idle devices: a pod with no device takes the CPUs and memory beside them last.

Each idle device has an even share of its NUMA node: with three of its four GPUs idle, three quarters of the
node are kept. A place is judged by how much of those shares would be missing on its worst node.
"""

from collections import Counter
from collections.abc import Iterator
from math import ceil

from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import ORDINARY
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score
from nri_plugin.policy.rules.holds import least_missed
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed
from nri_plugin.topology.domains import Domain

# What is missing is counted in eighths, so that a slight gain does not cost a container its tightest place.
_STEPS = 8


class RoomForDevices(Rule[None]):
    """Keeps CPU pods from stranding GPUs. It is only a preference, and never splits a container further.

    The scheduler counts the devices of pods that the node has yet to hear of, and plans later pods around
    this one. So its plan decides on which NUMA nodes the container lies.
    """

    gives_way_to = Criterion.SOCKETS
    passed_over = "they are kept for the idle devices beside them"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        devices = ledger.devices
        if not devices.scarce or len(ledger.domains.numa) < 2 or request.devices.counts:
            return False
        return devices.scarce.isdisjoint(devices.holders.get(request.pod.uid, ()))

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        if context.request.mode is not Mode.EXCLUSIVE:
            room, plan = _Room(context), context.request.hint
            yield Criterion.IDLE_DEVICES, lambda cpus: -1 if cpus == plan else room.shortfall(cpus)

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        numa, plan, last = context.ledger.domains.numa, context.request.hint, EMPTY
        if context.previous or taken == plan:
            return
        if plan.mask and len(plan) == context.request.count and plan <= free:
            cores = context.ledger.domains.cores
            if len(numa.touching(plan)) == 1:
                yield self._welcome(context, free) & numa.around(plan)
            elif cores.count(plan) <= cores.count(taken):  # what matters is how many CPUs each node gives
                yield self._welcome(context, free) & plan
        if not (shortfall := (room := _Room(context)).shortfall(taken)):
            return
        width, welcome = len(numa.touching(taken)), self._welcome(context, free)
        # It leaves the rest of its pod only for a place that costs the devices nothing.
        for steps in range(1 if numa.around(context.near) & taken else shortfall):
            offer = CpuSet.union(room.offer(node, welcome & node.cpus, steps, width) for node in numa)
            if offer != last and len(offer) >= context.request.count:
                yield (last := offer)

    def _welcome(self, context: Context, free: CpuSet) -> CpuSet:
        """Return the CPUs that no other rule would steer it away from. Their preferences come first."""
        others = [rule for rule in context.rules_with(Rule.alternatives) if rule is not self]
        parts = [CpuSet(part) for _, part in context.ledger.domains.numa.split(free.mask)]
        for rule in others:
            parts = [
                part & next(iter(rule.alternatives(context, free, part)), part) for part in parts if part
            ]
        return CpuSet.union(parts)

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        if spared := CpuSet.of(node.id for node in idle_shares(ledger) if not node.cpus & grant.cpus):
            text = f"it leaves the CPUs and memory of {listed('NUMA node', spared)} to the idle devices there"
            yield Reason(Code.DETAIL, text)


def idle_shares(ledger: Ledger) -> dict[Domain, float]:
    """Return the share of its devices that are idle, for each NUMA node that has any.

    Those of a pod that still waits for its CPUs count as idle.
    """
    devices, domains = ledger.devices, ledger.domains
    waiting = (devices.holders.keys() & ledger.reservations.pending.keys()) - ledger.located.keys()
    stock, idle = Counter[Domain](), Counter[Domain]()
    for id_, (has, free) in devices.without(waiting).scarce_by_node.items():
        near = domains.cpus_near(CpuSet.of(node.id for node in domains.machine.nodes if node.id == id_))
        for node in domains.numa.touching(near):
            stock[node] += has
            idle[node] += free
    return {node: idle[node] / stock[node] for node in idle if idle[node]}


def left_and_kept(ledger: Ledger, node: Domain, idle_share: float) -> tuple[float, float]:
    """Return the CPUs that a NUMA node has left, and those that are kept for its idle devices."""
    pool = node.cpus & ledger.pools.allocatable
    return len(pool - ledger.held) - ledger.confined_load_in(node.cpus) / 1000, len(pool) * idle_share


class _Room:
    """What is kept on each node for its idle devices, against what one container would leave of it."""

    def __init__(self, context: Context) -> None:
        self._context, self._ledger = context, context.ledger
        self._shares = idle_shares(context.ledger)
        size = context.request.resources
        exclusive = context.request.mode is Mode.EXCLUSIVE
        self._cpus = context.request.count if exclusive else size.millicpu / 1000
        self._memory = {**context.memory.wants, ORDINARY: size.counted_memory} if context.memory else {}

    def shortfall(self, cpus: CpuSet) -> int:
        """Return the steps that would be missing on the worst node, with the container among these CPUs."""
        parts, worst = self._ledger.domains.numa.split(cpus.mask), 0
        for node, part in parts:
            if node in self._shares:
                taking = self._cpus * part.bit_count() / len(cpus)
                # A container that draws on isolated CPUs takes none that a device's pod could have.
                if taking and part & self._ledger.pools.allocatable.mask:
                    left, kept = left_and_kept(self._ledger, node, self._shares[node])
                    worst = max(worst, _missing(left, kept, taking))
                worst = max(worst, self._memory_missing(node, len(parts)))
        return worst

    def offer(self, node: Domain, free: CpuSet, steps: int, width: int) -> CpuSet:
        """Return those of a node's CPUs that cost no more than `steps`, to a container on `width` nodes."""
        if node not in self._shares:
            return free
        if self._memory_missing(node, width) > steps:
            return EMPTY
        left, kept = left_and_kept(self._ledger, node, self._shares[node])
        if _missing(left, kept, self._cpus) <= steps:
            return free
        if width == 1:
            return EMPTY
        to_spare = int(left - kept * (1 - steps / _STEPS))
        return free - least_missed(self._ledger.domains, free, len(free) - to_spare)

    def _memory_missing(self, node: Domain, width: int) -> int:
        book, share = self._ledger.memory, self._shares[node]
        missing = (
            _missing(book.room(size)[node.index], book.allocatable[size][node.index] * share, wanted / width)
            for size, wanted in self._memory.items()
            if wanted
        )
        return max(missing, default=0)


def _missing(left: float, kept: float, taking: float) -> int:
    """Return how much of `kept` would be missing, in steps, rounded up."""
    steps = _STEPS * (kept + taking - left) / kept if kept else 0
    return min(_STEPS, max(0, ceil(round(steps, 6))))
