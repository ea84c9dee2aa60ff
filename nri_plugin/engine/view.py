"""All that may be read of a node. Whatever reports or publishes gets this, and never the engine."""

from collections.abc import Callable, Iterable
from copy import copy

from nri_plugin.engine import room
from nri_plugin.engine.capacity import Capacity, capacity, stranded
from nri_plugin.engine.desired_host import desired_host
from nri_plugin.engine.environment import Abilities, Permissions
from nri_plugin.engine.export import export
from nri_plugin.engine.pods import one_each
from nri_plugin.engine.requests import request_for
from nri_plugin.engine.state import State
from nri_plugin.formats.node_state import NodeState
from nri_plugin.formats.status import ContainerView, Snapshot
from nri_plugin.model.config import Config
from nri_plugin.model.devices import DeviceInventory
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Decision, DesiredHost, DomainRoom, Fit, MemoryRoom, Update
from nri_plugin.model.pod import Container, DeviceReport, Pod, QoS
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.policy.allocator.read import is_sandboxed
from nri_plugin.policy.explain.alternatives import better_places
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.pools import Pools
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.bounds import preferred_weights
from nri_plugin.policy.rules.mixed import is_mixed, may_run_unthrottled
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine


class NodeView:
    """A read-only view of an engine's node. It stays current through reloads."""

    def __init__(self, state: Callable[[], State]) -> None:
        self._state = state

    @property
    def machine(self) -> Machine:
        return self._state().env.domains.machine

    @property
    def domains(self) -> Domains:
        return self._state().env.domains

    @property
    def config(self) -> Config:
        return self._state().env.config

    @property
    def kubelet(self) -> KubeletSettings:
        return self._state().env.kubelet

    @property
    def abilities(self) -> Abilities:
        return self._state().env.abilities

    @property
    def permissions(self) -> Permissions:
        return self._state().env.permissions

    @property
    def pools(self) -> Pools:
        return self._state().env.pools

    @property
    def shared_pool(self) -> CpuSet:
        return self._state().ledger.shared

    @property
    def inventory(self) -> DeviceInventory:
        return self._state().ledger.devices

    @property
    def spare_cpus(self) -> int:
        """How many more CPUs the shared pool can give up."""
        return self._state().ledger.spare

    @property
    def withheld(self) -> CpuSet:
        return self._state().ledger.withheld

    @property
    def fenced(self) -> bool:
        return self._state().desired.fenced

    @property
    def catching_up(self) -> bool:
        return self._state().catching_up

    @property
    def has_unreported(self) -> bool:
        return bool(self._state().journal)

    def pods(self) -> list[Pod]:
        return one_each(self._state().sandboxes.by_id.values())

    def manifest(self, uid: str) -> PodManifest | None:
        return self._state().env.probes.manifest(uid)

    def may_place(self, pod: Pod) -> bool:
        """Return False for most pods, which can only run on the whole shared pool."""
        return pod.qos is QoS.GUARANTEED or self._state().env.has_settings(pod)

    def would_be_mixed(self, pod: Pod, container: Container) -> bool:
        return is_mixed(request_for(self._state().env, pod, container, terms=False))

    def idle_pod_ids(self) -> set[str]:
        """Return the sandboxes in which nothing runs: no container, and no Kata or gVisor of their own."""
        busy = {running.pod.id for running in self._state().containers.by_id.values()}
        pods = self._state().sandboxes.by_id.values()
        return {pod.id for pod in pods if pod.id not in busy and not is_sandboxed(pod, self.config)}

    def container_ids(self) -> list[str]:
        return list(self._state().containers.by_id)

    def container(self, container_id: str) -> tuple[Pod, Container] | None:
        running = self._state().containers.by_id.get(container_id)
        return (running.pod, running.container) if running else None

    def containers(self) -> list[tuple[Pod, Container]]:
        """Return each running container, with the settings that the runtime should have for it by now."""
        return [(running.pod, running.container) for running in self._state().containers.by_id.values()]

    def placed(self) -> list[tuple[Container, Grant]]:
        """Return the pinned and the confined containers, each with a copy of its grant."""
        containers = self._state().containers.by_id.values()
        return [(each.container, copy(each.grant)) for each in containers if each.grant.cpus]

    def pod_uids(self) -> list[str]:
        """Return the pods that have a running container."""
        return list(self._state().containers.by_pod)

    def members(self, uid: str) -> list[tuple[Container, Request]]:
        """Return a pod's running containers, each with what it asks for."""
        return [(each.container, each.grant.request) for each in self._state().containers.of_pod(uid)]

    def has_preset(self, container_id: str) -> bool:
        """Return whether the runtime gave a running container a cpuset of its own accord."""
        return bool(self._state().containers.by_id[container_id].preset)

    def devices(self, pod: Pod, container: Container) -> DeviceReport:
        return self._state().env.probes.devices(pod, container)

    def barred_for(self, pod: Pod) -> CpuSet:
        """Return the CPUs that the required anti-affinity of running pods rules out for this one."""
        if not (ledger := self._state().ledger).with_terms:
            return EMPTY
        terms = ledger.term_index.selecting(pod).items()
        return CpuSet.union(
            ledger.domains[term.level].around(own.cpus) for term, own in terms if term.binding
        )

    def keeps_quota(self, container_id: str) -> bool:
        """Return whether a pinned container's quota is to be lifted in its cgroup, and not by the runtime."""
        running = self._state().containers.by_id.get(container_id)
        lifted = self.config.lift_quota and self.permissions.cpusets
        if not (running and running.keeps_quota and lifted):
            return False
        return may_run_unthrottled(running.grant) and running.container.resources.quota > 0

    def pending_updates(self) -> list[tuple[Container, Update]]:
        return [(running.container, update) for running, update in self._state().desired.pending()]

    def desired_host(self) -> DesiredHost:
        return desired_host(self._state())

    def refusals(self) -> list[Decision]:
        return list(self._state().journal.refusals())

    def decision(self, container_id: str) -> Decision | None:
        if running := self._state().containers.by_id.get(container_id):
            return self._state().decide(running)
        return next((each for each in self.refusals() if each.container_id == container_id), None)

    def decisions(self) -> list[Decision]:
        state = self._state()
        return [*map(state.decide, state.containers.by_id.values()), *self.refusals()]

    def explain(self, namespace: str, pod_name: str) -> list[tuple[Decision, list[str]]]:
        """Return each of a pod's containers, with why each better place lost."""
        state, wanted = self._state(), f"{namespace}/{pod_name}"
        running = [each for each in state.containers.by_id.values() if str(each.pod) == wanted]
        return [
            *((state.decide(each), better_places(each.grant, state.ledger)) for each in running),
            *((refusal, []) for refusal in self.refusals() if str(refusal.pod) == wanted),
        ]

    def preferred_weights(self, container_id: str) -> tuple[int, int]:
        """Return the weight of a running container's preferred terms that are met, and of those missed."""
        state = self._state()
        return preferred_weights(state.containers.by_id[container_id].grant, state.ledger)

    def located_requests(self) -> list[Request]:
        """Return what the placed containers ask for, and those that wait for a place."""
        ledger = self._state().ledger
        return [*(grant.request for grant in ledger.grants()), *ledger.reservations.made_way_for()]

    def capacity(self) -> Capacity:
        return capacity(self._state().ledger)

    def stranded(self) -> float:
        return stranded(self._state().ledger)

    def cpu_room(self) -> list[DomainRoom]:
        return room.cpu_room(self._state().ledger)

    def fit(self) -> Fit:
        return room.fit(self._state().ledger, self.config.whole_cores)

    def memory_room(self) -> list[MemoryRoom]:
        return room.memory_room(self._state().ledger)

    def snapshot(self, containers: Iterable[ContainerView] | None = None) -> Snapshot:
        """Return the node as `status` shows it, by default with all of its containers."""
        views = tuple(map(ContainerView.of, self.decisions()) if containers is None else containers)
        pools = self.pools
        return Snapshot(
            self.machine, views, pools.reserved, self.shared_pool, self.config.dry_run, pools.warnings
        )

    def export(self) -> NodeState:
        """Return all that the node's next decision depends on, for publishing."""
        return export(self._state())
