"""What both runtime edges call: the engine and the host, under deadlines and guarded against our own bugs."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import OutOfTime
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Notice, Topic, Update
from nri_plugin.model.pod import Container, Pod, QoS
from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.service.fence import Fencing
from nri_plugin.service.listeners import Listeners
from nri_plugin.service.ports import DeviceLookup, Host, Kernel, Listener
from nri_plugin.service.update_queue import UpdateQueue, only_widens
from nri_plugin.topology.machine import Machine

log = logging.getLogger(__name__)

# Shares of the runtime's timeout. Together they leave it more than half.
_FENCE_SHARE = 0.2
_DEVICES_SHARE = 0.1
_ADOPTION_SHARE = 0.1

_SLICE_SECONDS = 0.01  # of background work between chances to answer the runtime
_WIDENING_PATIENCE = 30  # times the usual: CPUs that are only to be given back can wait


class Reply(NamedTuple):
    """The changes that answer one request: for its own container, and for others."""

    own: Update | None
    others: list[Update]


class Placer:
    """Runs the engine for a runtime edge: within its deadlines, and with all else put off until after."""

    def __init__(
        self,
        engine: Engine,
        host: Host | None = None,
        devices: DeviceLookup | None = None,
        listeners: Iterable[Listener] = (),
        kernel: Kernel | None = None,
    ) -> None:
        self.engine = engine
        self.kernel = kernel or Kernel()
        self.deliveries = UpdateQueue(self._note_trouble)
        self.listener = Listeners(listeners)
        self.timeout = 2.0
        """The runtime's limit for a reply, in seconds."""
        self.patience = 1.0
        """How many seconds changes wait for a reply to ride on."""
        self.reading_took = 0.0
        """The seconds that the runtime had waited by the time that its last list of containers was read."""
        self.can_reconnect = True
        """If not, what misses the reply to Synchronize waits for some container to start or stop."""
        self._host = host or Host()
        self._devices = devices or DeviceLookup()
        self._chores: asyncio.Task[None] | None = None
        self._chores_due = False
        self._chores_start: asyncio.Handle | None = None
        self._updates_degraded = False
        self._fencing = Fencing(engine, self._host)
        self._waiting = asyncio.Event()  # set while updates wait for a reply
        self._waiting_since = 0.0

    def tell(self, job: Callable[[Engine], None]) -> None:
        """Run `job` on the engine now, guarded, and then see to whatever it changed."""
        with self._guard("tell"):
            job(self.engine)

    def introduce(self, runtime_name: str) -> None:
        self.engine.introduce(runtime_name)

    def run_pod(self, pod: Pod) -> None:
        with self._guard("run_pod"):
            self.engine.run_pod(pod)
            if _may_be_placed(pod):
                self._devices.start(pod)

    async def stop_pod(self, pod_id: str) -> None:
        with self._guard("stop_pod"):
            self.engine.stop_pod(pod_id)
            await self._move_fence()

    async def create(self, pod: Pod, container: Container) -> Reply:
        """Raises Refused."""
        with self._guard("create", undo=lambda: self.engine.stop(container.id)):
            if not self.engine.view.fenced:
                self.engine.run_pod(pod)
                await self._move_fence()
            if _may_be_placed(pod):
                await self._devices.wait(pod, self.timeout * _DEVICES_SHARE)
            own = self.engine.create(pod, container, _after(self._budget))
            await self._move_fence()
            return self._reply(own)
        return Reply(None, [])

    async def resize(self, container: Container) -> Reply:
        """Raises Refused."""
        with self._guard("resize"):
            self.engine.resize(container, _after(self._budget))
            await self._move_fence()
            return self._reply(Update(container.id))
        return Reply(None, [])

    def resized(self, pod: Pod) -> None:
        if cgroup := parse_pod_cgroup(pod.cgroup_parent):
            self._host.recheck(cgroup.path)

    def doubt(self, container_id: str) -> None:
        """Have its settings sent again."""
        with self._guard("doubt"):
            self.engine.resend(container_id)

    def found(self, pod: Pod, container: Container) -> None:
        """It runs with these settings, and we had no say in them."""
        with self._guard("found"):
            self.engine.found(pod, container)

    def note(self, container_id: str, source: str, reason: Reason | None) -> None:
        with self._guard("note"):
            self.engine.note(container_id, source, reason)

    async def stop(self, container_id: str) -> list[Update]:
        await self.remove(container_id)
        return self.take_updates()

    async def remove(self, container_id: str) -> None:
        with self._guard("stop"):
            self.deliveries.forget(container_id)
            self.engine.stop(container_id)
            await self._move_fence()

    async def synchronize(self, pods: Sequence[Pod], containers: Sequence[Container]) -> list[Update]:
        due: dict[str, Update] = {}
        with self._guard("synchronize"):
            if containers:
                await self._devices.refresh(self.timeout * _DEVICES_SHARE)
            out_of_time = _after(self._budget - self.reading_took)
            # Were these decided again, a node too large to be adopted within one reply never would be.
            due, unsent = self._still_due(containers)
            containers = [due[each.id].applied_to(each) if each.id in due else each for each in containers]
            # Rebuilding takes twice as long as the reading did.
            if 3 * self.reading_took > self._budget and self.can_reconnect:
                # The runtime makes no other call until it has the reply, so this comes before any.
                asyncio.get_running_loop().call_soon(self._rebuild_later, pods, containers, unsent)
            else:
                self._rebuild(pods, containers, unsent, out_of_time)
                await self._move_fence()
        shared = self.engine.view.shared_pool  # those that give up CPUs go first
        return sorted(self._reply(Update(""), due).others, key=lambda change: not change.cpus & shared)

    def reconfigure(
        self,
        config: Config | None = None,
        machine: Machine | None = None,
        kubelet: KubeletSettings | None = None,
    ) -> None:
        with self._guard("reconfigure"):
            self.engine.reconfigure(config, machine, kubelet, _after(self._budget))

    def fence_changed(self, holds: bool) -> None:
        self.engine.set_fenced(holds and self.engine.view.desired_host().fence is not None)
        self._start_chores()

    def notice(self, notice: Notice) -> None:
        self._updates_degraded |= notice.topic is Topic.UPDATES and not notice.ok
        self.listener.noticed(notice)

    def take_updates(self) -> list[Update]:
        return self._reply(Update("")).others

    async def changes_stranded(self) -> None:
        """Returns once updates have waited too long for a reply to ride on."""
        while True:
            await self._waiting.wait()
            pending = self.engine.view.pending_updates()
            if not pending:
                self._waiting.clear()
                continue
            can_wait = all(only_widens(old, new) for old, new in pending)
            patience = self.patience * (_WIDENING_PATIENCE if can_wait else 1)
            if time.monotonic() >= self._waiting_since + patience:
                return
            await asyncio.sleep(self.patience / 4)

    async def close(self) -> None:
        if self._chores_start:
            self._chores_start.cancel()
            self._chores_start = None
        if self._chores:
            self._chores.cancel()
            await asyncio.wait([self._chores])

    def _rebuild(
        self, pods: Sequence[Pod], containers: Sequence[Container], unsent: set[str], out_of_time: OutOfTime
    ) -> None:
        if containers and not self.engine.view.container_ids():
            self._fencing.take_over()
        self.engine.synchronize(pods, containers, out_of_time)
        for container_id in unsent:
            self.engine.resend(container_id)

    def _rebuild_later(self, pods: Sequence[Pod], containers: Sequence[Container], unsent: set[str]) -> None:
        with self._guard("synchronize"):
            self._rebuild(pods, containers, unsent, _after(_SLICE_SECONDS))

    def _still_due(self, containers: Sequence[Container]) -> tuple[dict[str, Update], set[str]]:
        """The waiting changes of containers that are otherwise as we knew them, and the ids of the rest."""
        for change in self.engine.take_updates():
            self.deliveries.want(change)
        waiting = {change.container_id: change for change in self.deliveries.wanted()}
        due = {}
        for listed in containers if waiting else ():
            wanted, known = waiting.get(listed.id), self.engine.view.container(listed.id)
            if wanted and known and _state(wanted.applied_to(listed)) == _state(known[1]):
                due[listed.id] = wanted
        for container_id in waiting:
            self.deliveries.withdraw(container_id)
        return due, waiting.keys() - due.keys()

    def _note_trouble(self, container_id: str, trouble: str) -> None:
        reason = Reason(Code.NOT_IN_FORCE, f"its CPUs could not be set: {trouble}") if trouble else None
        self.note(container_id, "delivery", reason)
        if self._updates_degraded and not trouble:
            self._updates_degraded = False
            self.notice(Notice(Topic.UPDATES, True, "the changes that waited have been delivered"))

    def _reply(self, own: Update, earlier: Mapping[str, Update] = {}) -> Reply:
        try:
            updates = self.engine.take_updates()
        except Exception:
            updates = []
            self._report_bug("updates")
        self._start_chores()
        others = []
        if updates or earlier:
            changes = {**earlier, own.container_id: own}
            for change in updates:
                older = changes.get(change.container_id)
                changes[change.container_id] = older.then(change) if older else change
            own = changes.pop(own.container_id)
            if others := list(changes.values()):
                self.listener.updated(len(others))
                self._fencing.updates_sent()
        return Reply(own if own.record or own.sets_resources or own.cgroup_path or own.env else None, others)

    def _move_fence(self) -> Awaitable[None]:
        return self._fencing.move(self.timeout * _FENCE_SHARE)

    @property
    def _budget(self) -> float:
        """Seconds before a reply for work that could as well be done after it."""
        return min(self.timeout, 2.0) * _ADOPTION_SHARE

    def _guard(self, where: str, undo: Callable[[], None] | None = None) -> "_Guard":
        return _Guard(self, where, undo)

    def _survives(self, error: Exception, where: str, undo: Callable[[], None] | None) -> bool:
        """Only a refusal may reach the runtime."""
        if isinstance(error, Refused):
            return self.engine.view.config.dry_run
        self._report_bug(where)
        if undo:
            with suppress(Exception):
                undo()
        return True

    def _report_bug(self, where: str) -> None:
        log.exception("a bug in %s; the runtime goes on unadjusted", where)
        self.listener.failed(where)

    def _start_chores(self) -> None:
        """Even their task is made only after the reply."""
        self._chores_due = True
        if not self._chores_start:
            self._chores_start = asyncio.get_running_loop().call_soon(self._spawn_chores)

    def _spawn_chores(self) -> None:
        self._chores_start = None
        if not self._chores or self._chores.done():
            self._chores = asyncio.create_task(self._do_chores())

    async def _do_chores(self) -> None:
        """All that can wait until the reply has gone."""
        while self._chores_due or self.engine.view.has_unreported or self.engine.view.catching_up:
            self._chores_due = False
            try:
                await self._do_one_round()
            except Exception:
                log.exception("a bug in background work")
                self.listener.failed("background")
            await asyncio.sleep(0)

    async def _do_one_round(self) -> None:
        await self._move_fence()  # first, as a container that is about to start needs the rest of the plan
        engine, out_of_time = self.engine, _after(_SLICE_SECONDS)
        for news in engine.take_decisions():
            if isinstance(news, Pod):
                self.listener.pod_ended(news)
            else:
                self.listener.decided(news)
            if out_of_time():
                break
        if engine.view.catching_up:
            engine.catch_up(_after(_SLICE_SECONDS))
            await self._move_fence()

        pending = engine.view.catching_up or engine.view.pending_updates()
        if not pending:
            self._waiting.clear()
        elif not engine.view.catching_up and not self._waiting.is_set():
            self._waiting_since = time.monotonic()
            self._waiting.set()

        unsettled = bool(pending) or self.deliveries.outstanding
        if (linger := await self._fencing.retire(unsettled, self.timeout * _FENCE_SHARE)) is not None:
            asyncio.get_running_loop().call_later(max(linger, self.patience), self._start_chores)


class _Guard:
    """Around a call of the engine: it contains our own bugs, and leaves the chores due."""

    __slots__ = ("_placer", "_undo", "_where")

    def __init__(self, placer: Placer, where: str, undo: Callable[[], None] | None) -> None:
        self._placer, self._where, self._undo = placer, where, undo

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._placer._start_chores()
        return isinstance(error, Exception) and self._placer._survives(error, self._where, self._undo)


def _after(seconds: float) -> Callable[[], bool]:
    end = time.monotonic() + seconds
    return lambda: time.monotonic() > end


def _state(container: Container) -> tuple[object, ...]:
    size = container.resources
    return container.id, container.cpus, container.mems, size.millicpu, size.quota, size.memory


def _may_be_placed(pod: Pod) -> bool:
    """A cheap test that spares most pods the device lookup."""
    return pod.qos is QoS.GUARANTEED or any(not key.startswith("kubernetes.io/") for key in pod.annotations)
