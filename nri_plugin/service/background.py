"""The work that follows a call of the engine, and the guard around each such call.

A reply holds only what the runtime needs. Reporting decisions, going on with adoption, noticing updates that
wait and taking an old fence down all come afterwards, in slices, so that the next call is answered in time.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import OutOfTime
from nri_plugin.model.pod import Pod
from nri_plugin.model.reasons import Reason, Refused
from nri_plugin.service.fence import FenceKeeper
from nri_plugin.service.ports import Listener
from nri_plugin.service.update_queue import UpdateQueue
from nri_plugin.support.tasks import Worker

log = logging.getLogger(__name__)

# All in seconds.
SLICE = 0.01  # of work, between chances to answer the runtime
_FENCE_TIMEOUT = 0.4
_FENCE_RETRY = 0.25  # while a fence that is no longer wanted has to stay


class Background:
    """Runs the background work whenever the engine may have changed."""

    def __init__(self, engine: Engine, fence: FenceKeeper, updates: UpdateQueue, listener: Listener) -> None:
        self._engine, self._fence, self._updates, self._listener = engine, fence, updates, listener
        self._worker = Worker(self._step)
        self._retry: asyncio.TimerHandle | None = None

    def call(self, job: Callable[[Engine], object]) -> None:
        """Run `job` on the engine now, under the guard."""
        with self.guard("background"):
            job(self._engine)

    def note(self, container_id: str, source: str, reason: Reason | None) -> None:
        """Add a reason to a running container, or withdraw the one from this source."""
        self.call(lambda engine: engine.note(container_id, source, reason))

    @contextmanager
    def guard(self, where: str, undo: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Contain our own bugs in a call of the engine, and schedule the background work to follow it.

        Only `Refused` gets out, and in a dry run not even that.
        """
        try:
            yield
        except Refused:
            if not self._engine.view.config.dry_run:
                raise
        except Exception:
            log.exception("a bug in %s; the runtime goes on unadjusted", where)
            self._listener.failed(where)
            with suppress(Exception):
                undo()
        finally:
            self._worker.wake()

    async def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._worker.cancel()
        await self._worker.settle(_FENCE_TIMEOUT)

    async def _step(self) -> None:
        await asyncio.sleep(0)  # a call that has come, or a rebuild that was put off, goes first
        try:
            await self._work()
        except Exception:
            log.exception("a bug in background work")
            self._listener.failed("background")
        if self._engine.view.has_unreported or self._engine.view.catching_up:
            self._worker.wake()

    async def _work(self) -> None:
        await self._fence.move(_FENCE_TIMEOUT)
        self._report_decisions()
        if self._engine.view.catching_up:
            self._engine.catch_up(deadline(SLICE))
            await self._fence.move(_FENCE_TIMEOUT)
        self._updates.check_pending()
        if self._retry:
            self._retry.cancel()
        if not await self._fence.retire(_FENCE_TIMEOUT):
            self._retry = asyncio.get_running_loop().call_later(_FENCE_RETRY, self._worker.wake)

    def _report_decisions(self) -> None:
        out_of_time = deadline(SLICE)
        for event in self._engine.take_decisions():
            if isinstance(event, Pod):
                self._listener.pod_ended(event)
            else:
                self._listener.decided(event)
            if out_of_time():
                break


def deadline(seconds: float) -> OutOfTime:
    """Return a function that says whether `seconds` have passed."""
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end
