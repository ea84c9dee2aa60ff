"""A cache of namespaces' labels, kept fresh by a watch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from nri_plugin.formats.kinds import NAMESPACES, Object
from nri_plugin.kube.informer import Informer

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api


class Namespaces:
    """Each namespace's labels, by its name."""

    def __init__(self) -> None:
        self.labels: dict[str, Mapping[str, str]] = {}

    async def run(self, api: Api, on_change: Callable[[], None]) -> None:
        """Until cancelled. While the server is away, the labels stay as they were last seen."""
        told: dict[str, Mapping[str, str]] = {}

        def changed(name: str, old: Mapping[str, str] | None, new: Mapping[str, str] | None) -> None:
            # A list brings many changes together, and one call covers them all.
            if new is not None and new is not told.get(name):
                told.clear()
                told.update(self.labels)
                on_change()

        cache = Informer(NAMESPACES, _labels, on_change=changed)
        self.labels = cache.items
        try:
            await cache.run(api)
        finally:
            self.labels = {}


def _labels(namespace: Object) -> Mapping[str, str]:
    return namespace["metadata"].get("labels") or {}
