"""How far each change has got on its way from the engine to the kernel.

    wanted ── a CRI call, or a ride on an NRI reply ──> sent ── the runtime is done ──> confirmed
       ^                                                  │
       └───── the call failed, or may have been undone ───┘

A runtime applies two operations on one container in either order, and containerd may lose an update of a
container that it is starting. So whatever was sent during a start or during another call is sent again.
"""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import Container

_FAILURES_TO_TELL = 2  # one is usual when a container is just exiting

# Nothing says when the updates in a reply have been applied, unless the runtime calls again. In seconds:
_RIDE_TAKES = 1.0  # for each update, as they go one after another
_RESIZE_TAKES = 10.0


@dataclass(slots=True)
class _Delivery:
    """What is under way for one container."""

    wanted: Update | None = None
    sent: Update | None = None  # kept up to date for as long as it may have to be sent again
    calling: bool = False
    starting: bool = False
    raced: bool = False  # something was sent during its start, or overtook a call
    failures: int = 0
    trouble: str = ""


class UpdateQueue:
    """The changes that are not yet confirmed, by container id. It does no I/O."""

    def __init__(self, on_trouble: Callable[[str, str], None] = lambda container_id, trouble: None) -> None:
        """`on_trouble` takes a container's id and why its change does not land, or "" once it has."""
        self.on_confirmed: Callable[[str], None] = lambda container_id: None
        self._on_trouble = on_trouble
        self._by_id: dict[str, _Delivery] = {}
        self._wanted: dict[str, _Delivery] = {}  # in the engine's order
        self._riding: set[str] = set()
        self._riding_until = 0.0
        self._resizing_until: dict[str, float] = {}

    # What there is to see

    def __contains__(self, container_id: str) -> bool:
        return container_id in self._by_id

    @property
    def outstanding(self) -> bool:
        return bool(self._wanted) or any(each.calling for each in self._by_id.values())

    def wanted(self) -> list[Update]:
        return [each.wanted for each in self._wanted.values() if each.wanted] if self._wanted else []

    def starting(self) -> list[str]:
        return [id_ for id_, each in self._by_id.items() if each.starting]

    def is_starting(self, container_id: str) -> bool:
        return container_id in self._by_id and self._by_id[container_id].starting

    def is_settled(self, container_id: str) -> bool:
        """Whether the kernel should have what the engine believes."""
        now = time.monotonic()
        if container_id in self._by_id or now < self._resizing_until.get(container_id, 0):
            return False
        return now >= self._riding_until or container_id not in self._riding

    # The engine's side

    def want(self, change: Update) -> None:
        delivery = self._wanted[change.container_id] = self._of(change.container_id)
        delivery.wanted = _merge(delivery.wanted, change)

    def held_up(self, container_id: str, why: str) -> None:
        if (delivery := self._by_id.get(container_id)) and delivery.trouble != why:
            delivery.trouble = why
            self._on_trouble(container_id, why)

    def withdraw(self, container_id: str) -> None:
        """The engine has had the runtime's own word on it, and decides afresh."""
        if delivery := self._wanted.pop(container_id, None):
            delivery.wanted = None
            self._tidy(container_id)

    def forget(self, container_id: str) -> None:
        """It has stopped."""
        for index in self._by_id, self._wanted, self._resizing_until:
            index.pop(container_id, None)

    # In a CRI call

    def call(self, container_id: str) -> Update | None:
        """What to send, if anything. `called` or `abandon` must follow."""
        if not (delivery := self._wanted.pop(container_id, None)) or not delivery.wanted:
            return None
        delivery.sent, delivery.wanted = _merge(delivery.sent, delivery.wanted), None
        delivery.calling, delivery.raced = True, delivery.starting
        return delivery.sent

    def echo(self, container_id: str) -> Update | None:
        """If a call is under way: it has come back through NRI, and this is what is right by now."""
        if not (delivery := self._by_id.get(container_id)) or not delivery.calling:
            return None
        if self._wanted.pop(container_id, None) and delivery.wanted:
            delivery.sent, delivery.wanted = _merge(delivery.sent, delivery.wanted), None
        return delivery.sent

    def called(self, container_id: str, error: str = "") -> int:
        """Returns how many calls in a row have failed."""
        if not (delivery := self._by_id.get(container_id)):
            return 0
        delivery.calling = False
        failures = delivery.failures = delivery.failures + 1 if error else 0
        if failures == _FAILURES_TO_TELL:
            self.held_up(container_id, f"the update fails, and is being retried: {error}")
        if error or (delivery.raced and not delivery.starting):
            self._want_again(delivery)
        self._tidy(container_id)
        return failures

    def abandon(self, container_id: str) -> None:
        """Nobody will hear how its call ends."""
        if (delivery := self._by_id.get(container_id)) and delivery.calling:
            delivery.calling = False
            self._want_again(delivery)

    # On an NRI reply

    def ride(self, change: Update) -> None:
        """This wanted change is in a reply that is about something else."""
        self._overtake(change)
        self._riding.add(change.container_id)
        self._riding_until = time.monotonic() + len(self._riding) * _RIDE_TAKES
        self.withdraw(change.container_id)

    def rides_applied(self) -> None:
        """The runtime has called again, so it is done with the last reply."""
        while self._riding:
            self.on_confirmed(self._riding.pop())

    def resizing(self, outcome: Update) -> None:
        """Someone else is updating a container, which will then have `outcome`."""
        self._resizing_until[outcome.container_id] = time.monotonic() + _RESIZE_TAKES
        self._overtake(outcome)
        self.withdraw(outcome.container_id)

    def resized(self, container_id: str) -> None:
        if self._resizing_until.pop(container_id, None):
            self.on_confirmed(container_id)

    # Starts

    def start(self, container_id: str) -> None:
        self._of(container_id).starting = True

    def suspect(self, container_id: str) -> None:
        """If it is starting, it may have been updated meanwhile."""
        if self.is_starting(container_id):
            self._overtake(Update(container_id))

    def started(self, container_id: str) -> bool:
        """Whether its start may have lost an update, which the caller is to have sent again."""
        if not (delivery := self._by_id.get(container_id)) or not delivery.starting:
            return False
        delivery.starting = False
        if delivery.calling:
            return False  # `called` will see to it
        lost, delivery.sent, delivery.raced = delivery.raced, None, False
        self._tidy(container_id)
        return lost

    def starting_now(self, container_ids: Collection[str]) -> list[str]:
        """Take the runtime's word for who is starting. Returns the others that may have lost an update."""
        lost = [id_ for id_ in self.starting() if id_ not in container_ids and self.started(id_)]
        for id_ in container_ids:
            if not self.is_starting(id_):  # the plugin that ran before us may have updated it
                self.start(id_)
                self.suspect(id_)
        return lost

    def _of(self, container_id: str) -> _Delivery:
        return self._by_id.get(container_id) or self._by_id.setdefault(container_id, _Delivery())

    def _overtake(self, change: Update) -> None:
        delivery = self._by_id.get(change.container_id)
        if delivery and (delivery.calling or delivery.starting):
            delivery.sent, delivery.raced = _merge(delivery.sent, change), True

    def _want_again(self, delivery: _Delivery) -> None:
        if sent := delivery.sent:
            delivery.wanted = sent.then(delivery.wanted) if delivery.wanted else sent
            self._wanted[sent.container_id] = delivery
        delivery.sent, delivery.raced = None, False

    def _tidy(self, container_id: str) -> None:
        delivery = self._by_id[container_id]
        if delivery.wanted or delivery.calling:
            return
        delivery.failures = 0
        self.held_up(container_id, "")
        if not delivery.starting:
            del self._by_id[container_id]
            self.on_confirmed(container_id)


def only_widens(old: Container, new: Update) -> bool:
    """Whether it merely gets CPUs back, which can wait."""
    return not new.quota and bool(old.cpus) and old.cpus <= new.cpus and old.cpus != new.cpus


def _merge(older: Update | None, newer: Update) -> Update:
    return older.then(newer) if older else newer
