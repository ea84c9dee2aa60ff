"""Background work that must never overlap itself."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from nri_plugin.host.tree import HOST_FAULTS

log = logging.getLogger(__name__)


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


class Failures:
    """The tasks whose last try failed, and why. Each is logged when it starts, rather than at every retry."""

    def __init__(self) -> None:
        self._standing: dict[tuple[str, str], str] = {}

    def __iter__(self) -> Iterator[tuple[str, str, str]]:
        """Each task, its cgroup if it has one, and the cause."""
        return ((task, cgroup, cause) for (task, cgroup), cause in self._standing.items())

    def about(self, task: str) -> str:
        """Why its last try failed, if it did."""
        return self._standing.get((task, ""), "")

    @contextmanager
    def trying_to(self, task: str, cgroup: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._standing.get((task, cgroup)) != str(error):
                what = f"{task} ({cgroup})" if cgroup else task
                log.warning("Cannot %s: %s", what, error, exc_info=not isinstance(error, HOST_FAULTS))
            self._standing[task, cgroup] = str(error)
        else:
            self._standing.pop((task, cgroup), None)


Complaints = Failures
