"""Evicts a pod that its node has long refused, so that its controller makes one that is scheduled anew."""

import asyncio
import logging
import socket
import time
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial

from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.events import post_once
from nri_plugin.extender.pods import read_resident
from nri_plugin.extender.workers import Workers
from nri_plugin.formats.kinds import NODES, PODS, Object, Resource
from nri_plugin.formats.node_state import PodState
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.kube.publish.events import Event, Subject, fit_note
from nri_plugin.manifests.fields import Fields
from nri_plugin.manifests.node_filter import NodeFilter
from nri_plugin.model.pod_spec import requests_of
from nri_plugin.support.text import BadInput

# Of one controller's pods that were made after an eviction, and were refused in their turn.
MAX_FRUITLESS = 2
MAX_PAUSE_SECONDS = 3600.0
_NODES_LOOKED_UP = 20

_LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases")
_EVICTIONS = Resource("v1", "Eviction", "pods", "eviction")
# A DaemonSet's pod would come back to the same node, and a Job counts an eviction as a failure.
_REPLACERS = ("ReplicaSet", "ReplicationController", "StatefulSet")

log = logging.getLogger(__name__)


@dataclass
class _Refusal:
    """When a refused pod is next looked at."""

    due: float
    pause: float


@dataclass
class _EvictionHistory:
    """What has been done to one controller's pods."""

    first: float  # its first eviction and its last, in seconds since the epoch
    last: float
    fruitless: int = 0


class Evictor:
    """Looks at each refused pod after `patience` seconds, and then at doubling intervals.

    With a `lease`, as NAMESPACE/NAME, it evicts only while the kube-scheduler on its own host holds that.
    """

    def __init__(self, api: Api, fleet: Fleet, workers: Workers, patience: float, lease: str = "") -> None:
        self._lease = lease
        self.evicted = 0
        self._api, self._fleet, self._workers, self._patience = api, fleet, workers, patience
        self._refusals: dict[str, _Refusal] = {}  # by pod UID
        self._records: dict[str, _EvictionHistory] = {}  # by the controller's UID

    async def run(self) -> None:
        """Review refused pods until cancelled."""
        await self._fleet.ready.wait()
        while True:
            await asyncio.sleep(min(self._patience / 4, 10))
            if not self._fleet.trouble:
                await self._review(time.monotonic())

    async def _review(self, now: float) -> None:
        refused = {pod.uid: pod for node in self._fleet.nodes.values() for pod in node.refused()}
        fresh = _Refusal(now + self._patience, self._patience)
        self._refusals = {uid: self._refusals.get(uid) or replace(fresh) for uid in refused}
        for uid, refusal in self._refusals.items():
            if now < refusal.due:
                continue
            refusal.due, refusal.pause = now + refusal.pause, min(2 * refusal.pause, MAX_PAUSE_SECONDS)
            state = refused[uid]
            try:
                if await self._leads() and await self._consider(state):
                    return  # the next one is judged once this one's replacement has taken its room
            except (ApiFailure, BadInput) as failure:
                log.warning("%s/%s is not evicted for now: %s", state.namespace, state.name, failure)

    async def _leads(self) -> bool:
        if not self._lease:
            return True
        namespace, _, name = self._lease.rpartition("/")
        holder = (await self._api.get(_LEASES, name, namespace))["spec"].get("holderIdentity") or ""
        return holder.startswith(f"{socket.gethostname()}_")

    async def _consider(self, state: PodState) -> bool:
        pod = await self._api.get(PODS, state.name, state.namespace)
        metadata = pod["metadata"]
        owners: list[Object] = metadata.get("ownerReferences") or []
        owner = next((each for each in owners if each.get("controller")), {})
        if (
            metadata["uid"] != state.uid
            or "deletionTimestamp" in metadata
            or owner.get("kind") not in _REPLACERS
        ):
            return False
        record = self._records.get(owner["uid"])
        created = datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()
        if record and created > record.last + MAX_PAUSE_SECONDS:
            record = None  # so late a pod replaces none that we evicted
        replacement = record is not None and created >= int(record.first)
        if record and replacement:
            pause = min(self._patience * 2 ** (record.fruitless + 1), MAX_PAUSE_SECONDS)
            if record.fruitless >= MAX_FRUITLESS or time.time() < record.last + pause:
                return False
        if not (elsewhere := await self._other_node(pod)):
            return False

        names = {"namespace": state.namespace, "name": state.name}
        only_it = {"preconditions": {"uid": state.uid}}
        await self._api.create(
            _EVICTIONS, {"apiVersion": "policy/v1", "metadata": names, "deleteOptions": only_it}
        )
        self.evicted += 1
        record = self._records[owner["uid"]] = record or _EvictionHistory(time.time() - 1, 0)
        record.last, record.fruitless = time.time(), record.fruitless + replacement
        await self._post_event(state, pod["spec"]["nodeName"], elsewhere)
        return True

    async def _other_node(self, pod: Object) -> str:
        """Find a node that would start the pod and that kube-scheduler would allow. Empty if none."""
        spec = {key: value for key, value in pod["spec"].items() if key != "nodeName"}
        node_filter = NodeFilter.of(Fields(spec))
        candidate = self._fleet.candidate(read_resident(pod, self._fleet.handlers.items))
        looked_up = 0
        for name, node in list(self._fleet.nodes.items()):
            if name == pod["spec"]["nodeName"] or node.dry_run or not (model := node.model):
                continue
            if (await self._workers.in_background(partial(model.trial, candidate))).verdict.score:
                found = await self._api.get(NODES, name)
                totals = node.totals((found.get("status") or {}).get("allocatable"))
                if node_filter.admits(found) and not totals.lack(requests_of(candidate.manifest.spec)):
                    return name
                if (looked_up := looked_up + 1) == _NODES_LOOKED_UP:
                    break
        return ""

    async def _post_event(self, state: PodState, node: str, elsewhere: str) -> None:
        reasons = [text for notes in state.refused.values() for _, text in notes]
        note = fit_note(f"Evicted, as {node} refuses it and {elsewhere} would not: ", reasons)
        log.info("%s/%s: %s", state.namespace, state.name, note)
        event = Event(
            Subject("Pod", state.namespace, state.name, state.uid, ""), "", True, "EvictedAsRefused", note
        )
        await post_once(self._api, event, "Evict")
