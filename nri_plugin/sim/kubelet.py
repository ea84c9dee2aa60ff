"""Starts, resizes and deletes pods on the simulated runtime as kubelet would, and shows where they run."""

from __future__ import annotations

import itertools
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID

from nri_plugin.model.pod import DEFAULT_PERIOD, MAX_SHARES, MIN_SHARES, QoS
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.sim.hostroot import CGROUPS, write_files
from nri_plugin.sim.runtime import Rejected, Runtime
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine

GIB = 1 << 30
_PARENTS = {QoS.GUARANTEED: "", QoS.BURSTABLE: "/burstable", QoS.BEST_EFFORT: "/besteffort"}
# In place of mounts and the like, which bring a real CreateContainer to about 5 KB.
_BALLAST = [b"SETTING=" + b"x" * 120] * 28


@dataclass(frozen=True)
class Size:
    """What a container asks for. Only those of Guaranteed pods get limits."""

    cpus: float
    memory: int = GIB
    hugepages: Mapping[str, int] = field(default_factory=dict)  # such as {"1GB": bytes}

    def resources(self, qos: QoS) -> api.LinuxResources:
        resources = api.LinuxResources()
        millicpu = 0 if qos == QoS.BEST_EFFORT else round(self.cpus * 1000)
        resources.cpu.shares.value = min(max(millicpu * 1024 // 1000, MIN_SHARES), MAX_SHARES)
        resources.cpu.period.value = DEFAULT_PERIOD
        if qos == QoS.GUARANTEED:
            resources.cpu.quota.value = millicpu * DEFAULT_PERIOD // 1000
            resources.memory.limit.value = self.memory
        for page_size, limit in {"2MB": 0, "1GB": 0, **self.hugepages}.items():
            resources.hugepage_limits.add(page_size=page_size, limit=limit)
        return resources


class Kubelet:
    """A kubelet whose `root` comes from `write_host_root`. With `pod_cgroups`, pods get files there."""

    def __init__(self, runtime: Runtime, machine: Machine, root: Path, *, pod_cgroups: bool = True) -> None:
        self.runtime, self.machine, self.root, self.pod_cgroups = runtime, machine, root, pod_cgroups
        self._serial = itertools.count(1)

    async def start(
        self,
        name: str,
        cpus: float = 0.1,
        *,
        memory: int = GIB,
        hugepages: Mapping[str, int] | None = None,
        **details: Any,
    ) -> SimContainer:
        """Start a pod of one container, `main`. If that is refused, delete the pod and raise Rejected."""
        size = Size(cpus, memory, hugepages or {})
        pod = await self.run_pod(name, size, **details)
        try:
            return await pod.start("main", size)
        except Rejected:
            await pod.delete()
            raise

    async def run_pod(
        self,
        name: str,
        total: Size,
        *,
        qos: QoS = QoS.GUARANTEED,
        namespace: str = "default",
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        wants: Mapping[str, str] | None = None,
        handler: str = "",
        uid: str = "",
    ) -> SimPod:
        """Start a pod's sandbox. `wants` are our annotations by their short names, as in {"align": "l3"}."""
        id_, _ = self.new_id()
        uid = uid or str(UUID(id_[:32]))
        ours = {f"{key}.topology.nri.io": value for key, value in (wants or {}).items()}
        identity = {"name": name, "namespace": namespace, "uid": uid}
        sandbox = api.PodSandbox(
            id=id_,
            name=name,
            namespace=namespace,
            uid=uid,
            labels={f"io.kubernetes.pod.{key}": value for key, value in identity.items()}
            | dict(labels or {}),
            annotations={
                "kubernetes.io/config.source": "api",
                "io.kubernetes.cri.container-type": "sandbox",
                **{
                    f"io.kubernetes.cri.sandbox-{key}": value
                    for key, value in {**identity, "id": id_}.items()
                },
                **ours,
                **(annotations or {}),
            },
            runtime_handler=handler,
            linux=api.LinuxPodSandbox(
                cgroup_parent=f"/kubepods{_PARENTS[qos]}/pod{uid}", pod_resources=total.resources(qos)
            ),
        )
        pod = SimPod(self, sandbox, qos)
        pod.write_quota(sandbox.linux.pod_resources.cpu.quota.value)
        await self.runtime.run_pod(sandbox)
        return pod

    def new_id(self) -> tuple[str, int]:
        """Return an id that looks random but is the same in every run, and its serial number."""
        serial = next(self._serial)
        return sha256(str(serial).encode()).hexdigest(), serial

    def cgroup(self, path: str) -> Path:
        return self.root / CGROUPS / path.lstrip("/")

    def effective_cpus(self, cgroup: str, own: CpuSet) -> CpuSet:
        """Return a cgroup's CPUs: each level narrows the one above, unless that would leave nothing."""
        cpus = self.machine.online
        for level in reversed(PurePosixPath(cgroup).parents):
            file = self.cgroup(str(level)) / "cpuset.cpus"
            if file.exists():
                cpus = cpus & CpuSet.parse(file.read_text()) or cpus
        return cpus & own or cpus


@dataclass
class SimPod:
    """A pod on the simulated runtime."""

    kubelet: Kubelet
    sandbox: api.PodSandbox
    qos: QoS
    containers: list[SimContainer] = field(default_factory=list)  # all that have not been removed

    @property
    def cgroup(self) -> Path:
        return self.kubelet.cgroup(self.sandbox.linux.cgroup_parent)

    async def start(self, name: str, size: Size) -> SimContainer:
        """Start a container, with a new id for each attempt. Raises Rejected."""
        id_, serial = self.kubelet.new_id()
        container = api.Container(
            id=id_,
            pod_sandbox_id=self.sandbox.id,
            name=name,
            env=_BALLAST,
            created_at=serial if self.kubelet.runtime.release.nri_version else 0,
            linux=api.LinuxContainer(
                resources=size.resources(self.qos), cgroups_path=f"{self.sandbox.linux.cgroup_parent}/{id_}"
            ),
        )
        await self.kubelet.runtime.create(container)
        self.containers.append(SimContainer(self, container, size))
        return self.containers[-1]

    async def stop(self) -> None:
        for container in self.containers:
            await container.stop()
        await self.kubelet.runtime.stop_pod(self.sandbox.id)

    async def delete(self) -> None:
        await self.stop()
        for container in list(self.containers):
            await container.remove()
        await self.kubelet.runtime.remove_pod(self.sandbox.id)
        if self.kubelet.pod_cgroups:
            shutil.rmtree(self.cgroup, ignore_errors=True)  # the plugin may be writing there

    def write_quota(self, quota: int) -> None:
        if self.kubelet.pod_cgroups:
            write_files(self.cgroup, {"cpu.max": f"{quota or 'max'} {DEFAULT_PERIOD}"})


@dataclass(eq=False)
class SimContainer:
    """A container on the simulated runtime."""

    pod: SimPod
    spec: api.Container  # the runtime's own record
    size: Size

    @property
    def cpus(self) -> CpuSet:
        """Where its processes could run now."""
        own = CpuSet.parse(self.spec.linux.resources.cpu.cpus)
        return self.pod.kubelet.effective_cpus(self.spec.linux.cgroups_path, own)

    @property
    def mems(self) -> CpuSet:
        own = CpuSet.parse(self.spec.linux.resources.cpu.mems)
        return own or CpuSet.of(node.id for node in self.pod.kubelet.machine.nodes)

    @property
    def quota(self) -> int:
        return self.spec.linux.resources.cpu.quota.value

    @property
    def env(self) -> dict[str, str]:
        return dict(each.decode().split("=", 1) for each in self.spec.env)

    async def resize(self, cpus: float) -> None:
        """Resize the container in place. Raises Rejected."""
        pod, size = self.pod, replace(self.size, cpus=cpus)
        running = [each for each in pod.containers if each.spec.state == api.CONTAINER_RUNNING]
        total = sum(
            (size if each is self else each.size).resources(pod.qos).cpu.quota.value for each in running
        )
        # A pod's limit must never be below its containers'.
        growing = cpus > self.size.cpus
        if growing:
            pod.write_quota(total)
        await pod.kubelet.runtime.update(self.spec.id, size.resources(pod.qos))
        self.size = size
        if not growing:
            pod.write_quota(total)
        await pod.kubelet.runtime.pod_resized(pod.sandbox.id)

    async def stop(self) -> None:
        await self.pod.kubelet.runtime.stop(self.spec.id)

    async def restart(self) -> SimContainer:
        """Stop the container, and return its replacement. This one stays, stopped, until it is removed."""
        await self.stop()
        return await self.pod.start(self.spec.name, self.size)

    async def remove(self) -> None:
        await self.pod.kubelet.runtime.remove(self.spec.id)
        self.pod.containers.remove(self)
