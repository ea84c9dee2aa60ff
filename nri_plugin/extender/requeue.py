"""Looks for room for Pending pods in the background, preempts for them, and wakes them.

kube-scheduler tries a pod again when a pod or a Node changes, or else after five minutes. It knows
nothing of NodePlacements, so we change an annotation on the pod itself.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from sys import intern

from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.holds import Holds
from nri_plugin.extender.inquiry import Applicant, Findings, Inquiry, Memo
from nri_plugin.extender.preemption import Preemption
from nri_plugin.extender.workers import Workers
from nri_plugin.formats.kinds import POD_STATUS
from nri_plugin.formats.scheduler_hint import RETRY_KEY
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.whatif.device_choices import UNSETTLED
from nri_plugin.whatif.node_model import HELD
from nri_plugin.whatif.verdict import BEST_SCORE, Verdict
from nri_plugin.whatif.victims import Unsettled, Victims

TICK_SECONDS = 0.1
SLICE_SECONDS = 0.02
BURST_SECONDS = 1.0  # work for a pod waits this long for the pods behind it to be scheduled
# Between searches of the nodes that were not offered. The pause doubles from the first to the second.
SEARCH_SECONDS = 1.0, 30.0
THOROUGH_SECONDS = 5.0  # of trials, after which a pod with preferences makes do with the nodes that passed
# We preempt between these times after a filter: after kube-scheduler's say, and while we surely lead.
PREEMPT_SECONDS = 0.3, 120.0
VICTIM_SECONDS = 2.0, 15.0  # of CPU time for a search that has found some, and in all
MAX_ENTRIES = (
    3_000_000  # of about 40 bytes, over all Pending pods: two for each offered node, and their specs
)
_NODES_A_STEP = 512

log = logging.getLogger(__name__)


@dataclass(slots=True)
class PendingPod:
    """A pod that our filter left with no node."""

    applicant: Applicant
    asked_at: float = 0  # when kube-scheduler last tried it
    refused: dict[str, Verdict] = field(default_factory=dict)  # by nodes that have not changed since
    passed: dict[str, Verdict] = field(default_factory=dict)  # found in the background
    untried: set[str] = field(default_factory=set)
    offered: set[str] = field(default_factory=set)  # the nodes that pass kube-scheduler's own filters
    proposals: dict[str, Victims] = field(default_factory=dict)  # kube-scheduler's victims on other nodes
    thorough: bool = False  # the first node that passes is not enough
    sampled: bool = False  # kube-scheduler may still have nodes that it has not offered
    samples: int = 0  # how many it has offered
    search_at: float | None = None  # when to try those
    pause: float = SEARCH_SECONDS[0] / 2
    preempt_at: float | None = None
    advice: str | None = None  # what would have to leave; None until that has been looked for
    told: bool = True  # its status gives the reasons in full
    woken: bool = False
    spent: float = 0

    @property
    def has_enough(self) -> bool:
        """Whether nodes have passed, and there is no call to look for better ones."""
        if not (self.passed and self.thorough and self.untried and self.spent < THOROUGH_SECONDS):
            return bool(self.passed)
        best = any(each.score == BEST_SCORE for each in self.passed.values())
        return best and not self.applicant.traits.has_preferences

    @property
    def size(self) -> int:
        manifest = self.applicant.pod.manifest
        spec = 100 * len(manifest.spec.containers) + self.applicant.text_bytes // 4
        return spec + len(self.offered) + len(self.refused) + len(self.untried)


class Requeuer:
    """Takes the namespaces in turn, and in each the most urgent pod that has had the least time."""

    def __init__(
        self, api: Api, fleet: Fleet, holds: Holds, memo: Memo, workers: Workers, preemption: Preemption
    ) -> None:
        self.woken = 0
        self.pending: dict[str, PendingPod] = {}  # by UID
        self._api, self._fleet, self._holds, self._memo = api, fleet, holds, memo
        self._workers, self._preemption = workers, preemption
        self._changed: set[str] = set()
        self._due: dict[str, dict[str, PendingPod]] = {}  # by namespace and UID
        self._to_wake: dict[tuple[str, str], None] = {}
        self._to_tell: dict[str, PendingPod] = {}  # woken slowly, as that only improves their status
        self._spent: dict[str, float] = {}  # by namespace, while it has work
        fleet.listeners.room.append(self._changed.add)
        fleet.listeners.namespace.append(self._wake_namespace)
        fleet.listeners.settled.append(self.forget)

    def wait(self, pod: PendingPod, offered: Collection[str], sampled: bool) -> None:
        """Remember a pod that kube-scheduler has just tried in vain."""
        now = pod.asked_at = time.monotonic()
        # Each sample begins where the last ended, so after enough of them every node has had its turn.
        pod.samples += sampled
        unseen = sampled and (pod.samples - 1) * len(offered) < len(self._fleet.nodes)
        pod.sampled, pod.offered = unseen and not pod.offered.issuperset(offered), set(map(intern, offered))
        pod.pause = min(2 * pod.pause, SEARCH_SECONDS[1])
        pod.search_at = now + pod.pause if sampled else None
        pod.preempt_at = now + PREEMPT_SECONDS[0] if self._preemption.may_preempt(pod.applicant) else None
        pod.woken, pod.proposals, pod.passed = False, {}, {}
        if not self._fleet.is_settled(pod.applicant.uid):
            self.pending[pod.applicant.uid] = pod

    def forget(self, uid: str) -> None:
        self.pending.pop(uid, None)

    def catch_up(self, pod: PendingPod) -> None:
        """Doubt the pod's refusals by nodes that have changed."""
        for name in self._changed & pod.refused.keys():
            if pod.refused.pop(name) == UNSETTLED:  # its status will then give a reason that has passed
                pod.told, pod.advice = False, None
            pod.untried.add(name)

    def could_fit_unaided(self, pod: PendingPod) -> bool:
        """Return whether it is too early to preempt for the pod: some node may yet take it as things are."""
        if self._holds.any_undecided and HELD in pod.refused.values():
            return True
        if pod.applicant.candidate.devices and UNSETTLED in pod.refused.values():
            return True
        return bool(pod.applicant.unread or pod.untried or pod.passed or pod.sampled)

    async def run(self) -> None:
        """Work until cancelled."""
        await self._fleet.ready.wait()
        # Those that an earlier run turned away come back through the filter.
        seen = self._fleet.pods.items.values()
        self._to_wake.update((each.turned_away, None) for each in seen if each.turned_away)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._wake_all())
            tasks.create_task(self._work())
            while True:
                self._tick(time.monotonic())
                await asyncio.sleep(TICK_SECONDS * (1 + len(self.pending) // 1000))

    def _tick(self, now: float) -> None:
        for nominee in self._holds.review(now):
            self._to_wake[nominee.manifest.namespace, nominee.manifest.name] = None
        for uid, pod in self.pending.items():
            self.catch_up(pod)
            if self._has_work(pod, now):
                self._due.setdefault(pod.applicant.namespace, {})[uid] = pod
        self._changed.clear()
        self._shed()

    def _shed(self) -> None:
        """Past the limit, leave the largest namespace's least urgent pods to kube-scheduler's own retries."""
        if (excess := sum(pod.size for pod in self.pending.values()) - MAX_ENTRIES) > 0:
            counts = Counter(pod.applicant.namespace for pod in self.pending.values())
            largest = max(counts, key=counts.__getitem__)
            crowd = [pod for pod in self.pending.values() if pod.applicant.namespace == largest]
            crowd.sort(key=lambda pod: -pod.applicant.pod.priority)
            while crowd and excess > 0:
                excess -= self.pending.pop(crowd.pop().applicant.uid).size

    def _has_work(self, pod: PendingPod, now: float) -> bool:
        if pod.woken or self.pending.get(pod.applicant.uid) is not pod:
            return False
        timers = (each for each in (pod.search_at, pod.preempt_at) if each is not None)
        return bool(pod.untried or pod.passed or pod.advice is None or any(now >= each for each in timers))

    async def _work(self) -> None:
        while True:
            if not self._due:
                self._spent.clear()
                await asyncio.sleep(TICK_SECONDS / 2)
                continue
            least = min(self._spent.values(), default=0)
            namespace = min(self._due, key=lambda name: self._spent.setdefault(name, least))
            due = self._due[namespace]
            pod = min(due.values(), key=lambda each: (-each.applicant.pod.priority, each.spent))
            await self._workers.lull(pod.asked_at + BURST_SECONDS)
            start = time.monotonic()
            try:
                if self._has_work(pod, start):
                    await self._step(pod)
            except Exception:  # one pod must not end the waking of all others
                log.exception("a bug in looking for room for %s", pod.applicant.pod.manifest.name)
                self.forget(pod.applicant.uid)
            await asyncio.sleep(0)
            now = time.monotonic()
            pod.spent += now - start
            self._spent[namespace] += now - start
            if not self._has_work(pod, now):
                del due[pod.applicant.uid]
            if not due:
                del self._due[namespace], self._spent[namespace]

    async def _step(self, pod: PendingPod) -> None:
        """Do a slice of the most pressing thing that the pod needs."""
        applicant, now = pod.applicant, time.monotonic()
        preempt = pod.preempt_at is not None and now >= pod.preempt_at
        if applicant.unread:
            await self._workers.in_background(applicant.read)
        if applicant.over_limits or pod.has_enough or (applicant.candidate.plain and pod.untried):
            self._wake(pod)
        elif pod.untried:
            await self._try_nodes(pod)
        elif pod.search_at is not None and (now >= pod.search_at or (preempt and pod.sampled)):
            pod.untried = self._fleet.nodes.keys() - pod.offered
            pod.pause = min(2 * pod.pause, SEARCH_SECONDS[1])
            pod.search_at, pod.sampled = now + pod.pause, False
        elif preempt:
            await self._preempt(pod)
        else:
            pod.advice = ""
            if not self._holds.nomination(applicant.uid):
                advise = self._preemption.advice(applicant, pod.offered, 10 * SLICE_SECONDS)
                pod.advice = await self._workers.in_background(advise)
            if pod.advice or not pod.told:
                self._to_tell[applicant.uid] = pod

    async def _try_nodes(self, pod: PendingPod) -> None:
        inquiry = Inquiry(pod.applicant, self._fleet, self._holds, self._memo)
        start, names = time.monotonic(), list(islice(pod.untried, _NODES_A_STEP))
        verdicts, questions = inquiry.look(names)
        looking = time.monotonic() - start
        if not pod.thorough:
            questions = [each for each in questions if each.name not in verdicts]
        if questions and (pod.thorough or all(each.refusal for each in verdicts.values())):
            found: Findings = []
            await self._workers.in_background(partial(inquiry.try_some, questions, found, SLICE_SECONDS))
            passed = {name: each for name, each in inquiry.keep(found).items() if not each.refusal}
            # Nodes may have changed meanwhile, which makes their refusals void.
            verdicts, questions = inquiry.look(names)
            verdicts |= passed
            questions = [each for each in questions if each.name not in passed]
        pod.untried -= verdicts.keys() - {each.name for each in questions if pod.thorough}
        for name, verdict in verdicts.items():
            if not verdict.refusal:
                pod.passed[name] = verdict
            elif name in pod.offered:
                pod.refused[name] = verdict
        await self._workers.rest(2 * looking)

    async def _preempt(self, pod: PendingPod) -> None:
        applicant, now = pod.applicant, time.monotonic()
        if self._holds.nomination(applicant.uid) or now > pod.asked_at + PREEMPT_SECONDS[1]:
            pod.preempt_at = None
            return
        pod.preempt_at = now + 1
        if self.could_fit_unaided(pod) or self._fleet.trouble or self._fleet.awaits_budgets:
            return
        proposals = dict.fromkeys(pod.offered, Victims()) | pod.proposals
        try:
            clearing = await self._workers.in_background(
                self._preemption.search(applicant, proposals, *VICTIM_SECONDS, final=True)
            )
        except Unsettled:
            return
        except TimeoutError:
            clearing = None
        self.catch_up(pod)
        if not clearing:
            pod.preempt_at = pod.preempt_at if self._holds.any_undecided else None
        elif self._has_work(pod, now + 1) and not self.could_fit_unaided(pod):
            try:
                if self._preemption.claim(applicant, clearing):
                    await self._preemption.carry_out(applicant, clearing)
            except ApiFailure as failure:
                # Victims that are leaving already cost nothing in the next search, so it picks them again.
                log.warning(
                    "preemption for %s has to be tried again: %s", applicant.pod.manifest.name, failure
                )
                self._holds.release(applicant.uid)

    def _wake(self, pod: PendingPod) -> None:
        pod.woken = True
        self._to_wake[pod.applicant.namespace, pod.applicant.pod.manifest.name] = None

    def _wake_namespace(self, namespace: str) -> None:
        for pod in self.pending.values():
            if pod.applicant.namespace == namespace:
                self._wake(pod)

    async def _wake_all(self) -> None:
        while True:
            while self._to_wake:
                del self._to_wake[key := next(iter(self._to_wake))]
                if not await self._annotate(*key):
                    self._to_wake[key] = None
                    break
            await asyncio.sleep(TICK_SECONDS)
            if self._to_tell and not self._to_wake:
                pod = self._to_tell.pop(next(iter(self._to_tell)))
                if self.pending.get(pod.applicant.uid) is pod and not pod.woken:
                    await self._annotate(pod.applicant.namespace, pod.applicant.pod.manifest.name)

    async def _annotate(self, namespace: str, name: str) -> bool:
        """Make kube-scheduler try the pod again. Return False if the call is worth repeating."""
        stamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        try:
            # Annotations can be set through the status, and kube-scheduler's role already allows that.
            await self._api.patch(
                POD_STATUS, name, {"metadata": {"annotations": {RETRY_KEY: stamp}}}, namespace
            )
        except ApiFailure as failure:
            if failure.status != 404 and not failure.passing:
                log.warning(
                    "%s/%s may wait five minutes, as it cannot be woken: %s", namespace, name, failure
                )
            return not failure.passing
        self.woken += 1
        return True
