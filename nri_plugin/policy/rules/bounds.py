"""Turns a newcomer's terms, and those of running pods, into sets of CPUs."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from nri_plugin.model.pod import Pod
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.request.terms import Term
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains

_MAX_OTHERS_PREFERENCES = 8


@dataclass
class RequiredTerm:
    """A required term, and the CPUs that it leaves the newcomer."""

    allowed: CpuSet
    pods: Sequence[Pod]  # those that the term selects, or those that own it
    term: Term | None  # None: running pods' anti-affinity


@dataclass
class Bounds:
    """What all the terms that bear on one container allow and prefer."""

    domains: Domains
    rules: list[RequiredTerm] = field(default_factory=list)
    own_preferences: Counter[CpuSet] = field(default_factory=Counter)  # a weight for being in each
    others_preferences: list[tuple[CpuSet, int]] = field(default_factory=list)

    def allowed(self, cpus: CpuSet, kept: CpuSet = EMPTY) -> CpuSet:
        """Return the allowed CPUs.

        As in Kubernetes, one may stay at `kept` after the pod that drew it has gone.
        """
        for rule in self.rules:
            stays = rule.term and rule.term.attracts and kept and self.domains[rule.term.level].around(kept)
            cpus &= rule.allowed | (stays or EMPTY)
        return cpus

    def only(self, keep: Callable[[Term | None], bool]) -> "Bounds":
        """Return these bounds with fewer required terms."""
        return Bounds(
            self.domains,
            [r for r in self.rules if keep(r.term)],
            self.own_preferences,
            self.others_preferences,
        )


def find_bounds(request: Request, ledger: Ledger) -> Bounds:
    if not (request.terms or ledger.with_terms):
        return _unbounded(ledger.domains)
    bounds = Bounds(ledger.domains)
    if request.terms:
        _add_own_terms(bounds, request, ledger)
    if ledger.with_terms:
        _add_others_terms(bounds, request.pod, ledger)
    return bounds


_unbounded = lru_cache(maxsize=2)(Bounds)


def _add_own_terms(bounds: Bounds, request: Request, ledger: Ledger) -> None:
    pod, online = request.pod, ledger.domains.machine.online
    for term in request.terms:
        selected = ledger.term_index.selected(term, pod)
        if term.attracts and not selected and (term.selects(pod, pod) or not term.required):
            continue  # the first of its kind may start anywhere
        there = ledger.domains[term.level].around(selected.cpus)
        allowed = there if term.attracts else online - there
        if allowed == online:
            continue
        if term.required:
            bounds.rules.append(RequiredTerm(allowed, selected, term))
        else:
            bounds.own_preferences[allowed] += term.weight


def _add_others_terms(bounds: Bounds, pod: Pod, ledger: Ledger) -> None:
    online = ledger.domains.machine.online
    preferences: Counter[CpuSet] = Counter()
    barred, barring = EMPTY, list[Pod]()
    for effect, owners in ledger.term_index.selecting(pod).items():
        domains = ledger.domains[effect.level]
        if effect.binding:
            barred |= domains.around(owners.cpus)
            barring += owners
            continue
        for mask, weight in (+owners.weights).items():
            there = domains.around(CpuSet(mask))
            preferences[there if effect.attracts else online - there] += weight
    if barred:
        bounds.rules.append(RequiredTerm(online - barred, barring, None))
    bounds.others_preferences = preferences.most_common(_MAX_OTHERS_PREFERENCES)


def missed_weight(preferences: Iterable[tuple[CpuSet, int]], cpus: CpuSet) -> int:
    return sum([weight for wanted, weight in preferences if cpus.mask & ~wanted.mask])


def preferred_weights(grant: Grant, ledger: Ledger) -> tuple[int, int]:
    """Return the weight of its preferred terms that are met, and of those that are missed.

    Placing ignores affinity to a pod that is not on the node. Between nodes it matters, so it counts here.
    """
    request = grant.request
    preferred = [term for term in request.terms if not term.required] if grant.cpus else []
    if not preferred:
        return 0, 0
    drawn = (term for term in preferred if term.attracts)
    missed = sum(term.weight for term in drawn if not ledger.term_index.selected(term, request.pod))
    places = find_bounds(request, ledger).own_preferences
    missed += missed_weight(places.items(), grant.cpus)
    return sum(term.weight for term in preferred) - missed, missed
