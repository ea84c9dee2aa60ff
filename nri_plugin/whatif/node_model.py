"""One node at one moment: its published state, and the pods that the API server has bound to it.

A model never changes, so any thread may try pods on it. Its engine is built when it is needed.
"""

import dataclasses
import logging
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from msgspec.structs import replace

from nri_plugin.engine.abridge import known_settings
from nri_plugin.formats.node_placement import Placement
from nri_plugin.formats.node_state import BadState, NodeState, PodState
from nri_plugin.model.config import Config
from nri_plugin.model.devices import DeviceCounts
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.whatif.device_choices import (
    NO_VARIANTS,
    UNSETTLED,
    Trial,
    Variants,
    depends_on_others,
    reconcile,
    try_every_choice,
)
from nri_plugin.whatif.estimate import Summary
from nri_plugin.whatif.restore import restore
from nri_plugin.whatif.simulator import PodResult, Simulator
from nri_plugin.whatif.verdict import Candidate, NamespaceLabels, Verdict, judge, label_keys_of, unknown

MAX_ENGINES = 1000  # about 100 KiB each
UNREADABLE = "the node's NodePlacement cannot be read; see the extender's log"
HELD = Verdict(0, "its room is kept for a pod that was given it first", "held")

_SLOW_WEIGHT = 500  # placed containers and their terms
_NOTHING = frozenset[str]()
_serials = count(1)

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Resident:
    """A pod that is bound to a node and has not ended."""

    manifest: PodManifest
    runtime_handler: str = ""
    priority: int = 0
    repels: bool = False  # it has a required podAntiAffinity
    created: str = field(default="", compare=False)  # in RFC 3339, which sorts by time

    @classmethod
    def of(cls, manifest: PodManifest, *details: Any) -> "Resident":
        """A mirror pod only counts in the totals, since the runtime knows its containers by another UID."""
        if manifest.mirror:
            manifest = dataclasses.replace(manifest, spec=dataclasses.replace(manifest.spec, containers=()))
        return cls(manifest, *details)

    def arrive(self, simulator: Simulator) -> PodResult:
        return simulator.arrive(self.manifest, self.runtime_handler)


@dataclass(frozen=True, slots=True)
class Hold:
    """Room that is kept for a pod that is not bound yet, once its victims have gone."""

    pod: Resident
    victims: frozenset[str] = _NOTHING
    serial: int = field(default_factory=lambda: next(_serials))


class Newcomer(NamedTuple):
    """A pod with devices, which the node may have yet to report."""

    since: float
    foreseen: DeviceCounts  # at its bind; none if there were several ways
    in_turn: bool = True  # we know who had devices when kubelet admitted it


class Built(NamedTuple):
    """A node's engine, and the bound pods that it refuses. kubelet keeps trying those."""

    simulator: Simulator
    refused: list[Resident]
    unstarted: tuple[Resident, ...] = ()  # shared pods that were bound since, and that only copies have
    variants: Variants = NO_VARIANTS

    def copy(self, variant: Simulator | None = None) -> Simulator:
        simulator = (variant or self.simulator).copy()
        for each in self.unstarted:
            simulator.start(each.manifest, each.runtime_handler)
        return simulator

    def vacate(self, simulator: Simulator, uids: Collection[str]) -> None:
        """End these pods on a copy. As on the node, those that lacked room are the first to get it."""
        if uids:
            simulator.end(uids)
            for each in self.refused:
                if each.manifest.uid not in uids:
                    simulator.start(each.manifest, each.runtime_handler)


class Outcome(NamedTuple):
    """A node with one more pod, as derived from its model. It spares the next model a build."""

    summary: Summary
    built: Built | None

    def devices_of(self, uid: str) -> DeviceCounts:
        return self.built.simulator.engine.view.inventory.holders.get(uid, {}) if self.built else {}


_engines: OrderedDict[int, Built] = OrderedDict()  # by the model's serial, the least recently used first
_engines_lock = threading.Lock()


