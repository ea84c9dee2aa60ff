"""The bind: tries the pod once more on its node, counts it there, and has the API server bind it."""

from dataclasses import replace
from functools import partial

from nri_plugin.devices.dra_slices import VERSIONS
from nri_plugin.extender.bind_client import BindClient
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.holds import Holds
from nri_plugin.extender.inquiry import Applicant, Inquiry, Question
from nri_plugin.extender.workers import Workers
from nri_plugin.formats.kinds import Resource
from nri_plugin.formats.scheduler_hint import HINT_KEY
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.client import Api
from nri_plugin.whatif.node_model import HELD, Outcome, Trial
from nri_plugin.whatif.verdict import Verdict

_GATE = "give this scheduler the cluster's feature gates, such as DynamicResourceAllocation"


class Failure(Exception):
    """Why a question cannot be answered now. kube-scheduler shows it in an Event, and tries the pod again."""


class Binder:
    """Binds pods. Nothing else happens between a pod's last trial and its being counted."""

    def __init__(self, api: Api, fleet: Fleet, holds: Holds, workers: Workers) -> None:
        self._api, self._fleet, self._holds, self._workers = api, fleet, holds, workers
        self.client = BindClient(api)

    async def bind(self, inquiry: Inquiry, node_name: str, promised: Verdict | None) -> None:
        """`promised` is the verdict by which the node was chosen. Raises Failure or ApiFailure."""
        applicant = inquiry.applicant
        for claim in applicant.traits.claims:
            if not (claim and await self._is_allocated(claim, applicant.namespace)):
                raise Failure(f"its ResourceClaim {claim or '(not made yet)'} is not allocated; {_GATE}")
        hint, outcome = await self._place(inquiry, node_name, promised)
        manifest = applicant.candidate.hinted(hint)
        annotations = {HINT_KEY: manifest.annotations[HINT_KEY]} if HINT_KEY in manifest.annotations else {}
        metadata = {"namespace": manifest.namespace, "name": manifest.name, "uid": manifest.uid}
        self._fleet.assume(node_name, replace(applicant.pod, manifest=manifest), outcome)
        promise = self._holds.release(applicant.uid)
        try:
            target = {"kind": "Node", "name": node_name}
            await self.client.post({"metadata": metadata | {"annotations": annotations}, "target": target})
        except BaseException:
            if self._fleet.take_back(applicant.uid) and promise:
                self._holds.keep(promise)
            raise

    async def _place(
        self, inquiry: Inquiry, node_name: str, promised: Verdict | None
    ) -> tuple[str, Outcome | None]:
        """Return the pod's hint, and the node as it will be with the pod if that comes cheaply."""
        applicant, candidate = inquiry.applicant, inquiry.candidate
        # Its volumes or devices are on this node by now, so it takes what room there is.
        committed = self._holds.is_committed(applicant.uid)
        if not committed and inquiry.takes_held_totals(node_name):
            raise _changed(node_name, HELD.refusal)
        while question := inquiry.question(node_name):
            if candidate.plain:
                return "", question.model.beside_shared(applicant.pod)
            work = partial(_try, question, applicant, committed)
            if applicant.costly or not question.model.summary or question.slow:
                trial, outcome = await self._workers.aside(work, applicant.costly)
                if (now := inquiry.question(node_name)) and now.key != question.key:
                    continue
            else:
                trial, outcome = work()
            if trial.verdict.refusal or (promised and not committed and trial.verdict.tier < promised.tier):
                inquiry.keep([(question, trial.verdict)])
                raise _changed(
                    node_name, trial.verdict.refusal or "it would no longer be placed as well there"
                )
            return candidate.hint(trial.fit) if trial.fit else "", outcome
        if not candidate.plain and (why := inquiry.look([node_name])[0][node_name].refusal):
            raise _changed(node_name, why)
        return "", None

    async def _is_allocated(self, claim: str, namespace: str) -> bool:
        for version in VERSIONS:
            try:
                found = await self._api.get(
                    Resource(version, "ResourceClaim", "resourceclaims"), claim, namespace
                )
            except ApiFailure as failure:
                if failure.status != 404:
                    raise
            else:
                return (found.get("status") or {}).get("allocation") is not None
        return False


def _try(question: Question, applicant: Applicant, committed: bool) -> tuple[Trial, Outcome | None]:
    model = question.model
    trial = model.trial(applicant.candidate, question.holds)
    if committed and trial.verdict is HELD:
        trial = model.trial(applicant.candidate)
    return trial, model.outcome(applicant.uid, trial)


def _changed(node_name: str, why: str) -> Failure:
    return Failure(f"{node_name} has changed since it was chosen: {why}")
