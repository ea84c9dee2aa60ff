"""Turns a newcomer's terms, and those of running pods, into sets of CPUs."""

from collections import Counter
from dataclasses import dataclass, field

from nri_plugin.policy.ledger import Grant, Ledger
from nri_plugin.policy.request import Request
from nri_plugin.policy.terms import Term
from nri_plugin.policy.workload import Pod
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains, Level

_MAX_COURTESIES = 8


@dataclass
class Rule:
    """A required term, and the CPUs that it leaves the newcomer."""

    allowed: CpuSet
    pods: list[Pod]  # those that the term selects, or those that own it
    term: Term | None  # None: running pods' anti-affinity


@dataclass
class Bounds:
    domains: Domains
    rules: list[Rule] = field(default_factory=list)
    wishes: Counter[CpuSet] = field(default_factory=Counter)  # a weight for lying wholly inside each
    courtesies: list[tuple[CpuSet, int]] = field(default_factory=list)  # the same, wished by running pods

    def allowed(self, cpus: CpuSet, kept: CpuSet = EMPTY) -> CpuSet:
        """As in Kubernetes, a container may stay beside `kept` after the pod that drew it there has gone."""
        for rule in self.rules:
            stays = rule.term and rule.term.attracts and kept and self.domains[rule.term.level].around(kept)
            cpus &= rule.allowed | (stays or EMPTY)
        return cpus


def find_bounds(request: Request, ledger: Ledger) -> Bounds:
    bounds = Bounds(ledger.domains)
    if request.terms:
        _add_own_terms(bounds, request, ledger)
    if ledger.with_terms:
        _add_others_terms(bounds, request.pod, ledger)
    return bounds


def _add_own_terms(bounds: Bounds, request: Request, ledger: Ledger) -> None:
    pod, online = request.pod, ledger.domains.machine.online
    others = [
        (grant.request.pod, grant.cpus) for grant in ledger.grants() if grant.request.pod.uid != pod.uid
    ]
    by_label: dict[tuple[str, str], list[tuple[Pod, CpuSet]]] = {}
    wanted = {label for term in request.terms for label in term.labels.items()}
    for other in others:
        for label in other[0].labels.items() & wanted:
            by_label.setdefault(label, []).append(other)

    for term in request.terms:
        likely = min((by_label.get(label, []) for label in term.labels.items()), key=len, default=others)
        matches = [(other, cpus) for other, cpus in likely if term.selects(other, pod)]
        if term.attracts and not matches and (term.selects(pod, pod) or not term.required):
            continue  # the first of its kind may start anywhere
        there = ledger.domains[term.level].around(CpuSet.union(cpus for _, cpus in matches))
        allowed = there if term.attracts else online - there
        if allowed == online:
            continue
        if term.required:
            bounds.rules.append(Rule(allowed, [other for other, _ in matches], term))
        else:
            bounds.wishes[allowed] += term.weight


def _add_others_terms(bounds: Bounds, pod: Pod, ledger: Ledger) -> None:
    # Replicas share their term objects, so each set of terms is matched once.
    replicas: dict[tuple[str, Term, Term], list[Grant]] = {}
    for grant in ledger.with_terms:
        owner, terms = grant.request.pod, grant.request.terms
        if owner.uid != pod.uid:
            replicas.setdefault((owner.namespace, terms[0], terms[-1]), []).append(grant)

    online = ledger.domains.machine.online
    barred, owners = EMPTY, []
    courtesies: Counter[CpuSet] = Counter()
    for grants in replicas.values():
        first = grants[0].request
        for (level, attracts, binding), weight in _effects(first.terms, pod, first.pod).items():
            if binding:
                barred |= ledger.domains[level].around(CpuSet.union(grant.cpus for grant in grants))
                owners += [grant.request.pod for grant in grants]
                continue
            for mask, count in Counter([grant.cpus.mask for grant in grants]).items():
                there = ledger.domains[level].around(CpuSet(mask))
                courtesies[there if attracts else online - there] += weight * count
    if barred:
        bounds.rules.append(Rule(online - barred, owners, None))
    bounds.courtesies = courtesies.most_common(_MAX_COURTESIES)


def _effects(terms: tuple[Term, ...], pod: Pod, owner: Pod) -> dict[tuple[Level, bool, bool], int]:
    weights: Counter[tuple[Level, bool, bool]] = Counter()
    for term in terms:
        if term.selects(pod, owner):
            weights[term.level, term.attracts, term.required and not term.attracts] += term.weight
    return weights
