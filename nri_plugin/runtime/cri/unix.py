"""NRI mode's use of the runtime's CRI socket."""

from pathlib import Path

import grpclib.client

from nri_plugin.model.outputs import Update
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.cri.channel import Channel
from nri_plugin.runtime.cri.client import UPDATE_TIMEOUT
from nri_plugin.runtime.cri.grpclib_channel import GrpclibChannel


class UnixChannel(GrpclibChannel):
    """A `Channel` to the runtime at a unix socket."""

    def __init__(self, path: Path) -> None:
        super().__init__(grpclib.client.Channel(path=str(path)))


async def update_cpus(channel: Channel, change: Update) -> None:
    """Sends only what changes: to send the rest back could undo a resize. Raises CriError."""
    linux = cri.LinuxContainerResources(
        cpuset_cpus=str(change.cpus), cpuset_mems=str(change.mems), cpu_quota=change.quota
    )
    request = cri.UpdateContainerResourcesRequest(container_id=change.container_id, linux=linux)
    await channel.call("UpdateContainerResources", request, cri.Empty, UPDATE_TIMEOUT)
