"""Keeps the host's fence and the engine's belief in it in step, with no moment that lacks isolation."""

import time

from nri_plugin.engine.engine import Engine
from nri_plugin.service.ports import Host
from nri_plugin.service.update_queue import UpdateQueue

_LINGER_SECONDS = 2.0  # for the runtime to apply the cpusets that replace the fence


class FenceKeeper:
    """Moves the fence before a reply, and takes it down only once cpusets have replaced it."""

    def __init__(self, engine: Engine, host: Host, updates: UpdateQueue) -> None:
        self._engine, self._host, self._updates = engine, host, updates
        self._needed_until = 0.0  # set while a fence that is no longer wanted still stands

    async def move(self, timeout: float) -> None:
        """Put the fence where it belongs, or else have the engine stop relying on it."""
        desired = self._engine.view.desired_host()
        if desired.fence is not None:
            self._needed_until = 0.0
            self._engine.set_fenced(await self._host.enforce(desired, timeout))
        elif self._engine.view.fenced:
            self._engine.set_fenced(False)
            self._needed_until = time.monotonic() + _LINGER_SECONDS

    def take_over(self) -> None:
        """Assume that an earlier run has left a fence, which containers rely on until they get cpusets."""
        self._needed_until = time.monotonic()

    async def retire(self, timeout: float) -> bool:
        """If the desired host has no fence, enforce it. Return False if it is too early for that."""
        if self._engine.view.fenced or (desired := self._engine.view.desired_host()).fence is not None:
            return True
        until = max(self._needed_until, self._updates.last_taken + _LINGER_SECONDS)
        needed = self._needed_until and not self._engine.view.config.dry_run
        if needed and (time.monotonic() < until or self._updates.busy):
            return False
        self._needed_until = 0.0
        await self._host.enforce(desired, timeout)
        return True
