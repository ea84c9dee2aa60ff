"""The containers that are created and not yet running.

containerd writes an update of such a container to its spec alone. If runc has read the spec by then, the
kernel never hears of it. So a container that was updated during its start is updated again after it.
"""

from collections.abc import Collection, Iterable


class Starts:
    def __init__(self) -> None:
        self._updated: dict[str, bool] = {}  # by container id

    def begin(self, container_id: str) -> None:
        self._updated[container_id] = False

    def updated(self, container_ids: Iterable[str]) -> None:
        self._updated.update((id_, True) for id_ in container_ids if id_ in self._updated)

    def end(self, container_id: str) -> bool:
        """Whether it was updated meanwhile."""
        return self._updated.pop(container_id, False)

    def are_now(self, container_ids: Collection[str]) -> list[str]:
        """Take the runtime's word for who is starting. Returns the updated ones that no longer are."""
        before = self._updated
        # One that we do not know may have been updated by the plugin that ran before us.
        self._updated = {id_: before.get(id_, True) for id_ in container_ids}
        return [id_ for id_, updated in before.items() if updated and id_ not in container_ids]
