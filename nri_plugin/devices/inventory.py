"""Keeps the engine's inventory of devices fresh, in the background.

PodResources has no watch. But kubelet rewrites its checkpoint when a plugin's devices change and when it
hands some out, so it is asked when that file changes, and when a pod with devices comes or goes. It frees a
pod's devices a little after we see the pod end, so it is asked again until the two agree.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nri_plugin.devices.census import Census, stock_of
from nri_plugin.devices.dra_claims import ResourceClaims
from nri_plugin.devices.dra_slices import Slice, Slices, locate
from nri_plugin.devices.evidence import is_unlocated
from nri_plugin.kubelet.files import under
from nri_plugin.kubelet.podresources import (
    CHECKPOINT,
    ClaimedDevice,
    PodName,
    list_allocatable,
    list_pods,
    read_checkpoint,
    socket_of,
)
from nri_plugin.kubelet.settings import find_root_dir
from nri_plugin.model.devices import NO_INVENTORY, DeviceInventory
from nri_plugin.model.pod import Pod
from nri_plugin.model.pod_spec import PodManifest, as_pod
from nri_plugin.support.tasks import LAST_RETRY, backoff, next_tick

POLL_SECONDS = 0.5
SILENT_SECONDS = 120.0  # with no answer from kubelet, after which its last one is too old to schedule by
_CALL_SECONDS = 8.0

log = logging.getLogger(__name__)


class _Signs(NamedTuple):
    """What shows, without asking kubelet, that the inventory may have changed."""

    socket: int  # these three are times of change, or 0 for a file that is not there
    checkpoint: int
    plugins: int  # the folder of their sockets
    slices: tuple[Slice, ...]
    asking: frozenset[str]  # the UIDs of pods whose specs ask for devices
    running: frozenset[str]  # and of the sandboxes that may have some


class InventoryWatch:
    """Tells `on_change` of each new inventory. On a node with no devices it only looks at three files."""

    def __init__(
        self,
        host_root: Path,
        slices: Slices,
        claims: ResourceClaims,
        manifests: Callable[[], Iterable[PodManifest]],
        sandboxes: Callable[[], Iterable[Pod]],
        on_change: Callable[[DeviceInventory], None],
    ) -> None:
        self._host_root, self._socket = host_root, socket_of(host_root, find_root_dir(host_root))
        self._checkpoint = under(host_root, CHECKPOINT)
        self._slices, self._claims = slices, claims
        self._manifests, self._sandboxes, self._on_change = manifests, sandboxes, on_change
        self._inventory = NO_INVENTORY
        self._claimants: dict[str, Pod] = {}  # by UID, the pods whose claims were fetched
        self._failing_since: float | None = None

    async def run(self) -> None:
        """Follow the devices until cancelled. While kubelet is silent, its last answer stands for a time."""
        seen, due, tries = None, math.inf, 0
        while True:
            if (signs := self._signs()) != seen or time.monotonic() >= due:
                seen, tries = signs, tries + 1 if signs == seen else 1
                if signs.socket or self._inventory.stock:
                    await self._refresh()
                due = time.monotonic() + self._pause(signs, tries)
            await next_tick(POLL_SECONDS)

    def _signs(self) -> _Signs:
        asking = running = frozenset[str]()
        if self._inventory.stock:
            asks = {each.uid: each.asks_for_devices for each in self._manifests()}
            asking = frozenset(filter(asks.get, asks))
            running = frozenset(pod.uid for pod in self._sandboxes() if asks.get(pod.uid, True))
        files = map(_changed_at, (self._socket, self._checkpoint, self._checkpoint.parent))
        return _Signs(next(files), next(files), next(files), self._slices.current, asking, running)

    def _pause(self, signs: _Signs, tries: int) -> float:
        """Return the seconds after which kubelet is asked again, if no sign changes."""
        if not (signs.socket or self._inventory.stock):
            return math.inf
        holders = self._inventory.holders.keys()
        if self._failing_since or not signs.asking <= holders <= signs.asking | signs.running:
            return backoff(tries)
        # A plugin that dies leaves no sign, and nor does a new one where their folder cannot be seen.
        return LAST_RETRY if self._inventory.stock or not signs.plugins else math.inf

    async def _refresh(self) -> None:
        pods = {each.uid: (each.namespace, each.name) for each in self._manifests()}
        pods |= {pod.uid: (pod.namespace, pod.name) for pod in self._sandboxes()}
        try:
            inventory = await asyncio.to_thread(
                self._count, self._slices.current, pods, await self._claimed()
            )
        except OSError as error:
            if not self._failing_since:
                log.info("kubelet did not say which devices are free, at %s: %s", self._socket, error)
                self._failing_since = time.monotonic()
            if time.monotonic() - self._failing_since < SILENT_SECONDS:
                return
            inventory = NO_INVENTORY
        else:
            self._failing_since = None
        if inventory != self._inventory:
            self._inventory = inventory
            self._on_change(inventory)

    def _count(
        self,
        slices: tuple[Slice, ...],
        pods: dict[str, PodName],
        claimed: dict[str, list[ClaimedDevice]],
    ) -> DeviceInventory:
        """Blocks. Raises OSError."""
        offered = list_allocatable(self._socket, _CALL_SECONDS)
        if not (stock := stock_of(offered, locate(self._host_root, slices))):
            return NO_INVENTORY
        listing = list_pods(self._socket, _CALL_SECONDS)
        inventory = Census(stock, listing, read_checkpoint(self._checkpoint), pods, claimed).inventory()
        unlocated = {device.resource for device in offered if is_unlocated(device)} & inventory.stock.keys()
        return replace(inventory, unlocated=tuple(sorted(unlocated)))

    async def _claimed(self) -> dict[str, list[ClaimedDevice]]:
        """Return the devices of pods' claims. kubelet lists only those that a driver has told it of."""
        manifests = {each.uid: each for each in self._manifests() if each.claims and self._slices.current}
        for uid in self._claimants.keys() - manifests.keys():
            self._claims.forget(self._claimants[uid])
        pods = self._claimants = {uid: as_pod(each, uid) for uid, each in manifests.items()}
        names = {uid: [name for name in each.claims.values() if name] for uid, each in manifests.items()}
        if calls := [call for uid in pods if (call := self._claims.fetch(pods[uid], names[uid]))]:
            await asyncio.wait(calls, timeout=POLL_SECONDS)
        answers = {uid: [self._claims.devices(pods[uid], name) for name in names[uid]] for uid in pods}
        return {
            uid: [device for answer in found if not isinstance(answer, str) for device in answer]
            for uid, found in answers.items()
        }


def _changed_at(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_ctime_ns
    return 0
