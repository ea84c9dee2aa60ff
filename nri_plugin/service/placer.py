"""One handler for each event of the runtime, whether NRI or CRI brought it.

The runtime waits for a handler, and drops a plugin that is late. So a handler gives the engine a deadline,
waits only for the fence and for devices, and leaves the rest to the background work. If we have a bug, the
container runs unadjusted: only a refusal reaches the runtime.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from nri_plugin.engine.engine import Engine
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import Container, Pod
from nri_plugin.service.background import SLICE, Background, deadline
from nri_plugin.service.fence import FenceKeeper
from nri_plugin.service.ports import DeviceLookup, Host
from nri_plugin.service.update_queue import UpdateQueue
from nri_plugin.topology.machine import Machine

DEFAULT_TIMEOUT = 2.0  # seconds for a reply, where the runtime states no limit

# Shares of the runtime's timeout. Together they leave it more than half.
_FENCE_SHARE = 0.2
_DEVICES_SHARE = 0.1
_ADOPTION_SHARE = 0.1


class Reply(NamedTuple):
    """The updates that answer one request: for its own container, and for others."""

    own: Update | None
    others: list[Update]


class Placer:
    """Handles the runtime's events within its timeout. The caller delivers the updates that it is given."""

    def __init__(
        self,
        engine: Engine,
        fence: FenceKeeper,
        updates: UpdateQueue,
        background: Background,
        host: Host,
        devices: DeviceLookup,
    ) -> None:
        self._engine, self._fence, self._updates = engine, fence, updates
        self._guard, self._host, self._devices = background.guard, host, devices
        self._timeout = DEFAULT_TIMEOUT

    def connect(self, runtime_name: str, timeout: float = DEFAULT_TIMEOUT) -> None:
        """Note which runtime this is, and how many seconds it allows for a reply."""
        self._engine.introduce(runtime_name)
        self._timeout = timeout

    async def synchronize(
        self,
        pods: Sequence[Pod],
        containers: Sequence[Container],
        elapsed: float = 0.0,
        can_reconnect: bool = True,
    ) -> list[Update]:
        """Adopt all that the runtime lists. It has waited for `elapsed` seconds while its list was read.

        Without `can_reconnect`, an update that misses this reply may wait for a container to start or stop.
        """
        kept: dict[str, Update] = {}
        with self._guard("synchronize"):
            if containers:
                await self._devices.refresh(self._timeout * _DEVICES_SHARE)
            # Keep the updates from the last connection. Otherwise a node that is too large to be adopted
            # within one reply would start again at each reconnection.
            kept, stale = self._updates.carry_over(containers)
            containers = [kept[each.id].applied_to(each) if each.id in kept else each for each in containers]
            # Rebuilding takes twice as long as the reading did.
            if 3 * elapsed > self._budget and can_reconnect:
                # The runtime makes no other call until it has the reply, so this comes before any.
                asyncio.get_running_loop().call_soon(self._rebuild, pods, containers, stale, SLICE)
            else:
                self._rebuild(pods, containers, stale, self._budget - elapsed)
                await self._move_fence()
        shared = self._engine.view.shared_pool  # those that give up CPUs go first
        return sorted(self._updates.take(kept.values()), key=lambda update: not update.cpus & shared)

    def run_pod(self, pod: Pod) -> None:
        with self._guard("run_pod"):
            self._engine.run_pod(pod)
            if self._engine.view.may_place(pod):
                self._devices.start(pod)

    async def stop_pod(self, pod_id: str) -> None:
        with self._guard("stop_pod"):
            self._engine.stop_pod(pod_id)
            await self._move_fence()

    async def create(self, pod: Pod, container: Container) -> Reply:
        """Place a new container. Raises Refused."""
        with self._guard("create", undo=lambda: self._engine.stop(container.id)):
            if not self._engine.view.fenced:  # the first pod shows where the fence goes
                self._engine.run_pod(pod)
                await self._move_fence()
            if self._engine.view.may_place(pod):
                await self._devices.wait(pod, self._timeout * _DEVICES_SHARE)
            own = self._engine.create(pod, container, deadline(self._budget))
            await self._move_fence()
            return self._reply(own)
        return Reply(None, [])

    def found(self, pod: Pod, container: Container) -> None:
        """Adopt a container that runs with settings in which we had no say."""
        with self._guard("found"):
            self._engine.found(pod, container)

    async def resize(self, container: Container) -> Reply:
        """Place a container that is about to get these resources. Raises Refused."""
        with self._guard("resize"):
            self._engine.resize(container, deadline(self._budget))
            await self._move_fence()
            return self._reply(Update(container.id))
        return Reply(None, [])

    def resized(self, pod: Pod) -> None:
        """Have the host look at a pod's quota again, since a resize puts it back."""
        if cgroup := parse_pod_cgroup(pod.cgroup_parent):
            self._host.recheck(cgroup.path)

    async def stop(self, container_id: str) -> None:
        """Free the CPUs of a container that has stopped or been removed."""
        with self._guard("stop"):
            self._updates.forget(container_id)
            self._engine.stop(container_id)
            await self._move_fence()

    def reconfigure(
        self,
        config: Config | None = None,
        machine: Machine | None = None,
        kubelet: KubeletSettings | None = None,
    ) -> bool:
        """Judge every container again. Return False if that failed, and then nothing has changed."""
        with self._guard("reconfigure"):
            self._engine.reconfigure(config, machine, kubelet, deadline(self._budget))
            return True
        return False

    def fence_changed(self, holds: bool) -> None:
        with self._guard("fence"):
            self._engine.set_fenced(holds and self._engine.view.desired_host().fence is not None)

    def _rebuild(
        self, pods: Sequence[Pod], containers: Sequence[Container], resend: set[str], seconds: float
    ) -> None:
        with self._guard("synchronize"):
            if containers and not self._engine.view.container_ids():
                self._fence.take_over()
            self._engine.synchronize(pods, containers, deadline(seconds))
            for container_id in resend:
                self._engine.resend(container_id)

    def _reply(self, own: Update) -> Reply:
        own, others = self._updates.take_with(own)
        return Reply(own if own.record or own.sets_resources or own.cgroup_path or own.env else None, others)

    def _move_fence(self) -> Awaitable[None]:
        return self._fence.move(self._timeout * _FENCE_SHARE)

    @property
    def _budget(self) -> float:
        """The seconds that a reply may spend on work that could as well follow it."""
        return min(self._timeout, DEFAULT_TIMEOUT) * _ADOPTION_SHARE
