"""Keeps room for pods that have been given a node and are not bound to it yet.

kube-scheduler makes a pod's volumes and allocates its devices before it asks us to bind, and neither can be
undone. It does not say which node it chose, so until that shows, the room is kept on every node that
passed. A pod for which others were preempted has its room kept too, against pods of no higher priority.
"""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from nri_plugin.extender.cluster import Fleet, PodSighting
from nri_plugin.whatif.node_model import Hold, Resident

# A choice of node shows within milliseconds, unless kube-scheduler's calls to the API server are queued.
UNDECIDED_SECONDS = 30.0
COMMITTED_SECONDS = 660.0  # kube-scheduler gives a volume ten minutes
NOMINATED_SECONDS = 30.0  # for victims to begin to leave, and again for the pod to come once they have gone


class Kind(Enum):
    """Why room is kept."""

    UNDECIDED = auto()  # on each node that it may have been given
    COMMITTED = auto()  # its volumes or devices are being made there
    NOMINATED = auto()  # its victims are leaving


@dataclass(slots=True)
class Promise:
    """The room that is kept for one pod."""

    kind: Kind
    hold: Hold
    nodes: Collection[str]
    until: float
    volumes: tuple[str, ...] = ()
    cleared: bool = False  # its victims have gone
    decided: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def node(self) -> str:
        return next(iter(self.nodes))


class Holds:
    """The promises that stand. They are found again in the API after a restart."""

    def __init__(self, fleet: Fleet) -> None:
        self.by_node: dict[str, dict[str, Promise]] = {}  # and by UID
        self.by_uid: dict[str, Promise] = {}
        self._fleet = fleet
        self._latest: Promise | None = None  # the last undecided one, until a filter has waited for it
        fleet.listeners.settled.append(self.release)
        fleet.listeners.promised.append(self._seen)
        fleet.listeners.volume.append(self._volume_placed)

    def against(self, pod: Resident, node_name: str) -> list[Promise]:
        """Return the promises on a node that this pod must respect, the oldest first."""
        return [
            each
            for uid, each in self.by_node.get(node_name, {}).items()
            if uid != pod.manifest.uid
            and (each.kind is not Kind.NOMINATED or each.hold.pod.priority >= pod.priority)
        ]

    def nomination(self, uid: str) -> Promise | None:
        promise = self.by_uid.get(uid)
        return promise if promise and promise.kind is Kind.NOMINATED else None

    def nominated_nodes(self) -> set[str]:
        return {each.node for each in self.by_uid.values() if each.kind is Kind.NOMINATED}

    @property
    def any_undecided(self) -> bool:
        return any(each.kind is Kind.UNDECIDED for each in self.by_uid.values())

    def is_committed(self, uid: str) -> bool:
        return uid in self.by_uid and self.by_uid[uid].kind is not Kind.NOMINATED

    def is_unbound(self, volume: str) -> bool:
        claim = self._fleet.volumes.items.get(volume)
        return not (claim and claim.bound)

    def offer(self, pod: Resident, nodes: Collection[str], volumes: tuple[str, ...]) -> None:
        """Keep room for a pod whose volumes or devices are about to be made on one of these nodes."""
        if len(nodes) == 1:
            self._commit(pod, next(iter(nodes)))
        else:
            until = time.monotonic() + UNDECIDED_SECONDS
            self._latest = self.keep(Promise(Kind.UNDECIDED, Hold(pod), frozenset(nodes), until, volumes))

    def nominate(self, pod: Resident, node_name: str, victims: frozenset[str]) -> None:
        until = time.monotonic() + NOMINATED_SECONDS
        self.keep(Promise(Kind.NOMINATED, Hold(pod, victims), (node_name,), until))

    def take_latest_offer(self) -> asyncio.Event | None:
        """Return, once, what is set when the last offer is decided and frees the other nodes."""
        promise, self._latest = self._latest, None
        return promise.decided if promise and not promise.decided.is_set() else None

    def release(self, uid: str) -> Promise | None:
        if promise := self.by_uid.pop(uid, None):
            promise.decided.set()
            for name in promise.nodes:
                del self.by_node[name][uid]
                if not self.by_node[name]:
                    del self.by_node[name]
                self._fleet.room_on(name)
        return promise

    def review(self, now: float) -> list[Resident]:
        """Apply the timeouts. Return the nominated pods that should be tried again."""
        due = []
        for uid, promise in list(self.by_uid.items()):
            nominated = promise.kind is Kind.NOMINATED
            if nominated and not promise.cleared and self._follow_victims(promise, now):
                due.append(promise.hold.pod)
            elif now > promise.until:
                self.release(uid)
                due += [promise.hold.pod] * nominated
        return due

    def _follow_victims(self, promise: Promise, now: float) -> bool:
        """Extend a nomination while its victims are leaving. Return whether they have just gone."""
        node = self._fleet.node(promise.node)
        if not (model := node.model):
            return False
        left = model.present(promise.hold.victims)
        if all(uid not in node.residents or node.residents[uid].manifest.deleting for uid in left):
            promise.until = now + NOMINATED_SECONDS
        promise.cleared = not left
        return promise.cleared

    def keep(self, promise: Promise) -> Promise:
        self.release(uid := promise.hold.pod.manifest.uid)
        if self._fleet.is_settled(uid):
            promise.decided.set()
            return promise
        self.by_uid[uid] = promise
        for name in promise.nodes:
            self.by_node.setdefault(name, {})[uid] = promise
        return promise

    def _commit(self, pod: Resident, node_name: str) -> None:
        self.keep(Promise(Kind.COMMITTED, Hold(pod), (node_name,), time.monotonic() + COMMITTED_SECONDS))

    def _volume_placed(self, volume: str) -> None:
        node_name = self._fleet.volumes.items[volume].node
        for promise in list(self.by_uid.values()):
            if volume in promise.volumes and node_name in promise.nodes:
                self._commit(promise.hold.pod, node_name)
                return
        if self._fleet.ready.is_set():  # the pod was filtered by another replica, or before a restart
            for seen in self._fleet.pending_with_volumes.values():
                if volume in seen.volumes:
                    self._seen(seen)

    def _seen(self, seen: PodSighting) -> None:
        """Take up what the API server says of a pod that is not bound."""
        assert seen.pod
        promise, claims = self.by_uid.get(seen.pod.manifest.uid), self._fleet.volumes.items
        selected = [claims[key].node for key in seen.volumes if key in claims and not claims[key].bound]
        if node_name := next(filter(None, selected), ""):
            self._commit(seen.pod, node_name)
        elif promise and promise.kind is Kind.UNDECIDED and seen.nominated in promise.nodes:
            self._commit(seen.pod, seen.nominated)  # from 1.35, kube-scheduler says so before it makes them
        elif seen.nominated and not promise:
            node, priority = self._fleet.node(seen.nominated), seen.pod.priority
            leaving = (
                uid for uid, e in node.residents.items() if e.manifest.deleting and e.priority < priority
            )
            self.nominate(seen.pod, seen.nominated, node.forced_out.union(leaving))
