"""The bind: tries the pod once more on its node, counts it there, and has the API server bind it."""

import asyncio
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from nri_plugin.extender.bind_client import BindClient
from nri_plugin.extender.claims import Claims, Unallocated, with_claimed
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.events import post_once
from nri_plugin.extender.holds import Holds
from nri_plugin.extender.inquiry import Applicant, Inquiry, Question
from nri_plugin.extender.workers import Workers
from nri_plugin.formats.scheduler_hint import HINT_KEY
from nri_plugin.kube.client import Api
from nri_plugin.kube.publish.events import Event, Subject, fit_note
from nri_plugin.model.devices import is_dra_driver
from nri_plugin.whatif.device_choices import Trial
from nri_plugin.whatif.node_model import HELD, Outcome
from nri_plugin.whatif.verdict import Candidate, Verdict

_GATE = "give this scheduler the cluster's feature gates, such as DynamicResourceAllocation"


class Failure(Exception):
    """Why a question cannot be answered now. kube-scheduler shows it in an Event, and tries the pod again."""


class Binder:
    """Binds pods. Nothing else happens between a pod's last trial and its being counted."""

    def __init__(self, api: Api, fleet: Fleet, holds: Holds, workers: Workers) -> None:
        self._api, self._fleet, self._holds, self._workers = api, fleet, holds, workers
        self.client, self.claims = BindClient(api), Claims(api, fleet)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()  # by node
        self._posts: set[asyncio.Task[None]] = set()

    async def bind(self, inquiry: Inquiry, node_name: str, promised: Verdict | None) -> None:
        """`promised` is the verdict by which the node was chosen. Raises Failure or ApiFailure."""
        if inquiry.applicant.traits.claims or self._may_have_claim(inquiry.candidate, node_name):
            inquiry, promised = await self._with_claims(inquiry), None
        if not inquiry.candidate.devices:
            await self._bind(inquiry, node_name, promised)
            return
        # kubelet hands out devices in the order of the Bindings, which must be the order in which we count.
        async with self._turns.setdefault(node_name, asyncio.Lock()):
            await self._bind(inquiry, node_name, promised)

    def _may_have_claim(self, candidate: Candidate, node_name: str) -> bool:
        """Return whether DRA may serve an extended resource that the pod asks for."""
        if not (candidate.devices and (model := self._fleet.node(node_name).model) and model.summary):
            return False
        listed = model.summary.devices
        return not candidate.devices <= listed and any(map(is_dra_driver, listed))

    async def _with_claims(self, inquiry: Inquiry) -> Inquiry:
        applicant = inquiry.applicant
        try:
            if "" in applicant.traits.claims:
                raise Unallocated("(not made yet)")
            pod = with_claimed(applicant.pod, await self.claims.allocated_to(applicant.pod.manifest))
        except Unallocated as claim:
            raise Failure(f"its ResourceClaim {claim} is not allocated; {_GATE}") from None
        applicant = Applicant(pod, applicant.traits, self._fleet.candidate(pod))
        if applicant.unread:
            await self._workers.aside(applicant.read, costly=True)
        return inquiry.about(applicant)

    async def _bind(self, inquiry: Inquiry, node_name: str, promised: Verdict | None) -> None:
        applicant = inquiry.applicant
        hint, outcome, doubt = await self._place(inquiry, node_name, promised)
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
        if doubt:
            pod = Subject("Pod", manifest.namespace, manifest.name, manifest.uid, "")
            event = Event(pod, "", True, "NotKnown", fit_note(f"Bound to {node_name}, where ", [doubt]))
            self._posts.add(task := asyncio.create_task(post_once(self._api, event, "Binding")))
            task.add_done_callback(self._posts.discard)

    async def _place(
        self, inquiry: Inquiry, node_name: str, promised: Verdict | None
    ) -> tuple[str, Outcome | None, str]:
        """Return the pod's hint, the node with the pod if that comes cheaply, and what is in doubt."""
        applicant, candidate = inquiry.applicant, inquiry.candidate
        # Its volumes or devices are on this node by now, so it takes what room there is.
        committed = self._holds.is_committed(applicant.uid)
        if not committed and inquiry.takes_held_totals(node_name):
            raise _changed(node_name, HELD.refusal)
        while question := inquiry.question(node_name):
            if candidate.plain:
                return "", question.model.beside_shared(applicant.pod), ""
            work = partial(_try, question, applicant, committed)
            if applicant.costly or not question.model.summary or question.slow:
                trial, outcome = await self._workers.aside(work, applicant.costly)
                if (now := inquiry.question(node_name)) and now.key != question.key:
                    continue
            else:
                trial, outcome = work()
            if trial.verdict.refusal or (promised and not committed and trial.verdict.tier < promised.tier):
                inquiry.keep([(question, trial.verdict)])
                if claimed := candidate.manifest.claimed:
                    self.claims.refused(applicant.uid, node_name, dict(claimed))
                    raise Failure(f"{node_name} would refuse it with its claims: {trial.verdict.refusal}")
                raise _changed(
                    node_name, trial.verdict.refusal or "it would no longer be placed as well there"
                )
            return candidate.hint(trial.fit) if trial.fit else "", outcome, trial.doubt
        if not candidate.plain and (why := inquiry.look([node_name])[0][node_name].refusal):
            raise _changed(node_name, why)
        return "", None, ""


def _try(question: Question, applicant: Applicant, committed: bool) -> tuple[Trial, Outcome | None]:
    model = question.model
    trial = model.trial(applicant.candidate, question.holds)
    if committed and trial.verdict is HELD:
        trial = model.trial(applicant.candidate)
    return trial, model.outcome(applicant.uid, trial)


def _changed(node_name: str, why: str) -> Failure:
    return Failure(f"{node_name} has changed since it was chosen: {why}")
