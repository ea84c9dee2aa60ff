"""Preempts for a pod, once, and says what would have to leave for one that cannot.

kube-scheduler looks for victims only where a pod does not fit by totals, and then lets us correct them.
Where only a requirement keeps the pod out, we delete the victims ourselves, as kube-scheduler would.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from functools import partial

from nri_plugin.extender.cluster import Fleet, PodSighting
from nri_plugin.extender.events import post_once
from nri_plugin.extender.holds import Holds, Kind
from nri_plugin.extender.inquiry import Applicant
from nri_plugin.formats.kinds import POD_STATUS, PODS, Object
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.kube.publish.events import Event, Subject
from nri_plugin.model.pod_spec import PodManifest, as_pod
from nri_plugin.policy.rules.wording import named
from nri_plugin.whatif.node_model import Resident
from nri_plugin.whatif.verdict import PREFIX
from nri_plugin.whatif.victims import Clearing, DisruptionBudget, Preemptor, Site, Victims, cheapest_clearing

_ADVISED_NODES = 3

log = logging.getLogger(__name__)


class Preemption:
    """Prepares searches for victims, which may then run on any thread, and acts on their results."""

    def __init__(self, api: Api, fleet: Fleet, holds: Holds) -> None:
        self.preemptions = self.victims = 0
        self._api, self._fleet, self._holds = api, fleet, holds

    def search(
        self,
        applicant: Applicant,
        proposals: Mapping[str, Victims],
        enough: float,
        most: float,
        final: bool = False,
    ) -> Callable[[], Clearing | None]:
        """Return the search of these nodes, each with kube-scheduler's victims if it has named any."""
        budgets: dict[str, list[DisruptionBudget]] = {}
        for budget in self._fleet.budgets.items.values():
            budgets.setdefault(budget.namespace, []).append(budget)

        def may_displace(pod: Resident) -> bool:
            lower = pod.priority < applicant.pod.priority and not pod.manifest.mirror
            return lower and not applicant.traits.depends_on(pod.manifest)

        preemptor = Preemptor(applicant.candidate, may_displace, budgets, applicant.traits.entangled)
        return partial(cheapest_clearing, preemptor, self._sites(applicant, proposals), enough, most, final)

    def may_preempt(self, applicant: Applicant) -> bool:
        """Return False if the pod surely has no one to displace."""
        return applicant.traits.may_preempt and applicant.pod.priority > self._fleet.lowest_priority

    def advice(self, applicant: Applicant, names: Iterable[str], seconds: float) -> Callable[[], str]:
        """Return a search that says which pods keep this one out, whatever their priority."""

        def free_cpus(name: str) -> int:
            placement = self._fleet.node(name).placement
            return placement.free_cpus if placement else 0

        roomiest = sorted(names, key=free_cpus, reverse=True)[:_ADVISED_NODES]
        sites = self._sites(applicant, dict.fromkeys(roomiest, frozenset()))
        preemptor = Preemptor(applicant.candidate, lambda pod: not pod.manifest.mirror, {})

        def advise() -> str:
            try:
                clearing = cheapest_clearing(preemptor, sites, seconds / 8, seconds)
            except TimeoutError:
                return ""
            if not (clearing and (pods := _victims(clearing))):
                return ""
            reader = as_pod(applicant.pod.manifest, applicant.uid)
            who = named((as_pod(each, each.uid) for each in pods), reader)
            return f"it would fit on {clearing.site.name} without {who}"

        return advise

    def claim(self, applicant: Applicant, clearing: Clearing) -> bool:
        """Keep the room for the pod. Return False if it has some already, or the search is out of date."""
        site = clearing.site
        holds = [each.hold for each in self._holds.against(applicant.pod, site.name)]
        residents, before = self._fleet.node(site.name).residents, site.model.residents
        if (
            applicant.uid in self._holds.by_uid
            or holds != list(site.holds)
            or residents.keys() != before.keys()
        ):
            return False
        if self._fleet.is_settled(applicant.uid):
            return False
        self._holds.nominate(applicant.pod, site.name, clearing.victims)
        self.preemptions += bool(clearing.cost.pods)
        self.victims += clearing.cost.pods
        return True

    async def carry_out(self, applicant: Applicant, clearing: Clearing) -> None:
        """Nominate the pod and delete its victims, after `claim`. Raises ApiFailure."""
        pod, node = applicant.pod.manifest, clearing.site.name
        found = await self._api.get(PODS, pod.name, pod.namespace)
        metadata = found["metadata"]
        gone = metadata["uid"] != pod.uid or "deletionTimestamp" in metadata
        # A nomination that our watch has yet to show may be another replica's, with victims of its own.
        nominated = (found.get("status") or {}).get("nominatedNodeName")
        unseen = nominated and nominated != self._fleet.pods.items.get(pod.uid, PodSighting()).nominated
        if gone or unseen or found["spec"].get("nodeName"):
            self._holds.release(pod.uid)
            return
        # With the version, only one of two replicas can get past this.
        version = {"resourceVersion": metadata["resourceVersion"]}
        nomination = {"metadata": version, "status": {"nominatedNodeName": node}}
        await self._api.patch(POD_STATUS, pod.name, nomination, pod.namespace)
        promised = {uid for hold in clearing.site.holds for uid in hold.victims}
        for victim in _victims(clearing):
            if not (victim.deleting or victim.uid in promised):
                log.info(
                    "%s/%s is preempted for %s/%s", victim.namespace, victim.name, pod.namespace, pod.name
                )
                await self._delete(victim, f"Preempted by pod {pod.uid} on node {node}")

    async def _delete(self, victim: PodManifest, note: str) -> None:
        # Jobs read this condition, and by it kube-scheduler knows not to preempt again.
        condition = {
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "PreemptionByScheduler",
            "message": f"{PREFIX}preempting to accommodate a higher priority pod",
            "lastTransitionTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        }
        marked: Object = {"metadata": {"uid": victim.uid}, "status": {"conditions": [condition]}}
        try:
            await self._api.patch(POD_STATUS, victim.name, marked, victim.namespace, strategic=True)
            await self._api.delete(
                PODS, victim.name, victim.namespace, {"preconditions": {"uid": victim.uid}}
            )
        except ApiFailure as failure:
            if failure.status not in (404, 409, 422):  # it has gone, or another has its name
                raise
            return
        event = Event(
            Subject("Pod", victim.namespace, victim.name, victim.uid, ""), "", False, "Preempted", note
        )
        await post_once(self._api, event, "Preempting")

    def _sites(self, applicant: Applicant, proposals: Mapping[str, Victims]) -> list[Site]:
        """Leave out nodes whose room is held only because a pod might have gone there."""
        sites = []
        for name, proposed in proposals.items():
            node, promises = self._fleet.node(name), self._holds.against(applicant.pod, name)
            closed = node.dry_run or node.is_recounting(applicant.candidate)
            if (model := node.model) and not (closed or any(e.kind is Kind.UNDECIDED for e in promises)):
                allocatable = self._fleet.allocatable.items.get(name)
                holds = [each.hold for each in promises]
                # kube-scheduler may not have heard that a victim has gone, and that one costs nothing.
                gone = node.forced_out.union(uid for uid in proposed if uid in self._fleet.departed)
                sites.append(Site(name, model, allocatable, holds, proposed, gone))
        return sites


def _victims(clearing: Clearing) -> list[PodManifest]:
    return [each.manifest for uid, each in clearing.site.model.residents.items() if uid in clearing.victims]
