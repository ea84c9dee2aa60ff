"""Starts whole pods on an engine that has no runtime, as kubelet would. `plan` and the extender use it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import ALL_ABILITIES, NO_PROBES, Abilities, Probes
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import DEFAULT_KUBELET, KubeletSettings
from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.pod import Container, DeviceReport, Pod
from nri_plugin.model.pod_spec import ContainerSpec, PodManifest, as_pod
from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import FreePages
from nri_plugin.policy.rules.bounds import find_bounds
from nri_plugin.support.text import quote
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine


@dataclass
class PodResult:
    """What became of a pod's containers on one node."""

    decisions: list[Decision] = field(default_factory=list)  # in the order in which they start
    finished: set[str] = field(default_factory=set)  # the init containers that have exited, by name
    refusals: list[Reason] = field(default_factory=list)  # empty if the whole pod starts
    plan: dict[str, CpuSet] = field(default_factory=dict)  # where each pinned or confined container is
    transient: CpuSet = EMPTY  # CPUs that only its init containers held
    met_weight: int = 0  # of its preferred terms
    missed_weight: int = 0

    @property
    def fell_back(self) -> bool:
        """Whether a container that wanted a place of its own runs shared."""
        return any(reason.code is Code.FELL_BACK for each in self.decisions for reason in each.reasons)

    @property
    def aligned(self) -> bool:
        """Whether every pinned container is as tight as on an empty machine."""
        return all(each.aligned is not False for each in self.decisions)


class Simulator:
    """A node with no runtime: an engine, and the kubelet that starts pods on it.

    `devices` says where the devices of a pod's container are, or None if that is not known.
    """

    def __init__(
        self,
        machine: Machine,
        config: Config,
        kubelet: KubeletSettings = DEFAULT_KUBELET,
        *,
        abilities: Abilities = ALL_ABILITIES,
        namespace_labels: Callable[[str], Mapping[str, str] | None] = NO_PROBES.namespace_labels,
        free_hugepages: Callable[[], FreePages] = dict,
        devices: Callable[[str, str], DeviceReport | None] = lambda uid, name: None,
        domains: Domains | None = None,
    ) -> None:
        manifests: dict[str, PodManifest] = {}
        probes = Probes(
            free_hugepages,
            namespace_labels,
            devices=lambda pod, container: devices(pod.uid, container.name),
            manifest=manifests.get,
            manifests=manifests.values,
        )
        self.engine = Engine(machine, config, kubelet, abilities=abilities, probes=probes, domains=domains)
        self._manifests = manifests
        self._serial = count()

    def start(self, manifest: PodManifest, runtime_handler: str = "") -> PodResult:
        """Start the pod, or what is left of it if some of its containers run already."""
        if not manifest.uid:
            manifest = replace(manifest, uid=str(next(self._serial)))
        self._manifests[manifest.uid] = manifest
        pod = as_pod(manifest, manifest.uid, runtime_handler)
        self.engine.run_pod(pod)

        fit, obstacle = PodResult(), ""
        specs = manifest.spec.containers
        running = {spec.name for spec in specs if self.engine.container(container_id(pod.uid, spec.name))}
        reached = max((index for index, spec in enumerate(specs) if spec.name in running), default=0)
        for index, spec in enumerate(specs):
            if spec.finishes and index < reached:
                continue
            container = Container(container_id(pod.uid, spec.name), pod.id, spec.name, spec.resources)
            if obstacle:
                fit.decisions.append(_refused(pod, container, (Reason(fit.refusals[0].code, obstacle),)))
                continue
            try:
                if spec.name not in running:
                    self.engine.create(pod, container)
            except Refused as refusal:
                fit.refusals += refusal.reasons
                fit.decisions.append(_refused(pod, container, refusal.reasons))
                if spec.init:  # kubelet goes on to an app container's siblings
                    obstacle = f"not tried, since the pod's container {quote(spec.name)} was refused"
            else:
                self._started(fit, pod, container, spec)
        fit.transient -= self.engine.ledger.held
        return fit

    def trial(self, manifest: PodManifest, runtime_handler: str = "") -> PodResult:
        """What `start` would do. The engine is left as it was."""
        with self.scratch():
            return self.start(manifest, runtime_handler)

    @contextmanager
    def scratch(self) -> Iterator["Simulator"]:
        """Pods that are started in the block are forgotten afterwards."""
        before = dict(self._manifests)
        try:
            with self.engine.trial():
                yield self
        finally:
            self._manifests.clear()
            self._manifests.update(before)

    def _started(self, fit: PodResult, pod: Pod, container: Container, spec: ContainerSpec) -> None:
        decision = self.engine.decision(container.id)
        assert decision, "the engine decides on every container that it does not refuse"
        fit.decisions.append(decision)
        if grant := self._grant(pod, spec.name):
            fit.plan[spec.name] = grant.place
            if grant.request.terms:
                missed = _missed_weight(grant, self.engine.ledger)
                fit.met_weight += (
                    sum(each.weight for each in grant.request.terms if not each.required) - missed
                )
                fit.missed_weight += missed
        if spec.finishes:
            self.engine.stop(container.id)
            fit.finished.add(spec.name)
            fit.transient |= decision.held

    def _grant(self, pod: Pod, name: str) -> Grant | None:
        located = self.engine.ledger.located.get(pod.uid, ())
        return next((grant for grant in located if grant.request.name == name), None)


def _missed_weight(grant: Grant, ledger: Ledger) -> int:
    """Of its preferred terms. On one node, affinity to a pod that is not there is no matter; here it is."""
    request, wishes = grant.request, find_bounds(grant.request, ledger).wishes
    drawn = (term for term in request.terms if term.attracts and not term.required)
    absent = sum(term.weight for term in drawn if not ledger.selections.selected(term, request.pod))
    return absent + sum(weight for cpus, weight in wishes.items() if not grant.cpus <= cpus)


def container_id(uid: str, name: str) -> str:
    return f"{uid}-{name}"


def _refused(pod: Pod, container: Container, reasons: tuple[Reason, ...]) -> Decision:
    return Decision(pod, container.name, container.id, Class.REFUSED, Trigger.CREATED, reasons)
