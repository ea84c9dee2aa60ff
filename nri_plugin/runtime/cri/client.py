"""The CRI calls that we make, each with a deadline, and how runtimes differ over them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nri_plugin.model.outputs import Update
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.cri.channel import Channel
from nri_plugin.runtime.version import CONTAINERD, CRI_O, Version

LIST_TIMEOUT = 10.0
STATUS_TIMEOUT = 3.0  # short, as other containers wait their turn behind it
UPDATE_TIMEOUT = 20.0


@dataclass(frozen=True)
class CriVersion(Version):
    """A runtime's version, and what it means for CRI."""

    @property
    def shares_events(self) -> bool:
        """Whether every subscriber gets every event. In earlier releases we would take kubelet's."""
        return self.is_a(CONTAINERD, (2,)) or self.is_a(CRI_O, (1, 28))

    @property
    def ignores_affinity(self) -> bool:
        """Whether `affinity_cpus` does nothing. containerd stores it from 2.3.0, and acts from 2.3.3."""
        return self.is_a(CONTAINERD) and self.number < (2, 3, 3)

    def drop_harmful_echoes(self, resources: cri.LinuxContainerResources) -> None:
        """Clear what this runtime keeps when it is left out, and spoils when it is sent back."""
        limits = resources.hugepage_limits
        if len({limit.page_size for limit in limits}) < len(limits):
            # containerd appends them to those that it has, so the list would double with every update.
            resources.ClearField("hugepage_limits")
        if self.is_a(CRI_O):
            resources.ClearField("memory_limit_in_bytes")  # would take the container's swap away


class Client:
    """The CRI calls to one runtime. Every call raises CriError."""

    def __init__(self, channel: Channel, runtime: CriVersion) -> None:
        self._channel = channel
        self.runtime = runtime

    @classmethod
    async def connect(cls, channel: Channel) -> "Client":
        version = await channel.call("Version", cri.Empty(), cri.VersionResponse, LIST_TIMEOUT)
        return cls(channel, CriVersion(version.runtime_name, version.runtime_version))

    async def containers(self) -> Sequence[cri.Container]:
        listing = await self._channel.call(
            "ListContainers", cri.Empty(), cri.ListContainersResponse, LIST_TIMEOUT
        )
        return listing.containers

    async def ready_pod_ids(self) -> set[str]:
        listing = await self._channel.call(
            "ListPodSandbox", cri.Empty(), cri.ListPodSandboxResponse, LIST_TIMEOUT
        )
        return {pod.id for pod in listing.items if pod.state == cri.SANDBOX_READY}

    async def pod(self, id_: str) -> cri.PodSandboxStatusResponse:
        request = cri.StatusRequest(id=id_, verbose=True)
        return await self._channel.call(
            "PodSandboxStatus", request, cri.PodSandboxStatusResponse, STATUS_TIMEOUT
        )

    async def container(self, id_: str) -> cri.ContainerStatus:
        return (await self.container_status(id_, verbose=False)).status

    async def container_status(self, id_: str, *, verbose: bool) -> cri.ContainerStatusResponse:
        request = cri.StatusRequest(id=id_, verbose=verbose)
        return await self._channel.call(
            "ContainerStatus", request, cri.ContainerStatusResponse, STATUS_TIMEOUT
        )

    async def update(self, request: cri.UpdateContainerResourcesRequest) -> None:
        await self._channel.call("UpdateContainerResources", request, cri.Empty, UPDATE_TIMEOUT)

    async def follow_events(self, on_event: Callable[[], None]) -> None:
        await self._channel.follow("GetContainerEvents", on_event)


async def update_cpus(channel: Channel, update: Update) -> None:
    """Send only what changes, since sending the rest back could undo a resize. Raises CriError."""
    linux = cri.LinuxContainerResources(
        cpuset_cpus=str(update.cpus), cpuset_mems=str(update.mems), cpu_quota=update.quota
    )
    request = cri.UpdateContainerResourcesRequest(container_id=update.container_id, linux=linux)
    await channel.call("UpdateContainerResources", request, cri.Empty, UPDATE_TIMEOUT)
