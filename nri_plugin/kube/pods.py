"""This node's pods, as the API server has them. Nothing waits for the server to place a container."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from nri_plugin.formats.kinds import PODS, Object
from nri_plugin.kube.access import ApiFailure, api_is_configured
from nri_plugin.kube.informer import Informer, by_uid
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.support.text import BadInput

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

# A restart of the API server is not worth two Events on every node.
GRACE_SECONDS = 30.0
FIRST_LIST_SECONDS = 3.0

_INFERRED = "so pods' sizes are inferred from their cgroups"

log = logging.getLogger(__name__)


class _Seen(NamedTuple):
    """What is kept of one pod."""

    namespace: str
    name: str
    pending: bool
    manifest: PodManifest | None  # None for a mirror pod, or one that cannot be read
    problem: str = ""


class PodWatch:
    """The true specs of the pods that are bound to this node, by UID.

    A static pod has none. Its mirror names it only in an annotation, which any pod could carry.
    """

    def __init__(self, node_name: str) -> None:
        self._node_name = node_name
        fields = f"spec.nodeName={node_name}"
        # Before Kubernetes 1.31, a list that is not from the server's cache reads every pod in etcd.
        self._cache = Informer(
            PODS, _read, key=by_uid, fields=fields, stale=True, on_change=self._changed, on_state=self.report
        )
        self._on_pod: Callable[[str], None] = lambda uid: None
        self._on_notice: Callable[[Notice], None] = lambda notice: None
        self._answered = asyncio.Event()
        self._notice: Notice | None = None
        self._grace: asyncio.TimerHandle | None = None

    def subscribe(self, on_pod: Callable[[str], None], on_notice: Callable[[Notice], None]) -> None:
        """`on_pod` gets the UID of a pod that came, went, or changed in a way that bears on placement."""
        self._on_pod, self._on_notice = on_pod, on_notice
        if not api_is_configured():
            self._notify(False, f"there is no Kubernetes API, {_INFERRED}: set KUBECONFIG")

    def manifest(self, uid: str) -> PodManifest | None:
        seen = self._cache.items.get(uid)
        return seen.manifest if seen else None

    def manifests(self) -> list[PodManifest]:
        """Return the pods that have not finished."""
        return [pod for seen in self._cache.items.values() if (pod := seen.manifest) and not pod.finished]

    def deleting(self) -> dict[str, str]:
        """Return NAMESPACE/NAME by UID for the pods that are being deleted and have not finished."""
        return {pod.uid: f"{pod.namespace}/{pod.name}" for pod in self.manifests() if pod.deleting}

    def past_pending(self) -> set[tuple[str, str]] | None:
        """Return the namespace and name of each pod that runs or has finished, or None until listed."""
        if not self._cache.listed.is_set():
            return None
        return {(seen.namespace, seen.name) for seen in self._cache.items.values() if not seen.pending}

    async def wait(self, timeout: float = 30.0) -> None:
        """Wait until the first list has come, failed or hung. `timeout` also covers loading the client."""
        if not self._answered.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._answered.wait(), timeout)

    async def run(self, api: Api) -> None:
        """Watch until cancelled."""
        patience = asyncio.get_running_loop().call_later(FIRST_LIST_SECONDS, self._answered.set)
        try:
            await self._cache.run(api)
        finally:
            patience.cancel()
            self._end_grace()

    def report(self, failure: ApiFailure | None) -> None:
        """Report that the watch is open, or why it is not."""
        self._end_grace()
        if failure is None:
            self._notify(True, f"watching the pods of the node {self._node_name}")
        elif self._notice and self._notice.ok:
            loop = asyncio.get_running_loop()
            self._grace = loop.call_later(GRACE_SECONDS, self._notify, False, self._explain(failure))
        else:
            self._notify(False, self._explain(failure))

    def _explain(self, failure: ApiFailure) -> str:
        if failure.status == 403:
            return (
                f"the plugin may not list and watch pods, {_INFERRED}: allow it, as the chart's readPods does"
            )
        if self._cache.listed.is_set():
            return f"the watch on pods is lost, so new pods' sizes are inferred from their cgroups: {failure}"
        return f"pods cannot be listed, {_INFERRED}: {failure}"

    def _notify(self, ok: bool, text: str) -> None:
        self._answered.set()
        if (notice := Notice(Topic.PODS, ok, text)) != self._notice:
            self._notice = notice
            self._on_notice(notice)

    def _end_grace(self) -> None:
        if self._grace:
            self._grace.cancel()

    def _changed(self, uid: str, old: _Seen | None, new: _Seen | None) -> None:
        if new and new.problem and not (old and old.problem):
            log.warning("the size of the pod %s/%s is inferred: %s", new.namespace, new.name, new.problem)
        if _placed_by(old) != _placed_by(new):
            self._on_pod(uid)


def _read(pod: Object) -> _Seen:
    namespace, name = pod["metadata"]["namespace"], pod["metadata"]["name"]
    pending = (pod.get("status") or {}).get("phase", "Pending") == "Pending"
    try:
        manifest = read_pod(pod)
    except BadInput as error:
        return _Seen(namespace, name, pending, None, str(error))
    return _Seen(namespace, name, pending, None if manifest.mirror else manifest)


def _placed_by(seen: _Seen | None) -> PodManifest | None:
    """Return the part of a pod that bears on placement. Going from Pending to Running is not in it."""
    manifest = seen.manifest if seen else None
    return replace(manifest, phase="") if manifest and not manifest.finished else manifest
