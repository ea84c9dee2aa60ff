"""Finds the NUMA nodes of a container's devices, without holding up its start.

kubelet is asked when a pod's sandbox starts, and has mostly answered before the first container is created.
If it has not, the report says so, we keep asking, and the engine judges the pod again once more is known.
"""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from nri_plugin.devices.dra_claims import ResourceClaims
from nri_plugin.devices.dra_slices import Slices
from nri_plugin.devices.evidence import WHOLE_POD, Device, Evidence, summarise
from nri_plugin.kubelet.files import under
from nri_plugin.kubelet.podresources import (
    CHECKPOINT,
    Allocations,
    Checkpoint,
    PodName,
    list_allocations,
    read_checkpoint,
    socket_of,
)
from nri_plugin.kubelet.settings import find_root_dir
from nri_plugin.model.pod import NO_DEVICES, UNLISTED_DEVICES, Container, DeviceReport, Pod
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.service.ports import DeviceLookup, Listener
from nri_plugin.support.tasks import backoff

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

CALL_SECONDS = 2.0
_SLOW_CALL_FACTOR = 4  # after a call has timed out, so that a kubelet that is merely slow gets through
_FAILED_RETRY_SECONDS = 3.0  # at most, between calls that fail while a pod waits for one

log = logging.getLogger(__name__)


class _Awaited(NamedTuple):
    """The first call to kubelet that can speak for a pod."""

    uid: str
    number: int
    call: asyncio.Task[None] | None  # None if kubelet had no socket


