"""Events that wait for the API server: bounded, in order, and sent at a limited rate."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from collections import deque
from typing import TYPE_CHECKING

from nri_plugin.formats.kinds import EVENTS, Object
from nri_plugin.kube.access import ApiFailure, keep_trying
from nri_plugin.kube.publish.events import Event, Subject

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

CONTROLLER = "topology.nri.io/nri-topology"
STATE_KEY = "topology.nri.io/state"
MAX_WAITING = 1000
BURST = 50
PER_SECOND = 10
WARM_UP_SECONDS = 60.0

log = logging.getLogger(__name__)


class EventQueue:
    """A queue of Events, and the job that posts each of them once.

    An Event's name is its subject's and a number. So one that an earlier run of the plugin posted, or
    whose answer was lost, shows up as a conflict, and the server's record then shows whether it is a repeat.
    """

    def __init__(self, node_name: str) -> None:
        self.dropped = 0
        self._node_name = node_name
        self._waiting: deque[Event] = deque(maxlen=MAX_WAITING)
        self._filled = asyncio.Event()
        self._tokens, self._counted_at = float(BURST), time.monotonic()
        self._warm_at = 0.0

    def put(self, event: Event) -> None:
        """Queue an Event. A full queue drops its oldest, since the newest say how things are."""
        self.dropped += len(self._waiting) == self._waiting.maxlen
        self._waiting.append(event)
        self._filled.set()

    async def run(self, api: Api) -> None:
        """Post until cancelled. Retry while the server is away or busy, and drop what it rejects."""
        last_refusal = None
        while True:
            while not self._waiting:
                self._filled.clear()
                await self._filled.wait()
            event = self._waiting.popleft()
            await self._take_token()
            try:
                await keep_trying("post Events", self._worth_retrying)(self._send, api, event)
                last_refusal = None
            except ApiFailure as failure:
                self.dropped += 1
                level = logging.DEBUG if failure.status == last_refusal else logging.WARNING
                log.log(level, "an Event about %s was dropped: %s", event.subject.name, failure)
                last_refusal = failure.status

    def _worth_retrying(self, failure: ApiFailure) -> bool:
        """A server that has just come back forbids everything, until it has loaded its roles."""
        if failure.status == 0:
            self._warm_at = time.monotonic() + WARM_UP_SECONDS
        return failure.passing or (failure.status == 403 and time.monotonic() < self._warm_at)

    async def _take_token(self) -> None:
        now = time.monotonic()
        self._tokens = min(BURST, self._tokens + (now - self._counted_at) * PER_SECOND) - 1
        self._counted_at = now
        await asyncio.sleep(max(0, -self._tokens / PER_SECOND))

    async def _send(self, api: Api, event: Event) -> None:
        subject = event.subject
        # Number 0 may have expired while a later one has not, which no conflict would reveal. Listing is
        # dear for the server, so look ahead only for the kinds of Event that every restart brings up again.
        if subject.next_number == 0 and (event.warning or subject.kind == "Node"):
            try:
                if await _already_posted(api, event):
                    return
            except ApiFailure as failure:
                if failure.status in (0, 429):  # otherwise, better a repeat than silence
                    raise
        try:
            await self._post(api, event)
        except ApiFailure as failure:
            if failure.status != 409:
                raise
            if await _already_posted(api, event):
                return
            await self._post(api, event)
        subject.next_number += 1

    async def _post(self, api: Api, event: Event) -> None:
        subject = event.subject
        name, action = (
            f"{_stem(subject)}{subject.next_number}",
            "Place" if subject.kind == "Pod" else "Configure",
        )
        await api.create(EVENTS, event_object(event, name, action, self._node_name))


def event_object(event: Event, name: str, action: str, reporter: str) -> Object:
    """Return the Event as the API server takes it."""
    subject = event.subject
    regarding = {"apiVersion": "v1", "kind": subject.kind, "name": subject.name, "uid": subject.uid}
    if subject.kind == "Pod":
        regarding["namespace"] = subject.namespace
        if subject.part:
            regarding["fieldPath"] = f"spec.containers{{{subject.part}}}"
    return {
        "metadata": {"name": name, "namespace": _namespace(subject), "annotations": {STATE_KEY: event.state}},
        "eventTime": event.time.strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        "type": "Warning" if event.warning else "Normal",
        "reason": event.reason,
        "action": action,
        "note": event.note,
        "regarding": regarding,
        "reportingController": CONTROLLER,
        "reportingInstance": reporter[:128],
    }


async def _already_posted(api: Api, event: Event) -> bool:
    """Return whether the subject's latest Event says the same, and resume its numbering from there."""
    subject = event.subject
    own_name = re.compile(re.escape(_stem(subject)) + "([0-9]{1,9})")
    ours = f"regarding.uid={subject.uid},reportingController={CONTROLLER}"
    earlier = [
        (each.get("eventTime") or "", int(match[1]), (metadata.get("annotations") or {}).get(STATE_KEY))
        for each in await api.list_all(EVENTS, _namespace(subject), ours)
        if (metadata := each.get("metadata")) and (match := own_name.fullmatch(metadata.get("name", "")))
    ]
    if not earlier:
        return False
    subject.next_number = max(number for _, number, _ in earlier) + 1
    return bool(max(earlier)[2] == event.state)


def _namespace(subject: Subject) -> str:
    return subject.namespace or "default"


def _stem(subject: Subject) -> str:
    """The start of the names of a subject's Events, which must be DNS names of at most 253 characters."""
    import hashlib  # half a MiB, which a daemon with no API server need not load

    readable = re.sub("[^a-z0-9]+", "-", subject.name.lower())[:200].strip("-") or "unnamed"
    digest = hashlib.sha256(f"{subject.uid}/{subject.part}".encode()).hexdigest()[:16]
    return f"{readable}.{digest}."
