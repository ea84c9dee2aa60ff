"""The filter: which of the offered nodes would start a pod, as far as can be found in a fair time."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nri_plugin.extender.inquiry import Applicant, Findings, Inquiry, Question
from nri_plugin.extender.requeue import PendingPod
from nri_plugin.extender.workers import NAMESPACE_SHARE, Workers
from nri_plugin.whatif.verdict import BEST_SCORE, PREFIX, Verdict

# Up to this many nodes, kube-scheduler offers all that pass its own filters. Beyond it, it offers a sample.
SMALL_CLUSTER = 100
# For a pod with no preferences of its own, trials of such a sample stop once this many are as good as can be.
ENOUGH_NODES = 10
FEW_NODES, FEW_SECONDS = 8, 1.0  # so many are tried even when a namespace has no time left
LEAST_SECONDS = 0.05
COSTLY_SECONDS = 0.03
MAX_REASONS = 4

UNTRIED = Verdict(0, "the node is still being tried, and the pod will be scheduled again", "untried")


class Survey(NamedTuple):
    """A pod's verdicts on the offered nodes."""

    verdicts: dict[str, Verdict]
    untried: list[str]  # these may have an estimated verdict
    wants_more: bool  # some of those could be better for it than the nodes that passed


def patience(workers: Workers, applicant: Applicant, few: bool = False) -> float:
    """Return how long kube-scheduler may be kept waiting for a pod's trials, which may be 0."""
    seconds = workers.allowance(applicant.namespace)
    if applicant.costly:
        return COSTLY_SECONDS if seconds >= NAMESPACE_SHARE[0] else 0
    return FEW_SECONDS if few else seconds if seconds >= LEAST_SECONDS else 0


async def survey(
    inquiry: Inquiry, workers: Workers, names: Sequence[str], earlier: PendingPod | None, sure: bool
) -> Survey:
    """Judge the nodes as well as time allows. If `sure`, none passes on a verdict that is out of date."""
    applicant, small = inquiry.applicant, len(names) <= SMALL_CLUSTER
    seconds, prefers = patience(workers, applicant, len(names) <= FEW_NODES), applicant.traits.has_preferences
    if sure and earlier and earlier.passed:
        seconds = FEW_SECONDS  # or a costly pod with volumes could wait for good on nodes that keep changing

    def look() -> tuple[dict[str, Verdict], list[Question], int]:
        # Only a trial gives a refusal's reasons in full.
        verdicts, questions = inquiry.look(names, reasons=small and bool(seconds))
        if earlier:
            refused = {
                each.name: earlier.refused[each.name] for each in questions if each.name in earlier.refused
            }
            refused = {name: each for name, each in refused.items() if not (each.estimated and seconds)}
            verdicts, questions = verdicts | refused, [each for each in questions if each.name not in refused]
        best = sum([each.score == BEST_SCORE for each in verdicts.values()])
        if best >= ENOUGH_NODES and not small:
            questions = [each for each in questions if prefers and not verdicts.get(each.name, UNTRIED).score]
        return verdicts, questions, best

    verdicts, questions, best = look()
    recent = dict(earlier.passed) if earlier else {}
    has_time = patience(workers, applicant) or (sure and recent)
    to_try, deadline = [each for each in questions if has_time or not each.slow], time.monotonic() + seconds
    while to_try and (left := deadline - time.monotonic()) > 0:
        found: Findings = []
        enough = 0 if small or prefers else ENOUGH_NODES - best
        to_try.sort(key=lambda each: (each.name not in recent, each.name in verdicts))
        with suppress(TimeoutError):
            work = partial(inquiry.try_some, to_try, found, 0.9 * left, enough)
            await workers.within(left, applicant.namespace, work, applicant.costly)
        recent |= inquiry.keep(found)
        verdicts, questions, best = look()
        # A refusal by a node that changed during its trial is void.
        asked = {question.name: question.key for question, verdict in found if verdict.refusal}
        to_try = [each for each in questions if small and asked.get(each.name, each.key) != each.key]
    # The bind tries the pod again, so a node that passed a moment ago is good enough.
    for each in () if sure else questions:
        if each.name in recent and not recent[each.name].refusal:
            verdicts[each.name] = recent[each.name]
    untried = [each for each in questions if verdicts.get(each.name, UNTRIED) is not recent.get(each.name)]
    promising = [
        each.name for each in untried if not (each.slow or verdicts.get(each.name, Verdict()).refusal)
    ]
    unscored = [name for name in promising if not verdicts.get(name, UNTRIED).score]
    wants_more = (prefers and any(name not in verdicts for name in promising)) or bool(unscored and not best)
    return Survey(verdicts, [each.name for each in untried], wants_more)


def reasons(verdicts: Mapping[str, Verdict], advice: str) -> dict[str, str]:
    """kube-scheduler lists every distinct text in one message, so all but the commonest are cut to a word."""
    counts = Counter([verdict for verdict in verdicts.values() if verdict.refusal])
    texts = {
        verdict: PREFIX + (verdict.refusal if rank < MAX_REASONS else f"other refusals ({verdict.kind})")
        for rank, (verdict, _) in enumerate(counts.most_common())
    }
    if advice and texts:
        texts[next(iter(texts))] += f"; {advice}"
    return {name: texts[verdict] for name, verdict in verdicts.items() if verdict.refusal}
