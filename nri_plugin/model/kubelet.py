"""kubelet's settings, as far as placement depends on them."""

from dataclasses import dataclass

from nri_plugin.topology.cpuset import EMPTY, CpuSet


@dataclass(frozen=True)
class KubeletSettings:
    """What kubelet's own settings mean for ours."""

    reserved_cpus: CpuSet = EMPTY
    static_cpu_policy: bool = False
    cpus: CpuSet | None = None  # all that `kubepods` has; None if it has every CPU, or is not to be seen
    topology_policy: str = ""  # its topology manager's, in lower case; empty if it is not to be seen
    runtime_cpus: CpuSet = EMPTY  # where CRI-O puts containers of its own accord
    static_memory_policy: bool = False
    topology_scope: str = ""  # "container" or "pod"; empty if it is not to be seen


DEFAULT_KUBELET = KubeletSettings()
