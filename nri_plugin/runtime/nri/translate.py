"""Translates NRI's messages into the engine's terms, and back."""

from collections.abc import Iterable
from functools import lru_cache

from nri_plugin.formats.record import RECORD_KEY
from nri_plugin.model.annotation_keys import concerning_us
from nri_plugin.model.cgroup_names import qos_of
from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import MIN_SHARES, Container, DeviceNode, Pod, QoS, Resources
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.resources import from_cgroup
from nri_plugin.topology.cpuset import CpuSet

# Hundreds of containers in one message can all have the shared pool, whose list may be long.
_parse_cpulist = lru_cache(maxsize=16)(CpuSet.parse)


def read_pod(pod: api.PodSandbox) -> Pod:
    linux = pod.linux
    return Pod(
        id=pod.id,
        uid=pod.uid or pod.id,
        namespace=pod.namespace,
        name=pod.name,
        qos=qos_of(linux.cgroup_parent),
        labels=dict(pod.labels),
        annotations=concerning_us(pod.annotations),
        cgroup_parent=linux.cgroup_parent,
        runtime_handler=pod.runtime_handler,
        total=_read_resources(linux.pod_resources),
    )


def read_container(container: api.Container, pod: api.PodSandbox) -> Container:
    record = container.annotations.get(RECORD_KEY, "")
    # CRI-O copies a pod's annotations to its containers, so a pod could write its own record.
    forged = record and record == pod.annotations.get(RECORD_KEY)
    return read_new_container(container, pod.id, "" if forged else record)


def read_new_container(container: api.Container, pod_id: str, record: str = "") -> Container:
    linux = container.linux
    return Container(
        container.id,
        pod_id,
        container.name,
        _read_resources(linux.resources),
        _parse_cpulist(linux.resources.cpu.cpus),
        _parse_cpulist(linux.resources.cpu.mems),
        linux.cgroups_path,
        record,
        tuple(DeviceNode(node.path, node.type, node.major, node.minor) for node in linux.devices),
    )


def overlay(resources: api.LinuxResources, update: api.LinuxResources) -> None:
    """Apply an update as a runtime does: what is zero or empty in it stays as it was."""
    limits = {each.page_size: each.limit for each in (*resources.hugepage_limits, *update.hugepage_limits)}
    resources.MergeFrom(update)
    del resources.hugepage_limits[:]
    for page_size, limit in limits.items():
        resources.hugepage_limits.add(page_size=page_size, limit=limit)


def names_a_size(update: api.LinuxResources) -> bool:
    """Return whether an update sets shares or memory, as kubelet's do and ours never."""
    return bool(update.cpu.shares.value or update.memory.limit.value)


def forgets_cpus(update: api.LinuxResources, pod: Pod) -> bool:
    """Return whether this is kubelet's update with no CPUs, sent when it has lost a container's size.

    The whole size follows in a second update. No Guaranteed container is without a limit, but where there
    is no period, quotas are off, and this cannot be told from a resize to 1m.
    """
    cpu = update.cpu
    no_limit = cpu.period.value > 0 and cpu.quota.value <= 0
    return pod.qos is QoS.GUARANTEED and cpu.shares.value == MIN_SHARES and no_limit


def write_adjustment(update: Update, adjustment: api.ContainerAdjustment, env: Iterable[bytes] = ()) -> None:
    """Write a new container's settings. `env` is its own environment, which wins over ours."""
    _write_resources(update, adjustment.linux.resources)
    if update.cgroup_path:
        adjustment.linux.cgroups_path = update.cgroup_path
    if update.record:
        adjustment.annotations[RECORD_KEY] = update.record
    own = {each.partition(b"=")[0].decode(errors="replace") for each in env}
    for name, value in update.env.items():
        if name not in own:
            adjustment.env.add(key=name, value=value)


def write_update(update: Update, *, ignore_failure: bool) -> api.ContainerUpdate | None:
    """Return the message, or None if it would be blank: even that costs the runtime a call to runc."""
    if not update.sets_resources:
        return None
    message = api.ContainerUpdate(container_id=update.container_id, ignore_failure=ignore_failure)
    _write_resources(update, message.linux.resources)
    return message


def _read_resources(resources: api.LinuxResources) -> Resources:
    cpu, memory = resources.cpu, resources.memory.limit.value
    return from_cgroup(cpu.shares.value, cpu.quota.value, cpu.period.value, memory, resources.hugepage_limits)


def _write_resources(update: Update, resources: api.LinuxResources) -> None:
    cpu = resources.cpu
    if cpus := str(update.cpus):
        cpu.cpus = cpus
    if mems := str(update.mems):
        cpu.mems = mems
    if update.quota is not None:
        cpu.quota.value = update.quota
