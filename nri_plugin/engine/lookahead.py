"""Finds places for waiting containers with requirements, so that no earlier start takes their only one.

kubelet starts pods in any order, as after a reboot. The places are found on a copy of the ledger, a step at a
time, and are only hints: each container is still placed by its rules, on the real ledger.
"""

from collections.abc import Generator, Iterator
from copy import copy

from nri_plugin.engine.environment import OutOfTime
from nri_plugin.policy.allocator.place import find
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.bounds import find_bounds
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Level

_ATTEMPTS = 12
_STEPS_BEFORE_A_REPLY = 256
_FINEST_FIRST = (Level.L3, Level.NUMA, Level.SOCKET, None)

_Key = tuple[str, str]  # a pod's UID and a container's name


class Lookahead:
    """The ledger as it will be once the waiting containers have started."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._future: Ledger | None = None
        self._expected: dict[_Key, Grant] = {}
        self._work: Iterator[None] | None = None
        self.start_over()

    @property
    def busy(self) -> bool:
        return self._work is not None

    def start_over(self) -> None:
        """Begin again, as the pending containers or the room for them have changed."""
        self._future, self._work = None, self._plan() if self._ledger.reservations.pending else None

    def proceed(self, out_of_time: OutOfTime, steps: int | None = None) -> None:
        if work := self._work:
            self._work = None  # so that a bug in it is not met again and again
            if any(out_of_time() or number == steps for number, _ in enumerate(work, 1)):
                self._work = work

    def place_for(self, request: Request, out_of_time: OutOfTime) -> CpuSet:
        """Return where a container that is about to start leaves room for the rest.

        Empty if that is no matter.
        """
        self.proceed(out_of_time, _STEPS_BEFORE_A_REPLY)
        if not (future := self._future):
            return EMPTY
        if own := self._expected.pop(_key(request), None):
            future.remove(own)
            if (own.request.devices.nodes, own.request.resources.millicpu) == (
                request.devices.nodes,
                request.resources.millicpu,
            ):
                return own.place
        if not (first_choice := find(request, self._ledger)):
            return EMPTY
        considerate = find(request, future, first_choice.place)
        return considerate.place if considerate else EMPTY

    def started(self, grant: Grant, expected: CpuSet) -> None:
        request, future = grant.request, self._future
        if not (future or self._ledger.reservations.pending):
            return
        unplanned = (
            each for each in self._ledger.reservations.made_way_for() if _key(each) not in self._expected
        )
        if any(_drawn_to(each, request) for each in unplanned) or self.busy:
            self.start_over()
        elif future and grant.cpus and grant.place == expected:
            future.add(copy(grant))
        elif future and grant.cpus:
            self.start_over()

    def _plan(self) -> Iterator[None]:
        """Try one order after another, each headed by those that the last left out."""
        before, self._expected = self._expected, {}
        waiting = list(self._ledger.reservations.made_way_for())
        order = []
        for request in waiting:
            planned = request.devices.counts and request.hint  # the scheduler counted on its being near
            needs_room = planned or _can_be_refused(request, self._ledger)
            if needs_room or any(_bears_on(each, request) for each in waiting):
                order.append(request)
            yield
        order.sort(key=lambda each: (_key(each) not in before, *self._urgency(each)))
        hopeless: set[_Key] = set()
        for attempt in range(_ATTEMPTS if order else 0):
            future = yield from self._ledger.copy_in_steps(self._ledger.reservations)
            placed = yield from _place_all(order, future, before if attempt == 0 else {})
            if len(placed) > len(self._expected):
                self._future, self._expected = future, placed
            left_out = [each for each in order if _key(each) not in placed and _key(each) not in hopeless]
            for request in left_out:
                if not (find(request, self._ledger) or any(_drawn_to(request, each) for each in order)):
                    hopeless.add(_key(request))
                yield
            if not (first := [each for each in left_out if _key(each) not in hopeless]):
                return
            first = [each for each in order if any(each is one or _drawn_to(one, each) for one in first)]
            order = [*first, *(each for each in order if not any(each is one for one in first))]

    def _urgency(self, request: Request) -> tuple[int, ...]:
        returning = self._ledger.reservations.former(*_key(request)).place or request.hint
        return not returning, _FINEST_FIRST.index(request.align), -request.resources.millicpu


def _place_all(
    order: list[Request], future: Ledger, before: dict[_Key, Grant]
) -> Generator[None, None, dict[_Key, Grant]]:
    """Place them in order, each followed at once by the rest of its pod and by those drawn to it."""
    placed: dict[_Key, Grant] = {}
    queue, stuck = list(order), list[Request]()
    while queue:
        request = queue.pop(0)
        earlier = before.get(_key(request))
        grant = find(request, future, earlier.place if earlier else EMPTY)
        yield
        if not grant:
            stuck.append(request)
            continue
        future.add(grant)
        placed[_key(request)] = grant
        next_ = [e for e in (*stuck, *queue) if _drawn_to(e, request) or e.pod.uid == request.pod.uid]
        stuck, queue = ([e for e in rest if not any(e is one for one in next_)] for rest in (stuck, queue))
        queue = [*next_, *queue]
    return placed


def _key(request: Request) -> _Key:
    return request.pod.uid, request.name


def _can_be_refused(request: Request, ledger: Ledger) -> bool:
    return (
        request.requires_place
        or request.insists
        or request.node_insists
        or bool(find_bounds(request, ledger).rules)
    )


def _bears_on(owner: Request, other: Request) -> bool:
    return any(term.required and term.selects(other.pod, owner.pod) for term in owner.terms)


def _drawn_to(follower: Request, other: Request) -> bool:
    terms = follower.terms if follower.pod.uid != other.pod.uid else ()
    return any(term.required and term.attracts and term.selects(other.pod, follower.pod) for term in terms)
