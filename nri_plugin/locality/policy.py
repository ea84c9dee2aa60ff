"""Chooses each ordinary pod's caches from its use. It does no I/O, and is told the time.

A cpuset is a hard limit, so the danger is a pod that waits while other CPUs idle. The policy is therefore
quick to widen and slow to narrow. Each step does this:

    _repair   gives a pod more caches if its own no longer cover its request, its limit or its use
    _rescue   widens each pod that waits for CPU, and frees it altogether if it goes on waiting
    _cool     widens the largest pods of crowded caches, while others are less busy
    _narrow   gives each pod that has been calm for long enough the fewest caches that have room for it
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from nri_plugin.locality.caches import Caches, Home
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains

# In seconds.
START = 30.0  # a pod with no limit runs wide for so long after a container starts
START_WITH_LIMIT = 5.0
CALM = 30.0  # without a reason to widen, before a pod is narrowed
LONGEST_CALM = 480.0  # a pod that has to wait soon after it was narrowed stays wide for longer each time
_RETRY = 10.0
_PEAK_HALF_LIFE = 20.0
_SMOOTHING = 10.0

WAITING = 0.05  # of its time, spent waiting for CPU
HEADROOM = 3.0  # a pod with no limit gets this many times its peak use
_LEAST_HEADROOM = 2.0  # and is widened when it has less than this
_LEAST_CPUS = 2
_GROWTH = 4  # for a pod that waits
_SATURATED = 0.9  # of a cache's CPUs. Without PSI, this is how waiting shows
_CROWDED = 1.1  # of a cache's room
_UNEVEN = 0.15  # a cache is not crowded unless another is idler by this share of its CPUs
_IDLE = 0.02  # CPUs. To move a pod that uses less would cool nothing
_BOOKED_SHARE = 0.25  # of a pod's request counts against its caches, so that idle pods spread too
_NARROWINGS = 100  # at most, in one step


class Cause(StrEnum):
    """Why a pod has the caches that it has."""

    STARTED = "started"
    UNMEASURED = "unmeasured"
    WAITED = "waited"
    GREW = "grew"
    CROWDED = "crowded"
    DISPLACED = "displaced"
    NO_ROOM = "no-room"
    NARROWED = "narrowed"


class Needs(NamedTuple):
    """What a pod must have, however little it uses."""

    request: float  # in CPUs
    least: float  # CPUs, to cover its request and every limit that it has
    limited: bool  # it can never use more than that
    allowed: CpuSet  # its caches lie within these, unless it has the whole pool


class Usage(NamedTuple):
    """What a pod did since the last step."""

    cpus: float
    waiting: float | None  # the share of the time, not counting its own throttling. None without PSI


@dataclass(slots=True, eq=False)
class Tenant:
    """An ordinary pod, and what the policy remembers of it."""

    needs: Needs
    calm_at: float  # it is not narrowed before then
    home: Home = ()
    cause: Cause = Cause.STARTED
    node: int | None = None  # the index of the NUMA node where its memory is likely to be
    use: float = 0.0
    mean: float = 0.0
    peak: float = 0.0
    waiting: float | None = None
    patience: float = CALM
    narrowed_at: float = float("-inf")

    @property
    def load(self) -> float:
        return max(self.use, self.mean)

    @property
    def booked(self) -> float:
        return _BOOKED_SHARE * self.needs.request + _IDLE

    def wants(self, headroom: float) -> float:
        """Return the CPUs that it is to have, with this much headroom over its peak."""
        least = self.needs.least
        return least if self.needs.limited else max(least, _LEAST_CPUS, headroom * self.peak)


class Policy:
    """The ordinary pods of one machine, by UID. `take_moves` returns those whose caches have changed."""

    def __init__(self, domains: Domains) -> None:
        self.caches = Caches(domains)
        self.tenants: dict[str, Tenant] = {}
        self._uids: dict[Tenant, str] = {}
        self._moved: dict[str, Tenant] = {}
        self._placed = [0.0] * len(self.caches.cpus)  # the load of the pods that have caches of their own
        self._booked = [0.0] * len(self.caches.cpus)  # and what counts for their requests
        self._now = 0.0

    def start(self, uid: str, needs: Needs, now: float) -> None:
        """Give a pod the whole pool, as one of its containers has started or stopped."""
        calm_at = now + (START_WITH_LIMIT if needs.limited else START)
        if tenant := self.tenants.get(uid):
            tenant.needs, tenant.calm_at = needs, max(tenant.calm_at, calm_at)
            self._move(tenant, (), Cause.STARTED)
        else:
            tenant = self.tenants[uid] = Tenant(needs, calm_at)
            self._uids[tenant] = uid

    def change(self, uid: str, needs: Needs) -> None:
        """Take a pod's new needs, and meet them at once."""
        tenant = self.tenants[uid]
        tenant.needs = needs
        self._repair([tenant])

    def remove(self, uid: str) -> None:
        if tenant := self.tenants.pop(uid, None):
            del self._uids[tenant]
            self._moved.pop(uid, None)

    def share(self, pool: CpuSet) -> None:
        """Take a new shared pool, and at once move the pods that it leaves short."""
        if pool != self.caches.pool:
            self.caches.share(pool)
            self._repair(self.tenants.values())
            self._cool()

    def step(
        self, now: float, seconds: float, usage: Mapping[str, Usage | None], busy: Sequence[float] | None
    ) -> None:
        """Take the last `seconds` of measurements. None could not be read, and a pod left out is unchanged.

        `busy` is the load on each cache's shared CPUs, whoever caused it.
        """
        self._now = now
        decay, weight = 0.5 ** (seconds / _PEAK_HALF_LIFE), min(1.0, seconds / _SMOOTHING)
        waiting = []
        for uid, used in usage.items():
            tenant = self.tenants[uid]
            if used is None or busy is None:
                tenant.calm_at = max(tenant.calm_at, now + CALM)
                self._move(tenant, (), Cause.UNMEASURED)
                continue
            tenant.use, tenant.waiting = used
            tenant.mean += weight * (used.cpus - tenant.mean)
            tenant.peak = max(used.cpus, tenant.peak * decay)
            if used.waiting is None or used.waiting >= WAITING:
                waiting.append(tenant)
        if busy is None:
            return
        self.caches.measure(busy, weight)
        self._sum_placed()
        self._rescue(waiting)
        self._repair(self.tenants.values())
        self._cool()
        self._narrow()

    def take_moves(self) -> dict[str, Tenant]:
        moved, self._moved = self._moved, {}
        return moved

    def _sum_placed(self) -> None:
        loads, booked = defaultdict[Home, float](float), defaultdict[Home, float](float)
        for tenant in self.tenants.values():
            if tenant.home:
                loads[tenant.home] += tenant.load
                booked[tenant.home] += tenant.booked
        self._placed, self._booked = [0.0] * len(self._placed), [0.0] * len(self._placed)
        for home, load in loads.items():
            self.caches.spread(self._placed, home, load)
            self.caches.spread(self._booked, home, booked[home])

    def _rescue(self, suspects: list[Tenant]) -> None:
        """`suspects` are the pods that PSI shows waiting, and those that have no PSI."""
        caches = self.caches
        saturated = {home for home in {t.home for t in suspects} if caches.heat_of(home) >= _SATURATED}
        for tenant in suspects:
            if tenant.waiting is None and tenant.home not in saturated:
                continue
            if not tenant.home:
                tenant.calm_at = max(tenant.calm_at, self._now + tenant.patience)
                if tenant.cause is not Cause.STARTED:
                    tenant.cause = Cause.WAITED
                continue
            again = tenant.cause is Cause.WAITED and tenant.calm_at > self._now
            if not again:
                soon = self._now - tenant.narrowed_at < 2 * tenant.patience
                tenant.patience = min(2 * tenant.patience, LONGEST_CALM) if soon else CALM
            # What it used says little, since it was held back. Its own NUMA nodes are tried first.
            size, nodes = caches.size_of(tenant.home), {caches.node[index] for index in tenant.home}
            near = caches.size_of(index for index in caches.open if caches.node[index] in nodes)
            cpus = min(_GROWTH * size, near) if near > size else _GROWTH * size
            self._widen(tenant, len(caches.pool) if again else cpus, Cause.WAITED)

    def _repair(self, tenants: Iterable[Tenant]) -> None:
        caches, seen = self.caches, dict[Home, tuple[int, bool, int]]()
        for tenant in tenants:
            if not (home := tenant.home):
                continue
            if home not in seen:
                whole = all(caches.size[index] for index in home)
                seen[home] = caches.size_of(home), whole, caches.cpus_of(home).mask
            size, whole, mask = seen[home]
            if not whole or mask & ~tenant.needs.allowed.mask or size < tenant.needs.least:
                self._move(tenant, self._choose(tenant, tenant.wants(HEADROOM), ()), Cause.DISPLACED)
            elif size < tenant.wants(_LEAST_HEADROOM):
                self._widen(tenant, 0, Cause.GREW)

    def _cool(self) -> None:
        caches = self.caches
        coolest = min((caches.busy[index] / caches.size[index] for index in caches.open), default=0.0)
        most = [
            max(_CROWDED * room, (coolest + _UNEVEN) * size)
            for room, size in zip(caches.room, caches.size, strict=True)
        ]

        def crowded(home: Home) -> bool:
            return sum([caches.busy[index] - most[index] for index in home]) > 0

        if not any(crowded((index,)) for index in caches.open):
            return
        homes = set(filter(crowded, {tenant.home for tenant in self.tenants.values()}))
        culprits = [each for each in self.tenants.values() if each.home in homes and each.use >= _IDLE]
        for tenant in sorted(culprits, key=lambda each: -each.use / len(each.home)):
            if crowded(tenant.home):
                self._widen(tenant, caches.size_of(tenant.home) + 1, Cause.CROWDED)

    def _narrow(self) -> None:
        due = [each for each in self.tenants.values() if each.calm_at <= self._now and len(each.home) != 1]
        for tenant in sorted(due, key=lambda each: (each.calm_at, -each.load))[:_NARROWINGS]:
            tenant.calm_at = self._now + _RETRY
            home = self._choose(tenant, tenant.wants(HEADROOM), ())
            if home and self.caches.span_of(home) < self.caches.span_of(tenant.home):
                tenant.narrowed_at = self._now
                self._move(tenant, home, Cause.NARROWED)
            elif not tenant.home:
                tenant.cause = Cause.NO_ROOM

    def _widen(self, tenant: Tenant, cpus: float, cause: Cause) -> None:
        """Add caches to those that it has, until it has `cpus` and all that it wants."""
        tenant.calm_at = max(tenant.calm_at, self._now + tenant.patience)
        self._move(tenant, self._choose(tenant, max(cpus, tenant.wants(HEADROOM)), tenant.home), cause)

    def _choose(self, tenant: Tenant, cpus: float, kept: Home) -> Home:
        """Return the fewest caches with `cpus` and room for its load, in one NUMA node if any will do."""
        caches, (spare, rank) = self.caches, self._survey(tenant)
        by_node = defaultdict(list)
        for index in sorted(spare.keys() - kept, key=lambda index: (rank[index], index)):
            by_node[caches.node[index]].append(index)

        def fill(order: Iterable[int]) -> Home:
            home = list(kept)
            size, room = caches.size_of(kept), sum([spare.get(index, 0.0) for index in kept])
            for index in order:
                if home and size >= cpus and room >= tenant.load:
                    break
                home.append(index)
                size, room = size + caches.size[index], room + spare[index]
            return tuple(sorted(home)) if size >= cpus and room >= tenant.load else ()

        def cost(home: Home) -> tuple[bool, int, float]:
            node = caches.node[home[0]]  # a quiet one also leaves it room to widen
            own, around = (sum([rank[index] for index in each]) / len(each) for each in (home, by_node[node]))
            return node != tenant.node, len(home), own + around

        if not by_node:
            return ()
        if not kept and (homes := [home for home in map(fill, by_node.values()) if home]):
            home = min(homes, key=cost)
        else:
            nodes = {caches.node[index] for index in kept}
            first = min(nodes or by_node.keys(), key=lambda node: node != tenant.node)
            far = caches.domains.distances[first]
            nearest = sorted(by_node, key=lambda node: (node not in nodes, node != first, far[node]))
            home = fill(index for node in nearest for index in by_node[node])
        return home if len(home) < len(caches.open) else ()

    def _survey(self, tenant: Tenant) -> tuple[dict[int, float], dict[int, float]]:
        """Return, for each cache that has room for more of a pod, how much, and a rank. Less is better."""
        caches, allowed = self.caches, tenant.needs.allowed.mask
        own = [0.0] * len(caches.cpus)
        caches.spread(own, tenant.home, tenant.load)
        average = caches.heat_of(tuple(caches.open))
        spare, rank = {}, {}
        for index in caches.open:
            if caches.cpus[index].mask & ~allowed or not caches.suitable[index]:
                continue
            size, busy = caches.size[index], max(caches.busy[index], caches.usual[index])
            placed = self._placed[index] - (own[index] if tenant.home else 0.0)
            others = max(busy - own[index], 0.0)
            # Up to the node's average, the load of wide pods can go elsewhere. Above it, some is stuck here.
            stuck = max(placed, others if busy > (average + _UNEVEN / 2) * size else 0.0)
            if stuck < caches.room[index] and others < _SATURATED * size:
                spare[index] = caches.room[index] - stuck
                # Its present caches hold its data, so they win a close call.
                rank[index] = (placed + others + self._booked[index] + 1) / size - _UNEVEN * (
                    index in tenant.home
                )
        return spare, rank

    def _move(self, tenant: Tenant, home: Home, cause: Cause) -> None:
        caches, tenant.cause = self.caches, cause
        if home == tenant.home:
            return
        for where, sign in (tenant.home, -1), (home, 1):
            caches.spread(caches.busy, where, sign * tenant.use)
            caches.spread(caches.usual, where, sign * tenant.mean)
            if where:
                caches.spread(self._placed, where, sign * tenant.load)
                caches.spread(self._booked, where, sign * tenant.booked)
        if len(nodes := {caches.node[index] for index in home}) == 1:
            (tenant.node,) = nodes
        tenant.home = home
        self._moved[self._uids[tenant]] = tenant
