"""Finds out from the engine's view whether a pod is ordinary, and what it needs."""

import re
from hashlib import blake2b
from typing import NamedTuple

from nri_plugin.engine.view import NodeView
from nri_plugin.locality.policy import Needs
from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.cgroup_names import cgroup_of, parse_pod_cgroup
from nri_plugin.model.config import Exclusive
from nri_plugin.model.pod import Container, Pod, QoS, Resources
from nri_plugin.policy.allocator.read import is_sandboxed
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.pool import WholePool
from nri_plugin.topology.cpuset import CpuSet

Members = list[tuple[Container, Request]]  # one pod's running containers

# What a controller adds to its own name, by a label that it gives its pods.
_SUFFIXES = {
    "pod-template-hash": re.compile(r"-[a-z0-9]+-[a-z0-9]+$"),
    "statefulset.kubernetes.io/pod-name": re.compile(r"-[0-9]+$"),
    "controller-revision-hash": re.compile(r"-[a-z0-9]+$"),
}
_SCHEDULED_TIME = re.compile(r"-[0-9]{8,}$")  # a CronJob's


class Reach(NamedTuple):
    """The CPUs within which a pod's caches must lie, and the reasons for that, in words."""

    cpus: CpuSet
    reasons: tuple[str, ...] = ()


def why_left_alone(view: NodeView, members: Members) -> str:
    """Return why a pod is not ordinary, or "" if it is."""
    pod = members[0][1].pod
    for container, request in members:
        if request.mode is not Mode.SHARED or request.located or request.terms_unread:
            return f"its pod's container {container.name} has, or asks for, a place of its own"
        if WholePool.of(request):
            return f"its pod has locality{OURS}: none"
        if view.has_preset(container.id):
            return f"the runtime gave its pod's container {container.name} CPUs of its own"
    if is_sandboxed(pod, view.config):
        return "its pod runs in a sandbox, whose threads we do not place"
    if not parse_pod_cgroup(pod.cgroup_parent):
        return "its pod's cgroup is not named as kubelet names them"
    if pod.qos is QoS.GUARANTEED and view.config.exclusive is Exclusive.AUTO:
        # Such a container's CPUs could lie outside its pod's caches, and it would start on the wrong ones.
        manifest, running = view.manifest(pod.uid), {container.name for container, _ in members}
        for spec in manifest.spec.containers if manifest else ():
            if spec.resources.millicpu < 1000 or spec.finishes or spec.name in running:
                continue
            to_come = Container("", pod.id, spec.name, spec.resources)
            if not spec.resources.millicpu % 1000 or view.would_be_mixed(pod, to_come):
                return f"its pod's container {spec.name} may be pinned when it starts"
    return ""


def needs_of(view: NodeView, members: Members, allowed: CpuSet) -> Needs:
    pod = members[0][1].pod
    manifest = view.manifest(pod.uid)
    requests, limits = [], []
    for container, request in members:
        # With kubelet's `cpuCFSQuota` off, only the spec has the limit, and nothing enforces it.
        spec = manifest and manifest.spec.container(container.name)
        requests.append(request.resources.millicpu / 1000)
        limits.append(max(_limit(container.resources), _limit(spec.resources) if spec else 0))
    total = manifest.spec.total if manifest else pod.total
    request_cpus = max(sum(requests), total.millicpu / 1000)
    least = max(request_cpus, sum(map(max, requests, limits)), _limit(total))
    return Needs(request_cpus, least, all(each.resources.quota > 0 for each, _ in members), allowed)


def device_reach(view: NodeView, members: Members) -> Reach | None:
    """Return the CPUs beside a pod's devices, or None while it is not known where some of those are."""
    online, pod = view.machine.online, members[0][1].pod
    if len(view.domains.numa) < 2:
        return Reach(online)
    # A container with no name stands for the whole pod.
    containers = [Container("", pod.id, ""), *(container for container, _ in members)]
    reports = [view.devices(pod, container) for container in containers]
    if any(report.unlocated for report in reports):
        return None
    near = view.domains.cpus_near(CpuSet.union(report.nodes for report in reports))
    return Reach(near, ("beside its devices",)) if near else Reach(online)


def full_reach(view: NodeView, pod: Pod, devices: Reach) -> Reach:
    """Return what is left of `devices` once the required anti-affinity of running pods is counted."""
    if not (barred := view.barred_for(pod)):
        return devices
    return Reach(devices.cpus - barred, (*devices.reasons, "away from pods whose anti-affinity selects it"))


def limited_cgroups(members: Members) -> list[str]:
    """Return the cgroups of the containers that have a quota."""
    cgroups = (cgroup_of(each.cgroup_path) for each, _ in members if each.resources.quota > 0)
    return list(filter(None, cgroups))


def is_held_out(pod: Pod, share: float) -> bool:
    """Draw lots by the pod's UID, so that no restart changes them, and a larger share only adds pods."""
    return int.from_bytes(blake2b(pod.uid.encode(), digest_size=4).digest()) < share * (1 << 32)


def workload_of(pod: Pod) -> str:
    """Return the name that a pod's replicas have in common."""
    labels = pod.labels
    if job := labels.get("job-name"):
        return _SCHEDULED_TIME.sub("", job)
    for label, suffix in _SUFFIXES.items():
        if label in labels:
            return suffix.sub("", pod.name)
    return labels.get("app.kubernetes.io/name") or labels.get("app") or pod.name


def _limit(size: Resources) -> float:
    return size.quota / size.period if size.quota > 0 else 0.0
