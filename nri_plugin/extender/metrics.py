"""The extender's Prometheus metrics."""

from collections import Counter

from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.eviction import Evictor
from nri_plugin.extender.holds import Kind
from nri_plugin.extender.verbs import Extender
from nri_plugin.report.exposition import Durations, Family, Labels, render, single
from nri_plugin.whatif.remote_node import NO_STATE, STALE

_OUTCOMES = ("bound", "no-node", "deferred", "over-limits", "bind-conflict", "bind-failed")
_STATES = {"": "fresh", STALE: "stale", NO_STATE: "missing"}


class ExtenderMetrics:
    """Times requests, and reads the rest from the extender's parts at each scrape."""

    def __init__(self, extender: Extender, fleet: Fleet, evictor: Evictor) -> None:
        self._extender, self._fleet, self._evictor = extender, fleet, evictor
        self._requests: Counter[Labels] = Counter()
        self._seconds = Durations(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)

    def timed(self, verb: str, status: int, seconds: float) -> None:
        self._requests[verb, str(status)] += 1
        self._seconds.observe(verb, seconds)

    def page(self) -> bytes:
        nodes = self._fleet.nodes.values()
        tally = Counter(_STATES.get(node.unusable, "unusable") for node in nodes)
        states: dict[Labels, int] = {(state,): tally[state] for state in ("fresh", "stale", "unusable")}
        outcomes: dict[Labels, int] = {(each,): self._extender.outcomes[each] for each in _OUTCOMES}
        arriving = sum(len(node.unreported) for node in nodes)
        requeuer, preemption = self._extender.requeuer, self._extender.preemption
        kinds = Counter(each.kind for each in self._extender.holds.by_uid.values())
        held: dict[Labels, int] = {(kind.name.lower(),): kinds[kind] for kind in Kind}
        families = (
            Family("requests_total", "Requests answered", ("verb", "code"), self._requests),
            self._seconds.family("request_seconds", "Time to answer", "verb"),
            Family("attempts_total", "Attempts to schedule a pod", ("outcome",), outcomes),
            Family("nodes", "Nodes, by their NodePlacement", ("state",), states),
            single("watching", "1 while it follows the API server", not self._fleet.trouble),
            single("unreported_pods", "Bound pods with places that their nodes have yet to report", arriving),
            single(
                "unprepared_nodes",
                "Nodes that have changed since they were summed up",
                len(self._fleet.unprepared),
            ),
            single("waiting_pods", "Pods that no offered node would take", len(requeuer.pending)),
            single("wakeups_total", "Pending pods woken as room appeared", requeuer.woken),
            Family("held_pods", "Unbound pods for which room is kept", ("why",), held),
            single("preemptions_total", "Pods for which victims were chosen", preemption.preemptions),
            single("victims_total", "Pods that were chosen as victims", preemption.victims),
            single("evictions_total", "Refused pods evicted", self._evictor.evicted),
        )
        return render("nri_topology_extender_", families)
