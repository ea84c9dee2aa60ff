"""An older view of `Deliveries`, kept for programs that use it."""

from collections.abc import Collection, Iterable

from nri_plugin.runtime._deliveries import Deliveries


class Starts:
    """The containers that are created and not yet running, and which of them were updated meanwhile."""

    def __init__(self) -> None:
        self._deliveries = Deliveries()

    def begin(self, container_id: str) -> None:
        self._deliveries.start(container_id)

    def updated(self, container_ids: Iterable[str]) -> None:
        for container_id in container_ids:
            self._deliveries.suspect(container_id)

    def end(self, container_id: str) -> bool:
        """Whether it was updated meanwhile."""
        return self._deliveries.started(container_id)

    def are_now(self, container_ids: Collection[str]) -> list[str]:
        """Take the runtime's word for who is starting. Returns the updated ones that no longer are."""
        return self._deliveries.starting_now(container_ids)
