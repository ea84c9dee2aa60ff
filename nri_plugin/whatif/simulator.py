"""Starts whole pods on an engine that has no runtime, as kubelet would. `plan` and the extender use it."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import ALL_ABILITIES, NO_PROBES, Abilities, Probes
from nri_plugin.model.config import Config
from nri_plugin.model.devices import DeviceCounts, DeviceInventory, subtract
from nri_plugin.model.kubelet import DEFAULT_KUBELET, KubeletSettings
from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.pod import Container, Pod
from nri_plugin.model.pod_spec import ContainerSpec, PodManifest, as_pod
from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.support.text import quote
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine
from nri_plugin.whatif.device_manager import Allocation, Choices, DeviceManager
from nri_plugin.whatif.pod_devices import breaks_set, choices_for, probe, report_of

_NO_CHOICE = Choices((Allocation(),))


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
    devices: dict[str, CpuSet] = field(default_factory=dict)  # the NUMA nodes of each container's
    remote: bool = False  # a container has CPUs away from its devices, or a device with none beside it
    scattered: bool = False  # a container's devices are on more NUMA nodes than they need be
    rejected: bool = False  # by kubelet, for good
    # What it costs later pods with devices:
    stranded: float = 0  # if it has none, the CPUs that it takes from idle ones, in NUMA nodes' worth
    breaks_set: bool = False  # it takes some of a NUMA node's devices, where all were free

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
        self._allocations: dict[str, Allocation] = {}  # by UID
        self._transient: dict[str, CpuSet] = {}  # by UID, what is withheld for a pod on its way
        self.arrivals_lend = False  # True to look ahead to when the pods on their way have started
        self.device_manager: DeviceManager | None = None
        self._probes, self._serial = probes, count()
        self.engine = Engine(machine, config, kubelet, abilities=abilities, probes=self._with_manifests())

    def copy(self) -> "Simulator":
        """Return a simulator with the same pods, on which others can be started."""
        twin = copy(self)
        twin._manifests, twin._allocations = dict(self._manifests), dict(self._allocations)
        twin._transient = dict(self._transient)
        twin.engine = self.engine.copy(twin._with_manifests())
        return twin

    def _with_manifests(self) -> Probes:
        manifests, devices = self._manifests, partial(probe, self._allocations, self._probes.devices)
        return replace(self._probes, manifest=manifests.get, manifests=manifests.values, devices=devices)

    def set_devices(self, inventory: DeviceInventory, manager: DeviceManager) -> None:
        self.engine.set_devices(inventory)
        self.device_manager = manager

    def serves_devices(self, manifest: PodManifest) -> bool:
        """Return whether the pod asks for any device that the node may be known to have."""
        if not self.device_manager:
            return False
        has_some = manifest.claimed or manifest.uid in self.engine.view.inventory.holders
        return bool(has_some) or self.device_manager.serves(manifest.spec)

    def choices(self, manifest: PodManifest) -> Choices:
        """Return which devices the pod may be given, or has been."""
        if not (self.device_manager and self.serves_devices(manifest)):
            return _NO_CHOICE
        if given := self._allocations.get(manifest.uid):
            return Choices((given,))
        return choices_for(manifest, self.device_manager, self.engine.view.inventory)

    def start(
        self, manifest: PodManifest, runtime_handler: str = "", allocation: Allocation | None = None
    ) -> PodResult:
        """Start the pod, or what is left of it if some of its containers run already.

        It gets the devices of `allocation`, or the first of its `choices`, and keeps them even if refused.
        """
        if not manifest.uid:
            manifest = replace(manifest, uid=str(next(self._serial)))
        pod, specs = as_pod(manifest, manifest.uid, runtime_handler), manifest.spec.containers
        allocation = allocation or self.choices(manifest).allocations[0]
        if allocation.rejection:
            reasons = (Reason(Code.DEVICES, allocation.rejection),)
            decisions = [_refused(pod, Container("", pod.id, spec.name), reasons) for spec in specs]
            return PodResult(decisions, refusals=[*reasons], rejected=True)
        fit, obstacle, view = PodResult(scattered=allocation.scattered), "", self.engine.view
        if allocation.held:
            before, self._allocations[pod.uid] = view.inventory, allocation
            self.engine.set_devices(before.given_to(pod.uid, allocation.held))
            fit.breaks_set = breaks_set(before, view.inventory)
        may_strand = view.inventory.scarce and view.inventory.scarce.isdisjoint(allocation.held)
        stranded = view.stranded() if may_strand else 0
        self._manifests[manifest.uid] = manifest
        self.engine.run_pod(pod)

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
        if may_strand and fit.plan:
            fit.stranded = view.stranded() - stranded
        return fit

    def arrive(
        self, manifest: PodManifest, runtime_handler: str = "", allocation: Allocation | None = None
    ) -> PodResult:
        """Start a pod that is on its way. Its init containers may yet run, so their CPUs stay its own.

        So do its idle siblings: a pod that borrowed them, and started first, would take other pods' room.
        """
        ids = (container_id(manifest.uid, spec.name) for spec in manifest.spec.containers)
        unstarted = (
            [] if self.arrivals_lend else [each for each in ids if not self.engine.view.container(each)]
        )
        fit = self.start(manifest, runtime_handler, allocation)
        self.engine.stop_lending(unstarted)
        if fit.transient:
            self._transient[manifest.uid] = fit.transient
            self.engine.withhold(self.engine.view.withheld | fit.transient)
        return fit

    def give_devices_if_free(self, uid: str, devices: DeviceCounts) -> None:
        """Settle which devices a pod will have when it starts."""
        inventory = self.engine.view.inventory
        if devices and not subtract(devices, inventory.free):
            self.engine.set_devices(inventory.given_to(uid, devices))

    def take_devices_back(self, uids: Collection[str]) -> None:
        """kubelet does this as soon as a pod leaves the API server, even if its containers still run."""
        if uids and self.device_manager:
            self.engine.set_devices(self.engine.view.inventory.without(uids))

    def end(self, uids: Collection[str], keep_devices: bool = False) -> None:
        """End these pods. Running containers that lack a place then get their chance at the room."""
        self.take_devices_back(() if keep_devices else uids)
        for uid in uids:
            self._manifests.pop(uid, None)
            self._allocations.pop(uid, None)
            self.engine.stop_pod(uid)
            if transient := self._transient.pop(uid, None):
                self.engine.withhold(self.engine.view.withheld - transient)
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
        if (given := self._allocations.get(pod.uid)) and (nodes := report_of(given, spec.name).nodes):
            fit.devices[spec.name] = nodes
            fit.remote |= bool(decision.last_place) and not spec.finishes and self._is_remote(decision, nodes)
        if spec.finishes:
            self.engine.stop(container.id)
            fit.finished.add(spec.name)
            fit.transient |= decision.held

    def _is_remote(self, decision: Decision, nodes: CpuSet) -> bool:
        sides = [side for node in nodes if (side := self.engine.view.domains.cpus_near(CpuSet(1 << node)))]
        away = bool(sides and decision.held and decision.held - CpuSet.union(sides))
        return away or not all(decision.cpus & side for side in sides)


def container_id(uid: str, name: str) -> str:
    return f"{uid}-{name}"


def _refused(pod: Pod, container: Container, reasons: tuple[Reason, ...]) -> Decision:
    return Decision(pod, container.name, container.id, Class.REFUSED, Trigger.CREATED, reasons)
