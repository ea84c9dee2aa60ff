"""The pods' sandboxes, and what the host is to do with their cgroups."""

from collections import Counter
from collections.abc import Iterable, Mapping
from copy import copy

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.model.cgroup_names import Hierarchy, parse_pod_cgroup
from nri_plugin.model.config import Config
from nri_plugin.model.pod import Pod, QoS
from nri_plugin.policy.allocator.read import is_sandboxed
from nri_plugin.policy.rules.mixed import may_run_unthrottled


class Sandboxes:
    """The pods' sandboxes, by id, and the cgroups among theirs that need something of the host."""

    def __init__(self, config: Config, hierarchy: Hierarchy | None) -> None:
        self._config = config
        self.hierarchy = hierarchy
        self.by_id: dict[str, Pod] = {}
        self.uids: Counter[str] = Counter()  # a pod has two sandboxes while kubelet replaces one
        self.sandboxed_cgroups: set[str] = set()  # of Guaranteed Kata and gVisor pods
        self.unthrottled_cgroups: set[str] = set()

    def copy(self) -> "Sandboxes":
        twin = Sandboxes(self._config, self.hierarchy)
        twin.by_id, twin.uids = dict(self.by_id), copy(self.uids)
        twin.sandboxed_cgroups, twin.unthrottled_cgroups = (
            {*self.sandboxed_cgroups},
            {*self.unthrottled_cgroups},
        )
        return twin

    def add(self, pod: Pod) -> None:
        if self.by_id.get(pod.id) is pod:
            return
        self.uids[pod.uid] += pod.id not in self.by_id
        self.by_id[pod.id] = pod
        if cgroup := parse_pod_cgroup(pod.cgroup_parent):
            self.hierarchy = cgroup.hierarchy
            if pod.qos is QoS.GUARANTEED and is_sandboxed(pod, self._config):
                self.sandboxed_cgroups.add(cgroup.path)

    def remove(self, pod: Pod) -> bool:
        """Remove a sandbox, and return whether it was its pod's last."""
        del self.by_id[pod.id]
        self.uids[pod.uid] -= 1
        if self.uids[pod.uid]:
            return False
        del self.uids[pod.uid]
        if cgroup := parse_pod_cgroup(pod.cgroup_parent):
            self.sandboxed_cgroups.discard(cgroup.path)
            self.unthrottled_cgroups.discard(cgroup.path)
        return True

    def note_containers(self, containers: list[RunningContainer]) -> None:
        """Note whether one of a pod's containers is pinned, and is to have no quota.

        The pod's quota could throttle that, so it is lifted.

        While a pod has no containers nothing runs, so its quota stays as it was.
        """
        if (
            containers
            and self._config.lift_quota
            and (cgroup := parse_pod_cgroup(containers[0].pod.cgroup_parent))
        ):
            if any(may_run_unthrottled(running.grant) for running in containers):
                self.unthrottled_cgroups.add(cgroup.path)
            else:
                self.unthrottled_cgroups.discard(cgroup.path)


def one_each(sandboxes: Iterable[Pod]) -> list[Pod]:
    return list({pod.uid: pod for pod in sandboxes}.values())


class PodTotals:
    """The pods' totals in millicpu. A sandbox shows its own as at its creation, so resizes are kept here."""

    def __init__(self, changed: Mapping[str, int] = {}) -> None:
        self._changed = dict(changed)  # by pod UID

    def copy(self) -> "PodTotals":
        return PodTotals(self._changed)

    def of(self, pod: Pod) -> int:
        """Return a pod's millicpu; 0 if the runtime does not say."""
        return self._changed.get(pod.uid, pod.total.millicpu)

    def after_resize(self, running: RunningContainer, millicpu: int) -> int:
        """Return the pod's new total. A container that had the whole pod's size still has it."""
        total, old = self.of(running.pod), running.container.resources.millicpu
        if not total or (running.size and running.size.capped):
            return total
        return millicpu if old >= total else total + millicpu - old

    def set(self, pod: Pod, millicpu: int) -> None:
        self._changed[pod.uid] = millicpu

    def end(self, uid: str) -> None:
        self._changed.pop(uid, None)
