"""The tightest set of CPUs among some free ones.

It tries sets of sockets, sets of NUMA nodes in those, and sets of L3s in those, the smallest first.
Each level narrows a mask, so the levels need not nest. On ordinary machines the search is complete.
On huge ones it stops after a fixed number of steps: by then it has tried the roomiest domains, which
are the fewest. This is the hot path, so it works on bare masks.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from nri_plugin.policy.ledger.fragmentation import Fragmentation
from nri_plugin.policy.ledger.memory import MemoryNeed, Nodes
from nri_plugin.policy.search.covers import covers, fewest
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import ALL_LEVELS, Domain, Domains, Partition

STEPS = 20_000
_MAX_L3_SETS = 128
_EVERY_CPU = -1  # as a mask


class Spans(NamedTuple):
    """How many of each a placement spans. Fewer is better, in this order."""

    nodes: int  # with those that its memory needs
    sockets: int
    l3s: int
    cores: int


class Ties(NamedTuple):
    """What settles it among placements of one shape. Less is better, in this order."""

    cpu_nodes: int
    distance: int
    away_from_pod: int
    against_others: int  # the weight of running pods' preferences that it goes against
    leaves_a_gap: bool
    cost: float  # in fragmentation, to later pods
    breaks_a_core: bool
    scarcity: int  # of its nodes' memory
    first_cpu: int


class Fit(NamedTuple):
    """One candidate of the search, before its CPUs are picked."""

    shape: Spans
    ties: Ties
    region: int  # the CPUs to choose from
    kept: int  # those that are chosen already


@dataclass
class Budget:
    """The steps that are left to all the searches for one container."""

    steps: int = STEPS


class _Choice:
    """One level's domains with CPUs to offer, roomiest first. Those of kept CPUs are paid for already."""

    __slots__ = ("domains", "masks", "need", "paid", "paid_mask", "sizes")

    def __init__(self, level: Partition, free: int, kept: int, need: int) -> None:
        self.paid: list[Domain] = []
        self.paid_mask = 0
        for domain, _ in level.split(kept) if kept else ():
            self.paid.append(domain)
            self.paid_mask |= free & domain.cpus.mask
        parts = level.split(free ^ self.paid_mask)
        parts.sort(key=lambda part: -part[1].bit_count())
        self.domains = [domain for domain, _ in parts]
        self.masks = [mask for _, mask in parts]
        self.sizes = [mask.bit_count() for mask in self.masks]
        self.need = need - self.paid_mask.bit_count()

    def fewest(self) -> int:
        return fewest(self.sizes, self.need)

    def mask(self, picks: list[int]) -> int:
        mask = self.paid_mask
        for pick in picks:
            mask |= self.masks[pick]
        return mask


