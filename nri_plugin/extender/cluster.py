"""The cluster as the API server has it, kept current by watches."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from sys import intern
from typing import NamedTuple

import msgspec

from nri_plugin.extender.pods import Selector, read_resident, read_traits
from nri_plugin.formats.kinds import (
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    UNFINISHED,
    Object,
    Resource,
    labels_of,
)
from nri_plugin.formats.node_placement import PLACEMENTS, Placement, read_placement
from nri_plugin.kube.client import Api
from nri_plugin.kube.informer import Informer, by_uid
from nri_plugin.model.config import Config
from nri_plugin.whatif.node_model import Outcome, Resident
from nri_plugin.whatif.remote_node import RemoteNode
from nri_plugin.whatif.restore import config_with_profiles
from nri_plugin.whatif.verdict import PREFIX, Candidate
from nri_plugin.whatif.victims import DisruptionBudget

REVIEW_SECONDS = 1.0
# A pod that we bound and that the API server has not shown us after this long has gone.
CONFIRM_SECONDS = 60.0

VOLUME_CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
BUDGETS = Resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")

_MAX_SETTLED = 10_000
_UNKNOWN_NODE = RemoteNode()


class PodSighting(NamedTuple):
    """The little that is kept of each of the cluster's pods."""

    node: str = ""
    pod: Resident | None = None  # if it is bound, or kube-scheduler may have promised it a node
    running: bool = False
    forced_out: bool = False  # deleted with no grace, so its containers may outlive it
    nominated: str = ""  # this and the rest only while it is not bound
    volumes: tuple[str, ...] = ()
    turned_away: tuple[str, str] | None = None  # its namespace and name, if our filter keeps it Pending


class VolumeClaim(NamedTuple):
    """A PersistentVolumeClaim."""

    bound: bool
    node: str  # the one that kube-scheduler selected for its volume


class Listeners:
    """Those who are told of the cluster's changes."""

    def __init__(self) -> None:
        self.room: list[Callable[[str], None]] = []  # a node may now take a pod that it did not
        self.settled: list[Callable[[str], object]] = []  # a pod, by UID, no longer needs a node
        self.promised: list[Callable[[PodSighting], None]] = []  # a Pending pod has a nomination or volumes
        self.namespace: list[Callable[[str], None]] = []  # its labels have changed
        self.volume: list[Callable[[str], None]] = []  # a claim, as NAMESPACE/NAME, has been given a node


