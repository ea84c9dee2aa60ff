"""Chooses CPUs for a container that is to have them alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.memory import MemoryNeed
from nri_plugin.policy.request.request import Mode, Smt
from nri_plugin.policy.rules import supply
from nri_plugin.policy.rules.base import Rank, Rule
from nri_plugin.policy.rules.context import Context
from nri_plugin.policy.search.covers import fewest
from nri_plugin.policy.search.ideal import shape_of
from nri_plugin.policy.search.tightest import Fit, Search, Spans
from nri_plugin.topology.cpuset import EMPTY, CpuSet

# Meeting the heaviest set of preferred terms is NP-hard, so only this many sets are followed at a time.
_PREFERENCE_SETS = 16


class _Option(NamedTuple):
    """The best fit in one region."""

    rank: Rank
    fit: Fit
    memory: MemoryNeed | None
    region: CpuSet


def pin(context: Context, previous: CpuSet = EMPTY) -> Grant | None:
    """The best grant, with as many of `previous` as it can keep; None if no CPUs meet its requirements."""
    request, ledger = context.request, context.ledger
    context = context if context.previous is previous else replace(context, previous=previous)
    pools = [ledger.pools.isolated if request.isolated else ledger.pools.allocatable]
    if request.isolated and not request.only_isolated:
        pools = sorted([*pools, ledger.pools.allocatable], key=lambda pool: not pool & previous)
    claim = ledger.reservations.former(request.pod.uid, request.name).place

    for pool in pools:
        free = ledger.free(pool, previous)
        former = None
        if claim.mask and len(claim) == request.count and claim <= free and not previous:
            grant = _Chooser(replace(context, previous=claim), running=False).grant(free)
            former = grant if grant and grant.taken == claim else None
            if former and not any(_remoteness(context, claim)):
                return former
        grant = _Chooser(context, running=True).grant(free)
        if former and grant:
            return min(former, grant, key=lambda each: _remoteness(context, each.taken))
        if former or grant:
            return former or grant
    return None


def _remoteness(context: Context, cpus: CpuSet) -> tuple[int, int]:
    """How many of these are not beside its devices, and how many of the devices' nodes have none of them."""
    away = len(cpus - context.devices) if context.devices else 0
    return away, sum([not cpus & side for side in context.device_sides])