class Search:
    """Finds the tightest place for a number of CPUs."""

    def __init__(
        self,
        domains: Domains,
        count: int,
        budget: Budget,
        fragmentation: Fragmentation,
        near: CpuSet = EMPTY,
        others_preferences: Sequence[tuple[CpuSet, int]] = (),
    ) -> None:
        self._domains = domains
        self._count = count
        self._budget = budget
        self._l3s, self._nodes = fragmentation.l3, fragmentation.numa
        levels = domains.sockets, domains.numa, domains.l3
        self._near = [level.around(near).mask for level in levels] if near.mask else []
        self._others_prefer = (
            [(cpus.mask, weight) for cpus, weight in others_preferences] if others_preferences else []
        )

    def best(self, free: int, kept: int = 0, memory: MemoryNeed | None = None) -> Fit | None:
        """Return the best fit among `free` that has all of `kept`, or as many of them as it can use."""
        if kept.bit_count() >= self._count:
            free, kept = kept, 0
        elif kept:
            siblings = self._domains.cores.around(CpuSet(kept)).mask & free & ~kept
            kept |= lowest(siblings, self._count - kept.bit_count())
        self._free, self._kept, self._memory = free & ~kept, kept, memory
        self._need = self._count - kept.bit_count()
        if self._free.bit_count() < self._need:
            return None
        self._by_threads = self._domains.cores.by_threads(self._free)
        self._kept_cores = self._domains.cores.leaders(kept).bit_count() if kept else 0
        self._fewest_cores = self._kept_cores - (-self._need // self._domains.cores.width)
        self._best: Fit | None = None

        if not kept and (fit := self._in_one_cell()):
            return fit
        nodes = self._choice(self._domains.numa, self._free)
        for count in range(nodes.fewest(), len(nodes.sizes) + 1):
            if self._best and (len(nodes.paid) + count > self._best.shape.nodes or self._spent):
                break
            self._try_sockets(count, len(nodes.paid) + count)
            if not self._best:  # out of steps, so settle for the roomiest nodes
                self._try_l3s(nodes, list(range(count)))
        return self._best

    def take(self, fit: Fit) -> CpuSet:
        """Return the fit's CPUs: full cores first, from the fullest L3s, and a used core for what remains."""
        cores = self._domains.cores
        taken, need = fit.kept, self._count - fit.kept.bit_count()
        by_threads = cores.by_threads(fit.region)
        l3s = [_EVERY_CPU]  # one L3 has the whole region, so which it is does not matter
        if fit.shape.l3s > 1:
            parts = sorted(self._domains.l3.split(fit.region), key=lambda part: part[1].bit_count())
            l3s = [l3.cpus.mask for l3, _ in parts]
        for threads in range(len(by_threads), 0, -1):
            for l3 in l3s if need >= threads else ():
                leaders = lowest(by_threads[threads - 1] & l3, need // threads)
                by_threads[threads - 1] ^= leaders
                taken |= cores.threads(leaders) & fit.region
                need -= threads * leaders.bit_count()
            if not need:
                break
            if by_threads[threads - 1]:
                tightest = next(filter(None, by_threads[need - 1 :]))
                leader = next(lowest(here, 1) for l3 in l3s if (here := tightest & l3))
                return CpuSet(taken | lowest(cores.threads(leader) & fit.region, need))
        return CpuSet(taken)

    @property
    def _spent(self) -> bool:
        return self._budget.steps <= 0

    def _choice(self, level: Partition, free: int) -> _Choice:
        choice = _Choice(level, free, self._kept, self._need)
        self._budget.steps -= 1 + len(choice.sizes) + len(choice.paid)
        return choice

    def _in_one_cell(self) -> Fit | None:
        """Return the best fit in one L3 of one node. Most containers have one, and nothing is tighter."""
        free, need, memory = self._free, self._need, self._memory
        cells = self._domains.finest
        if free.bit_count() < len(cells):  # quicker to go from the few CPUs to their cells
            cells = [cells[cell.index] for cell, _ in self._domains.cells(ALL_LEVELS).split(free)]
        l3_costs, node_costs = self._l3s.costs(need), self._nodes.costs(need)
        offers = [
            (count > need, node_costs[node] + l3_costs[l3], inner, node)
            for mask, l3, node in cells
            if (count := (inner := free & mask).bit_count()) >= need
        ]
        # With nobody to be near, the order of the offers is that of their ties.
        in_order, first = not (self._near or self._others_prefer), None
        for gap, cost, inner, node in sorted(offers):
            if first and first < (gap, cost):
                break
            if memory and not memory.fits((node,)):
                continue
            self._consider(inner, (1, 1, 1), (node,), 0, cost)
            if in_order and not first and self._best and self._best.shape.cores == self._fewest_cores:
                first = gap, cost
        return self._best

    def _try_sockets(self, new_nodes: int, all_nodes: int) -> None:
        sockets = self._choice(self._domains.sockets, self._free)
        for count in range(sockets.fewest(), len(sockets.sizes) + 1):
            if self._best and self._best.shape[:2] < (all_nodes, len(sockets.paid) + count):
                return
            for picks in covers(sockets.sizes, sockets.need, count):
                nodes = self._choice(self._domains.numa, sockets.mask(picks))
                for node_picks in covers(nodes.sizes, nodes.need, new_nodes):
                    self._try_l3s(nodes, node_picks, len(sockets.paid) + count)
                    if self._spent:
                        return
                if self._spent:
                    return

    def _try_l3s(self, nodes: _Choice, picks: list[int], sockets: int = 0) -> None:
        region = nodes.mask(picks)
        sockets = sockets or len(self._domains.sockets.split(region | self._kept))
        local = tuple(sorted([d.index for d in nodes.paid] + [nodes.domains[pick].index for pick in picks]))
        wide = self._memory.nodes_for(local) if self._memory else local
        self._budget.steps -= len(wide) if wide == local else len(self._domains.numa)
        if self._best and self._best.shape[:2] < (len(wide), sockets):
            return

        l3s = self._choice(self._domains.l3, region)
        count = l3s.fewest()
        spans = (len(wide), sockets, len(l3s.paid) + count)
        if self._best and self._best.shape[:3] < spans:
            return
        distance = self._distance(wide)
        node_cost = sum([self._nodes.cost(self._count / len(local), n) for n in local])
        costs = [self._l3s.cost(self._count / spans[2], l3.index) for l3 in l3s.domains]
        kinds = self._sort_by_kind(l3s, costs) if count > 1 else ()
        for l3_picks in islice(covers(l3s.sizes, l3s.need, count, kinds), max(_MAX_L3_SETS, len(l3s.sizes))):
            self._budget.steps -= 1 + count
            cost = node_cost + sum([costs[pick] for pick in l3_picks])
            self._consider(l3s.mask(l3_picks), spans, local, distance, cost)

    def _consider(
        self, region: int, spans: tuple[int, int, int], local: Nodes, distance: int, cost: float
    ) -> None:
        best = self._best
        away = sum([not region & near for near in self._near]) if self._near else 0
        unmet = (
            sum([w for mask, w in self._others_prefer if region & mask != region])
            if self._others_prefer
            else 0
        )
        ties = (len(local), distance, away, unmet, region.bit_count() > self._need, cost)
        # Counting cores is the costly part, and cannot help once the fewest possible are in hand.
        if best and best.shape == (*spans, self._fewest_cores) and best.ties[:6] < ties:
            return
        cores, broken = self._cores(region)
        scarcity = self._memory.scarcity(local) if self._memory else 0
        shape, all_ties = (
            (*spans, self._kept_cores + cores),
            (*ties, broken, scarcity, (region & -region).bit_length()),
        )
        if not best or (shape, all_ties) < best[:2]:
            self._best = Fit(Spans(*shape), Ties(*all_ties), region, self._kept)

    def _sort_by_kind(self, l3s: _Choice, costs: list[float]) -> list[tuple[int, ...]]:
        """Put L3s that offer the same side by side, the least costly first, and return what each offers."""
        fuller = self._by_threads[:0:-1]
        near = self._near[-1] if self._near else 0
        offers = [
            (size, *[(leaders & mask).bit_count() for leaders in fuller], bool(mask & near))
            for size, mask in zip(l3s.sizes, [l3.cpus.mask for l3 in l3s.domains], strict=True)
        ]
        order = sorted(range(len(offers)), key=lambda i: (offers[i], -costs[i]), reverse=True)
        l3s.masks, costs[:] = [l3s.masks[i] for i in order], [costs[i] for i in order]
        return [offers[i] for i in order]

    def _cores(self, region: int) -> tuple[int, bool]:
        """Return the fewest cores that give the count from `region`, and whether the last is left partly
        free.
        """
        leaders = self._domains.cores.leaders(region)
        need, used = self._need, 0
        for threads in range(len(self._by_threads), 0, -1):
            there = (self._by_threads[threads - 1] & leaders).bit_count()
            if there * threads >= need:
                full, rest = divmod(need, threads)
                return used + full + bool(rest), bool(rest) and not self._by_threads[rest - 1] & leaders
            need -= there * threads
            used += there
        raise AssertionError("a cover has enough CPUs")

    def _distance(self, nodes: Nodes) -> int:
        if len(nodes) == 1:
            return 0
        self._budget.steps -= len(nodes) ** 2 // 16
        distances = self._domains.distances
        return sum([distances[a][b] for a in nodes for b in nodes if a != b])


def lowest(mask: int, count: int) -> int:
    """Return the lowest `count` bits that are set in `mask`."""
    if mask.bit_count() <= count:
        return mask
    rest = mask
    for _ in range(count):
        rest &= rest - 1
    return mask ^ rest
