"""The daemon's Prometheus metrics, health and readiness."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import TYPE_CHECKING

from nri_plugin import __version__
from nri_plugin.formats.status import LocalShares
from nri_plugin.model.outputs import Class, Decision, DomainRoom, Notice, Topic, Trigger
from nri_plugin.model.reasons import WARNING_CODES
from nri_plugin.report.exposition import CONTENT_TYPE, Durations, Family, Labels, render, single
from nri_plugin.report.http import HttpServer, Response
from nri_plugin.report.ports import LocalityReport
from nri_plugin.service.ports import Listener

if TYPE_CHECKING:
    from nri_plugin.engine.view import NodeView

DEFAULT_LISTEN = "127.0.0.1:9847"
PREFIX = "nri_topology_"

_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0)
_ALIGNED = {True: "true", False: "false", None: "n/a"}


class Metrics(Listener):
    """Counts what happens, and serves the counts with the node's state over HTTP."""

    def __init__(
        self,
        view: NodeView,
        dropped_events: Callable[[], int],
        local_shares: LocalShares,
        locality: LocalityReport,
    ) -> None:
        self._local_shares, self._locality = local_shares, locality
        self._view = view
        self._dropped_events = dropped_events
        self._placements: Counter[Labels] = Counter()
        self._refusals: Counter[Labels] = Counter()
        self._warnings: Counter[Labels] = Counter()
        self._errors: Counter[Labels] = Counter()
        self._drifts: Counter[Labels] = Counter({("true",): 0, ("false",): 0})
        self._updates = 0
        self._connections = 0
        self._replies = Durations(*_BUCKETS)
        self._states: dict[Topic, Notice] = {}
        self._scraping = asyncio.Lock()

    def decided(self, decision: Decision) -> None:
        if decision.trigger is Trigger.RESTORED:
            return
        codes = {(reason.code.value,) for reason in decision.reasons if reason.warning}
        if decision.refused_resize:
            self._refusals.update((code.value,) for code in decision.refused_resize)
        elif decision.class_ is Class.REFUSED:
            self._refusals.update(codes)
        else:
            self._placements[decision.class_.value, _ALIGNED[decision.aligned]] += 1
            self._warnings.update(codes)

    def noticed(self, notice: Notice) -> None:
        if notice.topic is Topic.RUNTIME and notice.ok and not self._connected:
            self._connections += 1
        self._states[notice.topic] = notice

    def replied(self, method: str, seconds: float) -> None:
        self._replies.observe(method, seconds)

    def updated(self, containers: int) -> None:
        self._updates += containers

    def drifted(self, mended: bool) -> None:
        self._drifts[(str(mended).lower(),)] += 1

    def failed(self, where: str) -> None:
        self._errors[(where,)] += 1

    async def serve(self, listen: str) -> None:
        """Serve until cancelled."""
        pages = {"/metrics": self._scrape, "/healthz": self._health, "/readyz": self._readiness}
        await HttpServer(pages).serve(listen)

    @property
    def _connected(self) -> bool:
        return Topic.RUNTIME in self._states and self._states[Topic.RUNTIME].ok

    async def _health(self) -> Response:
        """Answering at all shows that the loop which answers the runtime is turning."""
        return Response(HTTPStatus.OK, b"ok\n")

    async def _readiness(self) -> Response:
        if self._connected:
            return Response(HTTPStatus.OK, b"ok\n")
        return Response(HTTPStatus.SERVICE_UNAVAILABLE, b"not synchronized with the container runtime\n")

    async def _scrape(self) -> Response:
        """The engine is read on its own loop. Only copies go to the thread."""
        async with self._scraping:
            shares, decisions = await self._local_shares(), await self._decisions()
            families = self._counters() + self._gauges(decisions, shares) + self._locality.families()
            return Response(HTTPStatus.OK, await asyncio.to_thread(render, PREFIX, families), CONTENT_TYPE)

    async def _decisions(self) -> list[Decision]:
        """Describing thousands of containers takes long, so replies get a turn between any two."""
        decisions = list(self._view.refusals())
        for container_id in self._view.container_ids():
            if decision := self._view.decision(container_id):
                decisions.append(decision)
            await asyncio.sleep(0)
        return decisions

    def _counters(self) -> list[Family]:
        return [
            self._replies.family("reply_seconds", "Time to answer the runtime.", "method"),
            Family(
                "placements_total",
                "Containers placed or moved.",
                ("class", "aligned"),
                dict(self._placements),
            ),
            Family("refusals_total", "Refusals, once under each reason.", ("reason",), dict(self._refusals)),
            Family("warnings_total", "Warnings about placed containers.", ("reason",), dict(self._warnings)),
            Family(
                "drifts_total",
                "Pinned containers that the kernel had otherwise.",
                ("mended",),
                dict(self._drifts),
            ),
            Family("internal_errors_total", "Bugs that were caught.", ("where",), dict(self._errors)),
            single("container_updates_total", "Containers updated for the sake of others.", self._updates),
            single(
                "reconnects_total",
                "Connections to the runtime after the first.",
                max(self._connections - 1, 0),
            ),
            single("dropped_events_total", "Kubernetes Events given up on.", self._dropped_events()),
        ]

    def _gauges(self, decisions: list[Decision], shares: Mapping[str, float]) -> list[Family]:
        view = self._view
        by_class = Counter(decision.class_ for decision in decisions)
        misaligned = sum(decision.aligned is False for decision in decisions)
        running = (decision for decision in decisions if decision.class_ is not Class.REFUSED)
        standing = Counter(code for each in running for code in {reason.code for reason in each.reasons})
        rooms: dict[Labels, DomainRoom] = {(room.level, str(room.id)): room for room in view.cpu_room()}
        return [
            Family(
                "containers",
                "Containers that are running or stand refused.",
                ("class",),
                {(class_.value,): by_class[class_] for class_ in Class if class_ is not Class.PENDING},
            ),
            Family(
                "standing_warnings",
                "Running containers that have this Warning now.",
                ("reason",),
                {(code.value,): standing[code] for code in WARNING_CODES},
            ),
            Family(
                "free_cpus",
                "CPUs of a domain that could be made exclusive now.",
                ("level", "id"),
                {domain: room.free for domain, room in rooms.items()},
            ),
            Family(
                "largest_aligned_cpus",
                "The most CPUs that one container could get in a domain and be aligned.",
                ("level", "id"),
                {domain: room.largest_aligned for domain, room in rooms.items()},
            ),
            Family(
                "state_ok",
                "0 while something is disabled, degraded, rejected or disconnected.",
                ("topic",),
                {(Topic.RUNTIME.value,): False}
                | {(each.topic.value,): each.ok for each in self._states.values()},
            ),
            Family(
                "local_memory_ratio",
                "The share of a pinned or confined container's memory that is on its CPUs' nodes.",
                ("namespace", "pod", "container"),
                {
                    (each.pod.namespace, each.pod.name, each.container): shares[each.container_id]
                    for each in decisions
                    if each.container_id in shares
                },
            ),
            Family("build_info", "Always 1.", ("version",), {(__version__,): 1}),
            single("misaligned_containers", "Exclusive containers looser than on an empty node.", misaligned),
            single("shared_pool_cpus", "CPUs in the shared pool.", len(view.shared_pool)),
            single("fenced", "1 while the fence keeps shared containers off pinned CPUs.", view.fenced),
            single("dry_run", "1 if decisions are only reported.", view.config.dry_run),
        ]
