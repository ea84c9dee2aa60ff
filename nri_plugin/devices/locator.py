"""Finds the NUMA nodes of a container's devices, without holding up its start."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from nri_plugin.devices.dra_claims import ResourceClaims
from nri_plugin.devices.dra_slices import Slices
from nri_plugin.devices.evidence import WHOLE_POD, Evidence, summarise
from nri_plugin.kubelet.files import under
from nri_plugin.kubelet.podresources import (
    CHECKPOINT,
    Allocations,
    PluginDevice,
    PodName,
    list_allocations,
    read_checkpoint,
    socket_of,
)
from nri_plugin.kubelet.settings import find_root_dir
from nri_plugin.model.pod import NO_DEVICES, Container, DeviceReport, Pod
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.service.ports import DeviceLookup
from nri_plugin.topology.pci import node_of_address

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

CALL_SECONDS = 2.0

log = logging.getLogger(__name__)


class DeviceLocator(DeviceLookup):
    """Gathers what kubelet and the API server know of pods' devices, and answers from that.

    One call to kubelet is under way at a time. Pods that start meanwhile share the next. `manifest` gives a
    pod's spec by its UID. `on_found` hears the UID of a pod whose devices could not be found, once they can.
    """

    def __init__(
        self,
        host_root: Path,
        manifest: Callable[[str], PodManifest | None] = lambda uid: None,
        on_found: Callable[[str], None] = lambda uid: None,
    ) -> None:
        self._host_root, self._manifest, self._on_found = host_root, manifest, on_found
        self._socket = socket_of(host_root, find_root_dir(host_root))
        self._socket_name = str(self._socket)
        self._listing: dict[PodName, Allocations] = {}
        self._checkpoint: dict[str, dict[str, tuple[PluginDevice, ...]]] = {}
        self._slices = Slices(host_root, self._look_again)
        self._claims = ResourceClaims(lambda: self._slices.version, self._look_again)
        self._awaited: dict[PodName, asyncio.Task[None]] = {}
        self._next_call: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        self._failure: Exception | None = None
        self._followed: dict[str, Pod] = {}  # by UID: those that have had claims, or been in `_unfound`
        self._unfound: set[str] = set()

    async def run(self, api: Api, node_name: str) -> None:
        """Follows this node's DRA devices, until cancelled."""
        self._claims.api = api
        try:
            await self._slices.run(api, node_name)
        finally:
            self._claims.api = None

    def start(self, pod: Pod) -> None:
        self._listing.pop(_name(pod), None)  # that was an earlier pod of the same name
        # Nothing else would try a failed call again, and the next pod with devices needs it to have passed.
        if (self._failure or self._unfound or not self._asks_for_none(pod)) and (call := self._ask()):
            self._awaited[_name(pod)] = call
        self._forget_ended()
        self._fetch_claims(pod)

    async def wait(self, pod: Pod, timeout: float) -> None:
        if self._asks_for_none(pod):
            return
        deadline, name = time.monotonic() + timeout, _name(pod)
        if name not in self._listing and (call := self._awaited.get(name) or self._ask()):
            await self._wait_for(call, timeout)
        if self._may_have_devices(pod) and self._evidence(pod).claims():
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self._slices.heard.wait()
                    if call := self._fetch_claims(pod):
                        await asyncio.wait([call])

    async def refresh(self, timeout: float) -> None:
        await self._wait_for(self._ask(), timeout)

    def report(self, pod: Pod, container: Container) -> DeviceReport:
        """From what is at hand. A container with no name stands for the whole pod."""
        if not (from_kubelet := self._may_have_devices(pod)) and not container.devices:
            return NO_DEVICES
        devices = self._evidence(pod).devices(container.name) if from_kubelet else set()
        report = summarise(devices, self._host_root, container.devices)
        if report.unlocated:
            self._followed[pod.uid] = pod
            self._unfound.add(pod.uid)
        return report

    def _asks_for_none(self, pod: Pod) -> bool:
        """Whether its spec shows that kubelet has no device for it, so that nobody need ask."""
        manifest = self._manifest(pod.uid)
        return manifest is not None and not _asks_for_devices(manifest)

    def _may_have_devices(self, pod: Pod) -> bool:
        """A quick test, which most pods fail."""
        if manifest := self._manifest(pod.uid):
            return _asks_for_devices(manifest)
        if pod.uid in self._checkpoint:
            return True
        listed = self._listing.get((pod.namespace, pod.name))
        return listed is not None and any(each.devices or each.claims for each in listed.values())

    def _evidence(self, pod: Pod) -> Evidence:
        return Evidence(
            self._listing.get(_name(pod)),
            self._silence,
            self._checkpoint.get(pod.uid),
            self._manifest(pod.uid),
            partial(self._claims.devices, pod),
            self._slices.node_of,
            partial(node_of_address, self._host_root),
        )

    def _silence(self) -> str:
        if not self._has_socket():
            return f"kubelet's PodResources socket is not at {self._socket}"
        if self._failure:
            return f"kubelet's PodResources API does not answer: {self._failure}"
        return "kubelet has not listed the pod yet"

    def _fetch_claims(self, pod: Pod) -> asyncio.Task[None] | None:
        if not (claims := self._evidence(pod).claims()):
            return None
        self._followed[pod.uid] = pod
        return self._claims.fetch(pod, claims)

    def _look_again(self) -> None:
        """A source has answered, perhaps too late for a container that has been placed."""
        for pod in [self._followed[uid] for uid in self._unfound]:
            if all(isinstance(device.node, int) for device in self._evidence(pod).devices(WHOLE_POD)):
                self._unfound.discard(pod.uid)
                self._on_found(pod.uid)
            else:
                self._fetch_claims(pod)

    def _forget_ended(self) -> None:
        for uid, pod in list(self._followed.items()):
            if not (_name(pod) in self._listing or self._manifest(uid)):
                del self._followed[uid]
                self._unfound.discard(uid)
                self._claims.forget(pod)

    async def _wait_for(self, call: asyncio.Task[None] | None, timeout: float) -> None:
        # A kubelet that hangs would otherwise cost every container the whole wait.
        if call and not isinstance(self._failure, TimeoutError):
            await asyncio.wait([call], timeout=timeout)

    def _has_socket(self) -> bool:
        return os.access(self._socket_name, os.F_OK)  # Path.exists can raise

    def _ask(self) -> asyncio.Task[None] | None:
        """A call that has yet to be sent, and so will know every pod that has started by now."""
        if self._next_call is None and self._has_socket():
            self._next_call = asyncio.create_task(self._call())
        return self._next_call

    async def _call(self) -> None:
        async with self._turn:
            this_call, self._next_call = self._next_call, None
            self._checkpoint = await asyncio.to_thread(read_checkpoint, under(self._host_root, CHECKPOINT))
            listing = self._listing
            try:
                listing = await self._list()
                self._failure = None
            except Exception as error:
                if self._failure is None:
                    log.warning("kubelet did not say where devices are, at %s: %s", self._socket, error)
                self._failure = error
            self._awaited = {name: call for name, call in self._awaited.items() if call is not this_call}
            self._listing = {name: found for name, found in listing.items() if name not in self._awaited}
            self._look_again()

    @retry(
        retry=retry_if_exception_type(BlockingIOError),
        wait=wait_exponential(0.01),
        stop=stop_after_attempt(5),
        reraise=True,
    )
    async def _list(self) -> dict[PodName, Allocations]:
        return await asyncio.to_thread(list_allocations, self._socket, CALL_SECONDS)


def _asks_for_devices(manifest: PodManifest) -> bool:
    return bool(manifest.claims) or any(each.devices for each in manifest.spec.containers)


def _name(pod: Pod) -> PodName:
    return pod.namespace, pod.name
