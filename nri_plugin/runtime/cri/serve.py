"""CRI mode: watch the runtime from beside kubelet, and place containers just after they appear."""

import asyncio
import logging
import time
from contextlib import AsyncExitStack

from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import Client
from nri_plugin.runtime.cri.cpusets import Controls, JobObjects
from nri_plugin.runtime.cri.endpoint import Endpoint
from nri_plugin.runtime.cri.reconciler import Reconciler
from nri_plugin.service.placer import Placer

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.2  # with no events to wake us
SWEEP_INTERVAL = 1.0
RECONNECT_INTERVAL = 1.0
_REST_FACTOR = 10  # where listing is slow, polls come this many listings' time apart, up to a sweep's


async def serve_cri(placer: Placer, endpoint: str, jobs: JobObjects | None = None) -> None:
    """Run until cancelled. Raises ValueError at once if `endpoint` is not one."""
    address = Endpoint.parse(endpoint)
    placer.patience = 0  # our updates need no reply to ride on
    while True:
        try:
            await _serve_connection(placer, address, jobs)
        except CriError as error:
            placer.notice(Notice(Topic.RUNTIME, False, f"no answer from the runtime at {endpoint}: {error}"))
        except Exception:
            log.exception("a bug in CRI mode; starting again from what the runtime holds")
            placer.listener.failed("cri")
        await asyncio.sleep(RECONNECT_INTERVAL)


async def _serve_connection(placer: Placer, address: Endpoint, jobs: JobObjects | None) -> None:
    async with AsyncExitStack() as stack:
        channel = address.open()
        stack.push_async_callback(channel.close)
        client = await Client.connect(channel)
        placer.introduce(client.runtime.name)
        reconciler = Reconciler(
            placer, client, Controls(client, jobs, len(placer.engine.view.machine.online))
        )
        stack.callback(reconciler.close)
        alarm = _Alarm(placer, client)
        stack.push_async_callback(alarm.close)

        await reconciler.adopt(await client.containers())
        placer.notice(Notice(Topic.RUNTIME, True, f"connected to {client.runtime} through CRI"))
        next_sweep = 0.0
        while True:
            started = time.monotonic()
            listing = await client.containers()
            rest = min((time.monotonic() - started) * _REST_FACTOR, SWEEP_INTERVAL)
            await reconciler.catch_up(listing)
            reconciler.send_waiting_changes()
            if time.monotonic() >= next_sweep:
                next_sweep = time.monotonic() + SWEEP_INTERVAL
                await reconciler.sweep()
            await alarm.wait(max(rest, POLL_INTERVAL))


class _Alarm:
    """Says when to go round again: at an event of the runtime's, a change of the engine's, or a poll."""

    def __init__(self, placer: Placer, client: Client) -> None:
        self._placer = placer
        self._rung = asyncio.Event()
        self._events = asyncio.create_task(self._follow_events(client))

    async def _follow_events(self, client: Client) -> None:
        if not client.runtime.shares_events:
            return
        try:
            # No work is done here: containerd holds up container starts for a subscriber that lags.
            await client.follow_events(self._rung.set)
        except CriError as error:
            if error.code == "UNAVAILABLE":
                raise
            log.info("no container events from %s, so polling: %s", client.runtime, error)
        finally:
            self._rung.set()

    async def wait(self, poll_interval: float) -> None:
        """Raises CriError if the runtime went away, since another release of it may come back."""
        polling = self._events.done()
        if polling:
            self._events.result()
        causes = [asyncio.create_task(each) for each in (self._rung.wait(), self._placer.changes_stranded())]
        try:
            timeout = poll_interval if polling else SWEEP_INTERVAL
            await asyncio.wait(causes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for cause in causes:
                cause.cancel()
        self._rung.clear()

    async def close(self) -> None:
        self._events.cancel()
        await asyncio.gather(self._events, return_exceptions=True)
