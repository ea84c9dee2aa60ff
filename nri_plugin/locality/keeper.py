"""Samples the ordinary pods once a second, runs the policy, and has the host's controller set the result."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
from pathlib import Path

from nri_plugin.formats.status import ContainerView, LocalityView
from nri_plugin.host.cgroup.memory import memory_by_node
from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controllers.pod_homes import PodHomesController
from nri_plugin.locality import metrics, wording
from nri_plugin.locality.caches import Home
from nri_plugin.locality.counters import CpuCounters
from nri_plugin.locality.policy import Cause, Usage
from nri_plugin.locality.residents import Residents
from nri_plugin.model.outputs import Decision, DesiredHost, Notice, Topic
from nri_plugin.report.exposition import Family
from nri_plugin.report.ports import LocalityReport
from nri_plugin.service.ports import DeviceLookup, Listener
from nri_plugin.service.service import Service
from nri_plugin.support.tasks import Clock, Worker
from nri_plugin.topology.cpuset import CpuSet

log = logging.getLogger(__name__)

# All in seconds.
INTERVAL = 1.0
RELEASE_TIMEOUT = 30.0
_REPAIR_INTERVAL = 10.0
_BLIND = 5.0  # without the runtime for this long, we would miss containers that start or are resized

_SLICE = 32  # pods that are sampled between chances to answer the runtime
_MOSTLY = 0.6  # of a pod's memory, for a NUMA node to count as its own
_LEAST_MEMORY = 32 << 20


class LocalityKeeper(Listener, LocalityReport):
    """Runs for as long as locality is enabled, and lets go of every pod when it ends."""

    def __init__(self, service: Service, host_root: Path, devices: DeviceLookup, clock: Clock) -> None:
        self._view, self._listener, self._clock = service.view, service.listener, clock
        self._writer = CgroupWriter(host_root)
        self._controller = PodHomesController(host_root, self._writer)
        self._residents = Residents(
            self._view, str(self._writer.tree.root), devices, self._controller.foreign
        )
        self._cpus = CpuCounters(host_root)
        self._changed: set[str] = set()  # the UIDs of pods with decisions that we have yet to look at
        self._follower = Worker(self._follow_decisions)
        self._moves: Counter[Cause] = Counter()
        self._home_cpus: dict[Home, CpuSet] = {}
        self._now = self._connected_at = self._repair_at = clock.now()
        self._off = self._unreadable = ""
        self._misses = 0  # readings of proc/stat in a row that have failed

    async def run(self) -> None:
        """Return once locality is disabled and every pod has been released."""
        try:
            while self._view.config.locality.enabled:
                await self._step()
                await self._clock.tick(INTERVAL)
                if self._clock.now() - self._now < INTERVAL / 4:  # rates over so short a time are noise
                    await self._clock.tick(INTERVAL)
            self._residents.forget_all_but(set())
            while failures := (await self._controller.reset()).failures:
                self._report(False, f"it is off, but {failures[0]}")
                await self._clock.tick(_REPAIR_INTERVAL)
                if self._view.config.locality.enabled:
                    return
            self._report(True, "it is off, and every pod has the whole shared pool")
        finally:
            self._follower.cancel()
            await self._let_go()

    def decided(self, decision: Decision) -> None:
        """Follow a start, a resize or a pin at once. This comes after the reply."""
        if not self._off and self._view.config.locality.enabled:
            self._changed.add(decision.pod.uid)
            self._follower.wake()

    def overview(self) -> LocalityView:
        if self._off:
            return LocalityView(f"it is off: {self._off}")
        return wording.overview(self._residents, self._trouble())

    def describe(self, container: ContainerView) -> ContainerView:
        if not (found := self._view.container(container.id)):
            return container
        controller = None if self._view.config.dry_run else self._controller
        return wording.describe(
            container, self._view.members(found[0].uid), self._residents, controller, self._off
        )

    def families(self) -> list[Family]:
        return metrics.families(self._residents, self._moves)

    async def _step(self) -> None:
        residents, before = self._residents, self._now
        now = self._now = self._clock.now()
        if self._listener.is_ok(Topic.RUNTIME):
            self._connected_at = now
        self._off = self._why_off()
        residents.follow_node()
        uids = [] if self._off or now > self._connected_at + _BLIND else self._view.pod_uids()
        residents.forget_all_but(set(uids))
        busy, usage = None if self._off else self._read_caches(), dict[str, Usage | None]()
        for count, uid in enumerate(uids, 1):
            residents.review(uid, now)
            if resident := residents.by_uid.get(uid):
                residents.sample(resident, self._clock.now(), usage)
            if not count % _SLICE:
                await asyncio.sleep(0)
        policy = residents.policy
        if (busy is not None and len(busy) == len(policy.caches.cpus)) or self._misses > 1:
            usage = {uid: used for uid, used in usage.items() if uid in policy.tenants}
            policy.step(now, now - before, usage, busy)
        await self._apply()
        self._repair()
        await self._find_memory()
        if self._off:
            self._report(False, f"it is off: {self._off}")
        else:
            self._report(not (trouble := self._trouble()), trouble or "ordinary pods are placed by their use")

    async def _follow_decisions(self) -> None:
        changed, self._changed, residents = self._changed, set(), self._residents
        try:
            residents.follow_node()
            for uid in changed:
                residents.review(uid, self._clock.now())
            await self._apply()
            for uid in changed & residents.by_uid.keys():
                self._controller.expect_process(residents.by_uid[uid].cgroup)
        except Exception:
            log.exception("a bug in locality")
            self._listener.failed("background")

    def _why_off(self) -> str:
        if not self._view.abilities.cgroups:
            return "it needs Linux's cgroups, and this node runs Windows"
        try:
            self._writer.tree.require_v2()
        except HOST_FAULTS as error:
            return str(error)
        return "kubelet's static CPU policy manages cpusets" if self._view.kubelet.static_cpu_policy else ""

    def _read_caches(self) -> list[float] | None:
        caches = self._residents.policy.caches
        try:
            busy = self._cpus.read([cpus & caches.pool for cpus in caches.cpus])
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, OSError) else "its lines for the CPUs make no sense"
            self._misses += 1
            self._unreadable = f"no pod is narrowed, since {self._cpus.path} cannot be read: {cause}"
            return None
        self._misses = 0
        return busy

    async def _apply(self) -> None:
        policy, homes, before = self._residents.policy, {}, self._home_cpus
        self._moves.update(tenant.cause for tenant in policy.take_moves().values())
        if self._view.permissions.cpusets:
            # The fence takes away what is pinned. A set that is unchanged stays the same object.
            shareable, self._home_cpus = self._view.pools.shareable, {}
            for home in {tenant.home for tenant in policy.tenants.values()} - {()}:
                cpus = policy.caches.cpus_of(home) & shareable
                self._home_cpus[home] = before[home] if before.get(home) == cpus else cpus
            residents = self._residents.by_uid
            homes = {
                residents[uid].cgroup: self._home_cpus[t.home] for uid, t in policy.tenants.items() if t.home
            }
        await self._controller.apply(DesiredHost(shared=policy.caches.pool, pod_homes=homes), 0)

    def _repair(self) -> None:
        if self._now < self._repair_at:
            self._controller.retry()
            return
        self._repair_at = self._now + _REPAIR_INTERVAL
        self._controller.repair()
        with suppress(OSError):
            self._controller.foreign -= {
                each for each in self._controller.foreign if not self._writer.tree.exists(each)
            }

    async def _find_memory(self) -> None:
        """Tell the policy where the memory is of each pod that is about to leave the whole pool."""
        numa, residents = self._view.domains.numa, self._residents
        soon = {
            tenant: residents.by_uid[uid].cgroup
            for uid, tenant in residents.policy.tenants.items()
            if not tenant.home
            and tenant.cause is not Cause.NO_ROOM
            and 0 < tenant.calm_at - self._now <= 2 * INTERVAL
        }
        if len(numa) < 2 or not soon:
            return
        # The kernel may take long to add it up, and the next sample must not wait for that.
        reading = asyncio.to_thread(
            lambda: [memory_by_node(self._writer.tree, each) for each in soon.values()]
        )
        try:
            found = await asyncio.wait_for(reading, INTERVAL * 0.75)
        except TimeoutError:
            return
        for tenant, used in zip(soon, found, strict=True):
            least = max(_MOSTLY * used.total(), _LEAST_MEMORY)
            tenant.node = next((node.index for node in numa if used[node.id] >= least), tenant.node)

    def _trouble(self) -> str:
        if self._misses > 1:
            return self._unreadable
        failures = self._controller.failures
        return f"some pods' cpusets cannot be set: {failures[min(failures)]}" if failures else ""

    def _report(self, ok: bool, text: str) -> None:
        self._listener.noticed(Notice(Topic.LOCALITY, ok, text))

    async def _let_go(self) -> None:
        try:
            async with asyncio.timeout(RELEASE_TIMEOUT):
                failures = (await self._controller.reset()).failures
        except TimeoutError:
            failures = [f"it took more than {RELEASE_TIMEOUT:g} s"]
        finally:
            self._writer.bus.close()
        if failures:
            log.error("some pods keep their caches until the plugin is back, or `reset`: %s", failures[0])
