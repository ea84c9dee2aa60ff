"""What the host's own cgroups and interrupts should be, given the containers that run."""

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.engine.state import State
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.config import Fence
from nri_plugin.model.outputs import DesiredHost, DesiredPlatform, QuietCpus
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.rules.quiet import Quiet, housekeeping_core


def desired_host(state: State) -> DesiredHost:
    env, ledger, sandboxes = state.env, state.ledger, state.sandboxes
    config, hierarchy = env.config, sandboxes.hierarchy
    if not env.abilities.cgroups:
        return DesiredHost()
    if not hierarchy:
        return DesiredHost(no_pods=state.synchronized)
    platform = None
    if config.platform.pods and env.permissions.shape_creation:
        weight = None if config.platform.weight == "auto" else config.platform.weight
        platform = DesiredPlatform(hierarchy.top_level(config.platform.name), weight)
    if not env.permissions.cpusets:
        return DesiredHost(hierarchy, platform=platform)
    return DesiredHost(
        hierarchy,
        state.desired.fence if config.fence is Fence.AUTO else None,
        ledger.shared,
        sandboxes.sandboxed_cgroups,
        ledger.shared | ledger.pools.reserved if config.fence_host_services else None,
        platform,
        sandboxes.unthrottled_cgroups,
        tuple([_quiet_cpus(running, ledger) for running in state.containers.quiet]),
    )


def _quiet_cpus(running: RunningContainer, ledger: Ledger) -> QuietCpus:
    container, grant, cgroup = running.container, running.grant, parse_pod_cgroup(running.pod.cgroup_parent)
    path = cgroup.path if cgroup else ""
    idle = (ledger.domains.cores.around(grant.exclusive) & grant.held) - grant.exclusive
    kinds, housekeeping = Quiet.of(grant.request) or frozenset(), housekeeping_core(grant, ledger.domains)
    return QuietCpus(
        container.id, path, container.cgroup_path, grant.exclusive, kinds, idle, housekeeping, grant.mixed
    )
