"""Lifts the CFS quota of a resized pinned container in its cgroup.

kubelet takes the limit in a pod's status from the runtime's record, so the quota must stay in that record.
The runtime then writes it to the kernel again with every update of the container.
"""

import asyncio
import logging
import time
from contextlib import suppress

from nri_plugin.model.pod import NO_QUOTA
from nri_plugin.service.ports import KernelError
from nri_plugin.service.service import Service

log = logging.getLogger(__name__)

POLL_SECONDS = 1.0  # nothing says when an update that rode on a reply has been applied
STATUS_SECONDS = 4.0  # for kubelet to read the record, before a runtime update lifts the quota there


class QuotaLifter:
    """Keeps such quotas lifted, and has the runtime set them again once that is no longer wanted."""

    def __init__(self, service: Service) -> None:
        self._service, self._view = service, service.view
        self._lifted: set[str] = set()
        self._failing_since: dict[str, float] = {}
        self._updated = asyncio.Event()
        service.updates.subscribe(self._on_update)

    async def run(self) -> None:
        while not self._service.settled:
            await self._pass()
        self._lifted |= self._left_lifted()
        while True:
            await self._pass()

    def _on_update(self, container_id: str) -> None:
        if self._view.keeps_quota(container_id):
            self._failing_since.pop(container_id, None)
            self._updated.set()

    async def _pass(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._updated.wait()
        self._updated.clear()
        wanted = set(filter(self._view.keeps_quota, self._view.container_ids()))
        for id_ in self._lifted - wanted:
            self._restore(id_)
        self._lifted = wanted
        self._failing_since = {id_: since for id_, since in self._failing_since.items() if id_ in wanted}
        for id_ in wanted:
            await self._lift(id_)

    async def _lift(self, id_: str) -> None:
        if not (self._view.keeps_quota(id_) and (running := self._view.container(id_))):
            return  # it has changed while another was lifted
        pod, container = running
        try:
            await self._service.kernel.lift_quota(container.cgroup_path)
            self._failing_since.pop(id_, None)
        except KernelError as error:
            now = time.monotonic()
            if now - self._failing_since.setdefault(id_, now) >= STATUS_SECONDS:
                log.info("%s/%s: the runtime is to lift its CPU quota, as %s", pod, container.name, error)
                self._service.background.call(lambda engine: engine.lift_quota(id_))

    def _restore(self, id_: str) -> None:
        if (running := self._view.container(id_)) and running[1].resources.quota > 0:
            self._service.background.call(lambda engine: engine.resend(id_))

    def _left_lifted(self) -> set[str]:
        """Return the containers whose quota an earlier run has lifted in the kernel alone."""
        found = set()
        for _, container in self._view.containers():
            with suppress(KernelError):
                limited = container.cpus and container.resources.quota > 0
                if limited and self._service.kernel.look(container.cgroup_path).quota == NO_QUOTA:
                    found.add(container.id)
        return found
