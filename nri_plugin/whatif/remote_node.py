"""One node as it changes: what it last published, its bound pods, and whether to trust that."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from weakref import WeakValueDictionary

from nri_plugin.formats.kinds import Object
from nri_plugin.formats.node_placement import ACTIVE, DRY_RUN, STALE_SECONDS, Placement
from nri_plugin.formats.node_state import VERSION, BadState, PodState
from nri_plugin.model.devices import is_dra_driver
from nri_plugin.model.pod_spec import PodManifest, requests_of
from nri_plugin.whatif.device_choices import Trial
from nri_plugin.whatif.node_model import UNREADABLE, Newcomer, NodeModel, Outcome, Resident
from nri_plugin.whatif.restore import machine_of
from nri_plugin.whatif.totals import NodeTotals
from nri_plugin.whatif.verdict import Candidate, NamespaceLabels, Verdict, unknown

# A node that has written nothing for this long since a pod with a place began to run there is stale.
# Nor does any pod wait longer to hear which devices another was given.
REPORT_SECONDS = 30.0
# A node that stops listing some devices is closed this long to pods that ask for them. Its daemon, runtime,
# kubelet or device plugin is likely restarting, and the pods that we kept waiting would be bound and fail.
RECOUNT_SECONDS = 60.0

NO_STATE = "the node publishes no NodePlacement; run the daemon there, with publishState"
STALE = "the node's NodePlacement is stale; see whether its daemon runs"
RECOUNTING = Verdict(0, "the node has just stopped listing its devices, and may be restarting", "recounting")

# Nodes with equal states and no pods, as empty servers of one kind are, share a model.
_shared_models: WeakValueDictionary[tuple[str, NamespaceLabels, bool, bool], NodeModel] = (
    WeakValueDictionary()
)


def _no_labels(namespace: str) -> None:
    return None


class RemoteNode:
    """Gives a model of one node, and a new one after each change.

    `complete` says that it is told of all the node's pods, and not only of new ones. If `settled`, those
    on their way have the devices that are assumed for them, as in a plan, which cannot wait to hear.
    """

    def __init__(
        self,
        placement: Placement | None = None,
        namespace_labels: NamespaceLabels = _no_labels,
        complete: bool = False,
        settled: bool = False,
    ) -> None:
        self.unusable = NO_STATE
        """Why the node cannot be asked, if so."""
        self.placement: Placement | None = None
        self.dry_run = False
        self.residents: dict[str, Resident] = {}  # by UID, in the order in which they were bound
        self.unlisted: dict[str, float] = {}  # when it stopped listing each resource or DRA driver, if lately
        self._listed: tuple[str, ...] = ()
        self._namespace_labels, self._complete, self._settled = namespace_labels, complete, settled
        self._written_at = 0.0
        self._ended: dict[str, float] = {}  # when each pod finished that the state may still list
        self._forced_out: dict[str, float] = {}  # when each was deleted whose containers may still run
        self._newcomers: dict[str, Newcomer] = {}  # by UID
        self._running_since: dict[str, float] = {}  # of pods that began to run since the last write
        self._model: NodeModel | None = None
        if placement:
            self.update(placement)

    @property
    def unreported(self) -> frozenset[str]:
        """The bound pods with places that its state does not list, as far as its model is built."""
        return self._model.summary.missing if self._model and self._model.summary else frozenset()

    @property
    def model(self) -> NodeModel | None:
        """The node as it is now. None if it cannot be asked."""
        if self.unusable or not self.placement:
            return None
        if not self._model:
            pods = dict(self.residents), frozenset(self._ended), self.forced_out
            self._model = NodeModel(
                self.placement,
                *pods,
                self._namespace_labels,
                self._complete,
                dict(self._newcomers),
                self._settled,
            )
            if not any(pods):
                key = self.placement.text, self._namespace_labels, self._complete, self._settled
                self._model = _shared_models.setdefault(key, self._model)
        return self._model

    @property
    def forced_out(self) -> frozenset[str]:
        """The pods that have just left the API server, and that the node may yet have to stop."""
        since = time.time() - REPORT_SECONDS
        return (
            frozenset(uid for uid, when in self._forced_out.items() if when > since) - self.residents.keys()
        )

    def is_recounting(self, candidate: Candidate) -> bool:
        """Return whether it has lately stopped listing devices that the pod may be given."""
        specs = candidate.manifest.spec.containers
        return any(
            any(each.claims for each in specs) if is_dra_driver(name) else name in candidate.devices
            for name in self.unlisted
        )

    # Events from the API server

    def update(self, placement: Placement | None) -> None:
        before, self.placement, now = self.placement, placement, time.time()
        self.dry_run = placement is not None and placement.mode == DRY_RUN
        if placement and not (before and before.updated == placement.updated):
            # A write that we see happen is fresh, whatever the clocks say.
            self._written_at = now if before else min(now, placement.updated)
            self._running_since.clear()
        if not (
            before and placement and (before.version, before.text) == (placement.version, placement.text)
        ):
            for gone in self._ended, self._forced_out:
                for uid in [uid for uid, when in gone.items() if now - when > STALE_SECONDS]:
                    del gone[uid]
            self._changed()
        self.review(now)

    def add(self, resident: Resident, outcome: Outcome | None = None) -> None:
        """Count a bound pod until it ends. `outcome` is the node with that pod, if the caller has it."""
        known = self.residents.get(uid := resident.manifest.uid)
        if known and (claimed := known.manifest.claimed):  # the watch does not have these
            resident = replace(resident, manifest=replace(resident.manifest, claimed=claimed))
        if not (known or self._settled) and resident.manifest.asks_for_devices:
            self._newcomers[uid] = Newcomer(time.time(), outcome.devices_of(uid) if outcome else {})
        if known != resident:
            self._changed()
            self.residents[uid] = resident
            if outcome and (model := self.model):
                model.adopt(outcome)

    def lose_turn(self, uid: str) -> None:
        """Note that we cannot tell what came before this pod, as when we did not bind it."""
        if newcomer := self._newcomers.get(uid):
            self._newcomers[uid] = newcomer._replace(in_turn=False)
            self._changed()

    def running(self, uid: str) -> None:
        """Note that a pod has begun to run, so that the node should report it soon."""
        self._running_since[uid] = time.time()

    def remove(self, uid: str, exited: bool = False) -> None:
        """Stop counting a pod. If its containers have `exited`, its room is free before the node says so."""
        leaving = self.residents.pop(uid, None)
        self._newcomers.pop(uid, None)
        if leaving and leaving.manifest.asks_for_devices:
            for other in self._newcomers:  # it may have been admitted before that, or after
                self.lose_turn(other)
        self._running_since.pop(uid, None)
        if self.placement:
            (self._ended if exited else self._forced_out)[uid] = time.time()
        self._changed()

    def review(self, now: float) -> bool:
        """Apply the timeouts. Return whether that changed what the node can be asked."""
        before, model = self.unusable, self._model
        since = self._running_since
        overdue = since and any(now - since.get(uid, now) > REPORT_SECONDS for uid in self.unreported)
        if not self.placement:
            self.unusable = NO_STATE
        elif self.placement.version > VERSION:
            self.unusable = "the node's NodePlacement has a newer version; upgrade the extender"
        elif overdue or now - self._written_at > STALE_SECONDS:
            self.unusable = STALE
        elif self.placement.mode not in (ACTIVE, DRY_RUN):
            self.unusable = f"the node places nothing: its mode is {self.placement.mode[:32]}"
        else:
            self.unusable = UNREADABLE if model and model.unreadable else ""
        return any([self._review_devices(now), self._review_newcomers(now), before != self.unusable])

    def _review_newcomers(self, now: float) -> bool:
        if late := [uid for uid, each in self._newcomers.items() if now - each.since > REPORT_SECONDS]:
            for uid in late:
                del self._newcomers[uid]
            self._changed()
        return bool(late)

    def _review_devices(self, now: float) -> bool:
        listed = tuple(self.placement.free_devices or ()) if self.placement and not self.unusable else ()
        if listed == self._listed and not self.unlisted:
            return False
        before, since = self.unlisted, self.unlisted | dict.fromkeys(self._listed, now)
        recent = (name for name in since if name not in listed and now - since[name] < RECOUNT_SECONDS)
        self._listed, self.unlisted = listed, {name: since[name] for name in recent}
        return before != self.unlisted

    def _changed(self) -> None:
        if self._model and self._model.residents:
            self._model.forget_engine()
        self._model = None

    # Questions that are answered on the caller's thread

    def trial(self, candidate: Candidate) -> Trial:
        return model.trial(candidate) if (model := self.model) else Trial(unknown(candidate, self.unusable))

    def verdict(self, candidate: Candidate) -> Verdict:
        return self.trial(candidate).verdict

    def takes(self, pods: Iterable[PodManifest], runtime_handler: str = "") -> int:
        """Count how many of these it would start in turn before one is refused or runs shared."""
        if not (self.model and (built := self.model.prepare())):
            return 0
        simulator = built.copy()
        fits = (simulator.start(pod, runtime_handler) for pod in pods)
        return len(list(takewhile(lambda fit: not (fit.refusals or fit.fell_back), fits)))

    def refused(self) -> list[PodState]:
        """Return the pods that its state, if fresh, has as refused."""
        with suppress(BadState):
            if self.placement and self.placement.refused and not (self.unusable or self.dry_run):
                return [pod for pod in self.placement.state().pods if pod.refused]
        return []

    def totals(self, allocatable: Object | None) -> NodeTotals:
        """Return what is left of its Node's `allocatable`."""
        totals = NodeTotals(None, allocatable)
        with suppress(BadState):
            if self.placement:
                state = self.placement.state()
                totals = NodeTotals(machine_of(state), allocatable)
                # The state's own sum lags when shared pods leave, so it serves only for want of the pods.
                seen = any(pod.watched or pod.uid in self.residents for pod in state.pods)
                totals.take({} if self._complete and seen else state.requested)
        for resident in self.residents.values():
            totals.take(requests_of(resident.manifest.spec))
        return totals