class Fleet:
    """Every node and its pods."""

    def __init__(self) -> None:
        self.nodes: dict[str, RemoteNode] = {}
        self.ready = asyncio.Event()  # set once the whole cluster has been listed
        self.listeners = Listeners()
        self.unprepared: dict[str, None] = {}  # the nodes that have changed, the longest ago first
        self.pending_with_volumes: dict[str, PodSighting] = {}  # by UID
        self.lowest_priority = 1 << 31  # of all the pods that have been bound
        self.placements = Informer(PLACEMENTS, read_placement, on_change=self._published)
        self.pods = Informer(PODS, self._sighting, key=by_uid, fields=UNFINISHED, on_change=self._pod_changed)
        self.allocatable = Informer(NODES, _read_allocatable)
        self.volumes = Informer(VOLUME_CLAIMS, _read_volume_claim, on_change=self._volume_changed)
        self.budgets = Informer(BUDGETS, _read_budget)
        self.handlers = Informer(RUNTIME_CLASSES, lambda found: str(found["handler"]))
        self._namespaces = Informer(NAMESPACES, labels_of, on_change=self._namespace_changed)
        self._labels_of = self._namespaces.items.get
        self._configs: dict[str, Config] = {}  # by node
        self._config_users = Counter[int]()  # by the config's identity
        self._distinct: dict[int, Config] = {}
        self._settled: OrderedDict[str, None] = OrderedDict()  # by UID
        self.departed: OrderedDict[str, None] = OrderedDict()  # bound pods that have lately gone, by UID
        self._unconfirmed: dict[str, tuple[str, float]] = {}  # by UID: where and when we bound the pod

    @property
    def trouble(self) -> str:
        """Why its copy of the cluster is incomplete or ageing, if so."""
        failure = self.placements.failure or self.pods.failure
        if failure:
            return f"cannot watch {'NodePlacements' if self.placements.failure else 'pods'}: {failure}"
        return "" if self.ready.is_set() else "it is still listing the cluster"

    @property
    def awaits_budgets(self) -> bool:
        """Whether disruption budgets have yet to be listed, unless the API server refuses that for good."""
        failure = self.budgets.failure
        return not self.budgets.listed.is_set() and (failure is None or failure.passing)

    def node(self, name: str) -> RemoteNode:
        return self.nodes.get(name, _UNKNOWN_NODE)

    def candidate(self, pod: Resident) -> Candidate:
        configs, labels = self._distinct.values(), self._labels_of(pod.manifest.namespace)
        return Candidate(pod.manifest, pod.runtime_handler, configs, labels, self.placements.listed.is_set())

    def is_settled(self, uid: str) -> bool:
        """Return whether a pod has lately been bound or deleted. kube-scheduler may hear of that after us."""
        return uid in self._settled or uid in self._unconfirmed

    def assume(self, node_name: str, pod: Resident, outcome: Outcome | None) -> None:
        """Count a pod that we are about to bind, before the watch shows it."""
        if not (seen := self.pods.items.get(pod.manifest.uid)) or not seen.node:
            self.take_back(pod.manifest.uid)
            self._unconfirmed[pod.manifest.uid] = node_name, time.monotonic()
            self._entry(node_name).add(pod, outcome)
            self.unprepared[node_name] = None

    def take_back(self, uid: str) -> bool:
        """Stop counting a pod if it is only assumed. If it was bound after all, the watch will say so."""
        if assumed := self._unconfirmed.pop(uid, None):
            self._entry(assumed[0]).remove(uid)
            self.room_on(assumed[0])
        return assumed is not None

    def take_unprepared(self, most: int) -> list[str]:
        names = list(islice(self.unprepared, most))
        for name in names:
            del self.unprepared[name]
        return names

    def room_on(self, node_name: str) -> None:
        self.unprepared[node_name] = None
        for listener in self.listeners.room:
            listener(node_name)

    async def run(self, api: Api) -> None:
        """Watch the cluster until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            optional = self._namespaces, self.handlers, self.allocatable, self.volumes, self.budgets
            for cache in (*optional, self.placements):
                tasks.create_task(cache.run(api))
            while not all(each.listed.is_set() or each.failure for each in optional):
                await asyncio.sleep(0.01)
            await self.placements.listed.wait()
            tasks.create_task(self.pods.run(api))
            await self.pods.listed.wait()
            self.ready.set()
            while True:
                await asyncio.sleep(REVIEW_SECONDS)
                self._review()

    def _review(self) -> None:
        for uid, (_, when) in list(self._unconfirmed.items()):
            if time.monotonic() - when > CONFIRM_SECONDS:
                self.take_back(uid)
        now = time.time()
        for name, node in list(self.nodes.items()):
            if node.review(now):
                self.room_on(name)
            if not (node.placement or node.residents):
                del self.nodes[name]

    def _entry(self, name: str) -> RemoteNode:
        if name not in self.nodes:
            self.nodes[name] = RemoteNode(None, self._labels_of, complete=True)
        return self.nodes[name]

    def _published(self, name: str, old: Placement | None, new: Placement | None) -> None:
        self._entry(name).update(new)
        if not (old and new and old.text == new.text):
            self._count_config(name, config_with_profiles(new) if new else None)
        self.room_on(name)

    def _count_config(self, name: str, config: Config | None) -> None:
        if config:
            self._config_users[id(config)] += 1
            self._distinct[id(config)] = config
        if before := self._configs.pop(name, None):
            self._config_users[id(before)] -= 1
            if not self._config_users[id(before)]:
                del self._config_users[id(before)], self._distinct[id(before)]
        if config:
            self._configs[name] = config

    def _namespace_changed(self, name: str, old: object, new: object) -> None:
        """Its labels can change what its pods ask for, so the Pending ones are worth another look."""
        if new is not None and self._distinct:
            for listener in self.listeners.namespace:
                listener(name)

    def _volume_changed(self, key: str, old: VolumeClaim | None, new: VolumeClaim | None) -> None:
        if new and new.node and not (old and old.node == new.node):
            for listener in self.listeners.volume:
                listener(key)

    def _sighting(self, pod: Object) -> PodSighting:
        metadata, status = pod["metadata"], pod.get("status") or {}
        if node_name := pod["spec"].get("nodeName"):
            resident = read_resident(pod, self.handlers.items)
            forced = metadata.get("deletionGracePeriodSeconds") == 0
            return PodSighting(intern(node_name), resident, status.get("phase") == "Running", forced)
        by_us = any(PREFIX in each.get("message", "") for each in status.get("conditions") or ())
        nominated, volumes = status.get("nominatedNodeName") or "", read_traits(pod).volumes
        return PodSighting(
            pod=read_resident(pod, self.handlers.items) if nominated or volumes else None,
            nominated=nominated,
            volumes=volumes,
            turned_away=(metadata["namespace"], metadata["name"]) if by_us else None,
        )

    def _pod_changed(self, uid: str, old: PodSighting | None, new: PodSighting | None) -> None:
        self.pending_with_volumes.pop(uid, None)
        if new and new.volumes:
            self.pending_with_volumes[uid] = new
        if new and new.node and new.pod:
            self.lowest_priority = min(self.lowest_priority, new.pod.priority)
            if self._unconfirmed.get(uid, (new.node,))[0] != new.node:
                self.take_back(uid)
            (node := self._entry(new.node)).add(new.pod)
            if not (self._unconfirmed.pop(uid, None) or (old and old.node)):
                node.lose_turn(uid)
            if new.running and not (old and old.running):
                node.running(uid)
            self.unprepared[new.node] = None
            if old and old.node and old.pod and old.pod.manifest.spec != new.pod.manifest.spec:
                self.room_on(new.node)
        elif old and old.node:
            self._entry(old.node).remove(uid, exited=not old.forced_out)
            self.departed[uid] = None
            if len(self.departed) > _MAX_SETTLED:
                self.departed.popitem(last=False)
            self.room_on(old.node)
        elif not new:
            self.take_back(uid)
        elif new.pod and not (old and old.pod and old.nominated == new.nominated):
            for promised in self.listeners.promised:
                promised(new)
        if new and not new.node:
            self._settled.pop(uid, None)
        elif not (old and old.node):
            self._settled[uid] = None
            if len(self._settled) > _MAX_SETTLED:
                self._settled.popitem(last=False)
            for settled in self.listeners.settled:
                settled(uid)


def _read_allocatable(node: Object) -> Object:
    return _shared_amounts(tuple(((node.get("status") or {}).get("allocatable") or {}).items()))


@lru_cache(maxsize=256)
def _shared_amounts(amounts: tuple[tuple[str, str], ...]) -> Object:
    return dict(amounts)


def _read_volume_claim(claim: Object) -> VolumeClaim:
    node = (claim["metadata"].get("annotations") or {}).get("volume.kubernetes.io/selected-node", "")
    return VolumeClaim((claim.get("status") or {}).get("phase") == "Bound", intern(node))


def _read_budget(budget: Object) -> DisruptionBudget | None:
    status = budget.get("status") or {}
    with suppress(msgspec.ValidationError):  # one with no selector covers no pod
        selector = msgspec.convert((budget.get("spec") or {}).get("selector"), Selector)
        return DisruptionBudget(
            budget["metadata"]["namespace"],
            selector.match_labels,
            selector.match_expressions,
            int(status.get("disruptionsAllowed") or 0),
            frozenset(status.get("disruptedPods") or ()),
        )
    return None
