"""The answers to kube-scheduler's four questions: filter, prioritize, preempt and bind."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from sys import intern
from typing import NamedTuple

from nri_plugin.extender.binding import Binder, Failure
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.filtering import (
    FEW_NODES,
    LEAST_SECONDS,
    SMALL_CLUSTER,
    UNTRIED,
    Survey,
    patience,
    reasons,
    survey,
)
from nri_plugin.extender.holds import Holds
from nri_plugin.extender.inquiry import Applicant, Inquiry, Memo
from nri_plugin.extender.pods import over_limits, read_resident, read_traits
from nri_plugin.extender.preemption import Preemption
from nri_plugin.extender.requeue import PendingPod, Requeuer
from nri_plugin.extender.workers import Workers
from nri_plugin.formats.kinds import PODS, Object
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.whatif.node_model import HELD
from nri_plugin.whatif.verdict import PREFIX, Verdict
from nri_plugin.whatif.victims import Clearing, Victims

# The protocol has no reserve call, so a filter waits this long for the pod before it to be bound,
# or for its choice of node to show in its volumes.
BIND_WAIT_SECONDS, DECISION_WAIT_SECONDS = 0.01, 0.1
# Within kube-scheduler's timeout of 5 s, so that it gets our reason.
READY_SECONDS, API_SECONDS = 3.0, 4.0
ADVICE_SECONDS = 0.25
VICTIM_SECONDS = 0.5  # of CPU time, after which the best victims so far will do
MAX_REMEMBERED = 1024


class Filtered(NamedTuple):
    """The filter's answer."""

    passed: Sequence[str]
    failed: dict[str, str]  # why, by node
    awaited: str = ""  # the failed node that is being cleared for the pod


class _Passed(NamedTuple):
    """A pod between its filter and its bind."""

    applicant: Applicant
    verdicts: dict[str, Verdict]  # of the nodes that passed


