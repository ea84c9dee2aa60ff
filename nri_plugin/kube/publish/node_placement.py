"""Keeps this node's NodePlacement up to date."""

from __future__ import annotations

import asyncio
import logging
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import msgspec

from nri_plugin.formats.kinds import NODES, Object
from nri_plugin.formats.node_placement import (
    ACTIVE,
    DISABLED,
    DISCONNECTED,
    DRY_RUN,
    HEARTBEAT_SECONDS,
    MAX_STATE_BYTES,
    PLACEMENTS,
    PlacementStatus,
)
from nri_plugin.formats.node_state import VERSION, NodeState, encode, pack
from nri_plugin.kube.access import ApiFailure, keep_trying
from nri_plugin.kube.informer import Informer, by_uid
from nri_plugin.kube.publish.runtime_status import RuntimeStatus
from nri_plugin.kube.publish.withdrawal import withdraw
from nri_plugin.model.outputs import Class, Fit, Notice
from nri_plugin.service.ports import Listener
from nri_plugin.topology.domains import Level

if TYPE_CHECKING:
    from nri_plugin.engine.view import NodeView
    from nri_plugin.kube.client import Api


log = logging.getLogger(__name__)

# The least time between two writes. Changes that come closer together make one.
PAUSE_SECONDS = 1.0
RETRY_SECONDS = 10.0


class Publisher(Listener):
    """Writes the NodePlacement while the config has publishState: on each change, and as a heartbeat.

    A plain shared pod causes one write, once it runs. That it has gone is said with the next write.
    """

    def __init__(self, node_name: str, view: NodeView) -> None:
        self._node_name, self._view = node_name, view
        self._runtime = RuntimeStatus()
        self._mode = self._state = ""  # as last written
        self._essence: NodeState | None = None  # of that state, without its plain pods
        self._announced: dict[str, dict[str, int]] = {}  # its plain pods' requests, by UID and container
        self._node_uid = ""
        self._heartbeat_at, self._recreated = 0.0, False

    def noticed(self, notice: Notice) -> None:
        self._runtime.noticed(notice)

    async def run(self, api: Api) -> None:
        """Write until cancelled. The object outlives the daemon, so a restart does not hold up scheduling."""
        while True:
            if self._view.config.publish_state:
                await self._publish(api)
                await withdraw(api, PLACEMENTS, self._node_name)
                self._mode, self._state, self._heartbeat_at = "", "", 0.0
            await asyncio.sleep(PAUSE_SECONDS)

    async def _publish(self, api: Api) -> None:
        # Without the watch, as under an older role, the heartbeat finds a Node that was made again.
        own = f"metadata.name={self._node_name}"
        node = Informer(NODES, by_uid, fields=own, stale=True, on_change=self._node_changed, on_state=_ignore)
        async with asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(node.run(api))
            while self._view.config.publish_state:
                await keep_trying("publish the NodePlacement (is its CRD there?)")(self._write_if_due, api)
                await asyncio.sleep(PAUSE_SECONDS)
            watch.cancel()

    def _node_changed(self, name: str, old: str | None, new: str | None) -> None:
        """A NodePlacement is deleted with its Node, so one that is registered anew needs it at once."""
        if name == self._node_name and (old or new != self._node_uid):
            self._heartbeat_at, self._recreated = 0.0, old is not None or self._recreated

    async def _write_if_due(self, api: Api) -> None:
        due = time.monotonic() >= self._heartbeat_at
        if due and self._ready:
            await self._look_up_node(api)
        if not (self._node_uid and self._ready):
            return
        exported = None if self._runtime.lost else self._view.export()
        mode = _mode(self._view) if exported else DISCONNECTED
        if due or mode != self._mode or (exported and self._has_changed(exported)):
            started = self._started_plain(exported) if exported else {}
            body = describe(self._node_name, self._node_uid, self._view, "", not exported)
            state = await asyncio.to_thread(pack, encode(exported)) if exported else self._state
            if len(state) <= MAX_STATE_BYTES:
                body["status"]["state"] = state
            elif due:
                log.warning("the node's state is too large to publish, at %d KiB", len(state) >> 10)
            await api.apply(PLACEMENTS, body)
            self._mode, self._state = mode, state
            if exported:
                self._essence = _essence(exported)
                self._announced = {
                    pod.uid: self._announced.get(pod.uid, {}) for pod in exported.pods
                } | started
        if due:
            # The garbage collector may still be at work on the old Node's object.
            self._heartbeat_at = time.monotonic() + (RETRY_SECONDS if self._recreated else HEARTBEAT_SECONDS)
            self._recreated = False

    async def _look_up_node(self, api: Api) -> None:
        try:
            self._node_uid = (await api.get(NODES, self._node_name))["metadata"]["uid"]
        except ApiFailure as failure:
            if failure.status != 404:
                raise
            if self._node_uid or not self._heartbeat_at:
                log.warning("no NodePlacement is published until there is a Node %s", self._node_name)
            self._node_uid, self._heartbeat_at = "", time.monotonic() + RETRY_SECONDS

    def _has_changed(self, state: NodeState) -> bool:
        for uid, requests in self._started_plain(state).items():
            before = self._announced.get(uid)
            if not before or any(before.get(name, now) != now for name, now in requests.items()):
                return True
        return _essence(state) != self._essence

    def _started_plain(self, state: NodeState) -> dict[str, dict[str, int]]:
        """Return the requests of the plain pods whose containers all run, as far as the node knows them."""
        started = {}
        for pod in state.pods:
            running, manifest = (
                {e.name: e.size.millicpu for e in pod.containers},
                self._view.manifest(pod.uid),
            )
            specs = manifest.spec.containers if manifest else ()
            if pod.plain and running and all(each.finishes or each.name in running for each in specs):
                started[pod.uid] = running
        return started

    @property
    def _ready(self) -> bool:
        """Whether there is anything true to write. Until its containers are adopted, a node looks empty."""
        adopted = self._runtime.connected and not self._view.catching_up
        return self._view.config.publish_state and (adopted or self._runtime.lost)


