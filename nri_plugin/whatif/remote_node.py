"""One node as the extender sees it: what it last published, and the pods that are on their way to it."""

import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import takewhile
from weakref import WeakSet, WeakValueDictionary

from nri_plugin.formats.kinds import Object
from nri_plugin.formats.node_placement import ACTIVE, STALE_SECONDS, Placement
from nri_plugin.formats.node_state import VERSION, BadState, NodeState, PodState
from nri_plugin.model.pod_spec import PodManifest, requests_of
from nri_plugin.whatif.restore import machine_of, restore
from nri_plugin.whatif.simulator import PodResult, Simulator
from nri_plugin.whatif.totals import NodeTotals
from nri_plugin.whatif.verdict import Candidate, Verdict, judge, unknown

# A node that has written nothing for this long since one of its pods began to run is stale.
REPORT_SECONDS = 30.0
# A pod that we bound and that the API server has not shown us after this long has gone.
CONFIRM_SECONDS = 60.0
MAX_VERDICTS = 128

NO_STATE = "the node publishes no NodePlacement; run the daemon there, with publishState"
STALE = "the node's NodePlacement is stale; see whether its daemon runs"

NamespaceLabels = Callable[[str], Mapping[str, str] | None]

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Arrival:
    """A pod that is bound to a node, whose state does not yet show all of it."""

    manifest: PodManifest
    runtime_handler: str = ""
    unconfirmed_since: float | None = None  # while only our own bind says so
    running_since: float | None = None


class _View:
    """A model of a node, and its verdicts so far."""

    def __init__(self, model: Simulator) -> None:
        self.model = model
        self.verdicts: dict[bytes, Verdict] = {}
        self.users: WeakSet[RemoteNode] = WeakSet()  # all that have shared it
        self._reads_labels = True

    def key(self, candidate: Candidate) -> bytes:
        return candidate.shape if self._reads_labels else candidate.unlabelled_shape

    def add(self, arrivals: Iterable[Arrival]) -> None:
        engine = self.model.engine
        for arrival in arrivals:
            # Its init containers may run at any moment until it is reported, so their CPUs stay its own.
            if transient := self.model.start(arrival.manifest, arrival.runtime_handler).transient:
                engine.withhold(engine.view.withheld | transient)
        self.verdicts.clear()
        self._reads_labels = engine.view.selects_by_label


# Nodes whose states are equal, as those of empty servers of one model are, share a view.
_views: WeakValueDictionary[tuple[str, NamespaceLabels], _View] = WeakValueDictionary()


def _no_labels(namespace: str) -> None:
    return None


