"""Follows the runtime through CRI, and places containers just after they appear.

This is CRI mode. NRI mode runs it too, while it waits to register.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import aclosing, closing

from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.client import Client
from nri_plugin.runtime.cri.cpusets import Cpusets, JobAffinity
from nri_plugin.runtime.cri.endpoint import Endpoint
from nri_plugin.runtime.cri.reconciler import Reconciler
from nri_plugin.service.service import Service
from nri_plugin.service.update_queue import UpdateQueue

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.2  # with no events to wake us
SWEEP_INTERVAL = 1.0
RECONNECT_INTERVAL = 1.0
_REST_FACTOR = 10  # where listing is slow, polls come this many listings' time apart, up to a sweep's


async def serve_cri(
    service: Service,
    endpoints: Sequence[Endpoint],
    jobs: JobAffinity | None = None,
    notify: Callable[[Notice], None] | None = None,
) -> None:
    """Serve the first endpoint that answers, until cancelled. `notify` diverts the connection's notices."""
    notify = notify or service.listener.noticed
    while True:
        for endpoint in endpoints:
            try:
                async with endpoint.open() as channel:
                    await _follow(service, await Client.connect(channel), jobs, notify)
            except CriError as error:
                notify(Notice(Topic.RUNTIME, False, f"no answer from the runtime at {endpoint}: {error}"))
            except Exception as error:
                log.exception("a bug in CRI mode; starting again from what the runtime holds")
                service.listener.failed("cri")
                notify(Notice(Topic.RUNTIME, False, f"reconnecting to {endpoint} after a bug: {error!r}"))
        await asyncio.sleep(RECONNECT_INTERVAL)


async def _follow(
    service: Service, client: Client, jobs: JobAffinity | None, notify: Callable[[Notice], None]
) -> None:
    service.placer.connect(client.runtime.name)
    cpusets = Cpusets(client, jobs, len(service.view.machine.online))
    with closing(Reconciler(service, client, cpusets)) as reconciler:
        async with aclosing(_Alarm(service.updates, client)) as alarm:
            await reconciler.adopt(await client.containers())
            notify(Notice(Topic.RUNTIME, True, f"connected to {client.runtime} through CRI"))
            next_sweep = 0.0
            while True:
                started = time.monotonic()
                listing = await client.containers()
                rest = min((time.monotonic() - started) * _REST_FACTOR, SWEEP_INTERVAL)
                await reconciler.catch_up(listing)
                if time.monotonic() >= next_sweep:
                    next_sweep = time.monotonic() + SWEEP_INTERVAL
                    await reconciler.sweep()
                await alarm.wait(max(rest, POLL_INTERVAL))


class _Alarm:
    """Says when to go round again: at an event of the runtime's, a pending update, or a poll."""

    def __init__(self, updates: UpdateQueue, client: Client) -> None:
        self._updates = updates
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
        """Wait for a cause. Raises CriError if the runtime went away, as another release may come back."""
        polling = self._events.done()
        if polling:
            self._events.result()
        causes = [asyncio.create_task(each) for each in (self._rung.wait(), self._updates.overdue(0))]
        try:
            timeout = poll_interval if polling else SWEEP_INTERVAL
            await asyncio.wait(causes, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for cause in causes:
                cause.cancel()
        self._rung.clear()

    async def aclose(self) -> None:
        self._events.cancel()
        await asyncio.gather(self._events, return_exceptions=True)