class _Chooser:
    """Runs the search over each region that the rules allow, and takes the best."""

    def __init__(self, context: Context, running: bool) -> None:
        self._context = context
        self._request, self._ledger, self._domains = context.request, context.ledger, context.ledger.domains
        self._previous, self._own = context.previous, context.previous if running else EMPTY
        self._count = context.request.count
        # Devices, kinds of cores and preferred terms each make some CPUs better than others.
        self._has_regions = bool(
            context.devices.mask or self._domains.machine.kinds or context.bounds.own_preferences
        )
        self._search = self._search_for(self._count)
        self._taken: tuple[_Option | None, CpuSet] = None, EMPTY  # the last answer of `_take`

    def grant(self, free: CpuSet) -> Grant | None:
        expected = self._request.expected
        option = (expected.mask and self._at(expected, free)) or self._choose(free)
        if not option:
            return None
        cpus, taken, held = self._footprint(self._take(option))
        # One that only shrinks takes nothing new, however short the shared pool may be of its requests.
        too_many = (held.mask & self._ledger.pools.shareable.mask).bit_count() > self._ledger.spare
        if too_many and not (taken <= self._own and not self._ledger.shared <= held):
            return None
        memory = option.memory or self._context.memory
        mems = self._ledger.memory.mems(cpus, memory) if memory else EMPTY
        return Grant(self._request, Mode.EXCLUSIVE, cpus, taken, held, mems, free_before=free)

    def _choose(self, free: CpuSet) -> _Option | None:
        if not (option := self._best(free)):
            return None
        for rule in self._context.rules_that(Rule.alternatives):
            for fewer in rule.alternatives(self._context, free, self._take(option)):
                if (other := self._best(fewer)) and self._no_worse(other, option, rule.gives_way_to):
                    option, free = other, fewer
                    break
        # Anyone can write a plan, so it is followed only where it is as good as our own choice.
        planned = self._request.planned.mask and self._at(self._request.planned, free)
        if not (planned and self._no_worse(planned, option)):
            return option
        cores = self._domains.cores.count  # shares are dealt in whole cores, so split ones can look more even
        return option if cores(self._take(option)) < cores(self._take(planned)) else planned

    def _at(self, cpus: CpuSet, free: CpuSet) -> _Option | None:
        """Just these CPUs, if they will do."""
        if cpus.mask.bit_count() != self._count or self._previous or not cpus <= free:
            return None
        needed = self._domains.cores.around(cpus) if self._request.smt is not Smt.AUTO else cpus
        return self._best(supply.holds(self._request, self._domains, needed) & free)

    def _no_worse(self, other: _Option, own: _Option, up_to: str = Rank._fields[-1]) -> bool:
        """In this field of `Rank` and those before it."""
        depth = Rank._fields.index(up_to) + 1
        return self._standing(other)[:depth] <= self._standing(own)[:depth]

    def _standing(self, option: _Option) -> tuple[object, ...]:
        """Its rank, which is the tightest fit's; or, where rules share CPUs out, that of what it takes."""
        context = self._context
        if not (dividers := context.rules_that(Rule.divide)):
            return option.rank
        cpus = self._take(option)
        shape = shape_of(self._domains, cpus)
        shape = shape._replace(nodes=max(shape.nodes, option.rank.nodes))  # its memory may need more
        rank = self._rank(cpus, shape, option.rank.given_up, option.rank.core_kind)
        return tuple(
            (*(rule.unevenness(context, cpus) for rule in dividers if rule.divides == field), value)
            for field, value in rank._asdict().items()
        )

    def _take(self, option: _Option) -> CpuSet:
        if self._taken[0] is not option:
            tightest = self._search.take(option.fit)
            dividers = self._context.rules_that(Rule.divide)
            if dividers and tightest != self._previous:
                region = supply.usable(self._request, self._ledger, option.region, self._own)
                tightest = self._divided(region | tightest, tightest, dividers)
            self._taken = option, tightest
        return self._taken[1]

    def _divided(self, free: CpuSet, tightest: CpuSet, rules: Sequence[Rule]) -> CpuSet:
        """As many CPUs as `tightest`, shared out by each of `rules` in turn, as far as that can be done."""
        if not rules:
            return tightest
        for shares in rules[0].divide(self._context, free, tightest):
            parts = [self._tightest(region, count) for region, count in shares]
            cpus = CpuSet.union(
                self._divided(region, part, rules[1:])
                for (region, _), part in zip(shares, parts, strict=True)
            )
            held = supply.holds(self._request, self._domains, cpus)
            starves = supply.held_back(self._ledger, held, len(held)) or len(held) > self._ledger.spare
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

    def _footprint(self, chosen: CpuSet) -> tuple[CpuSet, CpuSet, CpuSet]:
        """What it would run on, take and hold."""
        if self._request.smt is Smt.AUTO and not self._request.own_l3:
            return chosen, chosen, chosen
        cpus = supply.threads_used(self._request, self._domains, chosen)
        taken = supply.takes(self._request, self._domains, cpus)
        return cpus, taken, supply.holds(self._request, self._domains, taken)

    def _best(self, free: CpuSet) -> _Option | None:
        context, best = self._context, None
        allowed, judges = context.narrow(free), context.rules_that(Rule.accepts)
        if not (judges or context.aligned_levels or self._has_regions):
            return self._option(allowed, EMPTY, 0, self._loose_memory())
        for cell, memory in self._cells(allowed):
            for option in self._options(cell, memory):
                better = not best or (option.rank, option.fit.ties) < (best.rank, best.fit.ties)
                if better and all(rule.accepts(context, option.rank) for rule in judges):
                    best = option
        return best

    def _loose_memory(self) -> MemoryNeed | None:
        """What it needs, if it is not kept to one domain. None if it fits nowhere."""
        memory = self._context.memory
        return memory if memory and memory.fits_anywhere else None

    def _cells(self, allowed: CpuSet) -> Iterator[tuple[CpuSet, MemoryNeed | None]]:
        """The CPUs on offer, one aligned domain at a time, and the memory that goes with them."""
        context = self._context
        if not context.aligned_levels:
            yield allowed, self._loose_memory()
            return
        for cell, part in self._domains.cells(context.aligned_levels).split(allowed.mask):
            if part.bit_count() >= self._count and context.admits(cell.cpus):
                yield CpuSet(part), context.memory_in(cell.cpus)

    def _options(self, cell: CpuSet, memory: MemoryNeed | None) -> Iterator[_Option]:
        devices, kinds = self._context.devices, self._domains.machine.kinds
        for kind, of_kind in enumerate([*(cell & cpus for cpus in kinds), cell] if kinds else [cell]):
            near = of_kind & devices if devices else EMPTY
            # If it cannot be wholly beside its devices, it takes all that they have and the rest elsewhere.
            beside = self._option(near, EMPTY, kind, memory) if devices else None
            seed = near if not beside and not self._previous else EMPTY
            anywhere = self._option(of_kind, seed, kind, memory) if not beside or self._previous else None
            for region, option in ((near, beside), (of_kind, anywhere)):
                if option:
                    yield option
                    for preferred in self._preferred_parts(region, option):
                        if better := self._option(
                            preferred, seed if option is anywhere else EMPTY, kind, memory
                        ):
                            yield better

    def _option(self, region: CpuSet, seed: CpuSet, kind: int, memory: MemoryNeed | None) -> _Option | None:
        region, fit = self._fit(region, self._previous if self._previous.mask else seed, memory)
        if not fit:
            return None
        previous = self._previous
        given_up = len(previous) - min(len(previous & region), self._count) if previous.mask else 0
        cpus = self._search.take(fit) if self._has_regions else EMPTY
        return _Option(self._rank(cpus, fit.shape, given_up, kind), fit, memory, region)

    def _rank(self, cpus: CpuSet, shape: Spans, given_up: int, kind: int) -> Rank:
        devices, preferences = self._context.devices, self._context.bounds.own_preferences
        return Rank(
            given_up,
            len(cpus - devices) if devices.mask else 0,
            kind,
            shape.nodes,
            sum(weight for wanted, weight in preferences.items() if not cpus <= wanted) if preferences else 0,
            *shape[1:],
        )

    def _fit(self, region: CpuSet, kept: CpuSet, memory: MemoryNeed | None) -> tuple[CpuSet, Fit | None]:
        """Which CPUs to hold back for confined containers is a guess, so it is made only if it must be."""
        request, ledger = self._request, self._ledger
        wide = supply.suitable(request, ledger, region, self._previous)
        fit = self._search.best(wide.mask, kept.mask & wide.mask, memory)
        if not fit or not ledger.confined_load:
            return wide, fit
        *_, held = self._footprint(self._search.take(fit))
        if not supply.held_back(ledger, held, len(held)):
            return wide, fit
        narrow = supply.usable(request, ledger, region, self._own)
        return narrow, self._search.best(narrow.mask, (kept & narrow).mask, memory)

    def _preferred_parts(self, region: CpuSet, plain: _Option) -> list[CpuSet]:
        """Parts of `region` that meet the most preferred terms and still have room on as few nodes."""
        if not plain.rank.preferences_missed:
            return []
        weights = {region.mask: 0}
        for wanted, weight in self._context.bounds.own_preferences.most_common():
            for mask, total in list(weights.items()):
                inner = mask & wanted.mask
                if inner in weights or self._has_room(inner, plain.rank.nodes):
                    weights[inner] = max(weights.get(inner, 0), total + weight)
            heaviest = sorted(weights, key=weights.__getitem__, reverse=True)[:_PREFERENCE_SETS]
            weights = {mask: weights[mask] for mask in (*heaviest, region.mask)}
        return [CpuSet(mask) for mask in weights if mask != region.mask]

    def _has_room(self, mask: int, nodes: int) -> bool:
        if mask.bit_count() < self._count:
            return False
        sizes = sorted([(mask & node.cpus.mask).bit_count() for node in self._domains.numa], reverse=True)
        return fewest(sizes, self._count) <= nodes
