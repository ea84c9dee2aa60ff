"""Keeps the policy's pods in step with the engine's, and samples each of them."""

from collections.abc import Set
from dataclasses import dataclass, field
from enum import StrEnum

from nri_plugin.engine.view import NodeView
from nri_plugin.locality import pods
from nri_plugin.locality.counters import PodCounters
from nri_plugin.locality.policy import Policy, Usage
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.pod import Pod
from nri_plugin.service.ports import DeviceLookup
from nri_plugin.topology.cpuset import EMPTY

_REVIEW_SECONDS = 10.0  # between looks at a pod that seems unchanged, as its spec or its devices may not be
_DEVICES_UNKNOWN = pods.Reach(EMPTY, ("beside its devices, and it is not known where some of those are",))


class Group(StrEnum):
    """The two groups of ordinary pods that the metrics compare."""

    PLACED = "placed"
    HELD_OUT = "held-out"


@dataclass(slots=True)
class Totals:
    """What one workload's pods of one group have done, in seconds."""

    pods: int = 0
    ran: float = 0.0
    used: float = 0.0
    waited: float = 0.0


@dataclass(slots=True)
class Resident:
    """An ordinary pod."""

    pod: Pod
    cgroup: str
    group: Group
    counters: PodCounters
    members: pods.Members = field(default_factory=list)
    limited: list[str] = field(default_factory=list)  # the folders of its containers that have a quota
    devices: pods.Reach | None = None
    reach: pods.Reach = _DEVICES_UNKNOWN
    review_at: float = 0.0
    misses: int = 0  # readings in a row that have failed
    key: tuple[str, str, str] = ("", "", "")  # of its totals


class Residents:
    """The node's ordinary pods, by UID. Those that are not held out are also the policy's tenants."""

    def __init__(self, view: NodeView, cgroup_root: str, devices: DeviceLookup, foreign: set[str]) -> None:
        """`foreign` has the cgroups whose cpusets are someone else's."""
        self._view, self._root, self._devices, self._foreign = view, cgroup_root, devices, foreign
        self.policy, self._config = Policy(view.domains), view.config
        self.by_uid: dict[str, Resident] = {}
        self.totals: dict[tuple[str, str, str], Totals] = {}  # by namespace, workload and group

    def why_left_alone(self, members: pods.Members) -> str:
        if why := pods.why_left_alone(self._view, members):
            return why
        cgroup = parse_pod_cgroup(members[0][1].pod.cgroup_parent)
        return "something else has set its pod's cpuset" if cgroup and cgroup.path in self._foreign else ""

    def forget_all_but(self, uids: Set[str]) -> None:
        for uid in self.by_uid.keys() - uids:
            self._forget(uid)

    def follow_node(self) -> None:
        """Take note of the config and the shared pool. If the machine has changed, start afresh."""
        if self._view.config is not self._config:
            self._config = self._view.config
            for resident in self.by_uid.values():
                resident.review_at = 0.0
        if self._view.domains is not self.policy.caches.domains:
            self.forget_all_but(set())
            self.policy = Policy(self._view.domains)
        self.policy.share(self._view.shared_pool)

    def review(self, uid: str, now: float) -> None:
        """Bring one pod up to date. For one that has not changed, this costs next to nothing."""
        members, resident = self._view.members(uid), self.by_uid.get(uid)
        if resident and now < resident.review_at and members == resident.members:
            if resident.group is Group.PLACED:
                self._follow_reach(resident)
            return
        if not members or self.why_left_alone(members):
            self._forget(uid)
            return
        pod = members[0][1].pod
        held_out = pods.is_held_out(pod, self._view.config.locality.held_out)
        group = Group.HELD_OUT if held_out else Group.PLACED
        if not resident or (resident.group, resident.pod.id) != (group, pod.id):
            self._forget(uid)
            resident = self._admit(pod, group)
        restarted = {each.id for each, _ in members} != {each.id for each, _ in resident.members}
        resident.members, resident.review_at = members, now + _REVIEW_SECONDS
        resident.limited = [self._root + cgroup for cgroup in pods.limited_cgroups(members)]
        if held_out:
            return
        if restarted or not resident.devices:
            resident.devices = pods.device_reach(self._view, members)
        if not resident.devices and restarted:
            resident.review_at = now + 1  # kubelet has probably answered by then
        resident.reach = pods.full_reach(self._view, pod, resident.devices or _DEVICES_UNKNOWN)
        needs = pods.needs_of(self._view, members, resident.reach.cpus)
        if restarted:
            self.policy.start(uid, needs, now)
        elif needs != self.policy.tenants[uid].needs:
            self.policy.change(uid, needs)

    def sample(self, resident: Resident, now: float, usage: dict[str, Usage | None]) -> None:
        """Read a pod's counters, add to its workload's totals, and enter in `usage` what the policy needs."""
        since = resident.counters.read_at
        try:
            used, resident.misses = resident.counters.read(now, resident.limited), 0
        except (OSError, ValueError):
            used, resident.misses = None, resident.misses + 1
        if used and since is not None:
            totals, seconds = self.totals[resident.key], now - since
            totals.ran += seconds
            totals.used += used.cpus * seconds
            totals.waited += (used.waiting or 0.0) * seconds
        # One reading may fail by chance, but a pod is never narrowed on none.
        tenant = self.policy.tenants.get(resident.pod.uid)
        if tenant and (used or resident.misses > 1 or (resident.misses and not tenant.home)):
            usage[resident.pod.uid] = used

    def _follow_reach(self, resident: Resident) -> None:
        reach = pods.full_reach(self._view, resident.pod, resident.devices or _DEVICES_UNKNOWN)
        if reach is not resident.reach and reach != resident.reach:
            uid, resident.reach = resident.pod.uid, reach
            self.policy.change(uid, self.policy.tenants[uid].needs._replace(allowed=reach.cpus))

    def _admit(self, pod: Pod, group: Group) -> Resident:
        cgroup = parse_pod_cgroup(pod.cgroup_parent)
        assert cgroup
        resident = self.by_uid[pod.uid] = Resident(
            pod, cgroup.path, group, PodCounters(self._root + cgroup.path)
        )
        resident.key = pod.namespace, pods.workload_of(pod), group.value
        self.totals.setdefault(resident.key, Totals()).pods += 1
        if group is Group.PLACED and len(self._view.domains.numa) > 1:
            self._devices.start(pod)  # the service looks up only those of pods that the engine may place
        return resident

    def _forget(self, uid: str) -> None:
        if resident := self.by_uid.pop(uid, None):
            self.policy.remove(uid)
            self.totals[resident.key].pods -= 1
            if not self.totals[resident.key].pods:
                del self.totals[resident.key]
