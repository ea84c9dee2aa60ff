"""The pods' sandboxes, and what the host is to do with their cgroups."""

from collections import Counter
from collections.abc import Collection, Iterable

from nri_plugin.engine.cgroups import Hierarchy, parse_pod_cgroup
from nri_plugin.engine.changes import HostPlan, PlatformPlan, QuietCpus
from nri_plugin.engine.intake import Intake
from nri_plugin.engine.roster import Live
from nri_plugin.policy.config import Fence
from nri_plugin.policy.ledger import Ledger
from nri_plugin.policy.request import Mode, is_sandboxed
from nri_plugin.policy.workload import Pod, QoS
from nri_plugin.topology.cpuset import CpuSet


class Sandboxes:
    """The pods' sandboxes, by id, and the cgroups among theirs that need something of the host."""

    def __init__(self, intake: Intake, hierarchy: Hierarchy | None = None) -> None:
        self._intake = intake
        self.hierarchy = hierarchy
        self.by_id: dict[str, Pod] = {}
        self.uids: Counter[str] = Counter()  # a pod has two sandboxes while kubelet replaces one
        self._in_own_runtime: set[str] = set()  # cgroups, as is the next
        self._unthrottled: set[str] = set()

    def add(self, pod: Pod) -> None:
        if self.by_id.get(pod.id) is pod:
            return
        self.uids[pod.uid] += pod.id not in self.by_id
        self.by_id[pod.id] = pod
        if cgroup := parse_pod_cgroup(pod.cgroup_parent):
            self.hierarchy = cgroup.hierarchy
            if pod.qos is QoS.GUARANTEED and is_sandboxed(pod, self._intake.config):
                self._in_own_runtime.add(cgroup.path)

    def remove(self, pod: Pod) -> bool:
        """Whether that was the pod's last sandbox."""
        del self.by_id[pod.id]
        self.uids[pod.uid] -= 1
        if self.uids[pod.uid]:
            return False
        del self.uids[pod.uid]
        if cgroup := parse_pod_cgroup(pod.cgroup_parent):
            self._in_own_runtime.discard(cgroup.path)
            self._unthrottled.discard(cgroup.path)
        return True

    def note_containers(self, lives: list[Live]) -> None:
        """These are all of one pod's. With one of them pinned, the pod's quota could throttle it, so it goes.

        While a pod has no containers nothing runs, so its quota stays as it was.
        """
        if (
            lives
            and self._intake.config.lift_quota
            and (cgroup := parse_pod_cgroup(lives[0].pod.cgroup_parent))
        ):
            if Mode.EXCLUSIVE in [live.grant.mode for live in lives]:
                self._unthrottled.add(cgroup.path)
            else:
                self._unthrottled.discard(cgroup.path)

    def host_plan(self, ledger: Ledger, fence: CpuSet, quiet: Collection[Live] = ()) -> HostPlan:
        config, abilities, hierarchy = self._intake.config, self._intake.abilities, self.hierarchy
        if not hierarchy or not self._intake.permissions.host:
            return HostPlan()
        platform = None
        if config.platform.pods and abilities.intercept:
            weight = None if config.platform.weight == "auto" else config.platform.weight
            platform = PlatformPlan(hierarchy.top_level(config.platform.name), weight)
        if not self._intake.permissions.cpusets:
            return HostPlan(hierarchy, platform=platform)
        return HostPlan(
            hierarchy,
            fence if config.fence is Fence.AUTO else None,
            ledger.shared,
            self._in_own_runtime,
            ledger.shared | ledger.pools.reserved if config.fence_host_services else None,
            platform,
            self._unthrottled,
            tuple([_quiet_cpus(live, ledger) for live in quiet]) if quiet else (),
        )


def _quiet_cpus(live: Live, ledger: Ledger) -> QuietCpus:
    container, grant, cgroup = live.container, live.grant, parse_pod_cgroup(live.pod.cgroup_parent)
    path = cgroup.path if cgroup else ""
    idle = (ledger.domains.cores.around(grant.cpus) & grant.held) - grant.cpus
    return QuietCpus(container.id, path, container.cgroup_path, grant.cpus, grant.request.quiet, idle)


def one_each(sandboxes: Iterable[Pod]) -> list[Pod]:
    return list({pod.uid: pod for pod in sandboxes}.values())