class NodeModel:
    """Judges pods for one node.

    `ended` are pods whose containers have exited, whatever the state says. Those `forced_out` may still run,
    but kubelet has taken their devices back.
    `complete` says that `residents` are all of the node's pods that the API server has.

    `newcomers` are the pods with devices that came lately enough to be waited for, by UID. If `settled`,
    no pod is waited for, as in a plan.
    """

    __slots__ = (
        "__weakref__",
        "_complete",
        "_ended",
        "_forced_out",
        "_namespace_labels",
        "_newcomers",
        "_settled",
        "placement",
        "residents",
        "serial",
        "summary",
        "unreadable",
    )

    def __init__(
        self,
        placement: Placement,
        residents: Mapping[str, Resident],
        ended: frozenset[str],
        forced_out: frozenset[str],
        namespace_labels: NamespaceLabels,
        complete: bool,
        newcomers: Mapping[str, Newcomer] = {},
        settled: bool = False,
    ) -> None:
        self.placement, self.residents, self.serial = placement, residents, next(_serials)
        self.summary: Summary | None = None  # set by `prepare`
        self.unreadable, self._newcomers, self._settled = False, newcomers, settled
        self._ended, self._forced_out = ended, forced_out
        self._namespace_labels, self._complete = namespace_labels, complete

    def prepare(self) -> Built | None:
        """Return its engine, which must be copied to be changed. None if the state makes no sense."""
        with _engines_lock:
            if built := _engines.get(self.serial):
                _engines.move_to_end(self.serial)
                return built
        if self.unreadable:
            return None
        try:
            built = self.build()
        except Exception as error:  # one node's state must not stop the scheduling of the others
            name = self.placement.name
            log.warning("%s cannot be asked: %s", name, error, exc_info=not isinstance(error, BadState))
            self.unreadable = True
            return None
        self._keep_engine(built)
        return built

    def outcome(self, uid: str, trial: Trial) -> Outcome | None:
        """Return the node as one of its trials has left it."""
        if (
            not (trial.after and trial.fit and self.summary and (built := self.prepare()))
            or built.variants != NO_VARIANTS
        ):
            return None
        missing = self.summary.missing.union([uid] if trial.fit.plan else ())
        return Outcome(summarize(trial.after, missing), Built(trial.after, built.refused))

    def beside_shared(self, pod: Resident) -> Outcome | None:
        """Return the node with a pod that needs no place, and so no trial."""
        if not self.summary:
            return None
        built, capacity = (
            _engines.get(self.serial),
            self.summary.capacity.beside(pod.manifest.spec.total.millicpu),
        )
        built = (
            built._replace(unstarted=(*built.unstarted, pod)) if built and len(built.unstarted) < 8 else None
        )
        return Outcome(self.summary._replace(capacity=capacity), built)

    def adopt(self, outcome: Outcome) -> None:
        self.summary = outcome.summary
        if outcome.built:
            self._keep_engine(outcome.built)

    def _keep_engine(self, built: Built) -> None:
        with _engines_lock:
            _engines[self.serial] = built
            if len(_engines) > MAX_ENGINES:
                _engines.popitem(last=False)

    def forget_engine(self) -> None:
        with _engines_lock:
            _engines.pop(self.serial, None)

    def state(self) -> NodeState:
        """Return the state without the shared pods that have gone since. Raises BadState."""
        return self._state_and_gone()[0]

    def _state_and_gone(self) -> tuple[NodeState, set[str]]:
        state, pods, gone = self.placement.state(), [], set(self._ended)
        for pod in state.pods:
            resident = self.residents.get(pod.uid)
            if self._complete and pod.watched and not resident:
                gone.add(pod.uid)
            if pod.abridged and pod.located and resident:
                manifest = resident.manifest
                pod = replace(pod, labels=manifest.labels, annotations=known_settings(manifest.annotations))
            if pod.located or pod.uid not in gone:
                pods.append(pod)
        return replace(state, pods=pods), gone

    def present(self, uids: Iterable[str]) -> frozenset[str]:
        """Return those of these pods that may still hold something on the node."""
        if absent := set(uids) - self.residents.keys() - self._ended:
            try:
                absent &= {pod.uid for pod in self.state().pods}
            except BadState:
                absent = set()
        return frozenset(uid for uid in uids if uid in absent or uid in self.residents)

    def build(self, whole: bool = False) -> Built:
        """Build its engine anew. Only a `whole` one knows the shared pods one by one. Raises BadState."""
        state, gone = self._state_and_gone()
        listed = {pod.uid: pod for pod in state.pods}
        # A container that has exited will be back, as will all of them after a reboot.
        coming = {
            uid: each
            for uid, each in self.residents.items()
            if not _runs(each, listed.get(uid)) or (state.device_stock and _lacks_devices(each, state))
        }
        simulator = restore(state, self._namespace_labels, whole=None if whole else coming)
        simulator.arrivals_lend = whole or self._settled  # nobody is preempted for what will soon be lent
        simulator.end(self._ended & listed.keys(), keep_devices=True)
        simulator.take_devices_back((gone | self._forced_out) & state.device_holders.keys())
        turns = sorted(coming, key=lambda uid: _turn(listed.get(uid)))
        awaited = [uid for uid in turns if uid in self._newcomers and _lacks_devices(coming[uid], state)]
        variants = Variants(incomplete=bool(awaited) and not self._can_replay(awaited, state))
        for uid in awaited if variants.incomplete else ():
            # It was most likely admitted at once, and so got none of the devices that were freed since.
            simulator.give_devices_if_free(uid, self._newcomers[uid].foreseen)
        refused, missing = [], []
        for uid in turns:
            if awaited:
                variants = variants.joined_by(coming[uid].manifest, coming[uid].runtime_handler, simulator)
            fit = coming[uid].arrive(simulator)
            if fit.refusals and not fit.rejected:
                refused.append(coming[uid])
            elif fit.plan and uid not in listed:
                missing.append(uid)
        if not self.summary:
            self.summary = summarize(simulator, frozenset(missing))
        return Built(simulator, refused, variants=variants.unlike(simulator))

    def _can_replay(self, awaited: Sequence[str], state: NodeState) -> bool:
        """Return whether kubelet had the devices for these pods that it would have in this order.

        It gives them out in the order of the Bindings, and takes a pod's back at a moment that we do not see.
        """
        return (
            all(self._newcomers[uid].in_turn for uid in awaited)
            and awaited == [uid for uid in self.residents if uid in awaited]
            and not any(each.manifest.deleting and _asked(each, state) for each in self.residents.values())
        )

    def trial(self, candidate: Candidate, holds: Sequence[Hold] = ()) -> Trial:
        """Try the pod now, and check that it leaves the held pods their room."""
        if not (built := self.prepare()):
            return Trial(unknown(candidate, UNREADABLE))
        try:
            if built.simulator.serves_devices(candidate.manifest):
                return self._trial_with_devices(built, candidate, holds)
            if holds:
                return self._trial_beside(built, candidate, holds)
            after = built.copy()
            fit = after.arrive(candidate.manifest, candidate.runtime_handler)
            return Trial(judge(fit, candidate), fit, after)
        except Exception:
            log.exception("a bug in trying %s on %s", candidate.manifest.name, self.placement.name)
            return Trial(unknown(candidate, "the pod could not be tried here; see the extender's log"))

    def _trial_with_devices(self, built: Built, candidate: Candidate, holds: Sequence[Hold]) -> Trial:
        """Which devices it gets depends on the pods before it, so it must start whatever becomes of those."""
        if built.variants.incomplete and depends_on_others(built.simulator, candidate):
            return Trial(UNSETTLED)
        nodes = [built.copy(each) for each in (built.simulator, *built.variants.nodes)]
        trial = reconcile([try_every_choice(each, candidate) for each in nodes])
        if trial.verdict.refusal:
            return trial
        # kubelet takes back a terminating pod's devices before we hear that it has gone.
        terminating = {uid for uid, each in self.residents.items() if each.manifest.deleting}
        if leaving := terminating & nodes[0].engine.view.inventory.holders.keys():
            built.vacate(nodes[0], leaving)
            later = try_every_choice(nodes[0], candidate)
            trial = later if later.verdict.refusal else reconcile([trial, later])
        if holds and not trial.verdict.refusal:
            beside = self._trial_beside(built, candidate, holds)
            return beside if beside.verdict.refusal else reconcile([trial, beside])
        return trial

    def _trial_beside(self, built: Built, candidate: Candidate, holds: Sequence[Hold]) -> Trial:
        """The pod and the held ones may start in either order, so both must work."""
        victims = self.present({uid for hold in holds for uid in hold.victims})
        built = self.build(whole=True) if victims else built
        first = built.copy()
        for hold in holds:
            if not hold.victims & victims:
                hold.pod.arrive(first)
        fit = first.start(candidate.manifest, candidate.runtime_handler)
        if fit.refusals:
            alone = self.trial(candidate).verdict
            return Trial(alone if alone.refusal else HELD)

        def started(*before: PodManifest) -> list[bool]:
            simulator = built.copy()
            for manifest in before:
                simulator.start(manifest, candidate.runtime_handler)
            built.vacate(simulator, victims)
            fits = [hold.pod.arrive(simulator) for hold in holds]
            return [not (each.refusals or each.fell_back) for each in fits]

        beside = started(candidate.hinted(candidate.hint(fit)))
        if not all(beside) and any(alone and not now for alone, now in zip(started(), beside, strict=True)):
            return Trial(HELD)
        return Trial(judge(fit, candidate), fit)


