"""What a node's decisions rest on: its machine, config, kubelet and runtime, and look-ups in the world."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from nri_plugin.model.cgroup_names import parse_pod_cgroup, top_level_of
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import LastPlace
from nri_plugin.model.pod import NO_DEVICES, Container, DeviceReport, Pod
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.policy.ledger.pools import Pools
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains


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
    devices: Callable[[Pod, Container], DeviceReport] = lambda pod, container: NO_DEVICES
    # by UID, from the pod watch; None for a pod that it does not know
    manifest: Callable[[str], PodManifest | None] = lambda uid: None
    # of the pods that are bound to this node and have not finished
    manifests: Callable[[], Iterable[PodManifest]] = tuple
    # given the UIDs of all the pods: where their containers were when the plugin last ran, by UID and name
    last_places: Callable[[Collection[str]], Mapping[str, Mapping[str, LastPlace]]] = lambda uids: {}
    # whether an earlier run of the plugin has left settings in force on the host
    has_acted: Callable[[], bool] = bool
    # given some nodes' ids: the bytes that each could give out now
    available_memory: Callable[[CpuSet], Mapping[int, int]] = lambda nodes: {}


ALL_ABILITIES = Abilities()
NO_PROBES = Probes()
OutOfTime = Callable[[], bool]  # says when work that can wait should stop


@dataclass(frozen=True, slots=True)
class Permissions:
    """What may be changed, as `dryRun`, kubelet's CPU policy and our way to the runtime allow."""

    dry_run: bool  # decisions are only reported; this one is for wording, and the rest for acting
    cpusets: bool  # set containers' CPUs
    memory_nodes: bool  # and their memory nodes and CFS quotas
    refuse: bool  # fail a creation or a resize
    shape_creation: bool  # choose a new container's cgroup and environment, and leave a record on it
    release: bool  # give containers back what kubelet would have given them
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
            release=config.dry_run and not kubelet.static_cpu_policy,
            host=act and abilities.cgroups,
        )


def never() -> bool:
    return False


@dataclass(frozen=True)
class Environment:
    """All that an engine's decisions depend on, other than the pods. A reload makes a new one."""

    domains: Domains
    config: Config
    kubelet: KubeletSettings
    abilities: Abilities
    probes: Probes
    runtime: str = ""  # its name, in lower case

    @cached_property
    def permissions(self) -> Permissions:
        return Permissions.of(self.config, self.kubelet, self.abilities)

    @cached_property
    def pools(self) -> Pools:
        return Pools(self.domains.machine, self.config, self.kubelet)

    def namespace_labels(self, pod: Pod) -> Mapping[str, str] | None:
        """Return the labels of the pod's namespace, if the config tests any and they are known."""
        return self.probes.namespace_labels(pod.namespace) if self.config.namespace_label_keys else None

    def has_settings(self, pod: Pod) -> bool:
        """Return whether an annotation or a profile says anything of the pod."""
        if any(not key.startswith("kubernetes.io/") for key in pod.annotations):
            return True
        return bool(
            self.config.profile_index.match(pod.namespace, pod.labels, self.namespace_labels(pod)).keys
        )

    def platform_path(self, pod: Pod, container: Container) -> str:
        """Return the cgroups path that moves a new container to the platform cgroup, if it can be moved."""
        if not (cgroup := parse_pod_cgroup(pod.cgroup_parent)):
            return ""
        return cgroup.hierarchy.container_path(self.config.platform.name, container.id, container.cgroup_path)

    def in_platform_cgroup(self, container: Container) -> bool:
        return top_level_of(container.cgroup_path) == self.config.platform.name
