"""Chooses CPUs for a container that is to have them alone."""

from collections.abc import Iterator
from typing import NamedTuple

from nri_plugin.policy import supply
from nri_plugin.policy.config import Alignment
from nri_plugin.policy.covers import fewest
from nri_plugin.policy.demand import Demand
from nri_plugin.policy.ideal import restricted_nodes
from nri_plugin.policy.ledger import Grant
from nri_plugin.policy.memory import MemoryNeed
from nri_plugin.policy.request import Mode
from nri_plugin.policy.search import Fit, Search
from nri_plugin.topology.cpuset import EMPTY, CpuSet

# Meeting the heaviest set of preferred terms is NP-hard, so only this many sets are followed at a time.
_WISH_SETS = 16


class Rank(NamedTuple):
    """The order in which placements are judged. Less is better."""

    given_up: int  # CPUs that a resized container loses
    away_from_devices: int
    core_kind: int
    nodes: int
    wishes_missed: int
    sockets: int
    l3s: int
    cores: int


class _Option(NamedTuple):
    rank: Rank
    fit: Fit
    memory: MemoryNeed | None


def pin(demand: Demand, previous: CpuSet = EMPTY) -> Grant | None:
    """The best grant, with as many of `previous` as it can keep; None if no CPUs meet its requirements."""
    request, ledger = demand.request, demand.ledger
    pools = [ledger.pools.isolated] if request.isolated else []
    pools += [] if request.only_isolated else [ledger.pools.allocatable]
    pools.sort(key=lambda pool: not pool & previous)
    claim = ledger.claims.former(request.pod.uid, request.name).place

    for pool in pools:
        free = pool - ledger.held - (ledger.withheld - previous)
        if len(claim) == request.count and claim <= free and not previous:
            grant = _Chooser(demand, claim, running=False).grant(free)
            if grant and grant.taken == claim:
                return grant
        if grant := _Chooser(demand, previous, running=True).grant(free):
            return grant
    return None


