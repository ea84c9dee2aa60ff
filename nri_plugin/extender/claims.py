"""The devices of a pod's ResourceClaims, which kube-scheduler allocates just before it asks us to bind."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from nri_plugin.devices.dra_claims import read_claim
from nri_plugin.devices.dra_slices import VERSIONS
from nri_plugin.extender.cluster import Fleet
from nri_plugin.formats.kinds import PODS, Resource
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.kubelet.podresources import ClaimedDevice
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.whatif.node_model import Resident

Claimed = dict[str, tuple[tuple[str, str], ...]]  # as in PodManifest


class Unallocated(Exception):
    """A claim has no devices. The argument is its name."""


class _Refusal(NamedTuple):
    """An allocation with which a node would not start the pod."""

    claimed: Claimed
    residents: frozenset[str]

    def stands(self, residents: Mapping[str, Resident]) -> bool:
        """The next allocation may be another once a pod has left, or one has come that takes devices."""
        newcomers = (residents[uid].manifest for uid in residents.keys() - self.residents)
        return self.residents <= residents.keys() and not any(each.asks_for_devices for each in newcomers)


class Claims:
    """Looks allocations up, and remembers those that would not do, since kube-scheduler would repeat them."""

    def __init__(self, api: Api, fleet: Fleet) -> None:
        self._api, self._fleet = api, fleet
        self._refusals: dict[str, dict[str, _Refusal]] = {}  # by UID and node
        fleet.listeners.settled.append(lambda uid: self._refusals.pop(uid, None))

    async def allocated_to(self, pod: PodManifest) -> Claimed:
        """Raises Unallocated or ApiFailure."""
        # Only now does its status name the claim that serves its extended resources, if there is one.
        pod = read_pod(await self._api.get(PODS, pod.name, pod.namespace))
        devices = {name: await self._devices(name, pod.namespace) for name in pod.claims.values() if name}
        claimed = {
            container.name: {
                each.id
                for claim, request in pod.claims_of(container)
                for each in devices[claim]
                if request in ("", each.request.partition("/")[0])
            }
            for container in pod.spec.containers
        }
        return {name: tuple(sorted(each)) for name, each in claimed.items() if each}

    def refused(self, uid: str, node_name: str, claimed: Claimed) -> None:
        if not self._fleet.is_settled(uid):
            residents = frozenset(self._fleet.node(node_name).residents)
            self._refusals.setdefault(uid, {})[node_name] = _Refusal(claimed, residents)

    def recall(self, pod: Resident) -> Resident:
        """Return the pod with the devices that it was refused with. A node heeds only those that it has."""
        claimed: Claimed = {}
        for node_name, refusal in self._refusals.get(pod.manifest.uid, {}).items():
            if refusal.stands(self._fleet.node(node_name).residents):
                claimed |= {name: (*claimed.get(name, ()), *each) for name, each in refusal.claimed.items()}
        return with_claimed(pod, claimed) if claimed else pod

    async def _devices(self, claim: str, namespace: str) -> tuple[ClaimedDevice, ...]:
        for version in VERSIONS:
            try:
                found = await self._api.get(
                    Resource(version, "ResourceClaim", "resourceclaims"), claim, namespace
                )
            except ApiFailure as failure:
                if failure.status != 404:
                    raise
            else:
                if (found.get("status") or {}).get("allocation") is None:
                    break
                return () if isinstance(answer := read_claim(found), str) else answer
        raise Unallocated(claim)


def with_claimed(pod: Resident, claimed: Claimed) -> Resident:
    return replace(pod, manifest=replace(pod.manifest, claimed=claimed or None))
