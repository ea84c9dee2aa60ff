"""Starts whole pods on an engine that has no runtime, as kubelet would. `plan` and the extender use it."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import ALL_ABILITIES, NO_PROBES, Abilities, Probes
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import DEFAULT_KUBELET, KubeletSettings
from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.pod import Container, Pod
from nri_plugin.model.pod_spec import ContainerSpec, PodManifest, as_pod
from nri_plugin.model.reasons import Code, Reason, Refused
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
    """A node with no runtime: an engine, and the kubelet that starts pods on it."""

    def __init__(
        self,
        machine: Machine | Domains,
        config: Config,
        kubelet: KubeletSettings = DEFAULT_KUBELET,
        *,
        abilities: Abilities = ALL_ABILITIES,
        probes: Probes = NO_PROBES,
    ) -> None:
        self._manifests: dict[str, PodManifest] = {}
        self._probes, self._serial = probes, count()
        self.engine = Engine(machine, config, kubelet, abilities=abilities, probes=self._with_manifests())

    def copy(self) -> "Simulator":
        """Return a simulator with the same pods, on which others can be started."""
        twin = copy(self)
        twin._manifests = dict(self._manifests)
        twin.engine = self.engine.copy(twin._with_manifests())
        return twin

    def _with_manifests(self) -> Probes:
        return replace(self._probes, manifest=self._manifests.get, manifests=self._manifests.values)

    def start(self, manifest: PodManifest, runtime_handler: str = "") -> PodResult:
        """Start the pod, or what is left of it if some of its containers run already."""
        if not manifest.uid:
            manifest = replace(manifest, uid=str(next(self._serial)))
        self._manifests[manifest.uid] = manifest
        pod = as_pod(manifest, manifest.uid, runtime_handler)
        self.engine.run_pod(pod)

        fit, obstacle = PodResult(), ""
        specs = manifest.spec.containers
        running = {
            spec.name for spec in specs if self.engine.view.container(container_id(pod.uid, spec.name))
        }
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
        fit.transient -= CpuSet.union(
            each.held for each in fit.decisions if each.container not in fit.finished
        )
        return fit

    def end(self, uids: Collection[str]) -> None:
        """End these pods. Running containers that lack a place then get their chance at the room."""
        for uid in uids:
            self._manifests.pop(uid, None)
            self.engine.stop_pod(uid)
        if uids:
            self.engine.catch_up()

    def _started(self, fit: PodResult, pod: Pod, container: Container, spec: ContainerSpec) -> None:
        decision = self.engine.view.decision(container.id)
        assert decision, "the engine decides on every container that it does not refuse"
        fit.decisions.append(decision)
        if decision.last_place:
            fit.plan[spec.name] = decision.last_place.place
            met, missed = self.engine.view.preferred_weights(container.id)
            fit.met_weight, fit.missed_weight = fit.met_weight + met, fit.missed_weight + missed
        if spec.finishes:
            self.engine.stop(container.id)
            fit.finished.add(spec.name)
            fit.transient |= decision.held


def container_id(uid: str, name: str) -> str:
    return f"{uid}-{name}"


def _refused(pod: Pod, container: Container, reasons: tuple[Reason, ...]) -> Decision:
    return Decision(pod, container.name, container.id, Class.REFUSED, Trigger.CREATED, reasons)
