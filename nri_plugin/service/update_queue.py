"""The one owner of each update, from the engine's wish for it until the runtime has applied it.

    pending ── taken ──> wanted ── a CRI call, or an NRI reply ──> sent ── the runtime is done ──> confirmed
                            ^                                        │
                            └─ the call failed, or may be undone ────┘

A pending update is still the engine's, and vanishes if a later event makes it needless. So it is taken only
when a reply can carry it, or when it has waited too long for one.

A runtime applies two operations on one container in either order, and containerd may lose an update of a
container that it is starting. So whatever was sent during a start or during another call is sent again.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.view import NodeView
from nri_plugin.model.outputs import Notice, Topic, Update
from nri_plugin.model.pod import Container
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.service.ports import Listener

_FAILURES_TO_REPORT = 2  # one is usual when a container is just exiting
_WIDENING_PATIENCE = 30  # times the usual: CPUs that are only to be given back can wait

# Nothing says when the updates in a reply have been applied, unless the runtime calls again. In seconds:
_REPLY_TAKES = 1.0  # for each update, as they go one after another
_RESIZE_TAKES = 10.0


@dataclass(slots=True)
class _Delivery:
    """What is under way for one container."""

    wanted: Update | None = None
    after_start: Update | None = None  # becomes wanted once the container has started
    sent: Update | None = None  # kept up to date for as long as it may have to be sent again
    urgent: bool = False  # it does more than give CPUs back
    calling: bool = False
    starting: bool = False
    raced: bool = False  # something was sent during its start, or overtook a call
    failures: int = 0
    trouble: str = ""


class UpdateQueue:
    """The updates that are not yet confirmed, by container id. It does no I/O."""

    def __init__(
        self, view: NodeView, call: Callable[[Callable[[Engine], object]], None], listener: Listener
    ) -> None:
        """`call` runs a function on the engine, under the guard."""
        self.last_taken = float("-inf")  # when the engine last had an update, by time.monotonic
        self._view, self._call, self._listener = view, call, listener
        self._subscribers: list[Callable[[str], None]] = []
        self._pending = asyncio.Event()
        self._pending_since = 0.0
        self._by_id: dict[str, _Delivery] = {}
        self._wanted: dict[str, _Delivery] = {}  # in the engine's order
        self._in_reply: set[str] = set()
        self._in_reply_until = 0.0
        self._resizing_until: dict[str, float] = {}
        self._blocked = False  # a notice has said that updates cannot be sent
        self._unread: Collection[str] = ()

    # Reading

    def __contains__(self, container_id: str) -> bool:
        return container_id in self._by_id

    @property
    def outstanding(self) -> bool:
        """Whether any update is wanted, or in a call."""
        return bool(self._wanted) or any(each.calling for each in self._by_id.values())

    @property
    def busy(self) -> bool:
        """Whether any update is outstanding or pending, or may yet come of adoption."""
        return bool(
            self.outstanding or self._unread or self._view.catching_up or self._view.pending_updates()
        )

    def wanted(self) -> list[Update]:
        return [each.wanted for each in self._wanted.values() if each.wanted]

    def starting(self) -> list[str]:
        return [id_ for id_, each in self._by_id.items() if each.starting]

    def is_starting(self, container_id: str) -> bool:
        return container_id in self._by_id and self._by_id[container_id].starting

    def is_settled(self, container_id: str) -> bool:
        """Return whether the kernel should by now have what the engine believes."""
        now = time.monotonic()
        if container_id in self._by_id or now < self._resizing_until.get(container_id, 0):
            return False
        return now >= self._in_reply_until or container_id not in self._in_reply

    def subscribe(self, on_confirmed: Callable[[str], None]) -> None:
        """Call `on_confirmed` with a container's id whenever its start, update or resize is over."""
        self._subscribers.append(on_confirmed)

    # Pending

    def set_unread(self, container_ids: Collection[str]) -> None:
        """Note the running containers that the engine has yet to learn of, which may need updates too."""
        self._unread = container_ids

    def check_pending(self) -> None:
        """Start or stop the clock that `overdue` goes by. Adoption finishes before it starts."""
        if self._view.catching_up:
            return
        if not self._view.pending_updates():
            self._pending.clear()
        elif not self._pending.is_set():
            self._pending_since = time.monotonic()
            self._pending.set()

    async def overdue(self, patience: float) -> None:
        """Return once updates have been pending for `patience` seconds, with no reply to carry them."""
        while True:
            await self._pending.wait()
            if not (pending := self._view.pending_updates()):
                self._pending.clear()
                continue
            can_wait = not self._view.config.dry_run and all(_only_widens(old, new) for old, new in pending)
            if time.monotonic() >= self._pending_since + patience * (_WIDENING_PATIENCE if can_wait else 1):
                return
            await asyncio.sleep(patience / 4)

    def take(self, earlier: Iterable[Update] = ()) -> list[Update]:
        """Take the pending updates, each merged into its container's `earlier` one. The caller wants them."""
        return self._hand_out(self._merge_pending(earlier))

    def take_with(self, own: Update) -> tuple[Update, list[Update]]:
        """Take the pending updates, and keep apart that of the container which a reply is about."""
        updates = self._merge_pending([own])
        return updates.pop(own.container_id), self._hand_out(updates)

    def collect(self) -> None:
        """Make the pending updates wanted."""
        for old, new in self._view.pending_updates():
            self._of(old.id).urgent |= not _only_widens(old, new)
        for update in self.take():
            self.want(update)

    def carry_over(self, listed: Sequence[Container]) -> tuple[dict[str, Update], set[str]]:
        """Withdraw all unsent updates, as the runtime has listed its containers anew.

        Return the updates of the containers that are otherwise as we knew them, and the ids of the rest.
        """
        for update in self._merge_pending(()).values():
            self.want(update)
        unsent = {update.container_id: update for update in self.wanted()}
        kept = {}
        for container in listed:
            known = self._view.container(container.id) if container.id in unsent else None
            if known and _settings(unsent[container.id].applied_to(container)) == _settings(known[1]):
                kept[container.id] = unsent[container.id]
        for container_id in unsent:
            self._withdraw(container_id)
        return kept, unsent.keys() - kept.keys()

    # Wanted

    def want(self, update: Update) -> None:
        delivery = self._wanted[update.container_id] = self._of(update.container_id)
        delivery.wanted = _merge(delivery.wanted, update)

    def want_after_start(self, update: Update) -> None:
        """Want an update of a container that CRI shows as not yet running, whose start may lose it.

        The first one's CPUs go at once and its quota waits: should we die in between, the quota shows the
        next run that the job is unfinished. An update with no quota leaves no such mark, and waits whole.
        """
        delivery = self._of(update.container_id)
        if update.quota is not None and not delivery.after_start:
            self.want(replace(update, quota=None))
        delivery.starting, delivery.after_start = True, _merge(delivery.after_start, update)

    def block(self, why: str) -> None:
        """Report that the wanted updates cannot be sent for now, unless they only give CPUs back."""
        for container_id, delivery in self._wanted.items():
            if delivery.urgent:
                self._blocked = True
                self._listener.noticed(Notice(Topic.UPDATES, False, why))
                self._set_trouble(container_id, why)

    def forget(self, container_id: str) -> None:
        """Drop all that concerns a container which has stopped."""
        for index in self._by_id, self._wanted, self._resizing_until:
            index.pop(container_id, None)

    # Sent in a CRI call

    def begin_call(self, container_id: str) -> Update | None:
        """Return what to send, if anything. `end_call` or `disconnected` must follow."""
        if not (delivery := self._wanted.pop(container_id, None)) or not delivery.wanted:
            return None
        delivery.sent, delivery.wanted = _merge(delivery.sent, delivery.wanted), None
        delivery.calling, delivery.raced = True, delivery.starting
        return delivery.sent

    def echo(self, container_id: str) -> Update | None:
        """Return what is right by now for a container whose call has come back to us through NRI."""
        if not (delivery := self._by_id.get(container_id)) or not delivery.calling:
            return None
        if self._wanted.pop(container_id, None) and delivery.wanted:
            delivery.sent, delivery.wanted = _merge(delivery.sent, delivery.wanted), None
        return delivery.sent

    def end_call(self, container_id: str, error: str) -> int:
        """Note how a call has ended, and return how many in a row have failed."""
        if not (delivery := self._by_id.get(container_id)):
            return 0
        delivery.calling = False
        failures = delivery.failures = delivery.failures + 1 if error else 0
        if failures == _FAILURES_TO_REPORT:
            self._set_trouble(container_id, f"the update fails, and is being retried: {error}")
        if error or (delivery.raced and not delivery.starting):
            self._want_again(delivery)
        self._tidy(container_id)
        return failures

    def disconnected(self) -> None:
        """Want again what was in a call, for the next connection to judge."""
        self._unread = ()
        for delivery in self._by_id.values():
            delivery.after_start = None
            if delivery.calling:
                delivery.calling = False
                self._want_again(delivery)

    # Sent in an NRI reply

    def put_in_reply(self, update: Update) -> None:
        """Note that a wanted update goes in a reply that is about something else."""
        self._overtake(update)
        self._in_reply.add(update.container_id)
        self._in_reply_until = time.monotonic() + len(self._in_reply) * _REPLY_TAKES
        self._withdraw(update.container_id)

    def reply_applied(self) -> None:
        """Confirm the last reply's updates, since the runtime has called again."""
        while self._in_reply:
            self._confirm(self._in_reply.pop())

    def resizing(self, outcome: Update) -> None:
        """Note that someone else is updating a container, which will then have `outcome`."""
        self._resizing_until[outcome.container_id] = time.monotonic() + _RESIZE_TAKES
        self._overtake(outcome)
        self._withdraw(outcome.container_id)

    def resized(self, container_id: str) -> None:
        if self._resizing_until.pop(container_id, None):
            self._confirm(container_id)

    # Starts

    def start(self, container_id: str) -> None:
        self._of(container_id).starting = True

    def started(self, container_id: str) -> None:
        """Note that a container runs, and resend what its start may have lost."""
        if not (delivery := self._by_id.get(container_id)) or not delivery.starting:
            return
        held, delivery.after_start, delivery.starting = delivery.after_start, None, False
        if held:
            self.want(held)
        if delivery.calling:
            return  # `end_call` will see to it
        if delivery.raced and not held:
            self._call(lambda engine: engine.resend(container_id))
        delivery.sent, delivery.raced = None, False
        self._tidy(container_id)

    def set_starting(self, container_ids: Collection[str]) -> None:
        """Take the runtime's word for which containers are starting."""
        for id_ in self.starting():
            if id_ not in container_ids:
                self.started(id_)
        for id_ in container_ids:
            if not self.is_starting(id_):
                self.start(id_)
                self._overtake(Update(id_))  # the plugin that ran before us may have updated it

    def _merge_pending(self, earlier: Iterable[Update]) -> dict[str, Update]:
        updates = {update.container_id: update for update in earlier}
        pending: list[Update] = []
        self._call(lambda engine: pending.extend(engine.take_updates()))
        for update in pending:
            updates[update.container_id] = _merge(updates.get(update.container_id), update)
        return updates

    def _hand_out(self, updates: dict[str, Update]) -> list[Update]:
        if updates:
            self.last_taken = time.monotonic()
            self._listener.updated(len(updates))
        return list(updates.values())

    def _of(self, container_id: str) -> _Delivery:
        return self._by_id.get(container_id) or self._by_id.setdefault(container_id, _Delivery())

    def _withdraw(self, container_id: str) -> None:
        if delivery := self._wanted.pop(container_id, None):
            delivery.wanted = None
            self._tidy(container_id)

    def _overtake(self, update: Update) -> None:
        delivery = self._by_id.get(update.container_id)
        if delivery and (delivery.calling or delivery.starting):
            delivery.sent, delivery.raced = _merge(delivery.sent, update), True

    def _want_again(self, delivery: _Delivery) -> None:
        if sent := delivery.sent:
            delivery.wanted = sent.then(delivery.wanted) if delivery.wanted else sent
            self._wanted[sent.container_id] = delivery
        delivery.sent, delivery.raced = None, False

    def _tidy(self, container_id: str) -> None:
        delivery = self._by_id[container_id]
        if delivery.wanted or delivery.calling:
            return
        delivery.failures, delivery.urgent = 0, False
        self._set_trouble(container_id, "")
        if not delivery.starting:
            del self._by_id[container_id]
            self._confirm(container_id)

    def _confirm(self, container_id: str) -> None:
        for subscriber in self._subscribers:
            subscriber(container_id)

    def _set_trouble(self, container_id: str, trouble: str) -> None:
        """Add to a container's reasons why its update does not land, or withdraw that."""
        delivery = self._by_id[container_id]
        if delivery.trouble == trouble:
            return
        delivery.trouble = trouble
        reason = Reason(Code.NOT_IN_FORCE, f"its CPUs could not be set: {trouble}") if trouble else None
        self._call(lambda engine: engine.note(container_id, "delivery", reason))
        if self._blocked and not trouble:
            self._blocked = False
            self._listener.noticed(Notice(Topic.UPDATES, True, "the changes that waited have been delivered"))


def _only_widens(old: Container, new: Update) -> bool:
    """Return whether the update merely gives CPUs back, which can wait."""
    return not new.quota and bool(old.cpus) and old.cpus <= new.cpus and old.cpus != new.cpus


def _settings(container: Container) -> tuple[object, ...]:
    size = container.resources
    return container.cpus, container.mems, size.millicpu, size.quota, size.memory


def _merge(older: Update | None, newer: Update) -> Update:
    return older.then(newer) if older else newer