def _ignore(failure: ApiFailure | None) -> None:
    log.debug("the watch on this Node: %s", failure or "open")


def _essence(state: NodeState) -> NodeState:
    return msgspec.structs.replace(state, pods=[pod for pod in state.pods if not pod.plain], requested={})


def _mode(view: NodeView) -> str:
    return DISABLED if view.kubelet.static_cpu_policy else DRY_RUN if view.config.dry_run else ACTIVE


def describe(node_name: str, node_uid: str, view: NodeView, state: str, disconnected: bool = False) -> Object:
    """Return the NodePlacement for an encoded state. The API server deletes it with its Node."""
    decisions, rooms = view.decisions(), [] if disconnected else view.cpu_room()
    fit = Fit() if disconnected else view.fit()
    status = PlacementStatus(
        VERSION,
        datetime.now(UTC).replace(microsecond=0),
        DISCONNECTED if disconnected else _mode(view),
        min(sum(room.free for room in rooms if room.level == Level.SOCKET), view.spare_cpus),
        max((room.largest_aligned for room in rooms), default=0),
        exclusive=sum(each.class_.pinned for each in decisions),
        misaligned=sum(each.aligned is False for each in decisions),
        refused=sum(each.class_ is Class.REFUSED for each in decisions),
        state=pack(state),
        warned=sum(each.class_ is not Class.REFUSED and each.warned for each in decisions),
        free_l3_caches=fit.free_l3_caches,
        largest_l3_cpus=fit.largest_in_l3,
        largest_numa_cpus=fit.largest_in_numa,
    )
    if stock := view.inventory.stock:
        free = {} if disconnected else view.inventory.free
        status.free_devices = {name: {n: free.get(name, {}).get(n, 0) for n in stock[name]} for name in stock}
        status.topology_policy = view.kubelet.topology_policy or None
    fields = msgspec.to_builtins(status, str_keys=True)
    owner = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_uid}
    return {
        "metadata": {"name": node_name, "ownerReferences": [owner]},
        "status": {key: value for key, value in fields.items() if value is not None},
    }