class RemoteNode:
    """Judges pods for one node. Its model is built when it is first needed, and again after each change."""

    def __init__(
        self, placement: Placement | None = None, namespace_labels: NamespaceLabels = _no_labels
    ) -> None:
        self.unusable = NO_STATE
        """Why the node cannot be asked, if so."""
        self.arrivals: dict[str, Arrival] = {}  # by UID, in the order in which they were bound
        self._namespace_labels = namespace_labels
        self._placement: Placement | None = None
        self._written_at = 0.0
        self._unreadable = ""
        self._ended: set[str] = set()  # pods that have finished, and that the state still lists
        self._view: _View | None = None
        self._own_view = False
        self._unstarted: list[Arrival] = []  # those that the view lacks
        if placement:
            self.update(placement)

    @property
    def published(self) -> bool:
        return self._placement is not None

    def totals(self, allocatable: Object | None) -> NodeTotals:
        """Return what is left of its Node's `allocatable`, counting the pods on their way."""
        try:
            state = self._placement.state() if self._placement else None
            totals = NodeTotals(machine_of(state) if state else None, allocatable)
            totals.take(state.requested if state else {})
        except BadState:
            totals = NodeTotals(None, allocatable)
        for arrival in self.arrivals.values():
            totals.take(requests_of(arrival.manifest.spec))
        return totals

    def lists(self, uid: str) -> bool:
        """Whether its state has this pod. A search of the text spares decoding it at each pod event."""
        return self._placement is not None and f'"uid":"{uid}"' in self._placement.text

    def refused(self) -> list[PodState]:
        """Return the pods that its state, if fresh, has as refused."""
        if not (self._placement and self._placement.refused and self.prepare()):
            return []
        return [pod for pod in self._state().pods if pod.refused]

    # Events from the API server

    def update(self, placement: Placement | None) -> None:
        before, self._placement, now = self._placement, placement, time.time()
        if placement and not (before and before.updated == placement.updated):
            # A write that we see happen is fresh, whatever the node's clock says.
            self._written_at = now if before else min(now, placement.updated)
        if not (
            before and placement and (before.version, before.text) == (placement.version, placement.text)
        ):
            self._unreadable, self._view = "", None
            self._ended = set(filter(self.lists, self._ended))
            for uid in self._reported(self.arrivals.values()):
                del self.arrivals[uid]
        self.review(now)

    def count(self, arrival: Arrival) -> None:
        """Count this pod until the node reports it."""
        uid = arrival.manifest.uid
        if uid not in self.arrivals and not self._reported([arrival]):
            self.arrivals[uid] = arrival
            self._unstarted = [*self._unstarted, arrival] if self._view else []

    def uncount(self, uid: str) -> None:
        if self.arrivals.pop(uid, None):
            self._view = None

    def end(self, uid: str) -> None:
        """Free the room of a pod whose containers have exited, before the node says so."""
        if self.lists(uid):
            self._ended.add(uid)
            self._view = None

    def review(self, now: float) -> bool:
        """Apply the timeouts. Return whether the node may now take a pod that it did not."""
        before, overdue = (self.unusable, len(self.arrivals)), False
        for uid, arrival in list(self.arrivals.items()):
            late = arrival.running_since is not None and now - arrival.running_since > REPORT_SECONDS
            lost = arrival.unconfirmed_since is not None and now - arrival.unconfirmed_since > CONFIRM_SECONDS
            # A pod that is listed without some container is one whose container has exited.
            if lost or (late and (self.lists(uid) or not self._placement)):
                self.uncount(uid)
            else:
                overdue |= late and self._written_at < (arrival.running_since or 0)
        if not self._placement:
            self.unusable = NO_STATE
        elif self._placement.version > VERSION:
            self.unusable = "the node's NodePlacement has a newer version; upgrade the extender"
        elif overdue or now - self._written_at > STALE_SECONDS:
            self.unusable = STALE
        elif self._placement.mode != ACTIVE:
            self.unusable = f"the node places nothing: its mode is {self._placement.mode[:32]}"
        else:
            self.unusable = self._unreadable
        return before != (self.unusable, len(self.arrivals))

    # What the scheduler asks

    def known_verdict(self, candidate: Candidate) -> Verdict | None:
        """Return the cached verdict, or None if it would take a trial."""
        if self.unusable:
            return unknown(candidate, self.unusable)
        view = self._view
        return view.verdicts.get(view.key(candidate)) if view and not self._unstarted else None

    def looks_roomy(self, candidate: Candidate) -> bool:
        """Guess from its published figure whether the pod fits, to choose which nodes to try first."""
        return self._placement is not None and self._placement.largest_aligned_cpus >= candidate.largest

    def verdict(self, candidate: Candidate) -> Verdict:
        if known := self.known_verdict(candidate):
            return known
        if not self.prepare() or not self._view:
            return unknown(candidate, self.unusable)
        verdicts, key = self._view.verdicts, self._view.key(candidate)
        if key not in verdicts:
            if len(verdicts) >= MAX_VERDICTS:
                del verdicts[next(iter(verdicts))]
            verdicts[key] = self.trial(candidate)[0]
        return verdicts[key]

    def trial(self, candidate: Candidate, without: Collection[str] = ()) -> tuple[Verdict, PodResult | None]:
        """Try the pod as if those in `without` had gone. The result is None if the node cannot be asked."""
        if not self.prepare() or not self._view:
            return unknown(candidate, self.unusable), None
        try:
            view = self._build(without) if without else self._view
            fit = view.model.trial(candidate.manifest, candidate.runtime_handler)
        except Exception:
            log.exception("a bug in trying %s on %s", candidate.manifest.name, self._name)
            return unknown(candidate, "the pod could not be tried here; see the extender's log"), None
        return judge(fit, candidate), fit

    def takes(self, pods: Iterable[PodManifest], runtime_handler: str = "") -> int:
        """Count how many of these it would start in turn before one is refused or runs shared."""
        if not self.prepare() or not self._view:
            return 0
        model = self._view.model.copy()
        fits = (model.start(pod, runtime_handler) for pod in pods)
        return len(list(takewhile(lambda fit: not (fit.refusals or fit.fell_back), fits)))

    def prepare(self) -> bool:
        """Bring its model up to date. Returns whether it has one."""
        if self.unusable or not self._placement:
            return False
        try:
            if self._view and self._unstarted and (self._own_view or self._take_over(self._view)):
                self._view.add(self._unstarted)
            elif not self._view or self._unstarted:
                self._own_view = bool(self.arrivals or self._ended)
                key = self._placement.text, self._namespace_labels
                self._view = self._build() if self._own_view else _views.get(key)
                if not self._view:
                    self._view = _views[key] = self._build()
                self._view.users.add(self)
        except Exception as error:  # one node's state must not stop the scheduling of the others
            log.warning("%s cannot be asked: %s", self._name, error, exc_info=not isinstance(error, BadState))
            self._view = None
            self.unusable = self._unreadable = (
                "the node's NodePlacement cannot be read; see the extender's log"
            )
        self._unstarted = []
        return self._view is not None

    def _take_over(self, view: _View) -> bool:
        """Make a view its own if no other node has it, which is cheaper than building one."""
        assert self._placement
        shared = any(other._view is view for other in view.users if other is not self)
        if not shared and not any(map(self.lists, self.arrivals)):
            self._own_view = True
            _views.pop((self._placement.text, self._namespace_labels), None)
        return self._own_view

    @property
    def _name(self) -> str:
        return self._placement.name if self._placement else ""

    def _build(self, without: Collection[str] = ()) -> _View:
        state = self._state().without({*self._ended, *without})
        view = _View(restore(state, self._namespace_labels, whole=self.arrivals))
        view.add(arrival for uid, arrival in self.arrivals.items() if uid not in without)
        return view

    def _state(self) -> NodeState:
        assert self._placement
        return self._placement.state()

    def _reported(self, arrivals: Iterable[Arrival]) -> list[str]:
        """Return the UIDs of the pods whose lasting containers are all in the state."""
        listed = {each.manifest.uid: each.manifest for each in arrivals if self.lists(each.manifest.uid)}
        try:
            pods = [pod for pod in self._state().pods if pod.uid in listed] if listed else []
        except BadState:
            return []
        return [
            pod.uid
            for pod in pods
            if {spec.name for spec in listed[pod.uid].spec.containers if not spec.finishes}
            <= {each.name for each in pod.containers}
        ]
