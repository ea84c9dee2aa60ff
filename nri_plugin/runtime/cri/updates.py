"""Changes on their way to containers. Each is retried until it lands or its container ends."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from nri_plugin.engine.changes import Change
from nri_plugin.runtime.cri.channel import CriError
from nri_plugin.runtime.cri.controls import Controls

log = logging.getLogger(__name__)

FIRST_RETRY = 0.25
LAST_RETRY = 30.0
_AT_ONCE = 4  # each update is a run of runc


def backoff(failures: int) -> float:
    return min(FIRST_RETRY * (1 << min(failures - 1, 16)), LAST_RETRY)


@dataclass
class _Delivery:
    change: Change
    running: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class Updates:
    """One task for each container with a change outstanding, so that a stuck one holds up no other."""

    def __init__(self, controls: Controls, on_trouble: Callable[[str, str], None]) -> None:
        """`on_trouble` takes a container's id and why its update keeps failing, or "" once it has landed."""
        self._controls = controls
        self._on_trouble = on_trouble
        self._deliveries: dict[str, _Delivery] = {}
        self._slots = asyncio.Semaphore(_AT_ONCE)

    def __contains__(self, container_id: str) -> bool:
        return container_id in self._deliveries

    def send(self, change: Change, *, running: bool, urgent: bool = False) -> None:
        """`change` names its CPUs and memory nodes even if unchanged. An urgent one skips the queue."""
        if delivery := self._deliveries.get(change.container_id):
            delivery.change = delivery.change.then(change)
        else:
            delivery = self._deliveries[change.container_id] = _Delivery(change)
            delivery.task = asyncio.create_task(self._deliver(delivery, urgent))
        if running:
            delivery.running.set()

    def started(self, container_id: str) -> None:
        if delivery := self._deliveries.get(container_id):
            delivery.running.set()

    def drop(self, container_id: str) -> None:
        delivery = self._deliveries.pop(container_id, None)
        if delivery and delivery.task:
            delivery.task.cancel()

    def drop_all(self) -> None:
        for container_id in list(self._deliveries):
            self.drop(container_id)

    async def _deliver(self, delivery: _Delivery, urgent: bool) -> None:
        container_id = delivery.change.container_id
        if not delivery.running.is_set():
            await self._try_before_start(delivery.change)
            await delivery.running.wait()
        failures = 0
        while True:
            try:
                async with nullcontext() if urgent else self._slots:
                    change = delivery.change
                    await self._controls.apply(change)
            except Exception as error:
                failures += 1
                # One failure is usual when a container is just exiting.
                if failures == 2:
                    self._on_trouble(container_id, str(error))
                _log_failure(container_id, error)
                await asyncio.sleep(backoff(failures))
                continue
            if delivery.change is change:
                break
        del self._deliveries[container_id]
        if failures >= 2:
            self._on_trouble(container_id, "")

    async def _try_before_start(self, change: Change) -> None:
        """containerd records an update that meets a container's start, but may not apply it.

        So it is sent again after the start. Its quota waits until then: should we die in between, the
        next run sees that the job is unfinished. A change with no quota has no such mark, and waits whole.
        """
        if change.quota is not None:
            try:
                await self._controls.apply(replace(change, quota=None))
            except Exception as error:
                _log_failure(change.container_id, error)


def _log_failure(container_id: str, error: Exception) -> None:
    ours = not isinstance(error, CriError | ValueError)
    level = logging.ERROR if ours else logging.DEBUG
    log.log(level, "will update container %.12s again: %s", container_id, error, exc_info=ours)
