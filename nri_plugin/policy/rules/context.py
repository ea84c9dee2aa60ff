"""A request together with all that bears on it now."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

from nri_plugin.model.config import Alignment
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import ORDINARY, FreeMemory, MemoryNeed, Nodes
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules import RULES
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.bounds import Bounds, find_bounds
from nri_plugin.policy.rules.scope import fits_pod
from nri_plugin.policy.search.tightest import Budget
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domain, Level

_APPLIES = [(rule, rule.applies) for rule in RULES]  # looked up once, as every placement asks them all


@dataclass
class Context:
    """What the rules and the search work from, while one container is being placed."""

    request: Request
    ledger: Ledger
    free_memory: FreeMemory
    bounds: Bounds
    memory: MemoryNeed | None  # None: any node will do
    device_sides: list[CpuSet]  # the CPUs beside each of its devices
    devices: CpuSet  # all of those
    near: CpuSet  # where the pod's other containers are or were
    roomy: bool = False  # under `scope: pod`, leave room for its containers' idle spares too
    budget: Budget = field(default_factory=Budget)
    previous: CpuSet = EMPTY  # where it runs, or ran before it stopped
    rules: tuple[Rule, ...] = field(init=False)  # those that it has
    aligned_levels: frozenset[Level] = field(init=False)

    def __post_init__(self) -> None:
        request, ledger = self.request, self.ledger
        self.aligned_levels = request.aligned_levels
        self.rules = tuple([rule for rule, applies in _APPLIES if applies(request, ledger)])
        self._by_method = _by_method(self.rules)

    @classmethod
    def of(
        cls,
        request: Request,
        ledger: Ledger,
        free_memory: FreeMemory,
        near: CpuSet = EMPTY,
        previous: CpuSet = EMPTY,
    ) -> "Context":
        uid, sides = request.pod.uid, []
        if request.devices.mask:
            sides = [
                side for node in request.devices if (side := ledger.domains.cpus_near(CpuSet(1 << node)))
            ]
        if (stopped := ledger.reservations.stopped_of(uid)) or uid in ledger.located:
            near = CpuSet.union([near, ledger.cpus_of(uid), ledger.reservations.places_of(uid)])
        home: Nodes = ()
        before = ledger.reservations.former(uid, request.name).place if stopped and not previous else previous
        if before.mask:
            levels = request.aligned_levels
            around = ledger.domains.cells(levels).around(before) if levels else before
            home = ledger.domains.numa.indexes(around.mask)
        return cls(
            request,
            ledger,
            free_memory,
            find_bounds(request, ledger),
            ledger.memory.need(request.resources, free_memory, home) if request.local_memory else None,
            sides,
            CpuSet.union(sides) if sides else EMPTY,
            near,
            previous=previous,
        )

    def rules_that(self, method: Callable[..., object]) -> tuple[Rule, ...]:
        """Those of its rules that have this method of `Rule` in a form of their own."""
        return self._by_method[method]

    def asking(self, **changes: Any) -> "Context":
        """The same, but for these fields of its request."""
        return replace(self, request=replace(self.request, **changes))

    @property
    def pool(self) -> CpuSet:
        pools = self.ledger.pools
        return pools.isolated if self.request.only_isolated else pools.allocatable

    @property
    def free(self) -> CpuSet:
        """What it could have, were it not for its rules."""
        ledger = self.ledger
        if self.request.mode is not Mode.EXCLUSIVE:
            return ledger.shared
        return ledger.free(self.pool, self.previous)

    def narrow(self, free: CpuSet) -> CpuSet:
        for rule in self.rules_that(Rule.narrow):
            free = rule.narrow(self, free)
        return free

    def admits(self, domain: CpuSet) -> bool:
        return all(rule.admits(self, domain) for rule in self.rules)

    @property
    def needs_devices(self) -> bool:
        strict = self.request.align or self.request.alignment is not Alignment.BEST_EFFORT
        return bool(strict and self.devices)

    @cached_property
    def pod_domain(self) -> CpuSet:
        """Under `scope: pod`, the domain of the pod's running containers. Empty if there is none."""
        if not (self.request.pod_scope and self.aligned_levels):
            return EMPTY
        running = self.ledger.cpus_of(self.request.pod.uid)
        return self.ledger.domains.cells(self.aligned_levels).around(running)

    @property
    def opens_pod(self) -> bool:
        """Whether it chooses a domain for the whole of its pod."""
        return self.request.pod_scope and bool(self.aligned_levels) and not self.pod_domain

    def reaches_devices(self, cpus: CpuSet) -> bool:
        """Whether the aligned domain of these CPUs is beside every one of its devices."""
        if not self.needs_devices:
            return True
        domain = self.ledger.domains.cells(self.aligned_levels).around(cpus)
        return all(domain & side for side in self.device_sides)

    def memory_in(self, cell: CpuSet) -> MemoryNeed | None:
        """Its memory, kept to the nodes of an aligned domain. Check `fits_memory` first."""
        return self.memory and self.memory.only(self.nodes_of(cell))

    def fits_memory(self, cell: CpuSet) -> bool:
        return not self.memory or self.memory.fits(self.nodes_of(cell))

    def fits_memory_beside(self, cpus: CpuSet) -> bool:
        return not self.memory or self.memory.fits(
            node.index for node in self.ledger.domains.numa.touching(cpus)
        )

    def nodes_for(self, cpus: CpuSet) -> Nodes:
        """The NUMA nodes of these CPUs, and any others that its memory would need."""
        local = tuple([node.index for node in self.ledger.domains.numa.touching(cpus)])
        return self.memory.nodes_for(local) if self.memory and self.memory.fits_anywhere else local

    def would_fill(self, cpus: CpuSet) -> CpuSet:
        """Running on `cpus`: the CPUs of the nodes that its memory could fill, and are another's only one."""
        if not self.memory or min(self.memory.rooms[0]) >= self.memory.wants[ORDINARY]:
            return EMPTY
        local, wanted = self.ledger.domains.numa.touching(cpus), self.memory.wants[ORDINARY]
        short = [node for node in local if self.memory.rooms[0][node.index] * len(local) < wanted]
        return CpuSet.union(node.cpus for node in short if node.index in self.memory.only_nodes)

    @cached_property
    def claimed_for_memory(self) -> CpuSet:
        """The CPUs of the nodes where it would take the memory that a stopped container will want back."""
        if not self.memory:
            return EMPTY
        numa, claimed = self.ledger.domains.numa, Counter[Domain]()
        for last in self.ledger.reservations.stopped_of_others(self.request.pod.uid):
            for node in (nodes := numa.touching(last.place)):
                claimed[node] += last.memory // len(nodes)
        room, wanted = self.memory.rooms[0], self.memory.wants[ORDINARY]
        return CpuSet.union(node.cpus for node in claimed if 0 <= room[node.index] - claimed[node] < wanted)

    @cached_property
    def short_of_memory(self) -> CpuSet:
        """The CPUs of the nodes that really have less memory available than it may use."""
        if not (self.memory and self.memory.available) or self.previous:
            return EMPTY
        available, wanted = self.memory.available, self.memory.wants[ORDINARY]
        return CpuSet.union(node.cpus for node in self.ledger.domains.numa if available[node.index] < wanted)

    def fits_pod(self, cell: CpuSet) -> bool:
        return fits_pod(self, cell)

    def nodes_of(self, cell: CpuSet) -> list[int]:
        """The nodes that may serve memory: all those of the aligned domain, even if it gets only a part."""
        domains = self.ledger.domains
        whole = domains.cells(self.aligned_levels).around(cell)
        nodes = [node.index for node in domains.numa.touching(whole)]
        # A node with no memory of its own is served by its nearest neighbour.
        if not any(domains.mems_of[node] for node in nodes):
            return list(self.ledger.memory.nearest(tuple(nodes)))
        return nodes


@cache
def _by_method(rules: tuple[Rule, ...]) -> dict[object, tuple[Rule, ...]]:
    """For each method of `Rule`, those of `rules` that override it."""
    return {
        method: tuple(rule for rule in rules if getattr(type(rule), name) is not method)
        for name, method in vars(Rule).items()
        if callable(method)
    }