class DeviceLocator(DeviceLookup, Listener):
    """Gathers what kubelet and the API server know of pods' devices, and answers from that.

    One call to kubelet is under way at a time. Pods that start meanwhile share the next. `manifest` gives a
    pod's spec by its UID. `on_found` gets the UID of a pod whose report was incomplete, and has changed.
    """

    def __init__(
        self,
        host_root: Path,
        manifest: Callable[[str], PodManifest | None],
        on_found: Callable[[str], None],
    ) -> None:
        self._host_root, self._manifest, self._on_found = host_root, manifest, on_found
        self._socket = socket_of(host_root, find_root_dir(host_root))
        self._listing: dict[PodName, Allocations] = {}
        self._checkpoint: Checkpoint = {}
        self.slices = Slices(host_root, self._look_again)
        self.claims = ResourceClaims(lambda: self.slices.version, self._look_again)
        self._turn = asyncio.Lock()
        self._next_call: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        # Calls are numbered. Only one that is sent after a pod has started can speak for it.
        self._sent = self._answered = 0
        self._awaited: dict[PodName, _Awaited] = {}
        self._awaited_by_adopted = 1
        self._followed: dict[str, Pod] = {}  # by UID: those that have had claims, or an incomplete report
        self._incomplete: dict[str, set[Device] | None] = {}  # by UID: what was known at that report
        self._retry: asyncio.TimerHandle | None = None
        self._retries = 0

    async def run(self, api: Api, node_name: str) -> None:
        """Follow this node's DRA devices, until cancelled."""
        self.claims.api = api
        try:
            await self.slices.run(api, node_name)
        finally:
            self.claims.api = None

    def start(self, pod: Pod) -> None:
        self._listing.pop(_name(pod), None)  # that was an earlier pod of the same name
        if not self._asks_for_none(pod):
            self._awaited[_name(pod)] = _Awaited(pod.uid, self._sent + 1, self._ask())
        elif self._failure:
            self._ask()  # so that the next pod with devices is waited for again
        self._fetch_claims(pod)

    async def wait(self, pod: Pod, timeout: float) -> None:
        if self._asks_for_none(pod):
            return
        deadline = time.monotonic() + timeout
        if _name(pod) not in self._listing:
            call = awaited.call if (awaited := self._awaited.get(_name(pod))) else None
            await self._wait_for(call if call and not call.done() else self._ask(), timeout)
        if self._may_have_devices(pod) and self._evidence(pod).claims():
            with suppress(TimeoutError):
                async with asyncio.timeout(deadline - time.monotonic()):
                    await self.slices.listed.wait()
                    if call := self._fetch_claims(pod):
                        await asyncio.wait([call])

    async def refresh(self, timeout: float) -> None:
        self._awaited_by_adopted = self._sent + 1
        await self._wait_for(self._ask(), timeout)

    def pod_ended(self, pod: Pod) -> None:
        self._followed.pop(pod.uid, None)
        self._incomplete.pop(pod.uid, None)
        self.claims.forget(pod)
        if (awaited := self._awaited.get(_name(pod))) and awaited.uid == pod.uid:
            del self._awaited[_name(pod)]

    def report(self, pod: Pod, container: Container) -> DeviceReport:
        """Answer from what is known now. A container with no name stands for the whole pod."""
        devices = self._evidence(pod).devices(container.name) if self._may_have_devices(pod) else set()
        report = (
            summarise(devices, self._host_root, container.devices)
            if devices or container.devices
            else NO_DEVICES
        )
        if self._is_unanswered(pod):
            report = replace(report, unlocated=UNLISTED_DEVICES)
        if report.unlocated and pod.uid not in self._incomplete:
            self._followed[pod.uid], self._incomplete[pod.uid] = pod, self._known(pod)
            self._retries = 0
            self._retry_later()
        return report

    def _is_unanswered(self, pod: Pod) -> bool:
        """Return whether only kubelet can tell if the pod has devices, and it has yet to."""
        number = awaited.number if (awaited := self._awaited.get(_name(pod))) else self._awaited_by_adopted
        if self._answered >= number or _name(pod) in self._listing or pod.uid in self._checkpoint:
            return False
        # The socket's folder shows that there is a kubelet to wait for, even while it restarts.
        return os.access(self._socket.parent, os.F_OK) and not self._manifest(pod.uid)

    def _known(self, pod: Pod) -> set[Device] | None:
        return None if self._is_unanswered(pod) else self._evidence(pod).devices(WHOLE_POD)

    def _asks_for_none(self, pod: Pod) -> bool:
        """Return whether its spec shows that kubelet has no device for it, so that nobody need ask."""
        manifest = self._manifest(pod.uid)
        return manifest is not None and not manifest.asks_for_devices

    def _may_have_devices(self, pod: Pod) -> bool:
        """Return whether any source names a device of the pod's. For most pods none does."""
        if manifest := self._manifest(pod.uid):
            return manifest.asks_for_devices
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
            partial(self.claims.devices, pod),
            self.slices.node_of,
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
        return self.claims.fetch(pod, claims)

    def _look_again(self) -> None:
        """Have the engine judge again each pod of which more is known than when it was placed."""
        for uid, known in list(self._incomplete.items()):
            pod = self._followed[uid]
            self._fetch_claims(pod)
            if self._known(pod) != known:
                del self._incomplete[uid]  # it comes back if the engine's next report is incomplete too
                self._on_found(uid)

    def _retry_later(self) -> None:
        """Ask again for as long as a report is incomplete, as nothing else may prompt a call."""

        def ask_again() -> None:
            self._retries += 1
            if self._incomplete and not self._ask():
                self._look_again()
            self._retry_later()

        if self._retry:
            self._retry.cancel()
        if self._incomplete:
            pause = backoff(self._retries + 1)
            if self._failure or not self._has_socket():
                pause = min(pause, _FAILED_RETRY_SECONDS)
            self._retry = asyncio.get_running_loop().call_later(pause, ask_again)

    async def _wait_for(self, call: asyncio.Task[None] | None, timeout: float) -> None:
        # A kubelet that hangs would otherwise cost every container the whole wait.
        if call and not isinstance(self._failure, TimeoutError):
            await asyncio.wait([call], timeout=timeout)

    def _has_socket(self) -> bool:
        return os.access(self._socket, os.F_OK)  # Path.exists can raise

    def _ask(self) -> asyncio.Task[None] | None:
        """Return a call that has yet to be sent, and so will know every pod that has started by now."""
        if self._next_call is None and self._has_socket():
            self._next_call = asyncio.create_task(self._call())
        return self._next_call

    async def _call(self) -> None:
        async with self._turn:
            self._next_call, self._sent = None, self._sent + 1
            self._checkpoint = await asyncio.to_thread(read_checkpoint, under(self._host_root, CHECKPOINT))
            try:
                listing = await self._list()
            except Exception as error:
                if self._failure is None:
                    log.warning("kubelet did not say where devices are, at %s: %s", self._socket, error)
                self._failure = error
            else:
                self._failure, self._answered = None, self._sent
                self._awaited = {
                    name: each for name, each in self._awaited.items() if each.number > self._sent
                }
                self._listing = {name: found for name, found in listing.items() if name not in self._awaited}
            self._look_again()
            for uid, pod in list(self._followed.items()):
                if not (_name(pod) in self._listing or self._manifest(uid) or self._is_unanswered(pod)):
                    self.pod_ended(pod)

    @retry(
        retry=retry_if_exception_type(BlockingIOError),
        wait=wait_exponential(0.01),
        stop=stop_after_attempt(5),
        reraise=True,
    )
    async def _list(self) -> dict[PodName, Allocations]:
        factor = _SLOW_CALL_FACTOR if isinstance(self._failure, TimeoutError) else 1
        return await asyncio.to_thread(list_allocations, self._socket, CALL_SECONDS * factor)


def _name(pod: Pod) -> PodName:
    return pod.namespace, pod.name
