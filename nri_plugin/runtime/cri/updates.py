"""CRI mode's changes on their way to containers. Each is retried until it lands or its container ends."""

from collections.abc import Callable
from dataclasses import replace

from nri_plugin.model.outputs import Update
from nri_plugin.runtime.cri.cpusets import Controls
from nri_plugin.service.update_queue import UpdateQueue
from nri_plugin.service.update_sender import UpdateSender


class Updates:
    """Hands changes to a courier, and keeps a part of each back until its container has started."""

    def __init__(
        self,
        controls: Controls,
        on_trouble: Callable[[str, str], None],
        deliveries: UpdateQueue | None = None,
    ) -> None:
        """`on_trouble` takes a container's id and why its update keeps failing, or "" once it has landed.

        It is only for want of `deliveries`, which has a listener of its own.
        """
        self._deliveries = deliveries or UpdateQueue(on_trouble)
        self._courier = UpdateSender(self._deliveries, controls.apply)
        self._after_start: dict[str, Update] = {}

    def __contains__(self, container_id: str) -> bool:
        return container_id in self._deliveries

    def send(self, change: Update, *, running: bool, urgent: bool = False) -> None:
        """`change` names its CPUs and memory nodes even if unchanged. An urgent one skips the queue."""
        id_ = change.container_id
        older = self._after_start.pop(id_, None)
        change = older.then(change) if older else change
        if running:
            self._deliveries.started(id_)
        else:
            # Its start may lose the update, so the quota waits: should we die in between, the next run sees
            # that the job is unfinished. A change with no quota has no such mark, and waits whole.
            self._deliveries.start(id_)
            self._after_start[id_] = change
            if change.quota is None or older:
                return
            change = replace(change, quota=None)
        self._deliveries.want(change)
        self._courier.dispatch(id_, urgent=urgent)

    def started(self, container_id: str) -> None:
        if container_id in self._after_start:
            self.send(Update(container_id), running=True, urgent=True)

    def drop(self, container_id: str) -> None:
        self._courier.recall(container_id)
        self._after_start.pop(container_id, None)
        self._deliveries.forget(container_id)

    def drop_all(self) -> None:
        """What has not landed stays wanted, for the next connection to judge."""
        self._courier.recall_all()
        self._after_start.clear()
