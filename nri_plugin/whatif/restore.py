"""Builds a simulator that decides as a node would, from the state that the node published."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import lru_cache

import msgspec

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import NO_PROBES, Abilities, Probes
from nri_plugin.formats.node_placement import Placement
from nri_plugin.formats.node_state import (
    BadState,
    ContainerState,
    NodeState,
    PodState,
    ReasonStates,
    SizeState,
    config_in,
)
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Class, Decision, LastPlace, Trigger
from nri_plugin.model.pod import DEFAULT_PERIOD, Container, DeviceReport, Pod, QoS, Resources
from nri_plugin.model.pod_spec import cgroup_parent
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.allocator.read import read_request
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine
from nri_plugin.whatif.device_manager import DeviceManager
from nri_plugin.whatif.simulator import Simulator, container_id

# Of one machine. The largest that are sold have about 2,000 CPUs and 64 NUMA nodes.
MAX_CPUS, MAX_CACHES, MAX_NUMA_NODES = 4096, 512, 128
MAX_PODS, MAX_CONTAINERS = 8192, 32_768
# A state's parts are the keys of caches, and a small packed state can have very long ones.
_MAX_MACHINE_BYTES, _MAX_SETTINGS_BYTES = 512 << 10, 256 << 10
_MAX_CPULIST_BYTES, _CACHED_CPULIST_BYTES = 32 << 10, 256

_IN_SHARED_POOL = ("shared", "untouched")
_CODES = {code.value: code for code in Code}


def restore(
    state: NodeState,
    namespace_labels: Callable[[str], Mapping[str, str] | None] = NO_PROBES.namespace_labels,
    *,
    whole: Collection[str] | None = None,
) -> Simulator:
    """Raises BadState. The model refuses what cannot be placed, even if its node has no way to refuse.

    Given `whole`, it keeps those UIDs and the pods with places, and sums up the rest. That is smaller
    and decides the same, but is not for showing.
    """
    if len(state.pods) > MAX_PODS or sum([len(pod.containers) for pod in state.pods]) > MAX_CONTAINERS:
        raise BadState(f"its state has more than {MAX_PODS} pods or {MAX_CONTAINERS} containers")
    try:
        domains, free_pages = _domains(bytes(state.machine)), state.free_hugepages
        model = Simulator(
            domains,
            *_circumstances(bytes(state.config), bytes(state.kubelet)),
            abilities=Abilities(cgroups=state.cgroups),
            probes=Probes(lambda: free_pages, namespace_labels),
        )
        model.engine.introduce(state.runtime)
        if state.device_stock:
            manager = DeviceManager.of(state.device_stock, domains.machine, model.engine.view.kubelet)
            model.set_devices(state.devices, manager)
        for pod in state.pods if whole is None else _merge_shared(state.pods, whole):
            _install(model.engine, pod, state.runtime)
        if state.withheld:
            model.engine.withhold(_cpus(state.withheld))
    except (ValueError, LookupError, ArithmeticError) as error:
        raise BadState(f"its state makes no sense: {type(error).__name__}: {error}") from None
    return model


def machine_of(state: NodeState) -> Machine:
    """Raises BadState."""
    return domains_of(state).machine


def domains_of(state: NodeState) -> Domains:
    """Raises BadState."""
    try:
        return _domains(bytes(state.machine))
    except (ValueError, LookupError, ArithmeticError) as error:
        raise BadState(f"its machine makes no sense: {error}") from None


def config_with_profiles(placement: Placement) -> Config | None:
    """Return a node's config if it gives pods settings. Nodes that give the same ones share the object."""
    try:
        return _with_profiles(config_in(placement.text))
    except (BadState, ValueError):
        return None


@lru_cache(maxsize=256)
def _with_profiles(config: bytes) -> Config | None:
    if not _read_config(config).profiles:
        return None
    settings = {key: value for key, value in msgspec.json.decode(config).items() if "reserved" not in key}
    return _read_config(msgspec.json.encode(settings))


def _merge_shared(pods: list[PodState], whole: Collection[str]) -> Iterator[PodState]:
    """All the pods without a place matter only by their total request, so one stands in for them."""
    millicpu = 0
    for pod in pods:
        if pod.located or pod.stopped or pod.uid in whole:
            yield pod
        else:
            millicpu += sum(each.size.millicpu for each in pod.containers if each.mode in _IN_SHARED_POOL)
    if millicpu:
        yield PodState(
            "others", "", "others", QoS.BURSTABLE, containers=[ContainerState("all", SizeState(millicpu))]
        )


