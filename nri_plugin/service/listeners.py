"""Several listeners as one, so that a fault in one reaches neither the others nor a reply."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from nri_plugin.model.outputs import Decision, Notice, Topic
from nri_plugin.model.pod import Pod
from nri_plugin.service.ports import Listener

log = logging.getLogger(__name__)


class Listeners(Listener):
    """Passes each event to every listener, and remembers the last notice on each topic."""

    def __init__(self, listeners: Iterable[Listener]) -> None:
        self._listeners = list(listeners)
        self._notices: dict[Topic, Notice] = {}

    @contextmanager
    def also(self, listener: Listener) -> Iterator[None]:
        """Notify one more listener during the block."""
        self._listeners.append(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def is_ok(self, topic: Topic) -> bool:
        return topic in self._notices and self._notices[topic].ok

    def decided(self, decision: Decision) -> None:
        self._each(lambda listener: listener.decided(decision))

    def pod_ended(self, pod: Pod) -> None:
        self._each(lambda listener: listener.pod_ended(pod))

    def noticed(self, notice: Notice) -> None:
        if self._notices.get(notice.topic) != notice:
            self._notices[notice.topic] = notice
            self._each(lambda listener: listener.noticed(notice))

    def replied(self, method: str, seconds: float) -> None:
        self._each(lambda listener: listener.replied(method, seconds))

    def updated(self, containers: int) -> None:
        self._each(lambda listener: listener.updated(containers))

    def drifted(self, mended: bool) -> None:
        self._each(lambda listener: listener.drifted(mended))

    def failed(self, where: str) -> None:
        self._each(lambda listener: listener.failed(where))

    def _each(self, notify: Callable[[Listener], None]) -> None:
        for listener in self._listeners:
            try:
                notify(listener)
            except Exception:
                log.exception("a bug in %s", type(listener).__name__)
