"""Finds one pod's verdicts on nodes: from memory, by an estimate, or by a trial."""

import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from nri_plugin.engine.abridge import size_of_texts
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.holds import Holds, Kind
from nri_plugin.extender.pods import Traits
from nri_plugin.model.pod_spec import requests_of
from nri_plugin.whatif.estimate import Estimator
from nri_plugin.whatif.node_model import HELD, UNREADABLE, Hold, NodeModel, Resident
from nri_plugin.whatif.remote_node import RECOUNTING
from nri_plugin.whatif.totals import NodeTotals
from nri_plugin.whatif.verdict import BEST_SCORE, Candidate, Verdict, unknown

MAX_TERMS = 4096  # of all a pod's containers together
MAX_VERDICTS = 200_000
_MAX_SHAPES, _MAX_VERDICTS_A_SHAPE = 1024, 20_000
# Past these a pod is costly, and kube-scheduler is not kept waiting for it.
_CHEAP_CONTAINERS, _CHEAP_BYTES, _CHEAP_TERMS = 32, 2 << 10, 64
_SLOW_BYTES = 64 << 10  # of a published state
_NOT_REFUSED = Verdict()


Known = dict[Hashable, Verdict | None]  # by a question's key; None where only a trial can tell


class Memo:
    """Verdicts by a pod's shape and a node's model. Those of the shapes least recently seen are dropped."""

    def __init__(self) -> None:
        self._shapes: OrderedDict[bytes, Known] = OrderedDict()
        self._uses = 0

    def of(self, shape: bytes) -> Known:
        verdicts = self._shapes.setdefault(shape, {})
        self._shapes.move_to_end(shape)
        if len(verdicts) > _MAX_VERDICTS_A_SHAPE:
            verdicts.clear()
        self._uses += 1
        if not self._uses % 16:
            total = sum(map(len, self._shapes.values()))
            while total > MAX_VERDICTS or len(self._shapes) > _MAX_SHAPES:
                total -= len(self._shapes.popitem(last=False)[1])
        return verdicts


class Question(NamedTuple):
    """A node as one pod may use it."""

    name: str
    model: NodeModel
    holds: Sequence[Hold] = ()

    @property
    def key(self) -> Hashable:
        return (self.model.serial, *(each.serial for each in self.holds)) if self.holds else self.model.serial

    @property
    def slow(self) -> bool:
        summary = self.model.summary
        return len(self.model.placement.text) > _SLOW_BYTES or (summary is not None and summary.slow)


class Applicant:
    """A pod that kube-scheduler has asked about."""

    def __init__(self, pod: Resident, traits: Traits, candidate: Candidate) -> None:
        self.pod, self.traits, self.candidate = pod, traits, candidate
        self.uid, self.namespace = pod.manifest.uid, pod.manifest.namespace
        self.estimate = Estimator(candidate)
        manifest = candidate.manifest
        large = len(manifest.spec.containers) > _CHEAP_CONTAINERS
        self.text_bytes = size_of_texts(manifest.annotations) + size_of_texts(manifest.labels)
        self.unread = large or size_of_texts(manifest.annotations) > _CHEAP_BYTES
        """Whether it takes long to read what it asks for, and `read` has yet to do so."""

    def read(self) -> None:
        _ = self.candidate.plain, self.candidate.terms, self.candidate.full_shape
        self.unread = False

    def take_reading(self, earlier: "Applicant") -> None:
        """Use what has been read of the same pod at its last attempt."""
        self.candidate, self.estimate, self.unread = earlier.candidate, earlier.estimate, earlier.unread

    @property
    def costly(self) -> bool:
        containers = len(self.pod.manifest.spec.containers)
        return self.unread or containers > _CHEAP_CONTAINERS or self.candidate.terms > _CHEAP_TERMS

    @cached_property
    def over_limits(self) -> str:
        terms = self.candidate.terms
        return f"its containers have {terms} terms in all, and the limit is {MAX_TERMS}" * (terms > MAX_TERMS)


