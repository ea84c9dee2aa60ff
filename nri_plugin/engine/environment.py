"""What the engine and the runtime edges need of the world. Each default does nothing."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import LastPlace
from nri_plugin.model.pod import Container, DeviceReport, Pod
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.topology.cpuset import EMPTY, CpuSet


@dataclass(frozen=True)
class Abilities:
    """What the way that we reach the runtime lets us do."""

    intercept: bool = True  # act before creation: refuse, choose the cgroup, leave a record
    cgroups: bool = True  # there are memory-node masks and CFS quotas


@dataclass(frozen=True)
class Probes:
    """Quick look-ups in sysfs or a cache, made only for a container that needs them."""

    # node id -> page size in bytes -> free pages
    free_hugepages: Callable[[], Mapping[int, Mapping[int, int]]] = dict
    # None while the namespace is not known
    namespace_labels: Callable[[str], Mapping[str, str] | None] = lambda namespace: None
    # the ids of the NUMA nodes of a container's devices
    device_nodes: Callable[[Pod, Container], CpuSet] = lambda pod, container: EMPTY
    # the same in more detail; None where only `device_nodes` knows
    devices: Callable[[Pod, Container], DeviceReport | None] = lambda pod, container: None
    # by UID, from the pod watch; None for a pod that it does not know
    manifest: Callable[[str], PodManifest | None] = lambda uid: None
    # of the pods that are bound to this node and have not finished
    manifests: Callable[[], Iterable[PodManifest]] = tuple
    # given the UIDs of all the pods: where their containers were when the plugin last ran, by UID and name
    last_places: Callable[[Collection[str]], Mapping[str, Mapping[str, LastPlace]]] = lambda uids: {}


ALL_ABILITIES = Abilities()
NO_PROBES = Probes()


@dataclass(frozen=True, slots=True)
class Permissions:
    """What may be changed, as `dryRun`, kubelet's CPU policy and our way to the runtime allow."""

    dry_run: bool  # decisions are only reported; this one is for wording, and the rest for acting
    cpusets: bool  # set containers' CPUs
    memory_nodes: bool  # and their memory nodes and CFS quotas
    refuse: bool  # fail a creation or a resize
    shape_creation: bool  # choose a new container's cgroup and environment, and leave a record on it
    host: bool  # set the cgroups above the containers

    @classmethod
    def of(cls, config: Config, kubelet: KubeletSettings, abilities: Abilities) -> "Permissions":
        act = not config.dry_run
        cpusets = act and not kubelet.static_cpu_policy
        return cls(
            dry_run=config.dry_run,
            cpusets=cpusets,
            memory_nodes=cpusets and abilities.cgroups,
            refuse=act and abilities.intercept,
            shape_creation=act and abilities.intercept,
            host=act and abilities.cgroups,
        )
