"""A pod as its author wrote it, which says more than the cgroup values that the runtime passes on."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from nri_plugin.model.annotation_keys import concerning_us
from nri_plugin.model.pod import Pod, QoS, Resources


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
    claims: tuple[
        tuple[str, str], ...
    ] = ()  # the pod's name for a claim, and one request of it or "" for all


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
        """None for an ephemeral container, as `kubectl debug` adds: no other kind can join a pod."""
        return next((each for each in self.containers if each.name == name), None)

    def lasting_from(self, name: str) -> Resources | None:
        """What the pod needs from this container's start on, if init containers have finished by then."""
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

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


def as_pod(manifest: PodManifest, uid: str, runtime_handler: str = "") -> Pod:
    """The sandbox that kubelet would start for it."""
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
    """What kube-scheduler counts for a pod: millicpu, bytes, devices, and the pod itself."""
    lasting, devices = Counter[str](), Counter[str]()
    for each in spec.containers:
        devices |= lasting + Counter(each.device_counts)
        lasting += Counter(() if each.finishes else each.device_counts)
    pages = {f"hugepages-{size}": amount for size, amount in spec.requested_hugepages.items()}
    cpu, memory = spec.total.millicpu + spec.overhead.millicpu, spec.requested_memory + spec.overhead.memory
    return devices + Counter(pages | {"cpu": cpu, "memory": memory, "pods": 1})
