"""Places containers through CRI, just after they start, while the plugin waits to register with NRI."""

import asyncio
import logging
from contextlib import AsyncExitStack, closing
from pathlib import Path

from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import Client
from nri_plugin.runtime.cri.cpusets import Controls
from nri_plugin.runtime.cri.reconciler import Reconciler
from nri_plugin.runtime.cri.unix import UnixChannel
from nri_plugin.service.placer import Placer

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5


async def stand_in(placer: Placer, paths: list[Path], current: asyncio.Event) -> None:
    """Until cancelled. `current` is set while the engine knows what runs."""
    while True:
        for path in paths:
            try:
                await _follow(placer, path, current)
            except CriError as error:
                log.debug("no CRI at %s: %s", path, error)
            finally:
                current.clear()
        await asyncio.sleep(POLL_INTERVAL)


async def _follow(placer: Placer, path: Path, current: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        channel = UnixChannel(path)
        stack.push_async_callback(channel.close)
        client = await Client.connect(channel)
        placer.introduce(client.runtime.name)
        controls = Controls(client, None, len(placer.engine.view.machine.online))
        with closing(Reconciler(placer, client, controls)) as reconciler:
            await reconciler.adopt(await client.containers())
            current.set()
            while True:
                await reconciler.catch_up(await client.containers())
                reconciler.send_waiting_changes()
                await reconciler.sweep()
                await asyncio.sleep(POLL_INTERVAL)
