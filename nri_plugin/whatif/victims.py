"""Chooses the pods that must leave a node to let another in.

The order is kube-scheduler's: the fewest broken disruption budgets, then the lowest top priority, the
fewest pods, the lowest priorities in sum, and the youngest. Sums of CPUs and requests propose sets of
victims, and the node's engine says which of them work.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations, islice
from typing import NamedTuple

from nri_plugin.formats.kinds import Object
from nri_plugin.model.pod_spec import PodManifest, requests_of
from nri_plugin.model.selectors import Expression, selects
from nri_plugin.policy.request.request import Mode
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Level
from nri_plugin.whatif.device_choices import NO_VARIANTS, depends_on_others, try_every_choice
from nri_plugin.whatif.node_model import Hold, NodeModel, Resident
from nri_plugin.whatif.totals import NodeTotals
from nri_plugin.whatif.verdict import BEST_SCORE, Candidate, Verdict, judge

_MOST_COMBINATIONS = 2_000
_MOST_TRIED = 24  # proposals on one node
_LOWEST = -(1 << 31)

Victims = frozenset[str]  # by UID


class DisruptionBudget(NamedTuple):
    """A PodDisruptionBudget."""

    namespace: str
    labels: Mapping[str, str]
    expressions: tuple[Expression, ...]
    allowed: int
    disrupted: frozenset[str]  # the names of pods that `allowed` counts already

    def covers(self, pod: PodManifest) -> bool:
        counts = pod.namespace == self.namespace and pod.name not in self.disrupted
        return counts and selects(pod.labels, self.labels, self.expressions)


class Preemptor(NamedTuple):
    """A pod that needs room, and whom it may displace."""

    candidate: Candidate
    may_displace: Callable[[Resident], bool]
    budgets: Mapping[str, Sequence[DisruptionBudget]]  # by namespace
    entangled: bool = False  # particular pods can keep it off a node, as by a host port


class Site(NamedTuple):
    """A node that could be cleared."""

    name: str
    model: NodeModel
    allocatable: Object | None = None
    holds: Sequence[Hold] = ()
    proposed: Victims = frozenset()  # kube-scheduler's victims; none if the pod passes its filters as it is
    forced_out: Victims = frozenset()  # pods that are gone, and that the state may still list


class Cost(NamedTuple):
    """What a set of victims costs. Less is better, in this order."""

    violations: int
    top_priority: int
    pods: int
    priorities: int


class Clearing(NamedTuple):
    """The pods that must leave one node. Some may be leaving already, and those cost nothing."""

    site: Site
    victims: Victims
    cost: Cost
    score: int  # the preemptor's, once they have gone


class Unsettled(TimeoutError):
    """No victims were found, but some node has yet to report which devices its pods have."""


def cheapest_clearing(
    preemptor: Preemptor, sites: Iterable[Site], enough: float, most: float, final: bool = False
) -> Clearing | None:
    """Take the best so far after `enough` seconds of CPU, unless it breaks a disruption budget.

    Raises TimeoutError after `most` seconds, but a `final` search then takes whatever it has found.
    Raises Unsettled if it is worth repeating.
    """
    deadline, settle_at, best = time.monotonic() + most, time.thread_time() + enough, None
    bounds = [(bound, site) for site in sites if (bound := _least_cost(preemptor, site))]
    unsettled = False
    try:
        for bound, site in sorted(bounds, key=lambda each: each[0]):
            will_do = best and not best.cost.violations and time.thread_time() > settle_at
            if will_do or (best and (best.cost, -best.score) <= (bound, -BEST_SCORE)):
                break
            if time.monotonic() > deadline:
                raise TimeoutError
            if not (built := site.model.prepare()):
                continue
            if built.variants != NO_VARIANTS and depends_on_others(built.simulator, preemptor.candidate):
                unsettled = True
            else:
                found = _Search(preemptor, site, deadline).best(best.cost if best else None)
                if found and (not best or (found.cost, -found.score) < (best.cost, -best.score)):
                    best = found
    except TimeoutError:
        if not (final and best):
            raise
    if unsettled and not best:
        raise Unsettled
    return best


def _least_cost(preemptor: Preemptor, site: Site) -> Cost | None:
    pods = [each for each in site.model.residents.values() if preemptor.may_displace(each)]
    unseen = site.forced_out or site.proposed - site.model.residents.keys()
    if unseen or any(hold.victims for hold in site.holds) or any(each.manifest.deleting for each in pods):
        return Cost(0, _LOWEST, 0, 0)
    lowest = min((each.priority for each in pods), default=None)
    return None if lowest is None else Cost(0, lowest, 1, lowest)


class _Search:
    """The search on one node."""

    def __init__(self, preemptor: Preemptor, site: Site, deadline: float) -> None:
        self._candidate, self._site, self._deadline = preemptor.candidate, site, deadline
        self._built, residents = site.model.build(whole=True), site.model.residents
        promised = site.model.present(site.forced_out).union(
            site.forced_out & site.proposed, *(hold.victims for hold in site.holds)
        )
        self._leaving = promised | {
            uid for uid, each in residents.items() if each.manifest.deleting and preemptor.may_displace(each)
        }
        self._pods = {
            uid: each
            for uid, each in residents.items()
            if uid not in self._leaving and (uid in site.proposed or preemptor.may_displace(each))
        }
        self._budgets = {
            uid: [b for b in preemptor.budgets.get(each.manifest.namespace, ()) if b.covers(each.manifest)]
            for uid, each in self._pods.items()
        }
        self._requests = {uid: requests_of(each.manifest.spec) for uid, each in residents.items()}
        self._deficit = self._totals_deficit()
        self._cpus: dict[str, CpuSet] = {}
        for _, grant in self._built.simulator.engine.view.placed():
            uid = grant.request.pod.uid
            self._cpus[uid] = self._cpus.get(uid, EMPTY) | grant.taken
        self._count, self._domains = self._domains_needed()
        # kube-scheduler may want a victim gone for a reason that we cannot see.
        self._fixed = frozenset(
            uid
            for uid in site.proposed - self._leaving
            if preemptor.entangled
            or uid not in residents
            or residents[uid].repels
            or self._frees_enough(site.proposed - {uid})
        )
        self._scores: dict[Victims, int | None] = {}

    def best(self, to_beat: Cost | None) -> Clearing | None:
        everyone, proposed = self._fixed.union(self._pods), self._site.proposed - self._leaving
        if not self._candidate.has_requirement and self._works(proposed):
            return self._clearing(proposed)  # a better place is only a preference
        proposals = sorted(dict.fromkeys(self._proposals(proposed)), key=self._rank)
        if not proposals or (to_beat and to_beat < self._cost(proposals[0])):
            return None
        if not self._works(proposals[0]):
            if not self._works(everyone):
                return None
            fallback = self._reprieve(everyone, self._by_importance(everyone), self._works)
            better = (each for each in proposals[:_MOST_TRIED] if self._rank(each) < self._rank(fallback))
            proposals = [*better, fallback]
        victims = next(filter(self._works, proposals))
        return self._clearing(self._reprieve(victims, self._by_importance(victims), self._works))

    def _clearing(self, victims: Victims) -> Clearing:
        return Clearing(self._site, victims | self._leaving, self._cost(victims), self._scores[victims] or 0)

    def _proposals(self, proposed: Victims) -> Iterator[Victims]:
        """Yield sets that free enough CPUs in some domain, and enough of the totals."""
        optional = self._by_importance(self._pods)
        everyone = self._fixed.union(optional)
        small = (each for size in range(len(optional) + 1) for each in combinations(optional[::-1], size))
        sets = [proposed, *(self._fixed.union(each) for each in islice(small, _MOST_COMBINATIONS))]
        yield from filter(self._may_work, sets)
        if 1 << len(optional) <= _MOST_COMBINATIONS:
            return
        for domain in self._domains:
            order = sorted(optional, key=lambda uid: bool(self._cpus.get(uid, EMPTY) & domain))

            def may_work(victims: Victims, domain: CpuSet = domain) -> bool:
                return self._may_work(victims, [domain])

            if may_work(everyone):
                yield self._reprieve(everyone, order, may_work)
                yield self._reprieve(everyone, optional, may_work)

    def _by_importance(self, uids: Iterable[str]) -> list[str]:
        """Order those that may be spared, the first to be spared first."""

        def importance(uid: str) -> tuple[bool, int, int, str]:
            guarded = any(each.allowed <= 0 for each in self._budgets[uid])
            pod = self._pods[uid]
            return not guarded, -pod.priority, self._requests[uid]["cpu"], pod.created

        return sorted((uid for uid in uids if uid not in self._fixed), key=importance)

    def _reprieve(self, victims: Victims, order: list[str], works: Callable[[Victims], bool]) -> Victims:
        """Spare each in turn whose staying does no harm. Whole runs of them are tried at once."""
        if not order or works(victims.difference(order)):
            return victims.difference(order)
        if len(order) == 1:
            return victims
        middle = len(order) // 2
        return self._reprieve(self._reprieve(victims, order[:middle], works), order[middle:], works)

    def _cost(self, victims: Victims) -> Cost:
        priorities = [self._pods[uid].priority if uid in self._pods else 0 for uid in victims]
        budgets = [budget for uid in victims for budget in self._budgets.get(uid, ())]
        taken = Counter(map(id, budgets))
        violations = sum(max(0, taken.pop(id(each), 0) - max(0, each.allowed)) for each in budgets)
        return Cost(violations, max(priorities, default=_LOWEST), len(victims), sum(priorities))

    def _rank(self, victims: Victims) -> tuple[Cost, list[int]]:
        oldest = min((self._pods[uid].created for uid in victims if uid in self._pods), default="")
        return self._cost(victims), [-ord(each) for each in oldest]

    def _works(self, victims: Victims) -> bool:
        if victims not in self._scores:
            self._scores[victims] = self._score(victims) if self._may_work(victims) else None
        return self._scores[victims] is not None

    def _score(self, victims: Victims) -> int | None:
        verdict = self._verdict(victims)
        return None if verdict.refusal or (verdict.risky and self._can_be_sure) else verdict.score

    @cached_property
    def _can_be_sure(self) -> bool:
        """Whether enough victims would let it start whichever devices kubelet chose."""
        return not self._verdict(self._fixed.union(self._pods)).risky

    def _verdict(self, victims: Victims) -> Verdict:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        simulator, candidate = self._built.copy(), self._candidate
        self._built.vacate(simulator, victims | self._leaving)
        for hold in self._site.holds:
            simulator.start(hold.pod.manifest, hold.pod.runtime_handler)
        if simulator.serves_devices(candidate.manifest):
            return try_every_choice(simulator, candidate).verdict
        return judge(simulator.start(candidate.manifest, candidate.runtime_handler), candidate)

    def _may_work(self, victims: Victims, domains: Collection[CpuSet] = ()) -> bool:
        if self._count:
            gone = victims | self._leaving
            taken = CpuSet.union([cpus for uid, cpus in self._cpus.items() if uid not in gone]).mask
            if all((each.mask & ~taken).bit_count() < self._count for each in domains or self._domains):
                return False
        return self._frees_enough(victims)

    def _frees_enough(self, victims: Victims) -> bool:
        freed = [self._requests[uid] for uid in victims - self._leaving if uid in self._requests]
        return all(sum(each[name] for each in freed) >= amount for name, amount in self._deficit.items())

    def _totals_deficit(self) -> Counter[str]:
        """Return how much of each resource the victims must free, beyond the pods that are leaving."""
        site, wanted = self._site, requests_of(self._candidate.manifest.spec)
        proposed = sum(
            (self._requests.get(uid, Counter()) for uid in site.proposed - self._leaving), Counter[str]()
        )
        if not site.allocatable:
            return wanted & proposed
        totals = NodeTotals(None, site.allocatable)
        for uid in self._requests.keys() - self._leaving:
            totals.take(self._requests[uid])
        for hold in site.holds:
            totals.take(requests_of(hold.pod.manifest.spec))
        # kube-scheduler has the last word on totals, but it may not know of the holds.
        return totals.deficit(wanted) if site.holds else totals.deficit(wanted) & proposed

    def _domains_needed(self) -> tuple[int, list[CpuSet]]:
        """Return the CPUs that its most demanding container must have, and the domains they may lie in."""
        view = self._built.simulator.engine.view
        pool, domains = view.pools.allocatable | view.pools.isolated, view.capacity().domains
        strict = [
            each
            for each in self._candidate.requests(view.config)
            if each.mode is Mode.EXCLUSIVE and (each.insists or each.requires_place or each.aligned_levels)
        ]
        if not strict or self._candidate.may_be_platform(view.config):
            return 0, [each.cpus for each in domains[Level.NUMA]]
        request = max(strict, key=lambda each: (bool(each.aligned_levels), each.count))
        return request.count, [each.cpus & pool for each in domains.cells(request.aligned_levels)]
