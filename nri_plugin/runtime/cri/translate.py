"""Translates CRI's messages into the engine's terms."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from google.protobuf.json_format import ParseDict, ParseError

from nri_plugin.formats.record import RECORD_KEY
from nri_plugin.model.annotation_keys import concerning_us
from nri_plugin.model.cgroup_names import parse_pod_cgroup, qos_of
from nri_plugin.model.pod import DEFAULT_PERIOD, Container, Pod, QoS, Resources
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.resources import from_cgroup

_WHOLE_MACHINE = 10_000  # Windows' CPU rate, in hundredths of a percent
_HYPERVISOR = 1  # runhcs' sandbox_isolation
_BEST_EFFORT_OOM_SCORE = 1000


def read_pod(answer: cri.PodSandboxStatusResponse) -> Pod:
    """Return the pod. If it shows no `cgroup_parent`, the caller infers `qos` from its containers."""
    status, metadata = answer.status, answer.status.metadata
    info = _verbose_info(answer)
    cgroup_parent = _cgroup_parent(info)
    return Pod(
        id=status.id,
        uid=metadata.uid or status.id,
        namespace=metadata.namespace,
        name=metadata.name,
        qos=qos_of(cgroup_parent),
        labels=dict(status.labels),
        annotations=concerning_us(status.annotations),
        cgroup_parent=cgroup_parent,
        runtime_handler=status.runtime_handler,
        total=_total(info),
        out_of_reach=_out_of_reach(info, status.runtime_handler),
    )


def with_spec(container: Container, answer: cri.ContainerStatusResponse) -> Container:
    """Return the container with what only the container's OCI spec shows."""
    spec = _dig(_verbose_info(answer), "runtimeSpec")
    path, record = _dig(spec, "linux", "cgroupsPath"), _dig(spec, "annotations", RECORD_KEY)
    return replace(container, cgroup_path=str(path or ""), record=str(record or ""))


def adjusted_by_nri(answer: cri.ContainerStatusResponse) -> cri.LinuxContainerResources | None:
    """Return the cpuset and quota set at creation, which containerd's status lacks until an update."""
    if answer.status.resources.linux.cpuset_cpus:
        return None
    cpu = _dig(_verbose_info(answer), "runtimeSpec", "linux", "resources", "cpu")
    if not _dig(cpu, "cpus"):
        return None
    return cri.LinuxContainerResources(
        cpuset_cpus=str(cpu["cpus"]),
        cpuset_mems=str(cpu.get("mems") or ""),
        cpu_quota=int(cpu.get("quota") or 0),
    )


def _verbose_info(answer: cri.PodSandboxStatusResponse | cri.ContainerStatusResponse) -> Any:
    """Read from a verbose status. Its content is up to the runtime, so what is odd counts as absent."""
    try:
        return json.loads(answer.info.get("info", ""))
    except (ValueError, RecursionError):
        return None


def _total(info: Any) -> Resources:
    total = _dig(info, "config", "linux", "resources") or {}
    try:
        return linux_resources(ParseDict(total, cri.LinuxContainerResources(), ignore_unknown_fields=True))
    except (ParseError, TypeError, ValueError):
        return Resources()


def _dig(document: Any, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _cgroup_parent(info: Any) -> str:
    """Return a pod's cgroup: containerd shows kubelet's request, and CRI-O the sandbox's own cgroup."""
    if requested := _dig(info, "config", "linux", "cgroup_parent"):
        return str(requested)
    own = str(_dig(info, "runtimeSpec", "linux", "cgroupsPath") or "")
    parent = own.partition(":")[0] if ":" in own else own.rpartition("/")[0]
    cgroup = parse_pod_cgroup(parent)
    return cgroup.path if cgroup else parent


def _out_of_reach(info: Any, handler: str) -> str:
    if _dig(info, "config", "windows", "security_context", "host_process"):
        return "it is a HostProcess container, which runs as part of the host"
    if (
        _dig(info, "runtimeOptions", "sandbox_isolation") == _HYPERVISOR
        or _dig(info, "runtimeSpec", "windows", "hyperv") is not None
        or handler.startswith("runhcs-wcow-hypervisor")
    ):
        return "it is Hyper-V-isolated, so its CPUs are a virtual machine's"
    return ""


def linux_resources(linux: cri.LinuxContainerResources) -> Resources:
    return from_cgroup(
        linux.cpu_shares,
        linux.cpu_quota,
        linux.cpu_period,
        linux.memory_limit_in_bytes,
        linux.hugepage_limits,
    )


def linux_qos(linux: cri.LinuxContainerResources) -> QoS:
    """Infer a QoS class from the OOM score. Node-critical pods of any class get Guaranteed's."""
    resources = linux_resources(linux)
    limit = resources.quota * 1000 // resources.period
    cpu_fixed = resources.millicpu > 0 and (resources.quota <= 0 or limit == resources.millicpu)
    if linux.oom_score_adj <= 0 and cpu_fixed and resources.memory:
        return QoS.GUARANTEED
    return QoS.BEST_EFFORT if linux.oom_score_adj == _BEST_EFFORT_OOM_SCORE else QoS.BURSTABLE


def windows_resources(windows: cri.WindowsContainerResources, machine_cpus: int) -> Resources:
    """Return a Windows container's size. kubelet sends no requests, so two limits stand in for them."""
    limit = windows.cpu_count * 1000 or _millicpu_from_rate(windows.cpu_maximum, machine_cpus)
    return Resources(
        millicpu=limit if windows_qos(windows) is QoS.GUARANTEED else 0,
        quota=limit * DEFAULT_PERIOD // 1000,
        memory=windows.memory_limit_in_bytes,
    )


def _millicpu_from_rate(rate: int, machine_cpus: int) -> int:
    """Return the CPU limit that kubelet rounded down to `rate`, preferring a whole number of CPUs."""
    whole = -(-rate * machine_cpus // _WHOLE_MACHINE)
    if whole * _WHOLE_MACHINE // machine_cpus == rate:
        return whole * 1000
    return rate * machine_cpus * 1000 // _WHOLE_MACHINE


def windows_qos(windows: cri.WindowsContainerResources) -> QoS:
    limits = (windows.cpu_count or windows.cpu_maximum, windows.memory_limit_in_bytes)
    if all(limits):
        return QoS.GUARANTEED
    return QoS.BURSTABLE if any(limits) else QoS.BEST_EFFORT


def pod_qos(of_containers: Iterable[QoS]) -> QoS:
    classes = set(of_containers)
    return classes.pop() if len(classes) == 1 else QoS.BURSTABLE