class Extender:
    """Answers from the fleet's models."""

    def __init__(self, api: Api, fleet: Fleet, workers: Workers) -> None:
        self.outcomes: Counter[str] = Counter()
        self._api, self._fleet, self._workers, self._memo = api, fleet, workers, Memo()
        self.holds = Holds(fleet)
        self.preemption = Preemption(api, fleet, self.holds)
        self.requeuer = Requeuer(api, fleet, self.holds, self._memo, workers, self.preemption)
        self.binder = Binder(api, fleet, self.holds, workers)
        self._passed: OrderedDict[str, _Passed] = OrderedDict()  # by UID, until it is bound
        self._unbound: tuple[str, asyncio.Event] | None = None  # the last pod that needs a place

    async def filter(self, pod: Object, names: Sequence[str]) -> Filtered:
        """Return the nodes that would start the whole pod, and why others would not."""
        if why := over_limits(pod):
            return self._refuse_all(names, why)
        applicant = await self._applicant(pod)
        if applicant.unread or self._is_one_of_a_crowd(applicant, names):
            return await self._turn_away(applicant, names, Survey({}, list(names), True))
        if applicant.over_limits:
            self.requeuer.forget(applicant.uid)
            return self._refuse_all(names, applicant.over_limits)
        inquiry = self._inquiry(applicant)
        if applicant.candidate.plain:
            return await self._filter_plain(inquiry, names)
        await self._ready()
        await self._last_choice(applicant)
        if earlier := self._earlier(applicant):
            self.requeuer.catch_up(earlier)
        volumes = tuple(filter(self.holds.is_unbound, applicant.traits.volumes))
        commits = bool(volumes or applicant.traits.claims)
        start = time.monotonic()
        found = await survey(inquiry, self._workers, names, earlier, sure=commits)
        passed = {name: each for name in names if (each := found.verdicts.get(name)) and not each.refusal}
        if not passed:
            self._workers.charge_in_vain(applicant.namespace, time.monotonic() - start)
        # It waits for the rest of its trials once, and then makes do.
        if not passed or (found.wants_more and not earlier):
            return await self._turn_away(applicant, names, found)
        if applicant.candidate.devices and any(each.score and not each.risky for each in passed.values()):
            passed = {name: each for name, each in passed.items() if not each.risky}
        self._remember(applicant, passed)
        if commits:
            self.holds.offer(applicant.pod, passed, volumes)
        else:
            self._unbound = applicant.uid, asyncio.Event()
        # kube-scheduler shows reasons only if no node passed, and hundreds take it long to read.
        return Filtered(list(passed), reasons(found.verdicts, "") if len(names) <= SMALL_CLUSTER else {})

    async def prioritize(self, uid: str, pod: Object, names: Sequence[str]) -> dict[str, int]:
        """Score the nodes from 0 to 10. A node that is left out has 0."""
        self._workers.asked_at = time.monotonic()
        if not (passed := self._passed.get(uid) if uid else None) and over_limits(pod):
            return {}
        applicant, verdicts = passed or (await self._applicant(pod), {})
        if applicant.unread or applicant.over_limits or applicant.candidate.plain:
            return {}
        if untried := [name for name in names if name not in verdicts]:
            await self._ready()
            verdicts = (
                verdicts | (await survey(self._inquiry(applicant), self._workers, untried, None, False))[0]
            )
        # kube-scheduler adds our score to those of the pod's own preferences, which must outweigh it.
        if applicant.traits.has_preferences:
            return {name: verdicts[name].tie_break for name in names if name in verdicts}
        return {name: verdicts[name].score for name in names if name in verdicts}

    async def preempt(self, pod: Object, proposals: Mapping[str, Victims]) -> Mapping[str, Victims]:
        """Return the node to clear and its victims, given kube-scheduler's own. Empty if none, for now."""
        if over_limits(pod):
            return {}
        applicant = await self._applicant(pod)
        if not applicant.unread and applicant.candidate.plain:
            return proposals
        if not applicant.traits.may_preempt or (not applicant.unread and applicant.over_limits):
            return {}
        await self._ready()
        if promise := self.holds.nomination(applicant.uid):
            victims = promise.hold.victims & proposals.get(promise.node, Victims())
            return {promise.node: victims} if victims else {}
        if not (pending := self._earlier(applicant)) or time.monotonic() > pending.asked_at + READY_SECONDS:
            self.requeuer.wait(pending := PendingPod(applicant, advice=""), (), sampled=False)
        self.requeuer.catch_up(pending)
        seconds = patience(self._workers, applicant, few=len(proposals) <= FEW_NODES)
        if seconds and not (self.requeuer.could_fit_unaided(pending) or self._fleet.awaits_budgets):
            with suppress(TimeoutError):
                pending.preempt_at = None
                sites = dict.fromkeys(pending.offered, Victims()) | dict(proposals)
                search = self.preemption.search(applicant, sites, VICTIM_SECONDS, seconds)
                clearing = await self._workers.within(seconds, applicant.namespace, search, applicant.costly)
                if not clearing:
                    return self._unmodelled(applicant, proposals)
                if self.preemption.claim(applicant, clearing):
                    return _to_delete(clearing)
        pending.proposals, pending.preempt_at = dict(proposals), time.monotonic()
        return {}

    async def bind(self, namespace: str, name: str, uid: str, node_name: str) -> None:
        """Check again, count the pod, and bind it with its hint. Raises Failure."""
        self._workers.asked_at = time.monotonic()
        if self._unbound and self._unbound[0] == uid:
            self._unbound[1].set()
        try:
            async with asyncio.timeout(API_SECONDS):
                # After a restart, the filter was another process's.
                passed = self._passed.pop(uid, None)
                applicant, verdicts = passed or await self._look_up(namespace, name, uid)
                if not applicant.candidate.plain:
                    await self._ready()
                await self.binder.bind(self._inquiry(applicant), node_name, verdicts.get(node_name))
        except Failure:
            self.outcomes["bind-conflict"] += 1
            raise
        except (ApiFailure, TimeoutError) as error:
            self.outcomes["bind-failed"] += 1
            raise Failure(f"the API server did not bind it: {str(error) or 'no answer in time'}") from None
        self.outcomes["bound"] += 1

    async def _look_up(self, namespace: str, name: str, uid: str) -> _Passed:
        await self._configs_known()
        pod = await self._api.get(PODS, name, namespace)
        if (applicant := self._read(pod)).uid != uid:
            raise Failure("the pod has been replaced by another of the same name")
        if not (why := over_limits(pod)) and applicant.unread:
            await self._workers.aside(applicant.read, costly=True)
        if why := why or applicant.over_limits:
            raise Failure(why)
        return _Passed(applicant, {})

    def _read(self, pod: Object) -> Applicant:
        resident = self.binder.claims.recall(read_resident(pod, self._fleet.handlers.items))
        return Applicant(resident, read_traits(pod), self._fleet.candidate(resident))

    async def _applicant(self, pod: Object) -> Applicant:
        """Read a pod. One that takes long to read may be left `unread`."""
        self._workers.asked_at = time.monotonic()
        await self._configs_known()
        applicant = self._read(pod)
        if applicant.unread and (earlier := self._earlier(applicant)):
            applicant.take_reading(earlier.applicant)
        if applicant.unread and (seconds := patience(self._workers, applicant)):
            with suppress(TimeoutError):
                await self._workers.within(seconds, applicant.namespace, applicant.read, costly=True)
        return applicant

    def _is_one_of_a_crowd(self, applicant: Applicant, names: Sequence[str]) -> bool:
        """With no time left for trials, even reading a new pod's terms is better left to the background."""
        has_terms = any("affinity" in key for key in applicant.candidate.manifest.annotations)
        short_of_time = self._workers.allowance(applicant.namespace) < LEAST_SECONDS
        return has_terms and short_of_time and len(names) > FEW_NODES and not self._earlier(applicant)

    def _earlier(self, applicant: Applicant) -> PendingPod | None:
        """Return what is known from the pod's last attempt, unless it has changed since."""
        earlier = self.requeuer.pending.get(applicant.uid) if applicant.uid else None
        return earlier if earlier and earlier.applicant.candidate.is_like(applicant.candidate) else None

    def _inquiry(self, applicant: Applicant) -> Inquiry:
        return Inquiry(applicant, self._fleet, self.holds, self._memo)

    async def _filter_plain(self, inquiry: Inquiry, names: Sequence[str]) -> Filtered:
        held = [name for name in self.holds.nominated_nodes() if inquiry.takes_held_totals(name)]
        failed = {name: HELD for name in held if name in names}
        if failed and len(failed) == len(names):
            return await self._turn_away(inquiry.applicant, names, Survey(failed, [], False))
        self._remember(inquiry.applicant, {})
        return Filtered(
            [name for name in names if name not in failed] if failed else names, reasons(failed, "")
        )

    def _refuse_all(self, names: Sequence[str], why: str) -> Filtered:
        self.outcomes["over-limits"] += 1
        return Filtered([], dict.fromkeys(names, PREFIX + why))

    async def _turn_away(self, applicant: Applicant, names: Sequence[str], found: Survey) -> Filtered:
        """Pass no node, and leave the pod to the background."""
        refused = {name: each for name, each in found.verdicts.items() if each.refusal}
        untried = {name for name in names if name not in refused}
        self.outcomes["deferred" if untried else "no-node"] += 1
        promise = self.holds.nomination(applicant.uid)
        if not promise or (promise.cleared and promise.node in refused):
            self.holds.release(applicant.uid)  # a more urgent pod may have taken its room
            promise = None
        earlier = self._earlier(applicant)
        pending = earlier or PendingPod(applicant)
        pending.applicant, pending.told, pending.thorough = (
            applicant,
            not untried,
            found.wants_more and not earlier,
        )
        pending.untried, sampled = set(untried), len(names) >= SMALL_CLUSTER
        if sampled and untried and applicant.traits.has_preferences:
            pending.untried = self._fleet.nodes.keys() - refused.keys()  # its next sample will be another
        pending.refused = {intern(name): each for name, each in refused.items()}
        self.requeuer.wait(pending, names, sampled)
        advice = ""
        if not (untried or promise):
            advice = await self._advice(pending, names)
        elif untried:
            pending.advice = None
        failed = reasons(refused, advice) | dict.fromkeys(untried, PREFIX + UNTRIED.refusal)
        if promise and promise.node in failed:
            failed[promise.node] = f"{PREFIX}the pods that it preempted there have yet to leave"
        return Filtered([], failed, promise.node if promise else "")

    async def _advice(self, pending: PendingPod, names: Sequence[str]) -> str:
        """Say what would have to leave. With no time for that, the background finds out for next time."""
        applicant = pending.applicant
        if applicant.candidate.plain:
            pending.advice = ""
        elif seconds := min(ADVICE_SECONDS, patience(self._workers, applicant)):
            if pending.preempt_at is not None:
                pending.preempt_at += seconds  # kube-scheduler proposes victims only once it has our answer
            with suppress(TimeoutError):
                advise = self.preemption.advice(applicant, names, seconds)
                pending.advice = await self._workers.within(
                    seconds, applicant.namespace, advise, applicant.costly
                )
        return pending.advice or ""

    def _unmodelled(self, applicant: Applicant, proposals: Mapping[str, Victims]) -> Mapping[str, Victims]:
        """Keep kube-scheduler's victims on the nodes that would pass with no trial."""
        inquiry = self._inquiry(applicant)
        verdicts = inquiry.look(name for name in proposals if not inquiry.question(name))[0]
        return {name: proposals[name] for name, each in verdicts.items() if not each.refusal}

    def _remember(self, applicant: Applicant, verdicts: dict[str, Verdict]) -> None:
        self.requeuer.forget(applicant.uid)
        self._passed[applicant.uid] = _Passed(applicant, verdicts)
        if len(self._passed) > MAX_REMEMBERED:
            self._passed.popitem(last=False)

    async def _configs_known(self) -> None:
        """Even whether a pod is plain depends on the nodes' configs. Without their CRD, it is by its own."""
        placements = self._fleet.placements
        if not (placements.listed.is_set() or placements.failure):
            await _within(READY_SECONDS / 2, placements.listed)
            if not (placements.listed.is_set() or placements.failure):
                raise Failure(f"the extender is not ready: {self._fleet.trouble}")

    async def _ready(self) -> None:
        if not self._fleet.ready.is_set() and not await _within(READY_SECONDS, self._fleet.ready):
            raise Failure(f"the extender is not ready: {self._fleet.trouble}")

    async def _last_choice(self, applicant: Applicant) -> None:
        if self._unbound and not self._unbound[1].is_set():
            await _within(BIND_WAIT_SECONDS, self._unbound[1])
        self._unbound = None
        if decided := self.holds.take_latest_offer():
            start, seconds = time.monotonic(), self._workers.allowance(applicant.namespace)
            await _within(min(DECISION_WAIT_SECONDS, seconds), decided)
            self._workers.spend(applicant.namespace, time.monotonic() - start)


def _to_delete(clearing: Clearing) -> dict[str, Victims]:
    """kube-scheduler rejects an answer that names a pod which it has seen go, or no pod."""
    site = clearing.site
    promised = {uid for hold in site.holds for uid in hold.victims}
    leaving = {uid for uid, each in site.model.residents.items() if each.manifest.deleting}
    victims = clearing.victims - ((promised | leaving | site.forced_out) - site.proposed)
    return {site.name: victims} if victims else {}


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
