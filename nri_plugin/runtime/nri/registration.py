"""Chooses the moment to register.

containerd synchronizes a new plugin only once no operation is under way, and holds back every later one
meanwhile. A stop lasts for its grace period, and hanging up does not end the wait. Neither NRI nor CRI
shows a stop before it is over, so we go by the pods that the API server says are being deleted.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.runtime.cri.endpoint import Endpoint, UpdateSocket
from nri_plugin.runtime.cri.serve import serve_cri
from nri_plugin.runtime.version import Version
from nri_plugin.service.service import Service

log = logging.getLogger(__name__)

# All in seconds.
LONGEST_WAIT = 300.0
LIST_TIMEOUT = 30.0  # the pod watch gives up much sooner on an API server that is away
POLL_INTERVAL = 0.25


async def _at_once() -> None:
    pass


class StoppingPods:
    """The pods on this node that are known to be stopping."""

    def __init__(
        self,
        service: Service,
        deleting: Callable[[], Mapping[str, str]] = dict,
        listed: Callable[[], Awaitable[None]] = _at_once,
    ) -> None:
        """`deleting` names the pods being deleted, by UID. It is right once `listed` has returned."""
        self._service, self._deleting, self._listed = service, deleting, listed
        self._waiting_since: float | None = None

    def under_way(self, *, engine_is_current: bool = True) -> list[str]:
        """Return the pods' names. One with no container left holds nothing up."""
        deleting = self._deleting()
        if deleting and engine_is_current:
            running = {pod.uid for pod, _ in self._service.view.containers()}
            return sorted(name for uid, name in deleting.items() if uid in running)
        return sorted(deleting.values())

    def is_stopping(self, container_id: str) -> bool:
        known = self._service.view.container(container_id)
        return known is not None and known[0].uid in self._deleting()

    def registered(self) -> None:
        self._waiting_since = None

    async def wait_out(self, sockets: UpdateSocket) -> None:
        """Wait until no pod is stopping, or for LONGEST_WAIT. Meanwhile, place containers through CRI."""
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()
            with suppress(TimeoutError):
                async with asyncio.timeout(LIST_TIMEOUT):
                    await self._listed()
        deadline = self._waiting_since + LONGEST_WAIT
        if not self._deleting() or time.monotonic() >= deadline:
            return
        endpoints = [Endpoint.unix(path) for path in sockets.found(Version())]
        connected = False

        def notify(notice: Notice) -> None:
            nonlocal connected
            connected = notice.ok
            log.debug("while waiting to register: %s", notice.text)

        async with asyncio.TaskGroup() as tasks:
            standing_in = tasks.create_task(serve_cri(self._service, endpoints, None, notify))
            while names := self.under_way(engine_is_current=connected):
                if time.monotonic() >= deadline:
                    text = "registering after %g s, though %s; containerd may hold up starts until it has"
                    log.warning(text, LONGEST_WAIT, describe(names))
                    break
                self._announce(names, connected)
                await asyncio.sleep(POLL_INTERVAL)
            standing_in.cancel()

    def _announce(self, names: list[str], standing_in: bool) -> None:
        meanwhile = "are placed just after they start, through CRI" if standing_in else "start unplaced"
        text = (
            f"waiting up to {LONGEST_WAIT:g} s to register, as {describe(names)} and containerd would hold up"
            f" every start until it has; meanwhile containers {meanwhile}"
        )
        self._service.listener.noticed(Notice(Topic.RUNTIME, False, text))


def describe(names: list[str]) -> str:
    others = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
    return f"pod {names[0]}{others} has yet to stop"
