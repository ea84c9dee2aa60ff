"""A node's state as versioned data: export it from an engine, and restore one that decides the same.

It leaves the node, so it holds only what placement and its reports need. Of a pod that neither has nor
wants a place of its own, that is its names and its CPU request: no labels, annotations or memory.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

import msgspec
from msgspec import Raw, Struct

from nri_plugin.engine._fit import Model, container_id
from nri_plugin.engine._waiting import cgroup_parent
from nri_plugin.engine.changes import Class, Decision, Trigger
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.ports import NO_PROBES, Abilities
from nri_plugin.policy._plan import PLAN_KEY, RETRY_KEY
from nri_plugin.policy._spec import PodSpec
from nri_plugin.policy.claims import LastPlace
from nri_plugin.policy.config import Config
from nri_plugin.policy.ledger import Grant
from nri_plugin.policy.pools import Kubelet
from nri_plugin.policy.reasons import Code, Reason
from nri_plugin.policy.request import Mode, Request, read_request
from nri_plugin.policy.workload import Container, Pod, QoS, Resources
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.machine import Machine, Node

# It rises only when an older reader would decide wrongly. New fields have defaults, and are skipped.
VERSION = 1

_MEMORY_BITS = 11
_IN_SHARED_POOL = ("shared", "untouched")
_CODES = {code.value: code for code in Code}

Notes = tuple[tuple[str, str], ...]  # each a code and a text


class BadState(Exception):
    """A state that this release cannot read."""


class _Data(Struct, omit_defaults=True, rename="camel", gc=False):
    pass


class Size(_Data):
    """What a container or a whole pod asks for."""

    millicpu: int = 0
    memory: int = 0
    memory_request: int | None = None
    hugepages: dict[int, int] = {}


class ContainerState(_Data):
    """A running container, with its grant. Sets of CPUs and nodes are cpulists."""

    name: str
    size: Size
    mode: str = "shared"  # the kind of CPUs that it asks for
    why: str = ""
    cpus: str = ""
    taken: str = ""  # if an exclusive container's differ from `cpus`
    held: str = ""  # if these differ from `taken`
    mems: str = ""
    free_before: str | None = None
    devices: dict[int, int] = {}  # how many are on each NUMA node
    notes: Notes = ()


class PodState(_Data):
    """A pod, with what it holds and what it would like to have back."""

    uid: str
    namespace: str
    name: str
    qos: QoS
    located: bool = False  # whether it has or wants a place; only then are the next four given
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    handler: str = ""
    total: Size | None = None
    containers: list[ContainerState] = []
    stopped: dict[str, tuple[str, str, int, int]] = {}  # by container, the fields of LastPlace
    earmarked: str = ""
    for_replicas: str = ""
    refused: dict[str, Notes] = {}  # by container


class NodeState(_Data):
    """All that an engine's next decision depends on."""

    version: int
    # These three stay encoded, so that nodes that are alike can share what is built from them.
    machine: Raw
    config: Raw
    kubelet: Raw
    cgroups: bool = True
    withheld: str = ""
    free_hugepages: dict[int, dict[int, int]] = {}
    pods: list[PodState] = []
    requested: dict[str, int] = {}  # by all its pods together, as `requests_of` names the resources

    def without(self, uids: Collection[str]) -> "NodeState":
        return msgspec.structs.replace(self, pods=[pod for pod in self.pods if pod.uid not in uids])


def encode(state: NodeState) -> str:
    return msgspec.json.encode(state).decode()


def decode(text: str) -> NodeState:
    """Raises BadState."""
    try:
        state = msgspec.json.decode(text, type=NodeState)
    except (msgspec.DecodeError, RecursionError) as error:
        raise BadState(f"its state cannot be read: {error}") from None
    check_version(state.version)
    return state


def check_version(version: int) -> None:
    if version > VERSION:
        raise BadState(f"its state has version {version}, and this release reads {VERSION}; upgrade it")


# From an engine


def export(engine: Engine) -> NodeState:
    pods: dict[str, PodState] = {}

    def entry(pod: Pod, located: bool = False) -> PodState:
        if not (state := pods.get(pod.uid)):
            state = pods[pod.uid] = PodState(pod.uid, pod.namespace, pod.name, pod.qos)
        if located and not state.located:
            state.located, state.handler, state.total = True, pod.runtime_handler, _size(pod.total)
            state.labels = {key: value for key, value in sorted(pod.labels.items()) if _is_own_label(key)}
            state.annotations = {key: text for key, text in sorted(pod.annotations.items()) if _steers(key)}
        return state

    for pod in engine.pods():
        entry(pod)
    for container, grant, notes in engine.placed():
        entry(grant.request.pod, grant.request.located).containers.append(_running(container, grant, notes))
    for refusal in engine.journal.refusals():
        entry(refusal.pod).refused[refusal.container] = _notes(refusal.reasons)
    claims = engine.ledger.claims
    for uid, state in pods.items():
        state.stopped = {name: last.spelled() for name, last in claims.stopped_of(uid).items()}
        state.earmarked, state.for_replicas = str(claims.earmark_of(uid)), str(claims.kept_for_replicas(uid))

    has_pages = any(any(node.hugepages.values()) for node in engine.machine.nodes)
    free_pages = engine.probes.free_hugepages() if has_pages else {}
    return NodeState(
        VERSION,
        _raw(_rounded(engine.machine)),
        _raw(_settings(engine.config)),
        _raw(engine.kubelet),
        engine.abilities.cgroups,
        str(engine.ledger.withheld),
        {node: dict(pages) for node, pages in free_pages.items()},
        list(pods.values()),
        _requested(engine),
    )


