"""Room beside a pod that others will join: its own replicas, and waiting pods with affinity to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import ceil
from typing import TYPE_CHECKING

from nri_plugin.model.pod import Pod
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger, whole_cpus
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.request.terms import Term
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.search.tightest import lowest
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Level

if TYPE_CHECKING:
    from nri_plugin.policy.rules.context import Context

_LIKELY_REPLICAS = 3  # to come, where that is not known
_SHARES = (1, 0.5, 0.001)  # of the joiners, to leave room for: all, half, or one
_AND_INSIDE = {Level.L3: [Level.L3], Level.NUMA: [Level.L3, Level.NUMA], Level.SOCKET: list(Level)}


class RoomForJoiners(Rule):
    """Leaves room for the pods that will join a container, which would else get the smallest hole."""

    gives_way_to = "nodes"
    passed_over = "too few for the pods that will join it"

    def applies(self, request: Request, ledger: Ledger) -> bool:
        waiting = ledger.reservations.pending
        return bool(request.terms) or len(waiting) > (request.pod.uid in waiting)

    def alternatives(self, context: Context, free: CpuSet, taken: CpuSet) -> Iterator[CpuSet]:
        for wanted in room_wanted(context.request, context.ledger):
            roomy = with_room(context.ledger, free, wanted)
            if taken <= roomy:
                return
            yield roomy


def room_wanted(request: Request, ledger: Ledger) -> list[dict[Level, int]]:
    """The millicpu that should be free in its domain at each level, its own included: the most, then less."""
    own, pod = request.resources.millicpu, request.pod
    joiners: defaultdict[Level, list[int]] = defaultdict(list)  # their millicpu
    for other in ledger.reservations.made_way_for():
        drawn = (term for term in other.terms if other.pod.uid != pod.uid and term.selects(pod, other.pod))
        for level in {term.level for term in _unmet(drawn, other.pod, ledger)}:
            joiners[level].append(other.resources.millicpu)
    for term in first_of_its_kind(request, ledger):
        joiners[term.level] = joiners[term.level] or [own] * _LIKELY_REPLICAS

    def room(level: Level, share: float) -> int:
        return sum(sorted(joiners[level])[: ceil(share * len(joiners[level]))]) if level in joiners else 0

    # What joins it in an L3 cache is in its node and its socket too.
    return [
        {level: own + sum(room(each, share) for each in _AND_INSIDE[level]) for level in joiners}
        for share in (_SHARES if joiners else ())
    ]


def with_room(ledger: Ledger, free: CpuSet, wanted: Mapping[Level, int]) -> CpuSet:
    """Those of `free` whose domains have that much room."""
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


def claim_room_for_replicas(grant: Grant, ledger: Ledger) -> None:
    """Once `grant` is in the ledger: the first of its kind claims room for a second, until that comes."""
    request = grant.request
    if levels := frozenset(term.level for term in request.terms if term.attracts and term.required):
        beside = ledger.domains.cells(levels).around(grant.cpus)
        if first_of_its_kind(request, ledger):
            free = (
                (beside & ledger.pools.allocatable)
                - ledger.held
                - ledger.reservations.of_others(request.pod.uid)
            )
            cpus = lowest(free.mask, whole_cpus(request.resources.millicpu))
            ledger.reservations.keep_for_replicas(request.pod.uid, CpuSet(cpus))
        else:
            ledger.reservations.joined(beside)


def first_of_its_kind(request: Request, ledger: Ledger) -> list[Term]:
    """Its required affinity terms that select itself and no other pod that is here."""
    pod = request.pod
    return list(_unmet((term for term in request.terms if term.selects(pod, pod)), pod, ledger))


def _unmet(terms: Iterable[Term], owner: Pod, ledger: Ledger) -> Iterator[Term]:
    return (t for t in terms if t.attracts and t.required and not ledger.term_index.selected(t, owner))
