"""Carries wanted updates to the runtime in CRI calls, again and again until they land."""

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
    """Runs one task for each container that has an update wanted, so that a stuck one holds up no other."""

    def __init__(self, updates: UpdateQueue, apply: Callable[[Update], Awaitable[None]]) -> None:
        self._updates, self._apply = updates, apply
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def send(self, container_id: str, *, urgent: bool = False) -> None:
        """Start sending what is wanted for a container. An urgent update waits for no other."""
        if container_id not in self._tasks:
            self._tasks[container_id] = asyncio.create_task(self._deliver(container_id, urgent))

    def drop(self, container_id: str) -> None:
        """Give up on a container that has stopped."""
        if task := self._tasks.pop(container_id, None):
            task.cancel()
        self._updates.forget(container_id)

    def close(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()
        self._updates.disconnected()

    async def _deliver(self, container_id: str, urgent: bool) -> None:
        while True:
            async with nullcontext() if urgent else self._slots:
                if not (update := self._updates.begin_call(container_id)):
                    break
                failures = self._updates.end_call(container_id, await self._try(update))
            if failures:
                await asyncio.sleep(backoff(failures))
        del self._tasks[container_id]

    async def _try(self, update: Update) -> str:
        """Return why the call failed, if it did."""
        try:
            await self._apply(update)
        except Exception as error:
            ours = not isinstance(error, CriError | ValueError)
            level = logging.ERROR if ours else logging.DEBUG
            log.log(level, "will update container %.12s again: %s", update.container_id, error, exc_info=ours)
            return str(error) or repr(error)
        return ""
