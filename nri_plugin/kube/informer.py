"""A local copy of one kind of object, listed once and then kept fresh by a watch."""

from __future__ import annotations

import asyncio
import logging
import random
from collections.abc import Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Generic, TypeVar

from nri_plugin.formats.kinds import Object, Resource
from nri_plugin.kube.access import MAX_RETRY_AFTER, ApiFailure

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

T = TypeVar("T")

# A connection can die silently. A live server sends a bookmark about once a minute.
WATCH_SECONDS = 150.0
PAUSE_SECONDS = 1.0
# Pauses double up to these. A missing permission or CRD seldom fixes itself.
OUTAGE_SECONDS = 15.0
REFUSED_SECONDS = 120.0

log = logging.getLogger(__name__)


def by_name(found: Object) -> str:
    """Return NAMESPACE/NAME, or the name alone for a cluster-scoped object."""
    metadata = found["metadata"]
    return f"{metadata['namespace']}/{metadata['name']}" if "namespace" in metadata else str(metadata["name"])


def by_uid(found: Object) -> str:
    return str(found["metadata"]["uid"])


class Informer(Generic[T]):
    """The objects of one resource, each cut down by `read` to what its user needs.

    An object for which `read` returns None or raises is left out. `on_change(key, old, new)` is called only
    if what was read differs, with None for absent. `on_state` is called with each new state:
    None while the watch is open, or else why it is not. While it is not, the items stay as last seen.
    """

    def __init__(
        self,
        resource: Resource,
        read: Callable[[Object], T | None],
        *,
        key: Callable[[Object], str] = by_name,
        fields: str = "",
        stale: bool = False,
        on_change: Callable[[str, T | None, T | None], None] = lambda key, old, new: None,
        on_state: Callable[[ApiFailure | None], None] | None = None,
    ) -> None:
        self.items: dict[str, T] = {}
        self.listed = asyncio.Event()  # set once `items` has been filled
        self.failure: ApiFailure | None = None
        self._resource, self._read, self._key = resource, read, key
        self._fields, self._stale = fields, stale
        self._on_change, self._on_state = on_change, on_state or self._log
        self._state = ""
        self._pause = 0.0

    async def run(self, api: Api) -> None:
        """List and watch until cancelled."""
        while True:
            try:
                await self._follow(api, await self._list(api))
            except ApiFailure as failure:
                self._report(failure)
                longest = OUTAGE_SECONDS if failure.passing else REFUSED_SECONDS
                self._pause = min(self._pause * 2 or PAUSE_SECONDS / 2, longest)
                # Spread out, as every node has lost the server at the same moment.
                pause = self._pause * random.uniform(0.75, 1)
                await asyncio.sleep(max(pause, min(failure.retry_after, MAX_RETRY_AFTER)))
            else:
                await asyncio.sleep(PAUSE_SECONDS)

    async def _list(self, api: Api) -> str:
        listed: dict[str, T] = {}
        version = ""
        async for page, page_version in api.pages(self._resource, fields=self._fields, stale=self._stale):
            version = page_version
            for key, item in map(self._entry, page):
                if item is not None:
                    listed[key] = item
        # All at once, so that a callback for one change sees the others too.
        before = dict(self.items)
        self.items.clear()
        self.items.update(listed)
        for key in before | listed:
            if before.get(key) != listed.get(key):
                self._on_change(key, before.get(key), listed.get(key))
        self.listed.set()
        return version

    async def _follow(self, api: Api, version: str) -> None:
        """Watch until the connection breaks or falls behind, which is routine."""
        opened = False

        def on_open() -> None:
            nonlocal opened
            opened, self._pause = True, 0.0
            self._report(None)

        watch = api.watch(self._resource, version, self._fields, on_open, WATCH_SECONDS)
        try:
            async with aclosing(watch):
                async for change, found in watch:
                    self._store(*self._entry(found, gone=change == "DELETED"))
        except ApiFailure as failure:
            if failure.status != 410 and not (opened and failure.status == 0):
                raise

    def _entry(self, found: Object, gone: bool = False) -> tuple[str, T | None]:
        key = ""
        try:
            key = self._key(found)
            return key, None if gone else self._read(found)
        except Exception as error:  # one strange object must not cost the others
            log.warning("the %s %r is skipped, as it cannot be read: %r", self._resource.kind, key, error)
            return key, None

    def _store(self, key: str, new: T | None) -> None:
        old = self.items.get(key)
        if new == old:
            return
        if new is None:
            del self.items[key]
        else:
            self.items[key] = new
        self._on_change(key, old, new)

    def _report(self, failure: ApiFailure | None) -> None:
        self.failure = failure
        state = "open" if failure is None else "away" if failure.passing else f"refused {failure.status}"
        if state != self._state:
            self._state = state
            self._on_state(failure)

    def _log(self, failure: ApiFailure | None) -> None:
        if failure:
            log.warning("cannot watch %s, and will keep trying: %s", self._resource.plural, failure)
