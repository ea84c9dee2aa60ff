"""The answers to kube-scheduler's four questions: filter, prioritize, preempt and bind."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.requeue import Requeuer
from nri_plugin.formats.kinds import BINDINGS, PODS, Object
from nri_plugin.formats.scheduler_hint import HINT_KEY
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.manifests.pod import read_pod
from nri_plugin.whatif.remote_node import Arrival
from nri_plugin.whatif.verdict import BEST_SCORE, PREFIX, Candidate, Verdict

# Up to this many nodes, kube-scheduler offers all that pass its own filters, and we try all. Beyond it, each
# looks at a sample: we stop trying new nodes once enough are as good as can be, or when time is up.
SMALL_CLUSTER = 100
ENOUGH_NODES = 10
LEAST_TRIALS = 1  # so that the sample grows
MOST_SECONDS = 0.25
# The protocol has no reserve call, so a filter waits this long for the pod before it to be bound.
BIND_WAIT_SECONDS = 0.01
# Within kube-scheduler's timeout of 5 s, so that it gets our reason.
READY_SECONDS, API_SECONDS = 3.0, 4.0
MAX_REMEMBERED = 256
MAX_REASONS = 4


class Failure(Exception):
    """Why a question cannot be answered now. kube-scheduler shows it in an Event, and tries the pod again."""


class _Filtered(NamedTuple):
    """A pod between its filter and its bind."""

    candidate: Candidate
    verdicts: dict[str, Verdict]  # of the nodes that passed


class Extender:
    """Answers from the fleet's models. Only a bind calls the API server."""

    def __init__(self, api: Api, fleet: Fleet, requeuer: Requeuer) -> None:
        self.outcomes: Counter[str] = Counter()
        self._api, self._fleet, self._requeuer = api, fleet, requeuer
        self._filtered: OrderedDict[str, _Filtered] = OrderedDict()  # by UID, until it is bound
        self._unbound: tuple[str, asyncio.Event] | None = None  # the last pod that needs a place

    async def filter(self, pod: Object, names: Sequence[str]) -> tuple[Sequence[str], dict[str, str]]:
        """Return the nodes that would start the whole pod, and why others would not."""
        candidate = self._fleet.candidate(read_pod(pod))
        uid = candidate.manifest.uid
        if candidate.plain:
            self._remember(candidate, {})
            return names, {}
        await self._ready()
        await self._last_bind()
        verdicts = self._ask(candidate, names)
        passed = {name: verdict for name, verdict in verdicts.items() if not verdict.refusal}
        if passed:
            self._remember(candidate, passed)
            self._requeuer.forget(uid)
            self._unbound = uid, asyncio.Event()
        else:
            self.outcomes["no-node"] += 1
            self._requeuer.wait(
                candidate, verdicts, len(names) >= SMALL_CLUSTER or len(verdicts) < len(names)
            )
        # kube-scheduler shows reasons only if no node passed, and hundreds take it long to read.
        failed = {} if passed and len(names) > SMALL_CLUSTER else _reasons(verdicts)
        untried = () if passed else (name for name in names if name not in verdicts)
        return list(passed), failed | dict.fromkeys(untried, f"{PREFIX}there was no time to try the node")

    async def prioritize(self, uid: str, pod: Object, names: Sequence[str]) -> dict[str, int]:
        """Score the nodes from 0 to 10. A node that is left out has 0."""
        filtered = self._filtered.get(uid)
        candidate = filtered.candidate if filtered else self._fleet.candidate(read_pod(pod))
        if candidate.plain:
            return {}
        await self._ready()
        verdicts = filtered.verdicts if filtered else {}
        if untried := [name for name in names if name not in verdicts]:
            verdicts = verdicts | self._ask(candidate, untried)
        return {name: verdicts[name].score for name in names if name in verdicts}

    async def preempt(self, pod: Object, victims: Mapping[str, Collection[str]]) -> list[str]:
        """Return the nodes that would start the pod once their victims, given by UID, have gone."""
        candidate = self._fleet.candidate(read_pod(pod))
        if candidate.plain:
            return list(victims)
        await self._ready()
        deadline, worthwhile = time.monotonic() + 8 * MOST_SECONDS, []
        for name, uids in victims.items():
            if not self._fleet.node(name).trial(candidate, without=uids)[0].refusal:
                worthwhile.append(name)
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0)
        return worthwhile

    async def bind(self, namespace: str, name: str, uid: str, node_name: str) -> None:
        """Check again, count the pod, and bind it with its hint. Raises Failure."""
        try:
            async with asyncio.timeout(API_SECONDS):
                await self._bind(namespace, name, uid, node_name)
        except (ApiFailure, TimeoutError) as error:
            self.outcomes["bind-failed"] += 1
            raise Failure(f"the API server did not bind it: {str(error) or 'no answer in time'}") from None

    async def _bind(self, namespace: str, name: str, uid: str, node_name: str) -> None:
        if self._unbound and self._unbound[0] == uid:
            self._unbound[1].set()
        # After a restart, the filter was another process's.
        filtered = self._filtered.pop(uid, None)
        candidate, verdicts = filtered or await self._look_up(namespace, name, uid)
        hint = "" if candidate.plain else await self._hint(candidate, node_name, verdicts.get(node_name))
        annotations = {HINT_KEY: hint or "{}"} if hint or candidate.brought_hint else {}
        manifest = replace(candidate.manifest, annotations={**candidate.manifest.annotations, **annotations})
        arrival = Arrival(manifest, candidate.runtime_handler, unconfirmed_since=time.time())
        self._fleet.count(node_name, arrival)
        metadata = {"namespace": namespace, "name": name, "uid": uid, "annotations": annotations}
        try:
            await self._api.create(
                BINDINGS, {"metadata": metadata, "target": {"kind": "Node", "name": node_name}}
            )
        except BaseException:
            # If it was bound after all, the watch has said so or will.
            node = self._fleet.node(node_name)
            if node.arrivals.get(uid) is arrival and arrival.unconfirmed_since:
                node.uncount(uid)
                self._fleet.on_room(node_name)
            raise
        self.outcomes["bound"] += 1

    async def _look_up(self, namespace: str, name: str, uid: str) -> _Filtered:
        manifest = read_pod(await self._api.get(PODS, name, namespace))
        if manifest.uid != uid:
            raise Failure("the pod has been replaced by another of the same name")
        return _Filtered(self._fleet.candidate(manifest), {})

    async def _hint(self, candidate: Candidate, node_name: str, promised: Verdict | None) -> str:
        await self._ready()
        verdict, fit = self._fleet.node(node_name).trial(candidate)
        if verdict.refusal or (promised and verdict.tier < promised.tier):
            self.outcomes["bind-conflict"] += 1
            why = verdict.refusal or "it would no longer be placed as well there"
            raise Failure(f"{node_name} has changed since it was chosen: {why}")
        return candidate.hint(fit) if fit else ""

    def _ask(self, candidate: Candidate, names: Sequence[str]) -> dict[str, Verdict]:
        """Return the cached verdicts, and try more nodes until enough are good or time is up."""
        verdicts, node = {}, self._fleet.node
        roomy: list[str] = []
        tight: list[str] = []
        for name in names:
            if verdict := (each := node(name)).known_verdict(candidate):
                verdicts[name] = verdict
            else:
                (roomy if each.looks_roomy(candidate) else tight).append(name)
        small = len(names) <= SMALL_CLUSTER
        deadline = time.monotonic() + (8 if small else 1) * MOST_SECONDS
        best = sum([verdict.score == BEST_SCORE for verdict in verdicts.values()])
        for tried, name in enumerate(roomy + tight):
            enough = tried >= LEAST_TRIALS and best >= (ENOUGH_NODES if tried < len(roomy) else 1)
            if (enough and not small) or time.monotonic() > deadline:
                break
            verdict = verdicts[name] = node(name).verdict(candidate)
            best += verdict.score == BEST_SCORE
        return verdicts

    def _remember(self, candidate: Candidate, verdicts: dict[str, Verdict]) -> None:
        self._filtered[candidate.manifest.uid] = _Filtered(candidate, verdicts)
        if len(self._filtered) > MAX_REMEMBERED:
            self._filtered.popitem(last=False)

    async def _ready(self) -> None:
        if not self._fleet.ready.is_set() and not await _within(READY_SECONDS, self._fleet.ready):
            raise Failure(f"the extender is not ready: {self._fleet.trouble}")

    async def _last_bind(self) -> None:
        if self._unbound:
            await _within(BIND_WAIT_SECONDS, self._unbound[1])
        self._unbound = None


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _reasons(verdicts: Mapping[str, Verdict]) -> dict[str, str]:
    """kube-scheduler lists every distinct text in one message, so all but the commonest are cut to a word."""
    counts = Counter(verdict for verdict in verdicts.values() if verdict.refusal)
    texts = {
        verdict: PREFIX + (verdict.refusal if rank < MAX_REASONS else f"other refusals ({verdict.kind})")
        for rank, (verdict, _) in enumerate(counts.most_common())
    }
    return {name: texts[verdict] for name, verdict in verdicts.items() if verdict.refusal}
