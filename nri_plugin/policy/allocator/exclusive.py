"""Chooses CPUs for a container that is to have them alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.memory import MemoryNeed
from nri_plugin.policy.request.request import Isolation
from nri_plugin.policy.rules.base import Context, Criterion, Rule
from nri_plugin.policy.rules.devices import remoteness, sides_of
from nri_plugin.policy.rules.holds import held_back, held_by, pinned_grant, suitable, usable
from nri_plugin.policy.rules.memory import memory_in
from nri_plugin.policy.search.covers import fewest
from nri_plugin.policy.search.ideal import shape_of
from nri_plugin.policy.search.tightest import Fit, Search, Spans
from nri_plugin.topology.cpuset import EMPTY, CpuSet

# Meeting the heaviest set of preferred terms is NP-hard, so only this many sets are followed at a time.
_PREFERENCE_SETS = 16
_HOLDING = "holds", "takes", "shares"
_NO_MARKS: list[float] = [0] * (Criterion.CORES + 1)


class _Option(NamedTuple):
    """The best fit in one region."""

    rank: list[float]  # by criterion
    fit: Fit
    memory: MemoryNeed | None
    region: CpuSet


def pin(context: Context) -> Grant | None:
    """Return the best grant, with as many of `previous` as it can keep.

    None if no CPUs meet its requirements.
    """
    request, ledger, previous, pools = context.request, context.ledger, context.previous, [context.pool]
    if request.isolation is Isolation.PREFERRED:
        pools = sorted([ledger.pools.isolated, *pools], key=lambda pool: not pool & previous)
    before = ledger.reservations.former(request.pod.uid, request.name).place

    for pool in pools:
        free = ledger.free(pool, previous)
        former = None
        if before.mask and len(before) == request.count and before <= free and not previous:
            grant = _Chooser(replace(context, previous=before), running=False).grant(free)
            former = grant if grant and grant.taken == before else None
            if former and not any(_remoteness(context, before)):
                return former
        grant = _Chooser(context, running=True).grant(free)
        if former and grant:
            return min(former, grant, key=lambda each: _remoteness(context, each.taken))
        if former or grant:
            return former or grant
    return None


def _remoteness(context: Context, cpus: CpuSet) -> tuple[float, int, int]:
    """Return how far these are from its devices: in domains, in CPUs, and in their nodes left with none."""
    away = len(cpus - context.beside_devices) if context.beside_devices else 0
    return remoteness(context, cpus), away, sum([not cpus & side for side in sides_of(context)])


class _Chooser:
    """Runs the search over each region that the rules allow, and takes the best."""

    def __init__(self, context: Context, running: bool) -> None:
        self._context = context
        self._request, self._ledger, self._domains = context.request, context.ledger, context.ledger.domains
        self._previous, self._own = context.previous, context.previous if running else EMPTY
        self._count = context.request.count
        self._holders = [rule for rule in context.rules if not rule.hooks.isdisjoint(_HOLDING)]
        self._dividers = context.rules_with(Rule.divide)
        self._scores = [each for each in context.scores() if each[0] <= Criterion.CORES]
        # Scores and kinds of cores make some CPUs better than others.
        self._has_regions = bool(self._scores or self._domains.machine.kinds)
        self._search = self._search_for(self._count)
        self._taken: tuple[_Option | None, CpuSet] = None, EMPTY  # the last answer of `_take`

    def grant(self, free: CpuSet) -> Grant | None:
        expected, ledger = self._context.expected, self._ledger
        if not (option := (expected.mask and self._at(expected, free)) or self._choose(free)):
            return None
        grant = self._grant_of(self._take(option))
        if grant.idle_siblings.mask:
            # In a place that is its own, they may be on loan already: to a container, or to the shared pool.
            grant.held -= grant.idle_siblings - free
            if grant.taken in (self._previous, expected, self._request.hint) and self._holds_too_many(grant):
                grant.held -= grant.idle_siblings
        # One that only shrinks takes nothing new, however short the shared pool may be of its requests.
        shrinks = grant.taken <= self._own and not ledger.shared <= grant.held
        if not grant.taken <= free or (self._holds_too_many(grant) and not shrinks):
            return None
        memory = option.memory or self._context.memory
        grant.mems, grant.free_before = ledger.memory.mems(grant.cpus, memory) if memory else EMPTY, free
        return grant

    def _holds_too_many(self, grant: Grant) -> bool:
        return (grant.held.mask & self._ledger.pools.shareable.mask).bit_count() > self._context.spare

    def _choose(self, free: CpuSet) -> _Option | None:
        if (hint := self._request.hint).mask:
            free = self._without_others_plans(free)
        if not (option := self._best(free)):
            return self._at(hint, free)
        for rule in self._context.rules_with(Rule.alternatives):
            for fewer in rule.alternatives(self._context, free, self._take(option)):
                if (other := self._best(fewer)) and self._no_worse(other, option, rule.gives_way_to):
                    option, free = other, fewer
                    break
        return (hint.mask and self._planned(free, option)) or option

    def _without_others_plans(self, free: CpuSet) -> CpuSet:
        """Return `free` less the CPUs that are planned for waiting pods, if its own plan then still holds."""
        hint = self._request.hint
        fewer = free - (self._ledger.reservations.planned_for_others(self._request.pod.uid) - hint)
        return fewer if fewer != free and self._at(hint, fewer) else free

    def _planned(self, free: CpuSet, own: _Option) -> _Option | None:
        """Return the scheduler's plan. Anyone can write one, so only if it is as good as our own choice."""
        context, hint, cores = self._context, self._request.hint, self._domains.cores.count
        if not ((planned := self._at(hint, free)) and self._no_worse(planned, own)):
            return None
        ours = self._take(own)
        # Shares are dealt in whole cores, so split ones can look more even.
        if cores(ours) < cores(self._take(planned)):
            return None
        for rule in context.rules_with(Rule.alternatives) if ours != hint else ():
            if any(
                ours <= better and not hint <= better for better in rule.alternatives(context, free, hint)
            ):
                return None
        return planned

    def _at(self, cpus: CpuSet, free: CpuSet) -> _Option | None:
        """Return the option of just these CPUs, if they will do."""
        if cpus.mask.bit_count() != self._count or self._previous or not cpus <= free:
            return None
        needed = self._domains.cores.around(cpus) if self._context.rules_with(Rule.takes) else cpus
        return self._best(held_by(self._holders, self._request, self._domains, needed) & free)

    def _no_worse(self, other: _Option, own: _Option, up_to: Criterion = Criterion.CORES) -> bool:
        """Return whether `other` is as good by this criterion and those before it."""
        return self._standing(other)[: up_to + 1] <= self._standing(own)[: up_to + 1]

    def _standing(self, option: _Option) -> list[Any]:
        """Return the tightest fit's rank or, where rules share CPUs out, that of what it takes."""
        if not self._dividers:
            return option.rank
        cpus = self._take(option)
        spans = shape_of(self._domains, cpus)
        spans = spans._replace(nodes=max(spans.nodes, option.fit.shape.nodes))  # its memory may need more
        rank = self._rank(cpus, spans, option.rank[Criterion.MOVED], option.rank[Criterion.CORE_KIND])
        return [
            (*(rule.unevenness(self._context, cpus) for rule in self._dividers if rule.divides == at), mark)
            for at, mark in enumerate(rank)
        ]

    def _take(self, option: _Option) -> CpuSet:
        if self._taken[0] is not option:
            tightest = self._search.take(option.fit)
            if self._dividers and tightest != self._previous:
                region = usable(self._context, option.region, self._own)
                tightest = self._divided(region | tightest, tightest, self._dividers)
            self._taken = option, tightest
        return self._taken[1]

    def _divided(self, free: CpuSet, tightest: CpuSet, rules: Sequence[Rule[Any]]) -> CpuSet:
        """Return as many CPUs as `tightest`, shared out by each of `rules` in turn as far as can be."""
        if not rules:
            return tightest
        for shares in rules[0].divide(self._context, free, tightest):
            parts = [self._tightest(region, count) for region, count in shares]
            cpus = CpuSet.union(
                self._divided(region, part, rules[1:])
                for (region, _), part in zip(shares, parts, strict=True)
            )
            held = held_by(self._holders, self._request, self._domains, cpus)
            starves = held_back(self._ledger, held, len(held)) or len(held) > self._context.spare
            if len(cpus) == len(tightest) and not starves:
                return cpus
        return self._divided(free, tightest, rules[1:])

    def _tightest(self, region: CpuSet, count: int) -> CpuSet:
        search = self._search_for(count)
        fit = search.best(region.mask, (self._previous & region).mask)
        return search.take(fit) if fit else EMPTY

    def _search_for(self, count: int) -> Search:
        context = self._context
        preferences = context.bounds.others_preferences
        return Search(
            self._domains, count, context.budget, self._ledger.fragmentation, context.near, preferences
        )

    def _grant_of(self, chosen: CpuSet) -> Grant:
        for rule in self._holders:
            chosen = rule.runs_on(self._request, self._domains, chosen)
        return pinned_grant(self._holders, self._request, self._ledger, chosen)

    def _best(self, free: CpuSet) -> _Option | None:
        context, best = self._context, None
        allowed, judges = context.narrow(free), context.rules_with(Rule.accepts)
        if not (judges or context.aligned_levels or self._has_regions):
            return self._option(allowed, EMPTY, 0, self._loose_memory())
        for cell, memory in self._cells(allowed):
            for option in self._options(cell, memory):
                better = not best or (option.rank, option.fit.ties) < (best.rank, best.fit.ties)
                if better and all(rule.accepts(context, option.fit.shape) for rule in judges):
                    best = option
        return best

    def _loose_memory(self) -> MemoryNeed | None:
        """Return what it needs, if it is not kept to one domain. None if it fits nowhere."""
        memory = self._context.memory
        return memory if memory and memory.fits_anywhere else None

    def _cells(self, allowed: CpuSet) -> Iterator[tuple[CpuSet, MemoryNeed | None]]:
        """Return the CPUs on offer, one aligned domain at a time, and the memory that goes with them."""
        context = self._context
        if not context.aligned_levels:
            yield allowed, self._loose_memory()
            return
        for cell, part in context.cells.split(allowed.mask):
            if part.bit_count() >= self._count and context.admits(cell.cpus):
                yield CpuSet(part), memory_in(context, cell.cpus)

    def _options(self, cell: CpuSet, memory: MemoryNeed | None) -> Iterator[_Option]:
        devices, kinds = self._context.beside_devices, self._domains.machine.kinds
        for kind, of_kind in enumerate([*(cell & cpus for cpus in kinds), cell] if kinds else [cell]):
            near = of_kind & devices if devices else EMPTY
            # If it cannot be wholly beside its devices, it may take all that they have, or lie elsewhere.
            beside = self._option(near, EMPTY, kind, memory) if devices else None
            seed = near if not beside and not self._previous else EMPTY
            anywhere = self._option(of_kind, seed, kind, memory) if not beside or self._previous else None
            for region, kept, option in (
                (near, EMPTY, beside),
                (of_kind, seed, anywhere),
                (of_kind, EMPTY, self._option(of_kind, EMPTY, kind, memory) if seed else None),
            ):
                if option:
                    yield option
                    for preferred in self._preferred_parts(region, option):
                        if better := self._option(preferred, kept, kind, memory):
                            yield better

    def _option(self, region: CpuSet, seed: CpuSet, kind: int, memory: MemoryNeed | None) -> _Option | None:
        region, fit = self._fit(region, self._previous if self._previous.mask else seed, memory)
        if not fit:
            return None
        previous = self._previous
        given_up = len(previous) - min(len(previous & region), self._count) if previous.mask else 0
        cpus = self._search.take(fit) if self._has_regions else EMPTY
        return _Option(self._rank(cpus, fit.shape, given_up, kind), fit, memory, region)

    def _rank(self, cpus: CpuSet, spans: Spans, given_up: float, kind: float) -> list[float]:
        rank = _NO_MARKS.copy()
        rank[Criterion.MOVED], rank[Criterion.CORE_KIND] = given_up, kind
        rank[Criterion.NODES], rank[Criterion.SOCKETS], rank[Criterion.L3S], rank[Criterion.CORES] = spans
        for criterion, score in self._scores:
            rank[criterion] += score(cpus)
        return rank

    def _fit(self, region: CpuSet, kept: CpuSet, memory: MemoryNeed | None) -> tuple[CpuSet, Fit | None]:
        """Search a region. CPUs are held back for confined containers only if need be, as that is a guess."""
        ledger, wide = self._ledger, suitable(self._context, region) if self._holders else region
        fit = self._search.best(wide.mask, kept.mask & wide.mask, memory)
        if not fit or not ledger.confined_load:
            return wide, fit
        held = self._grant_of(self._search.take(fit)).held
        if not held_back(ledger, held, len(held)):
            return wide, fit
        narrow = usable(self._context, region, self._own)
        return narrow, self._search.best(narrow.mask, (kept & narrow).mask, memory)

    def _preferred_parts(self, region: CpuSet, plain: _Option) -> list[CpuSet]:
        """Return parts of `region` that meet the most preferred terms and still have room on as few nodes."""
        if not plain.rank[Criterion.OWN_TERMS]:
            return []
        weights = {region.mask: 0}
        for wanted, weight in self._context.bounds.own_preferences.most_common():
            for mask, total in list(weights.items()):
                inner = mask & wanted.mask
                if inner in weights or self._has_room(inner, plain.fit.shape.nodes):
                    weights[inner] = max(weights.get(inner, 0), total + weight)
            heaviest = sorted(weights, key=weights.__getitem__, reverse=True)[:_PREFERENCE_SETS]
            weights = {mask: weights[mask] for mask in (*heaviest, region.mask)}
        return [CpuSet(mask) for mask in weights if mask != region.mask]

    def _has_room(self, mask: int, nodes: int) -> bool:
        if mask.bit_count() < self._count:
            return False
        sizes = sorted([(mask & node.cpus.mask).bit_count() for node in self._domains.numa], reverse=True)
        return fewest(sizes, self._count) <= nodes
