"""The cluster as the API server has it. Nothing else is kept, so a restart loses nothing."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from nri_plugin.formats.kinds import NAMESPACES, PODS, RUNTIME_CLASSES, Object, labels_of
from nri_plugin.formats.node_placement import PLACEMENTS, Placement, read_placement
from nri_plugin.kube.client import Api
from nri_plugin.kube.informer import Informer, by_uid
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.whatif.remote_node import Arrival, RemoteNode
from nri_plugin.whatif.verdict import PREFIX, Candidate

REVIEW_SECONDS = 1.0

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_UNKNOWN_NODE = RemoteNode()


class PodSighting(NamedTuple):
    """The little that is kept of each of the cluster's pods."""

    node: str = ""
    running: bool = False
    forced_out: bool = False  # deleted with no grace, so its containers may outlive it
    manifest: PodManifest | None = None  # only while its node may not know of it
    turned_away: tuple[str, str] | None = None  # its namespace and name, while our filter keeps it Pending


class Fleet:
    """Every node, kept current by watches."""

    def __init__(self) -> None:
        self.nodes: dict[str, RemoteNode] = {}
        self.ready = asyncio.Event()  # set once the whole cluster has been listed
        self.prepared = False  # whether each node has had its model built since
        self.on_room: Callable[[str], None] = lambda node_name: None
        """Called with each node that may now take a pod that it did not."""
        self.on_settled: Callable[[str], None] = lambda uid: None
        """Called with each pod that no longer needs a node."""
        self._unprepared: set[str] = set()
        self._placements = Informer(PLACEMENTS, read_placement, on_change=self._published)
        self._pods = Informer(
            PODS, self._sighting, key=by_uid, fields=_UNFINISHED, on_change=self._pod_changed
        )
        self._handlers = Informer(RUNTIME_CLASSES, lambda found: str(found["handler"]))
        self._namespaces = Informer(NAMESPACES, labels_of)

    @property
    def trouble(self) -> str:
        """Why its copy of the cluster is incomplete or ageing, if so."""
        failure = self._placements.failure or self._pods.failure
        if failure:
            return f"cannot watch {'NodePlacements' if self._placements.failure else 'pods'}: {failure}"
        return "" if self.ready.is_set() else "it is still listing the cluster"

    def node(self, name: str) -> RemoteNode:
        return self.nodes.get(name, _UNKNOWN_NODE)

    def candidate(self, manifest: PodManifest) -> Candidate:
        return Candidate(manifest, self._handler(manifest))

    def count(self, node_name: str, arrival: Arrival) -> None:
        self._entry(node_name).count(arrival)

    def turned_away(self) -> list[tuple[str, str]]:
        """Return the namespace and name of each pod that our filter has left Pending."""
        return [each.turned_away for each in self._pods.items.values() if each.turned_away]

    async def run(self, api: Api) -> None:
        """Watch the cluster until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for cache in (self._namespaces, self._handlers, self._placements):
                tasks.create_task(cache.run(api))
            # Which running pods matter depends on what their nodes have reported.
            await self._placements.listed.wait()
            tasks.create_task(self._pods.run(api))
            await self._pods.listed.wait()
            self.ready.set()
            while True:
                await self._prepare()
                self.prepared = True
                await asyncio.sleep(REVIEW_SECONDS)
                self._review()

    async def _prepare(self) -> None:
        """Build models between requests, so that a filter seldom has to."""
        names, self._unprepared = self._unprepared, set()
        for name in names:
            self.node(name).prepare()
            await asyncio.sleep(0)

    def _review(self) -> None:
        now = time.time()
        for name, node in list(self.nodes.items()):
            if node.review(now):
                self.on_room(name)
            if not (node.published or node.arrivals):
                del self.nodes[name]

    def _entry(self, name: str) -> RemoteNode:
        if name not in self.nodes:
            self.nodes[name] = RemoteNode(namespace_labels=self._namespaces.items.get)
        return self.nodes[name]

    def _handler(self, manifest: PodManifest) -> str:
        return self._handlers.items.get(manifest.spec.runtime_class, manifest.spec.runtime_class)

    def _published(self, name: str, old: Placement | None, new: Placement | None) -> None:
        self._entry(name).update(new)
        self._unprepared.add(name)
        self.on_room(name)

    def _sighting(self, pod: Object) -> PodSighting:
        metadata, status = pod["metadata"], pod.get("status") or {}
        if not (node_name := pod["spec"].get("nodeName")):
            by_us = any(PREFIX in each.get("message", "") for each in status.get("conditions") or ())
            return PodSighting(turned_away=(metadata["namespace"], metadata["name"]) if by_us else None)
        node, uid, running = self.node(node_name), metadata["uid"], status.get("phase") == "Running"
        known = uid in node.arrivals or (running and (node.lists(uid) or not node.published))
        manifest = None if known or "deletionTimestamp" in metadata else read_pod(pod)
        return PodSighting(node_name, running, metadata.get("deletionGracePeriodSeconds") == 0, manifest)

    def _pod_changed(self, uid: str, old: PodSighting | None, new: PodSighting | None) -> None:
        if not new or new.node:
            self.on_settled(uid)
        if new and new.node:
            if new.manifest and not new.manifest.mirror:
                self.count(new.node, Arrival(new.manifest, self._handler(new.manifest)))
            if arrival := self.node(new.node).arrivals.get(uid):
                arrival.unconfirmed_since = None
                arrival.running_since = arrival.running_since or (time.time() if new.running else None)
        elif old and old.node:
            node = self.node(old.node)
            node.uncount(uid)
            if not old.forced_out:
                node.end(uid)
            self.on_room(old.node)