def requests_of(spec: PodSpec) -> Counter[str]:
    """What kube-scheduler counts for a pod: millicpu, bytes, devices, and the pod itself."""
    lasting, devices = Counter[str](), Counter[str]()
    for each in spec.containers:
        devices |= lasting + Counter(each.device_counts)
        lasting += Counter(() if each.finishes else each.device_counts)
    pages = {f"hugepages-{size}": amount for size, amount in spec.requested_hugepages.items()}
    cpu, memory = spec.total.millicpu + spec.overhead.millicpu, spec.requested_memory + spec.overhead.memory
    return devices + Counter(pages | {"cpu": cpu, "memory": memory, "pods": 1})


def _requested(engine: Engine) -> dict[str, int]:
    """By the pods' specs, or where those are not known by what their containers count for."""
    total = sum(
        (requests_of(each.spec) for each in engine.probes.manifests() if not each.mirror), Counter[str]()
    )
    total["pods"] += sum(not engine.probes.manifest(pod.uid) for pod in engine.pods())
    for _, grant, _ in engine.placed():
        if not engine.probes.manifest(grant.request.pod.uid):
            total.update(cpu=grant.request.resources.millicpu, memory=grant.request.resources.counted_memory)
    return dict(sorted((+total).items()))


def _is_own_label(key: str) -> bool:
    """kubelet adds labels to each sandbox that only repeat its names."""
    return not key.startswith(("io.kubernetes.", "io.cri-containerd."))


def _steers(key: str) -> bool:
    return key not in (PLAN_KEY, RETRY_KEY) and not key.startswith("kubernetes.io/")


def _asking(request: Request) -> ContainerState:
    resources = request.resources
    size = _size(resources) if request.located else Size(resources.millicpu)
    devices = {node: request.device_counts.get(node, 0) for node in request.devices}
    return ContainerState(request.name, size, request.mode.name.lower(), request.why, devices=devices)


def _running(container: Container, grant: Grant, notes: tuple[Reason, ...]) -> ContainerState:
    request, state = grant.request, _asking(grant.request)
    # A located container's warnings come back when its annotations are read again.
    state.notes = _notes((*grant.notes, *(() if request.located else request.warnings), *notes))
    if grant.mode is Mode.UNTOUCHED:
        state.cpus, state.mems = str(container.cpus), str(container.mems)
    elif grant.cpus:
        state.cpus, state.mems = str(grant.cpus), str(grant.mems)
        state.taken = "" if grant.taken in (grant.cpus, EMPTY) else str(grant.taken)
        state.held = "" if grant.held == grant.taken else str(grant.held)
        state.free_before = None if grant.free_before is None else str(grant.free_before)
    return state


def _size(resources: Resources) -> Size:
    pages = {size: limit for size, limit in resources.hugepages.items() if limit}
    return Size(resources.millicpu, resources.memory, resources.memory_request, pages)


def _notes(reasons: tuple[Reason, ...]) -> Notes:
    return tuple((reason.code.value, reason.text) for reason in reasons)


def _settings(config: Config) -> dict[str, object]:
    """Only those that are set, so that a new key troubles an older reader only where it is used."""
    usual = msgspec.to_builtins(Config())
    return {key: value for key, value in msgspec.to_builtins(config).items() if value != usual[key]}


def _rounded(machine: Machine) -> Machine:
    """Servers of one model differ by a few pages. With memory rounded down by up to 0.1%, they are equal."""

    def round_down(node: Node) -> Node:
        if not node.memory_bytes:
            return node
        spare_bits = max(0, node.memory_bytes.bit_length() - _MEMORY_BITS)
        return replace(node, memory_bytes=node.memory_bytes >> spare_bits << spare_bits)

    return replace(machine, nodes=tuple(map(round_down, machine.nodes)), pci=())


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value, enc_hook=str))


# To an engine


