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
from nri_plugin.formats.node_state import VERSION, encode
from nri_plugin.kube.access import keep_trying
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


class Publisher(Listener):
    """Writes the NodePlacement while the config has publishState: on each change, and as a heartbeat."""

    def __init__(self, node_name: str, view: NodeView) -> None:
        self._node_name, self._view = node_name, view
        self._runtime = RuntimeStatus()
        self._mode = self._state = ""  # as last written
        self._node_uid = ""
        self._heartbeat_at = 0.0

    def noticed(self, notice: Notice) -> None:
        self._runtime.noticed(notice)

    async def run(self, api: Api) -> None:
        """Write until cancelled. The object outlives the daemon, so a restart does not hold up scheduling."""
        while True:
            if self._view.config.publish_state:
                what = "publish the NodePlacement (are its CRD and this Node there?)"
                await keep_trying(what)(self._write_if_due, api)
            elif self._mode:
                await withdraw(api, PLACEMENTS, self._node_name)
                self._mode, self._state, self._heartbeat_at = "", "", 0.0
            await asyncio.sleep(PAUSE_SECONDS)

    async def _write_if_due(self, api: Api) -> None:
        due = time.monotonic() >= self._heartbeat_at
        if due and self._ready:
            # A Node that is registered anew has another UID.
            self._node_uid = (await api.get(NODES, self._node_name))["metadata"]["uid"]
        if not (self._node_uid and self._ready):
            return
        if self._runtime.lost:
            mode, state = DISCONNECTED, self._state
        else:
            mode, state = _mode(self._view), encode(self._view.export())
        if due or (mode, state) != (self._mode, self._state):
            if due and len(state.encode()) > MAX_STATE_BYTES:
                log.warning("the node's state is too large to publish, at %d KiB", len(state) >> 10)
            body = describe(self._node_name, self._node_uid, self._view, state, mode == DISCONNECTED)
            await api.apply(PLACEMENTS, body)
            self._mode, self._state = mode, state
        if due:
            self._heartbeat_at = time.monotonic() + HEARTBEAT_SECONDS

    @property
    def _ready(self) -> bool:
        """Whether there is anything true to write. Until its containers are adopted, a node looks empty."""
        adopted = self._runtime.connected and not self._view.catching_up
        return self._view.config.publish_state and (adopted or self._runtime.lost)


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
        exclusive=sum(each.class_ is Class.EXCLUSIVE for each in decisions),
        misaligned=sum(each.aligned is False for each in decisions),
        refused=sum(each.class_ is Class.REFUSED for each in decisions),
        state=state if len(state.encode()) <= MAX_STATE_BYTES else "",
        warned=sum(each.class_ is not Class.REFUSED and each.warned for each in decisions),
        free_l3_caches=fit.free_l3_caches,
        largest_l3_cpus=fit.largest_in_l3,
        largest_numa_cpus=fit.largest_in_numa,
    )
    owner = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_uid}
    return {
        "metadata": {"name": node_name, "ownerReferences": [owner]},
        "status": msgspec.to_builtins(status),
    }
