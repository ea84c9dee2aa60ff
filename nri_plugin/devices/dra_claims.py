"""The devices that were allocated to pods' ResourceClaims, fetched from the API server ahead of need.

kubelet knows only the devices that a driver tells it of, and DRANET tells it of none. Nor does it say which
of a claim's requests a device answers, or list an init container's claims.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from nri_plugin.devices.dra_slices import NO_API
from nri_plugin.formats.kinds import Object, Resource
from nri_plugin.kube.access import ApiFailure, api_is_configured
from nri_plugin.kubelet.podresources import ClaimedDevice
from nri_plugin.model.pod import Pod

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

Answer = tuple[ClaimedDevice, ...] | str  # a claim's devices, or why they are not known


def read_claim(found: Object) -> Answer:
    if not (allocation := (found.get("status") or {}).get("allocation")):
        return "it is not allocated"
    return tuple(
        ClaimedDevice(each["driver"], each["pool"], each["device"], each.get("request", ""))
        for each in (allocation.get("devices") or {}).get("results") or ()
        if not each.get("adminAccess")  # it only monitors the device
    )


class ResourceClaims:
    """Fetches claims for each pod anew: one that outlives a pod may have other devices for the next."""

    def __init__(self, version: Callable[[], str], on_change: Callable[[], None]) -> None:
        self.api: Api | None = None
        self._version, self._on_change = version, on_change
        self._unanswered = "the API server has not answered for it" if api_is_configured() else NO_API
        self._answers: dict[str, dict[str, Answer]] = {}
        self._calls: dict[str, asyncio.Task[None]] = {}

    def devices(self, pod: Pod, claim: str) -> Answer:
        return self._answers.get(pod.uid, {}).get(claim, self._unanswered)

    def fetch(self, pod: Pod, claims: Iterable[str]) -> asyncio.Task[None] | None:
        """Start fetching those of these claims that are not known, and return the call, if any."""
        missing = [claim for claim in claims if isinstance(self.devices(pod, claim), str)]
        if not (missing and self.api):
            return None
        if pod.uid not in self._calls or self._calls[pod.uid].done():
            answers = self._answers.setdefault(pod.uid, {})
            self._calls[pod.uid] = asyncio.create_task(self._get(self.api, pod.namespace, missing, answers))
        return self._calls[pod.uid]

    def forget(self, pod: Pod) -> None:
        self._answers.pop(pod.uid, None)
        if call := self._calls.pop(pod.uid, None):
            call.cancel()

    async def _get(self, api: Api, namespace: str, claims: list[str], answers: dict[str, Answer]) -> None:
        resource = Resource(self._version(), "ResourceClaim", "resourceclaims")

        async def get(claim: str) -> None:
            try:
                answers[claim] = read_claim(await api.get(resource, claim, namespace))
            except (ApiFailure, KeyError, TypeError, AttributeError) as failure:
                answers[claim] = f"it cannot be read: {failure}"
            if not isinstance(answers[claim], str):
                self._on_change()

        await asyncio.gather(*map(get, claims))
