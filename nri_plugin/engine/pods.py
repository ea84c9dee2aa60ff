"""The pods' sandboxes, and what the host is to do with their cgroups."""

from collections import Counter
from collections.abc import Collection, Iterable

from nri_plugin.engine.admission import Admission
from nri_plugin.engine.containers import RunningContainer
from nri_plugin.model.cgroup_names import Hierarchy, parse_pod_cgroup
from nri_plugin.model.config import FenceMode
from nri_plugin.model.outputs import DesiredHost, DesiredPlatform, QuietCpus
from nri_plugin.model.pod import Pod, QoS
from nri_plugin.policy.allocator.read import is_sandboxed
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.topology.cpuset import CpuSet


class Sandboxes:
    """The pods' sandboxes, by id, and the cgroups among theirs that need something of the host."""

    def __init__(self, intake: Admission, hierarchy: Hierarchy | None = None) -> None:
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

    def note_containers(self, lives: list[RunningContainer]) -> None:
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

    def host_plan(
        self, ledger: Ledger, fence: CpuSet, quiet: Collection[RunningContainer] = ()
    ) -> DesiredHost:
        config, abilities, hierarchy = self._intake.config, self._intake.abilities, self.hierarchy
        if not hierarchy or not self._intake.permissions.host:
            return DesiredHost()
        platform = None
        if config.platform.pods and abilities.intercept:
            weight = None if config.platform.weight == "auto" else config.platform.weight
            platform = DesiredPlatform(hierarchy.top_level(config.platform.name), weight)
        if not self._intake.permissions.cpusets:
            return DesiredHost(hierarchy, platform=platform)
        return DesiredHost(
            hierarchy,
            fence if config.fence is FenceMode.AUTO else None,
            ledger.shared,
            self._in_own_runtime,
            ledger.shared | ledger.pools.reserved if config.fence_host_services else None,
            platform,
            self._unthrottled,
            tuple([_quiet_cpus(live, ledger) for live in quiet]) if quiet else (),
        )


def _quiet_cpus(live: RunningContainer, ledger: Ledger) -> QuietCpus:
    container, grant, cgroup = live.container, live.grant, parse_pod_cgroup(live.pod.cgroup_parent)
    path = cgroup.path if cgroup else ""
    idle = (ledger.domains.cores.around(grant.cpus) & grant.held) - grant.cpus
    return QuietCpus(container.id, path, container.cgroup_path, grant.cpus, grant.request.quiet, idle)


def one_each(sandboxes: Iterable[Pod]) -> list[Pod]:
    return list({pod.uid: pod for pod in sandboxes}.values())


class PodTotals:
    """The pods' totals in millicpu. A sandbox shows its own as at its creation, so resizes are kept here."""

    def __init__(self) -> None:
        self._changed: dict[str, int] = {}  # by pod UID

    def of(self, pod: Pod) -> int:
        """0 if the runtime does not say."""
        return self._changed.get(pod.uid, pod.total.millicpu)

    def after_resize(self, live: RunningContainer, millicpu: int) -> int:
        """A container that had its pod's whole size still has it. Any other changes the total by as much."""
        total, old = self.of(live.pod), live.container.resources.millicpu
        if not total or (live.size and live.size.capped):
            return total
        return millicpu if old >= total else total + millicpu - old

    def set(self, pod: Pod, millicpu: int) -> None:
        self._changed[pod.uid] = millicpu

    def end(self, uid: str) -> None:
        self._changed.pop(uid, None)
