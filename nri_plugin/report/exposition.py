"""Prometheus' text format, for the daemon and the extender.

Values are kept in plain dictionaries, so a process that nobody scrapes never loads prometheus-client.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Labels = tuple[str, ...]


class Family(NamedTuple):
    """One metric's values: a histogram if it has `bounds`, a counter if named `*_total`, or else a gauge."""

    name: str
    help: str
    labels: Labels
    values: Mapping[Labels, Any]
    bounds: tuple[float, ...] = ()


class Durations:
    """A histogram of seconds, with one label."""

    def __init__(self, *bounds: float) -> None:
        self._bounds = (*bounds, float("inf"))
        self._counts: dict[str, list[int]] = defaultdict(lambda: [0] * len(self._bounds))
        self._sums: dict[str, float] = defaultdict(float)

    def observe(self, label: str, seconds: float) -> None:
        self._counts[label][bisect_left(self._bounds, seconds)] += 1
        self._sums[label] += seconds

    def family(self, name: str, help: str, label: str) -> Family:
        values: dict[Labels, Any] = {
            (key,): (list(accumulate(counts)), self._sums[key]) for key, counts in self._counts.items()
        }
        return Family(name, help, (label,), values, self._bounds)


def single(name: str, help: str, value: float) -> Family:
    return Family(name, help, (), {(): value})


def render(prefix: str, families: Iterable[Family]) -> bytes:
    """Return the page for these metrics and the process's own."""
    from prometheus_client import PROCESS_COLLECTOR, core, generate_latest
    from prometheus_client.utils import floatToGoString

    metrics = list(PROCESS_COLLECTOR.collect())
    for name, help, labels, values, bounds in families:
        if bounds:
            metrics.append(histogram := core.HistogramMetricFamily(prefix + name, help, labels=labels))
            for key, (counts, total) in values.items():
                histogram.add_metric(key, list(zip(map(floatToGoString, bounds), counts, strict=True)), total)
        else:
            kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
            metrics.append(metric := kind(prefix + name, help, labels=labels))
            for key, value in values.items():
                metric.add_metric(key, value)

    class Gathered:
        """A collector of the metrics above."""

        def collect(self) -> list[core.Metric]:
            return metrics

    return generate_latest(Gathered())
