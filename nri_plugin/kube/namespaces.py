"""A cache of namespaces' labels, kept fresh by a watch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from nri_plugin.formats.kinds import NAMESPACES, labels_of
from nri_plugin.kube.informer import Informer

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api


class Namespaces:
    """Each namespace's labels, by its name."""

    def __init__(self) -> None:
        self.labels: dict[str, Mapping[str, str]] = {}

    async def run(self, api: Api, on_change: Callable[[], None]) -> None:
        """Watch until cancelled. While the server is away, the labels stay as they were last seen."""
        notified: dict[str, Mapping[str, str]] = {}

        def changed(name: str, old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> None:
            # A list brings many changes together, and one call covers them all.
            if new is not None and new is not notified.get(name):
                notified.clear()
                notified.update(self.labels)
                on_change()

        cache: Informer[Mapping[str, str]] = Informer(NAMESPACES, labels_of, on_change=changed)
        self.labels = cache.items
        try:
            await cache.run(api)
        finally:
            self.labels = {}
