"""Carries wanted changes to the runtime in CRI calls, again and again until they land."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext

from nri_plugin.model.outputs import Update
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.service.update_queue import UpdateQueue
from nri_plugin.support.tasks import backoff

log = logging.getLogger(__name__)
_AT_ONCE = 4  # each update is a run of runc


class UpdateSender:
    """One task for each container that has a change wanted, so that a stuck one holds up no other."""

    def __init__(
        self,
        deliveries: UpdateQueue,
        apply: Callable[[Update], Awaitable[None]],
    ) -> None:
        self._deliveries, self._apply = deliveries, apply
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def dispatch(self, container_id: str, *, urgent: bool = False) -> None:
        """An urgent one skips the queue."""
        if container_id not in self._tasks:
            self._tasks[container_id] = asyncio.create_task(self._deliver(container_id, urgent))

    def recall(self, container_id: str) -> None:
        if task := self._tasks.pop(container_id, None):
            task.cancel()
            self._deliveries.abandon(container_id)

    def recall_all(self) -> None:
        for container_id in list(self._tasks):
            self.recall(container_id)

    async def _deliver(self, container_id: str, urgent: bool) -> None:
        while True:
            async with nullcontext() if urgent else self._slots:
                if not (change := self._deliveries.call(container_id)):
                    break
                failures = self._deliveries.called(container_id, await self._try(change))
            if failures:
                await asyncio.sleep(backoff(failures))
        del self._tasks[container_id]

    async def _try(self, change: Update) -> str:
        """Returns why it failed, if it did."""
        try:
            await self._apply(change)
        except Exception as error:
            _log_failure(change.container_id, error)
            return str(error) or repr(error)
        return ""


def _log_failure(container_id: str, error: Exception) -> None:
    ours = not isinstance(error, CriError | ValueError)
    level = logging.ERROR if ours else logging.DEBUG
    log.log(level, "will update container %.12s again: %s", container_id, error, exc_info=ours)
