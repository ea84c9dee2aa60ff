"""The extender's Prometheus metrics."""

from collections import Counter as Tally
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.requeue import Requeuer
from nri_plugin.extender.verbs import Extender
from nri_plugin.whatif.remote_node import NO_STATE, STALE

_STEM = "nri_topology_extender_"
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)
_OUTCOMES = ("bound", "no-node", "bind-conflict", "bind-failed")
_STATES = {"": "fresh", STALE: "stale", NO_STATE: "missing"}


class ExtenderMetrics(Collector):
    """Times requests, and reads the rest from the extender's parts at each scrape."""

    def __init__(
        self, extender: Extender, fleet: Fleet, requeuer: Requeuer, evicted: Callable[[], int]
    ) -> None:
        self._extender, self._fleet, self._requeuer, self._evicted = extender, fleet, requeuer, evicted
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        self._requests = Counter(f"{_STEM}requests", "Requests answered", ["verb", "code"], registry=registry)
        self._seconds = Histogram(
            f"{_STEM}request_seconds", "Time to answer", ["verb"], buckets=_BUCKETS, registry=registry
        )

    def timed(self, verb: str, status: int, seconds: float) -> None:
        self._requests.labels(verb, status).inc()
        self._seconds.labels(verb).observe(seconds)

    def page(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        fleet, nodes = self._fleet, self._fleet.nodes.values()
        outcomes = CounterMetricFamily(f"{_STEM}attempts", "Attempts to schedule a pod", labels=["outcome"])
        for outcome in _OUTCOMES:
            outcomes.add_metric([outcome], self._extender.outcomes[outcome])
        states = GaugeMetricFamily(f"{_STEM}nodes", "Nodes, by their NodePlacement", labels=["state"])
        tally = Tally(_STATES.get(node.unusable, "unusable") for node in nodes)
        for state in ("fresh", "stale", "unusable"):
            states.add_metric([state], tally[state])
        yield from (outcomes, states)
        yield GaugeMetricFamily(
            f"{_STEM}watching", "1 while it follows the API server", int(not fleet.trouble)
        )
        arriving = sum(len(node.arrivals) for node in nodes)
        yield GaugeMetricFamily(
            f"{_STEM}unreported_pods", "Bound pods that their nodes have yet to report", arriving
        )
        yield GaugeMetricFamily(
            f"{_STEM}waiting_pods", "Pods that no offered node would take", len(self._requeuer)
        )
        yield CounterMetricFamily(
            f"{_STEM}wakeups", "Pending pods woken as room appeared", self._requeuer.woken
        )
        yield CounterMetricFamily(f"{_STEM}evictions", "Refused pods evicted", self._evicted())