def summarize(simulator: Simulator, missing: frozenset[str] = _NOTHING) -> Summary:
    view = simulator.engine.view
    requests = view.located_requests()
    with_terms = [each for each in requests if each.terms]
    namespaces = {
        name for each in with_terms for term in each.terms for name in term.namespaces or [each.pod.namespace]
    }
    return Summary(
        view.capacity(),
        view.config,
        label_keys_of(with_terms).union(_selected_by(view.config)) or _NOTHING,
        frozenset(namespaces) or _NOTHING,
        missing or _NOTHING,
        len(requests) + sum(len(each.terms) for each in with_terms) > _SLOW_WEIGHT,
        _shared_set(frozenset(view.inventory.stock)),
    )


@lru_cache(maxsize=256)
def _shared_set(names: frozenset[str]) -> frozenset[str]:
    return names


def _selected_by(config: Config) -> Iterator[str]:
    """Yield the keys of the pod labels that a config tests."""
    for entry in config.platform.pods:
        yield from entry.match_labels
    for profile in config.profiles:
        yield from (*profile.match_labels, *(each.key for each in profile.match_expressions))


def _runs(resident: Resident, listed: PodState | None) -> bool:
    running = {each.name for each in listed.containers} if listed else ()
    return all(each.finishes or each.name in running for each in resident.manifest.spec.containers)


def _asked(resident: Resident, state: NodeState) -> set[str]:
    """Return the node's resources of which it asks for devices."""
    return state.device_stock.keys() & {name for e in resident.manifest.spec.containers for name in e.devices}


def _lacks_devices(resident: Resident, state: NodeState) -> bool:
    """Return whether it asks for devices, and the state's count of the free ones is from before it came."""
    asked = _asked(resident, state)
    return bool(asked) and asked.isdisjoint(state.device_holders.get(resident.manifest.uid, ()))


def _turn(listed: PodState | None) -> int:
    """Those that had a place come first, and those that the node has refused last."""
    return 1 if not listed else 2 if listed.refused and not listed.stopped else 0
