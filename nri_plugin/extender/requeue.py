"""Wakes Pending pods when room appears.

kube-scheduler tries a pod again when a pod or a Node changes, or else after five minutes. It knows
nothing of NodePlacements, so we change an annotation on the pod itself.
"""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from nri_plugin.extender.cluster import Fleet
from nri_plugin.formats.kinds import Resource
from nri_plugin.formats.scheduler_hint import RETRY_KEY
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.whatif.verdict import Candidate

TICK_SECONDS = 0.25
# Between searches of the nodes that were not offered. The pause doubles from the first to the second.
SEARCH_SECONDS = 1.0, 30.0
MAX_WAITING = 50_000

# Annotations can be set through it, and kube-scheduler's role already allows that.
_POD_STATUS = Resource("v1", "Pod", "pods", "status")

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _PendingPod:
    """A Pending pod, and when to look for a node again."""

    candidate: Candidate
    refused_by: frozenset[str]
    pause: float
    search_at: float | None  # None if kube-scheduler has itself ruled out every other node
    woken: bool = False


class Requeuer:
    """The pods that our filter left with no node."""

    def __init__(self, fleet: Fleet) -> None:
        self.woken = 0
        self._fleet = fleet
        self._waiting: dict[str, _PendingPod] = {}
        self._changed: set[str] = set()
        fleet.on_room, fleet.on_settled = self._room_on, self.forget

    def __len__(self) -> int:
        return len(self._waiting)

    def wait(self, candidate: Candidate, refused_by: Collection[str], sampled: bool) -> None:
        """Remember a refused pod. `sampled` says that some nodes were not offered or not tried."""
        uid, (first, longest) = candidate.manifest.uid, SEARCH_SECONDS
        earlier = self._waiting.pop(uid, None)
        pause = min(2 * earlier.pause, longest) if earlier else first
        search_at = time.monotonic() + pause if sampled else None
        self._waiting[uid] = _PendingPod(candidate, frozenset(refused_by), pause, search_at)
        if len(self._waiting) > MAX_WAITING:
            del self._waiting[next(iter(self._waiting))]

    def forget(self, uid: str) -> None:
        self._waiting.pop(uid, None)

    async def run(self, api: Api) -> None:
        """Wake pods until cancelled."""
        await self._fleet.ready.wait()
        # Those that an earlier run turned away come back through the filter.
        for namespace, name in self._fleet.turned_away():
            await self._wake(api, namespace, name)
        while True:
            await asyncio.sleep(TICK_SECONDS)
            changed, self._changed = self._changed, set()
            for waiting in list(self._waiting.values()):
                if not waiting.woken and await self._has_room(waiting, changed):
                    pod = waiting.candidate.manifest
                    waiting.woken = await self._wake(api, pod.namespace, pod.name)
                    if not waiting.woken:
                        self._changed |= changed

    def _room_on(self, node_name: str) -> None:
        if self._waiting:
            self._changed.add(node_name)

    async def _has_room(self, waiting: _PendingPod, changed: set[str]) -> bool:
        if await self._any_takes(waiting.candidate, changed & waiting.refused_by):
            return True
        if waiting.search_at is None or time.monotonic() < waiting.search_at:
            return False
        waiting.pause = min(2 * waiting.pause, SEARCH_SECONDS[1])
        waiting.search_at = time.monotonic() + waiting.pause
        return await self._any_takes(waiting.candidate, self._fleet.nodes.keys() - waiting.refused_by)

    async def _any_takes(self, candidate: Candidate, names: Iterable[str]) -> bool:
        for number, node in enumerate(map(self._fleet.node, names)):
            verdict = node.known_verdict(candidate)
            if not verdict or not number % 500:
                await asyncio.sleep(0)  # requests come first
            if not (verdict or node.verdict(candidate)).refusal:
                return True
        return False

    async def _wake(self, api: Api, namespace: str, name: str) -> bool:
        """Make kube-scheduler try the pod again. Return False if the call is worth repeating."""
        stamp = datetime.now(UTC).isoformat(timespec="milliseconds")
        try:
            await api.patch(_POD_STATUS, name, {"metadata": {"annotations": {RETRY_KEY: stamp}}}, namespace)
        except ApiFailure as failure:
            if failure.status != 404 and not failure.passing:
                log.warning(
                    "%s/%s may wait five minutes, as it cannot be woken: %s", namespace, name, failure
                )
            return not failure.passing
        self.woken += 1
        return True