def restore(
    state: NodeState,
    namespace_labels: Callable[[str], Mapping[str, str] | None] = NO_PROBES.namespace_labels,
    *,
    whole: Collection[str] | None = None,
) -> Model:
    """Raises BadState. The model refuses what cannot be placed, even if its node has no way to refuse.

    Given `whole`, it keeps those UIDs and the pods with places, and sums up the rest. That is smaller
    and decides the same, but is not for showing.
    """
    try:
        domains, free_pages = _domains(bytes(state.machine)), state.free_hugepages
        model = Model(
            domains.machine,
            *_circumstances(bytes(state.config), bytes(state.kubelet)),
            abilities=Abilities(cgroups=state.cgroups),
            namespace_labels=namespace_labels,
            free_hugepages=lambda: free_pages,
            domains=domains,
        )
        for pod in state.pods if whole is None else _merge_shared(state.pods, whole):
            _install(model.engine, pod)
        if state.withheld:
            model.engine.withhold(_cpus(state.withheld))
    except (ValueError, LookupError, ArithmeticError) as error:
        raise BadState(f"its state makes no sense: {type(error).__name__}: {error}") from None
    return model


def machine_of(state: NodeState) -> Machine:
    """Raises BadState."""
    try:
        return _domains(bytes(state.machine)).machine
    except (ValueError, LookupError, ArithmeticError) as error:
        raise BadState(f"its machine makes no sense: {error}") from None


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
            "others", "", "others", QoS.BURSTABLE, containers=[ContainerState("all", Size(millicpu))]
        )


def _install(engine: Engine, state: PodState) -> None:
    uid, claims = state.uid, engine.ledger.claims
    total = _resources(state.total or Size())
    parent = cgroup_parent(uid, state.qos)
    names = uid, uid, state.namespace, state.name
    pod = Pod(*names, state.qos, state.labels, state.annotations, parent, state.handler, total)
    engine.run_pod(pod)
    for each in state.containers:
        request = _request(pod, each, engine.config)
        id_, cpus, mems = container_id(uid, each.name), _cpus(each.cpus), _cpus(each.mems)
        engine.install(Container(id_, uid, each.name, request.resources, cpus, mems), _grant(request, each))
    for name, last in state.stopped.items():
        claims.stopped(uid, name, LastPlace.parse(*last))
    if state.earmarked:
        claims.earmark(uid, _cpus(state.earmarked))
    if state.for_replicas:
        claims.keep_for_replicas(uid, _cpus(state.for_replicas))
    for name, notes in state.refused.items():
        id_ = container_id(uid, name)
        engine.journal.refused(Decision(pod, name, id_, Class.REFUSED, Trigger.CREATED, _reasons(notes)))


def _request(pod: Pod, state: ContainerState, config: Config) -> Request:
    resources, mode = _resources(state.size), Mode[state.mode.upper()]
    if mode is Mode.EXCLUSIVE or (mode is Mode.SHARED and pod.annotations):
        request = read_request(pod, state.name, resources, config)
        request.warnings, request.problems = request.lenient_warnings if request.located else (), ()
    else:
        request = Request(pod, state.name, resources)
    request.mode, request.why = mode, state.why
    if state.devices:
        request.devices = CpuSet.of(state.devices)
        request.device_counts = {node: count for node, count in state.devices.items() if count}
    return request


def _grant(request: Request, state: ContainerState) -> Grant:
    grant = Grant(request, request.mode, notes=_reasons(state.notes))
    if request.mode is Mode.UNTOUCHED:
        return grant
    grant.cpus, grant.mems = _cpus(state.cpus), _cpus(state.mems)
    grant.free_before = None if state.free_before is None else CpuSet.parse(state.free_before)
    if request.mode is Mode.EXCLUSIVE and not grant.cpus:
        grant.mode = Mode.SHARED  # it fell back
    elif request.mode is Mode.EXCLUSIVE:
        grant.taken = _cpus(state.taken) or grant.cpus
        grant.held = _cpus(state.held) or grant.taken
    return grant


def _resources(size: Size) -> Resources:
    return Resources(
        size.millicpu, memory=size.memory, hugepages=size.hugepages, memory_request=size.memory_request
    )


def _reasons(notes: Notes) -> tuple[Reason, ...]:
    return tuple(Reason(_CODES.get(code, Code.UNKNOWN), text) for code, text in notes)


_cpus = lru_cache(maxsize=1 << 14)(CpuSet.parse)


def _decode_cpus(kind: type, text: object) -> CpuSet:
    return CpuSet.parse(str(text))


@lru_cache(maxsize=256)
def _domains(machine: bytes) -> Domains:
    return Domains(msgspec.json.decode(machine, type=Machine, dec_hook=_decode_cpus))


@lru_cache(maxsize=256)
def _circumstances(config: bytes, kubelet: bytes) -> tuple[Config, Kubelet]:
    settings = msgspec.json.decode(config, type=Config)
    return settings, msgspec.json.decode(kubelet, type=Kubelet, dec_hook=_decode_cpus)
