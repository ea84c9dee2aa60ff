"""What each CPU may be used for, before any pod has asked."""

from itertools import islice

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import DEFAULT_KUBELET, KubeletSettings
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine


class Pools:
    """The machine's CPUs, split by what they may be used for."""

    def __init__(self, machine: Machine, config: Config, kubelet: KubeletSettings = DEFAULT_KUBELET) -> None:
        self.kubelet = kubelet
        self.for_pods = (machine.online & (kubelet.cpus or machine.online)) or machine.online
        """All that `kubepods` has. The kernel ignores a cpuset outside it."""
        scheduled = (machine.online - machine.isolated) or machine.online
        usable = (self.for_pods & scheduled) or self.for_pods
        asked = _asked_to_reserve(machine, scheduled, config, kubelet) | kubelet.runtime_cpus

        self.reserved = asked & usable
        """For the system and platform pods; never exclusive."""
        self.outside = (asked & scheduled) - usable
        """Reserved too, but out of every pod's reach."""
        self.allocatable = usable - self.reserved
        """Can become exclusive."""
        self.isolated = self.for_pods - usable - asked
        """Only for containers that ask for them."""
        self.shareable = (self.allocatable if config.strict_reservation else usable) or usable
        """The shared pool of an empty node."""

        warnings = []
        if missing := asked - machine.online:
            warnings.append(f"reserved CPUs {missing} are not online on this machine")
        if isolated := asked & machine.online - scheduled:
            warnings.append(f"reserved CPUs {isolated} are isolated by the kernel, so no pod runs on them")
        if self.isolated and not self.allocatable:
            warnings.append(
                f"CPUs {self.isolated} are isolated by the kernel and the others are reserved, so only "
                f"containers with cpus{OURS}: isolated are pinned; isolate or reserve fewer"
            )
        elif not self.allocatable:
            warnings.append("every CPU is reserved, so all containers run shared; reserve fewer")
        self.warnings = tuple(warnings)


def _asked_to_reserve(machine: Machine, usable: CpuSet, config: Config, kubelet: KubeletSettings) -> CpuSet:
    if (listed := config.listed_reserved_cpus()) is not None:
        return listed
    if config.reserved_cores is None and kubelet.reserved_cpus:
        return kubelet.reserved_cpus
    cores = filter(None, (core & usable for core in machine.cores))
    count = 1 if config.reserved_cores is None else config.reserved_cores
    return CpuSet.union(islice(cores, min(count, len(usable))))
