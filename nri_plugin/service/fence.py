"""Keeps the host's fence and the engine's belief in it in step, with no moment that lacks isolation."""

import time

from nri_plugin.engine.engine import Engine
from nri_plugin.service.ports import Host

_LINGER_SECONDS = 2.0  # for the runtime to apply the cpusets that replace the fence


class Fencing:
    """Moves the fence before a reply, and takes it down only once cpusets have replaced it."""

    def __init__(self, engine: Engine, host: Host) -> None:
        self._engine, self._host = engine, host
        self._needed_until = 0.0  # set while a fence that is no longer wanted still stands

    async def move(self, timeout: float) -> None:
        """Before a reply: put the fence where it belongs, or else stop relying on it."""
        plan = self._engine.view.desired_host()
        if plan.fence is not None:
            self._needed_until = 0.0
            self._engine.set_fenced(await self._host.enforce(plan, timeout))
        elif self._engine.view.fenced:
            self._engine.set_fenced(False)
            self._needed_until = time.monotonic() + _LINGER_SECONDS

    def take_over(self) -> None:
        """An earlier run may have left a fence that containers rely on until they get cpusets."""
        self._needed_until = time.monotonic()

    def updates_sent(self) -> None:
        if self._needed_until:
            self._needed_until = time.monotonic() + _LINGER_SECONDS

    async def retire(self, updates_pending: bool, timeout: float) -> float | None:
        """Enforce a plan that has no fence. If cpusets have yet to replace it, say how soon to try again."""
        plan = self._engine.view.desired_host()
        if plan.fence is not None:
            return None
        linger = self._needed_until - time.monotonic()
        if self._needed_until and (updates_pending or linger > 0):
            return linger
        self._needed_until = 0.0
        await self._host.enforce(plan, timeout)
        return None