class _Chooser:
    def __init__(self, demand: Demand, previous: CpuSet, running: bool) -> None:
        self._demand = demand
        self._request, self._ledger, self._domains = demand.request, demand.ledger, demand.ledger.domains
        self._previous, self._own = previous, previous if running else EMPTY
        self._count = demand.request.count
        self._search = Search(
            self._domains,
            self._count,
            demand.budget,
            demand.ledger.prospects,
            demand.near,
            demand.bounds.courtesies,
        )

    def grant(self, free: CpuSet) -> Grant | None:
        option = self._best(free)
        if not option:
            return None
        taken = self._search.take(option.fit)
        # A stopped container's CPUs go to another pod only when nothing as good is free.
        if self._ledger.claims and taken & (claimed := self._ledger.claims.of_others(self._request.pod.uid)):
            other = self._best(free - claimed)
            if other and other.rank <= option.rank:
                option, taken = other, self._search.take(other.fit)

        cpus, taken, held = self._footprint(taken)
        # One that only shrinks takes nothing new, however short the shared pool may be of its requests.
        shrinks = taken <= self._own and not self._ledger.shared <= held
        if len(held & self._ledger.pools.shareable) > self._ledger.spare and not shrinks:
            return None
        memory = option.memory or self._demand.memory
        mems = self._ledger.memory.mems(cpus, memory) if memory else EMPTY
        return Grant(self._request, Mode.EXCLUSIVE, cpus, taken, held, mems, free_before=free)

    def _footprint(self, chosen: CpuSet) -> tuple[CpuSet, CpuSet, CpuSet]:
        """What it would run on, take and hold."""
        cpus = supply.threads_used(self._request, self._domains, chosen)
        taken = supply.takes(self._request, self._domains, cpus)
        return cpus, taken, supply.holds(self._request, self._domains, taken)

    def _best(self, free: CpuSet) -> _Option | None:
        allowed = self._demand.bounds.allowed(free, kept=self._previous)
        options = [
            option
            for cell, memory in self._cells(allowed)
            for option in self._options(cell, memory)
            if self._restricted_allows(option)
        ]
        return min(options, key=lambda option: (option.rank, option.fit.ties), default=None)

    def _cells(self, allowed: CpuSet) -> Iterator[tuple[CpuSet, MemoryNeed | None]]:
        """The CPUs on offer, one aligned domain at a time, and the memory that goes with them."""
        demand = self._demand
        if demand.needs_devices:
            allowed &= demand.devices
        if not demand.aligned_levels:
            yield allowed, demand.memory if demand.memory and demand.memory.fits_anywhere else None
            return
        opens_pod = demand.opens_pod and not self._previous
        for cell, part in self._domains.cells(demand.aligned_levels).split(
            (allowed & (demand.pod_domain or allowed)).mask
        ):
            if part.bit_count() < self._count or not demand.reaches_devices(cell.cpus):
                continue
            if demand.fits_memory(cell.cpus) and (not opens_pod or demand.fits_pod(cell.cpus)):
                yield CpuSet(part), demand.memory_in(cell.cpus)

    def _options(self, cell: CpuSet, memory: MemoryNeed | None) -> Iterator[_Option]:
        devices, kinds = self._demand.devices, self._domains.machine.kinds
        for kind, of_kind in enumerate([*(cell & cpus for cpus in kinds), cell]):
            # If it cannot be wholly beside its devices, it takes all that they have and the rest elsewhere.
            beside = self._option(of_kind & devices, EMPTY, kind, memory) if devices else None
            seed = of_kind & devices if not beside and not self._previous else EMPTY
            anywhere = self._option(of_kind, seed, kind, memory) if not beside or self._previous else None
            for region, option in ((of_kind & devices, beside), (of_kind, anywhere)):
                if option:
                    yield option
                    for wished in self._wished(region, option):
                        if better := self._option(
                            wished, seed if option is anywhere else EMPTY, kind, memory
                        ):
                            yield better

    def _option(self, region: CpuSet, seed: CpuSet, kind: int, memory: MemoryNeed | None) -> _Option | None:
        region, fit = self._fit(region, self._previous or seed, memory)
        if not fit:
            return None
        demand, shape = self._demand, fit.shape
        cpus = self._search.take(fit) if demand.devices or demand.bounds.wishes else EMPTY
        rank = Rank(
            len(self._previous) - min(len(self._previous & region), self._count),
            len(cpus - demand.devices) if demand.devices else 0,
            kind,
            shape.nodes,
            sum(weight for wish, weight in demand.bounds.wishes.items() if not cpus <= wish),
            *shape[1:],
        )
        return _Option(rank, fit, memory)

    def _fit(self, region: CpuSet, kept: CpuSet, memory: MemoryNeed | None) -> tuple[CpuSet, Fit | None]:
        """Which CPUs to hold back for confined containers is a guess, so it is made only if it must be."""
        request, ledger = self._request, self._ledger
        wide = supply.suitable(request, ledger, region, self._own)
        fit = self._search.best(wide.mask, (kept & wide).mask, memory)
        if not fit or not ledger.demand:
            return wide, fit
        *_, held = self._footprint(self._search.take(fit))
        if not supply.held_back(ledger, held, len(held)):
            return wide, fit
        narrow = supply.usable(request, ledger, region, self._own)
        return narrow, self._search.best(narrow.mask, (kept & narrow).mask, memory)

    def _wished(self, region: CpuSet, plain: _Option) -> list[CpuSet]:
        """Parts of `region` that meet the most preferred terms and still have room on as few nodes."""
        if not plain.rank.wishes_missed:
            return []
        weights = {region.mask: 0}
        for wish, weight in self._demand.bounds.wishes.most_common():
            for mask, total in list(weights.items()):
                inner = mask & wish.mask
                if inner in weights or self._has_room(inner, plain.rank.nodes):
                    weights[inner] = max(weights.get(inner, 0), total + weight)
            heaviest = sorted(weights, key=weights.__getitem__, reverse=True)[:_WISH_SETS]
            weights = {mask: weights[mask] for mask in (*heaviest, region.mask)}
        return [CpuSet(mask) for mask in weights if mask != region.mask]

    def _has_room(self, mask: int, nodes: int) -> bool:
        if mask.bit_count() < self._count:
            return False
        sizes = sorted([(mask & node.cpus.mask).bit_count() for node in self._domains.numa], reverse=True)
        return fewest(sizes, self._count) <= nodes

    def _restricted_allows(self, option: _Option) -> bool:
        if self._request.alignment is not Alignment.RESTRICTED:
            return True
        if self._demand.memory and not self._demand.memory.fits_anywhere:
            return False
        return option.rank.nodes <= restricted_nodes(self._request, self._ledger)
