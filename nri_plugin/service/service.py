"""Puts the parts of the service together around one engine."""

from collections.abc import Iterable

from nri_plugin.engine.engine import Engine
from nri_plugin.model.outputs import Topic
from nri_plugin.service.background import Background
from nri_plugin.service.fence import FenceKeeper
from nri_plugin.service.listeners import Listeners
from nri_plugin.service.placer import Placer
from nri_plugin.service.ports import DeviceLookup, Host, Kernel, Listener
from nri_plugin.service.update_queue import UpdateQueue


class Service:
    """The parts that a runtime's connection and the daemon's jobs work with. None of them gets the engine."""

    def __init__(
        self, engine: Engine, host: Host, devices: DeviceLookup, listeners: Iterable[Listener], kernel: Kernel
    ) -> None:
        self.view = engine.view
        self.kernel = kernel
        self.listener = Listeners(listeners)
        self.updates = UpdateQueue(engine.view, lambda job: self.background.call(job), self.listener)
        fence = FenceKeeper(engine, host, self.updates)
        self.background: Background = Background(engine, fence, self.updates, self.listener)
        self.placer = Placer(engine, fence, self.updates, self.background, host, devices)

    @property
    def settled(self) -> bool:
        """Whether the runtime has listed its containers, and has been given every update."""
        return self.listener.is_ok(Topic.RUNTIME) and not self.updates.busy

    async def close(self) -> None:
        await self.background.close()
