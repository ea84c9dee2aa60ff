"""Reads and sets one container's CPUs, on Linux and on Windows."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import Container, QoS
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.cri import translate
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import Client
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.windows_groups import from_masks, to_masks


class JobAffinity(Protocol):
    """The job objects of a Windows host's containers. Both methods raise OSError."""

    def affinity(self, container_id: str) -> CpuSet: ...

    def set_affinity(self, container_id: str, cpus: CpuSet) -> None: ...


@dataclass(frozen=True)
class Observed:
    """A container as the runtime last showed it."""

    container: Container
    qos: QoS  # what its own resources suggest
    running: bool
    sized: bool = True  # whether the runtime reports its resources


class Cpusets:
    """Reads and sets containers' CPUs. Raises CriError, or ValueError for an answer that makes no sense."""

    def __init__(self, client: Client, jobs: JobAffinity | None, machine_cpus: int) -> None:
        self._client = client
        self._jobs = jobs
        self._machine_cpus = machine_cpus
        self._adjusted: dict[str, cri.LinuxContainerResources] = {}  # by id, what its status leaves out

    async def look(self, container: Container, *, whole: bool = False) -> Observed:
        """Read a container. `whole` also asks for what never changes: its cgroup, and our record."""
        answer = await self._client.container_status(container.id, verbose=whole and self._jobs is None)
        status = answer.status
        if answer.info:
            container = translate.with_spec(container, answer)
            if adjusted := translate.adjusted_by_nri(answer):
                self._adjusted[container.id] = adjusted
        running, sized = status.state == cri.CONTAINER_RUNNING, status.HasField("resources")
        if self._is_windows(status):
            windows = status.resources.windows
            resources = translate.windows_resources(windows, self._machine_cpus)
            cpus = self._windows_affinity(container.id, windows)
            container = replace(container, resources=resources, cpus=cpus)
            return Observed(container, translate.windows_qos(windows), running, sized)
        linux = self._linux(container.id, status)
        if sized:
            container = replace(
                container,
                resources=translate.linux_resources(linux),
                cpus=CpuSet.parse(linux.cpuset_cpus),
                mems=CpuSet.parse(linux.cpuset_mems),
            )
        return Observed(container, translate.linux_qos(linux), running, sized)

    async def apply(self, update: Update) -> None:
        """Send an update. The other resources go along unchanged, in case the runtime replaces all."""
        status = await self._client.container(update.container_id)
        if status.state == cri.CONTAINER_EXITED:
            return
        if not self._is_windows(status):
            await self._apply_linux(update, self._linux(update.container_id, status))
        elif update.cpus:
            await self._apply_windows(update.container_id, update.cpus, status.resources.windows)

    def _linux(self, id_: str, status: cri.ContainerStatus) -> cri.LinuxContainerResources:
        linux = status.resources.linux
        if id_ in self._adjusted and not linux.cpuset_cpus:
            linux.MergeFrom(self._adjusted[id_])
        return linux

    def _is_windows(self, status: cri.ContainerStatus) -> bool:
        return not status.resources.HasField("linux") and (
            status.resources.HasField("windows") or self._jobs is not None
        )

    async def _apply_linux(self, update: Update, linux: cri.LinuxContainerResources) -> None:
        self._client.runtime.drop_harmful_echoes(linux)
        if update.cpus:
            linux.cpuset_cpus = str(update.cpus)
        if update.mems:
            linux.cpuset_mems = str(update.mems)
        if update.quota is not None:
            linux.cpu_quota = update.quota
        await self._client.update(
            cri.UpdateContainerResourcesRequest(container_id=update.container_id, linux=linux)
        )

        after = await self._client.container(update.container_id)
        if update.cpus and after.HasField("resources"):
            _expect(update.cpus, CpuSet.parse(after.resources.linux.cpuset_cpus))

    async def _apply_windows(self, id_: str, cpus: CpuSet, windows: cri.WindowsContainerResources) -> None:
        try:
            await self._set_through_cri(id_, cpus, windows)
        except CriError as cri_error:
            if self._jobs is None:
                raise
            try:
                self._jobs.set_affinity(id_, cpus)
                _expect(cpus, self._jobs.affinity(id_))
            except OSError as error:
                raise CriError(f"{cri_error}, and its job object failed too: {error}") from error

    async def _set_through_cri(self, id_: str, cpus: CpuSet, windows: cri.WindowsContainerResources) -> None:
        if self._client.runtime.ignores_affinity:
            raise CriError(f"{self._client.runtime} cannot set affinity (2.3.3 can)")
        del windows.affinity_cpus[:]
        for mask, group in to_masks(cpus):
            windows.affinity_cpus.add(cpu_mask=mask, cpu_group=group)
        await self._client.update(cri.UpdateContainerResourcesRequest(container_id=id_, windows=windows))
        after = await self._client.container(id_)
        _expect(cpus, self._windows_affinity(id_, after.resources.windows))

    def _windows_affinity(self, id_: str, windows: cri.WindowsContainerResources) -> CpuSet:
        """Return a container's CPUs, if possible from its job object: the runtime only echoes requests."""
        if self._jobs is not None:
            with suppress(OSError):
                return self._jobs.affinity(id_)
        return from_masks((each.cpu_mask, each.cpu_group) for each in windows.affinity_cpus)


def _expect(wanted: CpuSet, found: CpuSet) -> None:
    if found != wanted:
        raise CriError(f"the update was accepted, but its CPUs read back as {found or 'unset'}")
