"""`affinity` and `anti-affinity`: a container's own terms, and those of running pods."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from nri_plugin.model.annotation_keys import KATALYST, OURS
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.term_index import Effect
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.request.terms import Term, parse_katalyst_terms, parse_terms
from nri_plugin.policy.rules.base import Context, Criterion, Rule, Score
from nri_plugin.policy.rules.bounds import RequiredTerm, find_bounds, missed_weight
from nri_plugin.policy.rules.wording import domains_of, named, on_offer
from nri_plugin.topology.cpuset import CpuSet

_MAX_NAMED = 6
# One reply may move hundreds of containers, so each move must be cheap.
_MAX_OWN_TERMS_TO_MOVE = 8
_MAX_OTHERS_TERMS_TO_MOVE = 64


class _Terms(Rule[None]):
    """Some of the required terms that bear on a container. `bounds.py` turns each into CPUs."""

    code = Code.ANTI_AFFINITY

    def covers(self, term: Term | None) -> bool:
        """Return whether a term is one of this rule's. None stands for the terms of running pods."""
        raise NotImplementedError

    def explain(self, context: Context, required: RequiredTerm, left: str) -> str:
        raise NotImplementedError

    def narrow(self, context: Context, free: CpuSet) -> CpuSet:
        return context.bounds.only(self.covers).allowed(free, kept=context.previous)

    def name(self, context: Context, free: CpuSet) -> str:
        required = min(context.bounds.only(self.covers).rules, key=lambda each: len(free & each.allowed))
        whose = f"its required {required.term}" if required.term else "the required anti-affinity of others"
        return f"{whose} ({named(required.pods, context.request.pod) or 'no match'})"

    def lift(self, context: Context) -> Context | None:
        if not context.bounds.only(self.covers).rules:
            return None
        terms = tuple(term for term in context.request.terms if not (term.required and self.covers(term)))
        return replace(context.asking(terms=terms), bounds=context.bounds.only(lambda t: not self.covers(t)))

    def why_not(self, context: Context, free: CpuSet) -> Iterator[Reason]:
        rules = [
            each for each in context.bounds.only(self.covers).rules if not (free and free <= each.allowed)
        ]
        rules.sort(key=lambda each: len(each.allowed & free))
        for each in rules[:_MAX_NAMED]:
            yield Reason(
                self.code, self.explain(context, each, on_offer(context.request, free & each.allowed))
            )
        if len(rules) > _MAX_NAMED:
            yield Reason(self.code, f"{len(rules) - _MAX_NAMED} more required terms narrow it further")

    def is_met(self, grant: Grant, ledger: Ledger) -> bool:
        bounds = find_bounds(grant.request, ledger).only(self.covers)
        return grant.cpus <= bounds.allowed(grant.cpus, kept=grant.cpus)


class _OwnTerms(_Terms):
    """The terms in one of a container's two annotations."""

    attracts = False

    def read(self, request: Request, annotations: Annotations) -> None:
        if annotations.may_have_terms and not request.terms_unread:
            request.terms += self._read(request, annotations)

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(request.terms)

    def covers(self, term: Term | None) -> bool:
        return term is not None and term.attracts == self.attracts

    def _read(self, request: Request, annotations: Annotations) -> tuple[Term, ...]:
        def katalysts() -> tuple[Term, ...] | None:
            key = KATALYST + self.key.replace("-", "")
            return annotations.read(key, lambda text: parse_katalyst_terms(text, self.attracts))

        terms = annotations.read(
            self.key + OURS, lambda text: parse_terms(text, self.attracts), (), katalysts
        )
        if terms is None:
            return katalysts() or ()
        reaches_out = any(term.namespaces - {request.pod.namespace} for term in terms if term.namespaces)
        if reaches_out and not annotations.permits(f"namespaces in {self.key}{OURS}", self.key):
            return tuple(replace(term, namespaces=frozenset()) for term in terms)
        return terms


class Affinity(_OwnTerms):
    """It goes only where a pod that its term selects is."""

    key, code, attracts = "affinity", Code.AFFINITY, True

    def explain(self, context: Context, required: RequiredTerm, left: str) -> str:
        assert required.term
        if not required.allowed:
            text = f"its required {required.term} matches no pinned or confined pod on this node"
            return f"{text}; start one first, or set required: false"
        where = domains_of(context.ledger.domains, required.term.level, required.allowed)
        names = named(required.pods, context.request.pod)
        text = f"its required {required.term} allows only {where}, used by {names}, with {left}"
        return f"{text}; make room there, widen the level, or set required: false"


class AntiAffinity(_OwnTerms):
    """It goes only where no pod that its term selects is."""

    key = "anti-affinity"

    def explain(self, context: Context, required: RequiredTerm, left: str) -> str:
        assert required.term
        domains, names = context.ledger.domains, named(required.pods, context.request.pod)
        where = domains_of(domains, required.term.level, domains.machine.online - required.allowed)
        text = f"its required {required.term} rules out {where}, used by {names}, leaving {left}"
        return f"{text}; remove one of those pods, or set required: false"

    def remarks(self, grant: Grant, ledger: Ledger) -> Iterator[Reason]:
        if not self.is_met(grant, ledger):
            text = "it was found beside a pod that its required anti-affinity rules out; restart one of them"
            yield Reason(Code.UNMET, text)


class OthersAntiAffinity(_Terms):
    """It keeps away from running pods whose required anti-affinity selects it."""

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(ledger.with_terms)

    def covers(self, term: Term | None) -> bool:
        return term is None

    def explain(self, context: Context, required: RequiredTerm, left: str) -> str:
        text = f"the required anti-affinity of {named(required.pods, context.request.pod)} keeps it away"
        return f"{text}, leaving {left}; remove one of those pods, or use another node"


class PreferredTerms(Rule[None]):
    """It goes where it misses the least weight of its own preferred terms, and then of running pods'."""

    def applies(self, request: Request, ledger: Ledger) -> bool:
        return bool(request.terms or ledger.with_terms)

    def scores(self, context: Context) -> Iterator[tuple[Criterion, Score]]:
        if own := context.bounds.own_preferences:
            yield Criterion.OWN_TERMS, partial(missed_weight, own.items())
        if others := context.bounds.others_preferences:
            yield Criterion.OTHERS_TERMS, partial(missed_weight, others)

    def complete(self, context: Context, grant: Grant) -> None:
        if missed := missed_weight(context.bounds.own_preferences.items(), grant.cpus):
            grant.notes += (Reason(Code.DETAIL, f"preferred terms of weight {missed} could not be met"),)

    def may_move(self, grant: Grant, ledger: Ledger) -> CpuSet:
        """Keep a container that has affinity, that others came to join, or with too many terms to weigh."""
        if (
            len(grant.request.terms) > _MAX_OWN_TERMS_TO_MOVE
            or ledger.term_index.candidates(grant.request.pod) > _MAX_OTHERS_TERMS_TO_MOVE
        ):
            return grant.cpus
        terms: list[Term | Effect] = [*grant.request.terms, *ledger.term_index.selecting(grant.request.pod)]
        return grant.cpus if any(term.attracts for term in terms) else super().may_move(grant, ledger)
