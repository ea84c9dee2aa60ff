"""Room beside a pod that others will join: its own replicas, and waiting pods with affinity to it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import ceil

from nri_plugin.model.pod import Pod
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger, whole_cpus
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.request.terms import Term
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score
from nri_plugin.policy.search.tightest import lowest
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Level

_LIKELY_REPLICAS = 3  # to come, where that is not known
_SHARES = (1, 0.5, 0.001)  # of the joiners, to leave room for: all, half, or one
_AND_INSIDE = {Level.L3: [Level.L3], Level.NUMA: [Level.L3, Level.NUMA], Level.SOCKET: list(Level)}


class RoomForAffinity(Rule[None]):
    """Leaves room for the pods that will join a container, which would else get the smallest hole."""

    gives_way_to = Criterion.NODES
    passed_over = "too few for the pods that will join it"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        waiting = ledger.reservations.pending
        return bool(request.terms) or len(waiting) > (request.pod.uid in waiting)

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        request, ledger = context.request, context.ledger
        if request.mode is not Mode.EXCLUSIVE:
            roomy = [_with_room(ledger, ledger.shared, wanted) for wanted in _room_wanted(request, ledger)]
            yield Criterion.AFFINITY_ROOM, lambda cpus: sum([not cpus & each for each in roomy])

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        for wanted in _room_wanted(context.request, context.ledger):
            roomy = _with_room(context.ledger, free, wanted)
            if taken <= roomy:
                return
            yield roomy

    def reserve(self, grant: Grant, ledger: Ledger) -> None:
        """Reserve room beside the first of its kind for a second, until that comes."""
        request, reservations = grant.request, ledger.reservations
        levels = frozenset(term.level for term in request.terms if term.attracts and term.required)
        if not (levels and grant.cpus):
            return
        beside = ledger.domains.cells(levels).around(grant.cpus)
        if _first_of_its_kind(request, ledger):
            free = (beside & ledger.pools.allocatable) - ledger.held - reservations.of_others(request.pod.uid)
            cpus = lowest(free.mask, whole_cpus(request.resources.millicpu))
            reservations.keep_for_replicas(request.pod.uid, CpuSet(cpus))
        else:
            reservations.joined(beside)


def _room_wanted(request: Request, ledger: Ledger) -> list[dict[Level, int]]:
    """Return the millicpu that should be free in its domain at each level, its own included.

    The most, then less.
    """
    own, pod = request.resources.millicpu, request.pod
    joiners: defaultdict[Level, list[int]] = defaultdict(list)  # their millicpu
    for other in ledger.reservations.made_way_for():
        drawn = (term for term in other.terms if other.pod.uid != pod.uid and term.selects(pod, other.pod))
        for level in {term.level for term in _unmet(drawn, other.pod, ledger)}:
            joiners[level].append(other.resources.millicpu)
    for term in _first_of_its_kind(request, ledger):
        joiners[term.level] = joiners[term.level] or [own] * _LIKELY_REPLICAS

    def room(level: Level, share: float) -> int:
        return sum(sorted(joiners[level])[: ceil(share * len(joiners[level]))]) if level in joiners else 0

    # What joins it in an L3 cache is in its node and its socket too.
    return [
        {level: own + sum(room(each, share) for each in _AND_INSIDE[level]) for level in joiners}
        for share in (_SHARES if joiners else ())
    ]


def _with_room(ledger: Ledger, free: CpuSet, wanted: Mapping[Level, int]) -> CpuSet:
    """Return those of `free` whose domains have that much room."""
    roomy = free
    for level, millicpu in wanted.items():
        parts = ledger.domains[level].split(free.mask)
        enough = (
            d.cpus
            for d, part in parts
            if 1000 * part.bit_count() - ledger.confined_load_in(d.cpus) >= millicpu
        )
        roomy &= CpuSet.union(enough)
    return roomy


def _first_of_its_kind(request: Request, ledger: Ledger) -> list[Term]:
    """Return its required affinity terms that select itself and no other pod that is here."""
    pod = request.pod
    return list(_unmet((term for term in request.terms if term.selects(pod, pod)), pod, ledger))


def _unmet(terms: Iterable[Term], owner: Pod, ledger: Ledger) -> Iterator[Term]:
    return (t for t in terms if t.attracts and t.required and not ledger.term_index.selected(t, owner))
