"""Small parts for background work: a shared tick, a worker that never overlaps itself, and backoff."""

import asyncio
import time
from collections.abc import Awaitable, Callable

FIRST_RETRY = 0.25
LAST_RETRY = 30.0


async def next_tick(period: float) -> None:
    """Sleep until the next multiple of `period`, so that one wake-up serves all who poll."""
    await asyncio.sleep(period - asyncio.get_running_loop().time() % period)


class Clock:
    """The time, for work that the demo and the tests run faster than real time."""

    def now(self) -> float:
        return time.monotonic()

    async def tick(self, period: float) -> None:
        await next_tick(period)


class Worker:
    """Runs one `step` at a time, and one more if woken meanwhile, so the last write follows the last plan."""

    def __init__(self, step: Callable[[], Awaitable[None]]) -> None:
        self._step = step
        self._task: asyncio.Task[None] | None = None
        self._woken = False

    @property
    def busy(self) -> bool:
        return self._task is not None and not self._task.done()

    def wake(self) -> None:
        self._woken = True
        if not self.busy:
            self._task = asyncio.create_task(self._work())

    async def settle(self, timeout: float) -> bool:
        """Whether the work asked for so far is done within `timeout`. If not, it goes on."""
        task = self._task  # by the time we resume, a repair pass may have started another
        if task and not task.done():
            await asyncio.wait([task], timeout=max(timeout, 0))
        return task is None or task.done()

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _work(self) -> None:
        while self._woken:
            self._woken = False
            await self._step()


def backoff(failures: int) -> float:
    return min(FIRST_RETRY * (1 << min(failures - 1, 16)), LAST_RETRY)
