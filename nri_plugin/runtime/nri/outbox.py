"""Fills a reply with the updates that running containers are waiting for."""

from collections.abc import Callable, Iterable

from nri_plugin.model.outputs import Update
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri.frames import MAX_MESSAGE
from nri_plugin.runtime.nri.translate import write_update
from nri_plugin.service.update_queue import UpdateQueue

# The rest is for the container that the reply is about, and for the envelope.
_ROOM = MAX_MESSAGE - (256 << 10)
_FIELD_HEADER = 5


class Outbox:
    """The wanted changes, as riders on replies. Those that would make a reply too large wait for the next."""

    def __init__(
        self, deliveries: UpdateQueue | None = None, must_wait: Callable[[str], bool] = lambda id_: False
    ) -> None:
        self._deliveries, self._must_wait = deliveries or UpdateQueue(), must_wait

    def __bool__(self) -> bool:
        return bool(self._deliveries.wanted())

    def take(self, changes: Iterable[Update]) -> list[api.ContainerUpdate]:
        """Add `changes`, and take as many as one reply can hold."""
        for change in changes:
            self._deliveries.want(change)
        updates = []
        room = _ROOM
        for change in self._deliveries.wanted():
            if self._must_wait(change.container_id):
                continue
            # Another container's trouble must not fail the request that this one rides on.
            if update := write_update(change, ignore_failure=True):
                room -= update.ByteSize() + _FIELD_HEADER
                if room < 0:
                    break
                updates.append(update)
            self._deliveries.ride(change)
        return updates

    def withdraw(self, container_id: str) -> None:
        self._deliveries.withdraw(container_id)
