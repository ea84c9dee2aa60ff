"""Prometheus metrics, health and readiness.

Counting uses plain dictionaries, so a node that nobody scrapes never loads prometheus-client.
"""

from __future__ import annotations

import asyncio
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from http import HTTPStatus
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from nri_plugin import __version__
from nri_plugin.formats.status import LocalShares
from nri_plugin.model.outputs import Class, Decision, DomainRoom, Notice, Topic, Trigger
from nri_plugin.report.http import HttpServer, Response
from nri_plugin.service.ports import Listener

if TYPE_CHECKING:
    from nri_plugin.engine.view import NodeView

DEFAULT_LISTEN = "127.0.0.1:9847"
PREFIX = "nri_topology_"

_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.0, float("inf"))
_ALIGNED = {True: "true", False: "false", None: "n/a"}

Labels = tuple[str, ...]


class Family(NamedTuple):
    """A copy of one metric's values. It is a counter if its name ends in `_total`, else a gauge."""

    name: str
    help: str
    labels: Labels
    values: Mapping[Labels, float]


class Metrics(Listener):
    """Counts what happens, and serves the counts with the node's state over HTTP."""

    def __init__(self, view: NodeView, dropped_events: Callable[[], int], local_shares: LocalShares) -> None:
        self._local_shares = local_shares
        self._view = view
        self._dropped_events = dropped_events
        self._placements: Counter[Labels] = Counter()
        self._refusals: Counter[Labels] = Counter()
        self._warnings: Counter[Labels] = Counter()
        self._errors: Counter[Labels] = Counter()
        self._drifts: Counter[Labels] = Counter({("true",): 0, ("false",): 0})
        self._updates = 0
        self._connections = 0
        self._reply_counts: dict[str, list[int]] = defaultdict(lambda: [0] * len(_BUCKETS))
        self._reply_seconds: dict[str, float] = defaultdict(float)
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
        self._reply_counts[method][bisect_left(_BUCKETS, seconds)] += 1
        self._reply_seconds[method] += seconds

    def updated(self, containers: int) -> None:
        self._updates += containers

    def drifted(self, mended: bool) -> None:
        self._drifts[(str(mended).lower(),)] += 1

    def failed(self, where: str) -> None:
        self._errors[(where,)] += 1

    async def serve(self, listen: str) -> None:
        """Until cancelled."""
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
            replies = {
                method: (list(accumulate(counts)), self._reply_seconds[method])
                for method, counts in self._reply_counts.items()
            }
            return await asyncio.to_thread(
                _render, self._counters() + self._gauges(decisions, shares), replies
            )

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
            _single("container_updates_total", "Containers updated for the sake of others.", self._updates),
            _single(
                "reconnects_total",
                "Connections to the runtime after the first.",
                max(self._connections - 1, 0),
            ),
            _single("dropped_events_total", "Kubernetes Events given up on.", self._dropped_events()),
        ]

    def _gauges(self, decisions: list[Decision], shares: Mapping[str, float]) -> list[Family]:
        view = self._view
        by_class = Counter(decision.class_ for decision in decisions)
        misaligned = sum(decision.aligned is False for decision in decisions)
        rooms: dict[Labels, DomainRoom] = {(room.level, str(room.id)): room for room in view.cpu_room()}
        return [
            Family(
                "containers",
                "Containers that are running or stand refused.",
                ("class",),
                {(class_.value,): by_class[class_] for class_ in Class},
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
            _single(
                "misaligned_containers", "Exclusive containers looser than on an empty node.", misaligned
            ),
            _single("shared_pool_cpus", "CPUs in the shared pool.", len(view.shared_pool)),
            _single("fenced", "1 while the fence keeps shared containers off pinned CPUs.", view.fenced),
            _single("dry_run", "1 if decisions are only reported.", view.config.dry_run),
        ]


def _single(name: str, help: str, value: float) -> Family:
    return Family(name, help, (), {(): value})


def _render(families: list[Family], replies: Mapping[str, tuple[list[int], float]]) -> Response:
    from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, PROCESS_COLLECTOR, core, generate_latest
    from prometheus_client.utils import floatToGoString

    latency = core.HistogramMetricFamily(
        f"{PREFIX}reply_seconds", "Time to answer the runtime.", labels=["method"]
    )
    for method, (counts, seconds) in replies.items():
        latency.add_metric([method], list(zip(map(floatToGoString, _BUCKETS), counts, strict=True)), seconds)
    metrics = [latency, *PROCESS_COLLECTOR.collect()]
    for family in families:
        kind = core.CounterMetricFamily if family.name.endswith("_total") else core.GaugeMetricFamily
        metric = kind(PREFIX + family.name, family.help, labels=family.labels)
        for labels, value in family.values.items():
            metric.add_metric(labels, value)
        metrics.append(metric)

    class Snapshot:
        """A collector of metrics that are already gathered."""

        def collect(self) -> list[core.Metric]:
            return metrics

    return Response(HTTPStatus.OK, generate_latest(Snapshot()), CONTENT_TYPE_PLAIN_0_0_4)
