"""A pod as its author wrote it, which says more than the cgroup values that the runtime passes on."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from nri_plugin.model.annotation_keys import concerning_us
from nri_plugin.model.pod import Pod, QoS, Resources

HUGEPAGES = "hugepages-"  # a page size follows, in a resource's name


@dataclass(frozen=True)
class ContainerSpec:
    """One init, sidecar or app container of a pod."""

    name: str
    resources: Resources  # what kubelet would tell the runtime, with the pod's limits where it has none
    init: bool  # sidecars included
    finishes: bool  # an init container that exits before the next one starts
    devices: tuple[str, ...]  # the extended resources that it asks for, such as nvidia.com/gpu
    # Its own requests, as the scheduler counts them: during a resize, the larger of the old and the new.
    requested_millicpu: int = 0
    requested_memory: int = 0  # in bytes
    fixed_cpu: bool = False  # it has a CPU limit of its own, and requests just that
    device_counts: Mapping[str, int] = field(default_factory=dict)  # by extended resource
    # The pod's name for each claim, and one request of it or "" for all.
    claims: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class PodSpec:
    """A pod's class, size and containers."""

    qos: QoS
    total: Resources  # `millicpu` is what the scheduler counts, less the overhead
    containers: tuple[ContainerSpec, ...]  # in the order in which they start
    runtime_class: str
    pod_level: bool = False  # it has `resources` of its own, besides its containers'
    requested_memory: int = 0  # in bytes, less the overhead
    requested_hugepages: Mapping[int, int] = field(default_factory=dict)  # page size -> bytes
    overhead: Resources = field(default_factory=Resources)  # its RuntimeClass's, which no container gets

    def container(self, name: str) -> ContainerSpec | None:
        """Find a container. Only an ephemeral one, as `kubectl debug` adds, is not in the spec."""
        return next((each for each in self.containers if each.name == name), None)

    def lasting_from(self, name: str) -> Resources | None:
        """Return what the pod needs from this container's start on, if init containers precede it."""
        finishing = [index for index, each in enumerate(self.containers) if each.finishes]
        if self.pod_level or not finishing:
            return None
        if name not in [each.name for each in self.containers[finishing[-1] + 1 :]]:
            return None
        lasting = [each.resources for each in self.containers if not each.finishes]
        memory = min(sum(each.memory for each in lasting), self.total.memory)
        return replace(self.total, millicpu=sum(each.millicpu for each in lasting), memory=memory)


@dataclass(frozen=True)
class PodManifest:
    """One pod, from a file or from the API server. Only the latter has the fields after `spec`."""

    namespace: str
    name: str
    labels: Mapping[str, str]
    annotations: Mapping[str, str]
    spec: PodSpec
    uid: str = ""
    phase: str = ""
    deleting: bool = False
    node: str = ""  # empty until it is bound
    mirror: bool = False  # it stands for a static pod, which the runtime knows by another UID
    # From the pod's name for a claim to the ResourceClaim's, which is empty until that is made.
    claims: Mapping[str, str] = field(default_factory=dict)
    # By container, each device of its claims as a driver and POOL/NAME. Only the extender looks them up.
    claimed: Mapping[str, tuple[tuple[str, str], ...]] | None = None

    def claims_of(self, container: ContainerSpec) -> set[tuple[str, str]]:
        """Return a container's ResourceClaims, each with the one request that it takes, or "" for all."""
        # A claim that no container names is a network device's, which they all share.
        named = {name for each in self.spec.containers for name, _ in each.claims}
        own = {*container.claims, *((name, "") for name in self.claims.keys() - named)}
        return {(self.claims[name], request) for name, request in own if self.claims.get(name)}

    @property
    def asks_for_devices(self) -> bool:
        return bool(self.claims) or any(each.devices or each.claims for each in self.spec.containers)

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def as_pod(manifest: PodManifest, uid: str, runtime_handler: str = "") -> Pod:
    """Return the sandbox that kubelet would start for it."""
    qos = manifest.spec.qos
    return Pod(
        id=uid,
        uid=uid,
        namespace=manifest.namespace,
        name=manifest.name,
        qos=qos,
        labels=manifest.labels,
        annotations=concerning_us(manifest.annotations),
        cgroup_parent=cgroup_parent(uid, qos),
        runtime_handler=runtime_handler or manifest.spec.runtime_class,
        total=manifest.spec.total,
    )


def cgroup_parent(uid: str, qos: QoS) -> str:
    return f"/kubepods/pod{uid}" if qos is QoS.GUARANTEED else f"/kubepods/{qos.lower()}/pod{uid}"


def requests_of(spec: PodSpec) -> Counter[str]:
    """Return what kube-scheduler counts for a pod: millicpu, bytes, devices, and the pod itself."""
    devices = peak_use((each.device_counts, each.finishes) for each in spec.containers)
    pages = {f"{HUGEPAGES}{size}": amount for size, amount in spec.requested_hugepages.items()}
    cpu, memory = spec.total.millicpu + spec.overhead.millicpu, spec.requested_memory + spec.overhead.memory
    return +Counter(devices | pages | {"cpu": cpu, "memory": memory, "pods": 1})


def peak_use(containers: Iterable[tuple[Mapping[str, int], bool]]) -> dict[str, int]:
    """Return the most of each resource that is in use at once, as containers start in turn.

    Each container is given as its amounts, and whether it finishes before the next one starts.
    """
    running: Counter[str] = Counter()
    peak: dict[str, int] = {}
    for amounts, finishes in containers:
        for name, amount in amounts.items():
            peak[name] = max(peak.get(name, 0), running[name] + amount)
        if not finishes:
            running.update(amounts)
    return peak
