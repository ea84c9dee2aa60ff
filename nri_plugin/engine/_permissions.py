"""What the plugin may change on this node."""

from dataclasses import dataclass

from nri_plugin.engine.ports import Abilities
from nri_plugin.policy.config import Config
from nri_plugin.policy.pools import Kubelet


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
    def of(cls, config: Config, kubelet: Kubelet, abilities: Abilities) -> "Permissions":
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