def _install(engine: Engine, state: PodState, runtime: str) -> None:
    uid, config = state.uid, engine.view.config
    total = _resources(state.total or SizeState())
    parent = cgroup_parent(uid, state.qos)
    names = uid, uid, state.namespace, state.name
    pod = Pod(*names, state.qos, state.labels, state.annotations, parent, state.handler, total)
    engine.run_pod(pod)
    for each in state.containers:
        request = _request(pod, state, each, config, runtime)
        id_, cpus, mems = container_id(uid, each.name), _cpus(each.runs_on or each.cpus), _cpus(each.mems)
        # One that is not in the platform cgroup, and should be, has a note that says so.
        path = f"/{config.platform.name}/{id_}" if request.mode is Mode.PLATFORM else ""
        container = Container(id_, uid, each.name, request.resources, cpus, mems, path)
        engine.install(container, _grant(request, each), _cpus(each.preset))
    stopped = {name: LastPlace.parse(*last) for name, last in state.stopped.items()}
    engine.install_reservations(uid, stopped, _cpus(state.earmarked), _cpus(state.for_replicas))
    for name, notes in state.refused.items():
        id_ = container_id(uid, name)
        engine.install_refusal(Decision(pod, name, id_, Class.REFUSED, Trigger.CREATED, _reasons(notes)))


def _request(pod: Pod, owner: PodState, state: ContainerState, config: Config, runtime: str) -> Request:
    resources, mode = _resources(state.size), Mode[state.mode.upper()]
    if mode is Mode.EXCLUSIVE or (mode is Mode.SHARED and owner.located):
        labels = owner.namespace_labels
        request = read_request(pod, state.name, resources, config, runtime=runtime, namespace_labels=labels)
        request.warnings, request.problems = request.lenient_warnings if request.located else (), ()
    else:
        request = Request(pod, state.name, resources)
    request.mode, request.why = mode, state.why
    if state.devices or state.unlocated_devices:
        counts = {node: max(1, count) for node, count in state.devices.items()}
        request.devices = DeviceReport(counts, state.unlocated_devices)
    return request


def _grant(request: Request, state: ContainerState) -> Grant:
    grant = Grant(request, notes=_reasons(state.notes))
    if request.mode is Mode.UNTOUCHED:
        return grant
    cpus, grant.memory_bound = _cpus(state.cpus), state.memory_bound
    grant.mems = _cpus(state.mems) if cpus and request.local_memory else EMPTY
    grant.free_before = None if state.free_before is None else CpuSet.parse(state.free_before)
    if request.mode is not Mode.EXCLUSIVE:
        grant.domain = cpus
    elif cpus:
        grant.exclusive, grant.taken = cpus, _cpus(state.taken) or cpus
        grant.held, grant.domain = _cpus(state.held) or grant.taken, _cpus(state.domain)
    return grant


def _resources(size: SizeState) -> Resources:
    return Resources(
        size.millicpu,
        size.limit * DEFAULT_PERIOD // 1000,
        memory=size.memory,
        hugepages=size.hugepages,
        memory_request=size.memory_request,
    )


def _reasons(notes: ReasonStates) -> tuple[Reason, ...]:
    return tuple(Reason(_CODES.get(code, Code.UNKNOWN), text) for code, text in notes)


def _cpus(text: str) -> CpuSet:
    return _short_cpus(text) if len(text) <= _CACHED_CPULIST_BYTES else _parse_cpus(text)


def _parse_cpus(text: str) -> CpuSet:
    if len(text) > _MAX_CPULIST_BYTES:
        raise ValueError(f"it has a list of CPUs of over {_MAX_CPULIST_BYTES >> 10} KiB")
    if (cpus := CpuSet.parse(text)).mask >> MAX_CPUS:
        raise ValueError(f"it names a CPU past {MAX_CPUS - 1}, the highest that is supported")
    return cpus


_short_cpus = lru_cache(maxsize=1 << 14)(_parse_cpus)


def _decode_cpus(kind: type, text: object) -> CpuSet:
    return _cpus(str(text))


@lru_cache(maxsize=256)
def _domains(machine: bytes) -> Domains:
    if len(machine) > _MAX_MACHINE_BYTES:
        raise ValueError(f"it takes over {_MAX_MACHINE_BYTES >> 10} KiB to describe")
    found = msgspec.json.decode(machine, type=Machine, dec_hook=_decode_cpus)
    if len(found.nodes) > MAX_NUMA_NODES or any(not 0 <= node.id < MAX_CPUS for node in found.nodes):
        raise ValueError(f"it has more than {MAX_NUMA_NODES} NUMA nodes, or one with an impossible id")
    if max(map(len, (found.l3, found.sockets, found.kinds))) > MAX_CACHES or len(found.cores) > MAX_CPUS:
        raise ValueError(f"it has more than {MAX_CACHES} L3 caches or sockets, or more cores than CPUs")
    return Domains(found)


@lru_cache(maxsize=256)
def _read_config(config: bytes) -> Config:
    """Decode a state's config. Equal ones give the same object. Raises ValueError."""
    return msgspec.json.decode(_bounded(config), type=Config)


@lru_cache(maxsize=256)
def _circumstances(config: bytes, kubelet: bytes) -> tuple[Config, KubeletSettings]:
    settings = msgspec.json.decode(_bounded(kubelet), type=KubeletSettings, dec_hook=_decode_cpus)
    return _read_config(config), settings


def _bounded(settings: bytes) -> bytes:
    if len(settings) > _MAX_SETTINGS_BYTES:
        raise ValueError(f"its config or kubelet's settings take over {_MAX_SETTINGS_BYTES >> 10} KiB")
    return settings
