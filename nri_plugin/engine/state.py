"""All that changes on a node, in one object. A reload builds a new one, and a trial copies it."""

from collections import deque
from collections.abc import Set
from dataclasses import dataclass, field

from nri_plugin.engine.containers import ContainerIndex, RunningContainer
from nri_plugin.engine.decisions import decide
from nri_plugin.engine.desired import DesiredSettings
from nri_plugin.engine.environment import Environment, OutOfTime, never
from nri_plugin.engine.journal import Journal
from nri_plugin.engine.lookahead import Lookahead
from nri_plugin.engine.pods import PodTotals, Sandboxes
from nri_plugin.engine.requests import size_of
from nri_plugin.model.cgroup_names import Hierarchy
from nri_plugin.model.outputs import Decision, Trigger
from nri_plugin.model.pod import Container, Pod
from nri_plugin.model.reasons import Reason
from nri_plugin.policy.allocator.moves import moves
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.reservations import Reservations
from nri_plugin.policy.request.sizing import CountedSize
from nri_plugin.topology.cpuset import CpuSet


@dataclass
class AdoptionQueues:
    """The running containers that are still to be judged. `adoption.py` works through them."""

    unread: dict[str, deque[RunningContainer]] = field(default_factory=dict)  # by their terms' namespace
    unplaced: deque[RunningContainer] = field(default_factory=deque)
    followers: deque[RunningContainer] = field(default_factory=deque)  # with affinity to the unplaced
    retries: deque[RunningContainer] = field(default_factory=deque)  # may find room by now
    known_shared: Set[str] = frozenset()  # ids of those that run shared, even if they look pinned

    @property
    def reading(self) -> bool:
        return any(self.unread.values())

    @property
    def busy(self) -> bool:
        return bool(self.unplaced or self.followers or self.retries or self.reading)


class State:
    """A node's pods and containers, the ledger of what they hold, and the work that is outstanding.

    Its methods keep those parts in step. The choices are made by admission and adoption.
    """

    def __init__(self, env: Environment, containers: ContainerIndex, sandboxes: Sandboxes) -> None:
        self.env, self.containers, self.sandboxes = env, containers, sandboxes
        self.ledger, self.reservations = containers.ledger, containers.ledger.reservations
        self.totals, self.journal = PodTotals(), Journal()
        self.desired = DesiredSettings(containers, env)
        self.adoption, self.lookahead = AdoptionQueues(), Lookahead(self.ledger)
        self.unread_pods: dict[str, frozenset[str]] = {}  # by UID, the containers that are read so far
        self.notes: dict[str, dict[str, Reason]] = {}  # by container id and source
        self.synchronized = False
        self.may_spread = False  # crowded confined containers may find more room, as when a pod has ended

    @classmethod
    def empty(cls, env: Environment, reservations: Reservations, hierarchy: Hierarchy | None) -> "State":
        ledger = Ledger(env.domains, env.pools, env.config.headroom, reservations)
        return cls(env, ContainerIndex(ledger), Sandboxes(env.config, hierarchy))

    def successor(self, env: Environment) -> "State":
        """Return a state with no pods yet, and a copy of all that outlasts a reload."""
        new = State.empty(env, self.reservations.copy(), self.sandboxes.hierarchy)
        new.totals, new.journal = self.totals.copy(), self.journal.copy()
        new.unread_pods, new.notes = dict(self.unread_pods), dict(self.notes)
        new.ledger.withheld, new.desired.fenced = self.ledger.withheld, self.desired.fenced
        new.synchronized, new.ledger.devices = self.synchronized, self.ledger.devices
        return new

    def copy(self, env: Environment) -> "State":
        """Return a state that can be changed apart from this one, with no work outstanding."""
        ledger = self.ledger.copy(self.reservations.copy())
        twin = State(env, self.containers.copy(ledger), self.sandboxes.copy())
        twin.totals, twin.notes = self.totals.copy(), dict(self.notes)
        return twin

    @property
    def catching_up(self) -> bool:
        return self.adoption.busy or bool(self.unread_pods) or self.lookahead.busy or self.may_spread

    def size_of(self, pod: Pod, container: Container, total: int) -> CountedSize:
        return size_of(
            self.env, pod, container, total, self.containers.counted_beside(pod.uid, container.name)
        )

    def decide(self, running: RunningContainer, trigger: Trigger = Trigger.RESTORED) -> Decision:
        notes = self.notes.get(running.container.id, {}).values()
        return decide(running, trigger, self.ledger, self.env, self.desired.fenced, notes)

    def started(self, running: RunningContainer, trigger: Trigger) -> None:
        """Record that a container has the place that it was just given, or was found in."""
        self.reservations.started(running.pod.uid, running.container.name)
        if trigger is not Trigger.RESTORED and (running.grant.held or trigger is Trigger.RESIZED):
            self.may_spread |= not self.move_confined(running.grant.held or running.grant.cpus, squeezed=True)
        self.review_quota(running.pod.uid)
        self.journal.placed(running, trigger)

    def release(self, running: RunningContainer) -> None:
        """Free what a stopped container held, and reserve it for its restart."""
        self.containers.remove(running)
        self.notes.pop(running.container.id, None)
        if running.grant.cpus:
            self.reservations.stopped(running.pod.uid, running.container.name, running.grant.last_place)
            self.lookahead.start_over()
        self.review_quota(running.pod.uid)
        self.review_room()

    def end_pod(self, pod: Pod) -> None:
        was_pending = pod.uid in self.reservations.pending
        self.reservations.end(pod.uid)
        if was_pending:
            self.lookahead.start_over()
        self.may_spread = bool(self.containers.confined)
        self.totals.end(pod.uid)
        self.journal.ended(pod)

    def move_confined(self, among: CpuSet, out_of_time: OutOfTime = never, *, squeezed: bool = False) -> bool:
        """Move confined containers out of domains that are short of room. Return whether all is done."""
        if self.adoption.reading:  # some terms that a move could break are unknown
            return False
        for old, new in moves(self.ledger, among, squeezed=squeezed) if self.containers.confined else ():
            if running := self.containers.find(old.request.pod.uid, old.request.name):
                self.containers.remove(running)
                running.grant = new
                self.containers.add(running)
                self.journal.placed(running, Trigger.CHANGED)
                self.lookahead.start_over()
            if out_of_time():
                return False
        return True

    def room_freed(self) -> None:
        """Give the containers that found no room another try, in the background."""
        self.adoption.retries = deque(self.containers.without_room)

    def withdraw_refused_resize(self, running: RunningContainer) -> None:
        if running.refused_resize:
            running.refused_resize = ()
            self.journal.placed(running, Trigger.CHANGED)

    def review_quota(self, uid: str) -> None:
        self.sandboxes.note_containers(self.containers.of_pod(uid))

    def review_room(self, newcomer: RunningContainer | None = None) -> None:
        """Report the containers whose idle siblings or domain another's coming or going has changed."""
        for grant in self.ledger.balance_siblings() if self.ledger.lenders else ():
            if running := self.containers.find(grant.request.pod.uid, grant.request.name):
                self.journal.placed(running, Trigger.CHANGED)
        if self.ledger.tenants and not (newcomer and newcomer.grant.only_shared):
            self.journal.review([*self.containers.confined, *self.containers.mixed], self.ledger.shared)