class Inquiry:
    """Asks the nodes about one pod. `try_some` may run on any thread, and the rest only on the event loop."""

    def __init__(self, applicant: Applicant, fleet: Fleet, holds: Holds, memo: Memo) -> None:
        self.applicant, self.candidate = applicant, applicant.candidate
        self._fleet, self._holds, self._memo = fleet, holds, memo
        self._verdicts: dict[frozenset[str], Known] = {}  # by the labels that a node reads

    def about(self, applicant: Applicant) -> "Inquiry":
        return Inquiry(applicant, self._fleet, self._holds, self._memo)

    def question(self, name: str) -> Question | None:
        """Return None for a node that cannot be asked, or that is on a dry run."""
        node = self._fleet.node(name)
        if node.dry_run or not (model := node.model) or node.is_recounting(self.candidate):
            return None
        return Question(name, model, self._holds_on(name))

    def look(self, names: Iterable[str], reasons: bool = False) -> tuple[dict[str, Verdict], list[Question]]:
        """Return the verdicts that take no trial, and the nodes of which a trial would tell more.

        Those are the nodes with no verdict, with a score that may be too low, and if `reasons` are wanted,
        with a refusal that is only estimated.
        """
        verdicts, rest, nodes, held = {}, [], self._fleet.nodes, self._holds.by_node
        keys, known = None, Known()
        for name in names:
            node = nodes.get(name) or self._fleet.node(name)
            model, verdict = node.model, None
            holds: Sequence[Hold] = ()
            if name in held and self.takes_held_totals(name):
                verdict = HELD
            elif node.dry_run:
                verdict = _NOT_REFUSED
            elif node.unlisted and node.is_recounting(self.candidate):
                verdict = RECOUNTING
            elif not model or model.unreadable:
                verdict = unknown(self.candidate, node.unusable or UNREADABLE)
            else:
                holds = self._holds_on(name) if name in held else ()
                if (summary := model.summary) and summary.label_keys is not keys:
                    keys, known = summary.label_keys, self._known(summary.label_keys)
                if summary and holds:
                    guess = self.applicant.estimate(summary)
                    verdict = known.get(Question(name, model, holds).key) or (
                        guess if guess and guess.refusal else None
                    )
                elif summary and not (verdict := known.get(model.serial)):
                    verdict = known[model.serial] = self.applicant.estimate(summary)
            if verdict:
                verdicts[name] = verdict
                if not verdict.estimated or verdict.score == BEST_SCORE or (verdict.refusal and not reasons):
                    continue
            assert model
            rest.append(Question(name, model, holds))
        return verdicts, rest

    def _holds_on(self, name: str) -> Sequence[Hold]:
        return [each.hold for each in self._holds.against(self.applicant.pod, name)]

    def takes_held_totals(self, name: str) -> bool:
        """Return whether it would take what a nominated pod needs of a node's totals.

        kube-scheduler checks that too, but forgets a nomination if the pod is tried a moment too early.
        """
        promises = [
            each for each in self._holds.against(self.applicant.pod, name) if each.kind is Kind.NOMINATED
        ]
        if not (promises and (allocatable := self._fleet.allocatable.items.get(name))):
            return False
        totals, residents = NodeTotals(None, allocatable), self._fleet.node(name).residents
        for uid in residents.keys() - {uid for each in promises for uid in each.hold.victims}:
            totals.take(requests_of(residents[uid].manifest.spec))
        for each in promises:
            totals.take(requests_of(each.hold.pod.manifest.spec))
        return bool(totals.lack(requests_of(self.candidate.manifest.spec)))

    def try_some(
        self, questions: Iterable[Question], found: "Findings", seconds: float, enough: int = 0
    ) -> None:
        """Try nodes until time is up, or until `enough` are as good as can be. Slow ones come last."""
        deadline, best, tried = time.monotonic() + seconds, 0, dict[Hashable, Verdict]()
        for question in sorted(questions, key=lambda each: each.slow):
            if question.key not in tried:
                if tried and (time.monotonic() > deadline or 0 < enough <= best or (question.slow and best)):
                    continue
                tried[question.key] = question.model.trial(self.candidate, question.holds).verdict
            found.append((question, tried[question.key]))
            best += tried[question.key].score == BEST_SCORE

    def keep(self, found: "Findings") -> dict[str, Verdict]:
        """Remember what `try_some` has found so far, and return it by node."""
        found = list(found)
        for question, verdict in found:
            if summary := question.model.summary:
                self._known(summary.label_keys)[question.key] = verdict
        return {question.name: verdict for question, verdict in found}

    def _known(self, label_keys: frozenset[str]) -> Known:
        if label_keys not in self._verdicts:
            self._verdicts[label_keys] = self._memo.of(self.candidate.shape(label_keys))
        return self._verdicts[label_keys]


Findings = list[tuple[Question, Verdict]]
