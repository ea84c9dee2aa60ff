"""What each container's own settings should be, and the changes that get them there."""

from functools import lru_cache

import msgspec

from nri_plugin.engine.admission import Admission
from nri_plugin.engine.containers import ContainerIndex, RunningContainer
from nri_plugin.formats.record import VERSION, Record
from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import NO_QUOTA, QoS
from nri_plugin.policy.explain.describe import runs_on
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def cpus_of(live: RunningContainer, ledger: Ledger) -> CpuSet:
    """Where it is to run."""
    cpus = runs_on(live.grant, ledger)
    return (live.preset & cpus or cpus) if live.preset.mask else cpus


class DesiredSettings:
    """Compares each container's cpuset, memory nodes and quota with what they should be."""

    def __init__(self, roster: ContainerIndex, intake: Admission, fenced: bool) -> None:
        self._roster, self._ledger, self._intake = roster, roster.ledger, intake
        self.fenced = fenced
        self._unshared = self._ledger.pools.reserved - self._ledger.pools.shareable
        self._seen, self._seen_shared = self._outlook(), self._ledger.shared.mask

    @property
    def fence(self) -> CpuSet:
        shared, also = self._ledger.shared, self._let_through
        return shared | also if also.mask else shared

    def for_creation(self, live: RunningContainer, cgroup_path: str, record: str | None = None) -> Update:
        may, grant, env = self._intake.permissions, live.grant, {}
        if may.dry_run:
            return Update(live.container.id)
        if record is None:
            record = write_record(grant, live.preset) if may.shape_creation else ""
        if grant.held.mask and may.shape_creation:
            mems = grant.mems or live.container.mems or self._ledger.domains.memory_nodes
            env = {"NRI_TOPOLOGY_CPUS": str(grant.cpus), "NRI_TOPOLOGY_MEMS": str(mems)}
        change = Update(live.container.id, *self._differences(live, creating=True), cgroup_path, record, env)
        live.container = change.applied_to(live.container)
        del self._roster.dirty[live]
        return change

    def pending(self) -> list[tuple[RunningContainer, Update]]:
        """Updates that running containers need."""
        if not self._intake.permissions.cpusets:
            self._roster.dirty.clear()
            return []
        self._notice_pool_changes()
        if not self._roster.dirty:
            return []
        changes = ((live, self._update(live)) for live in self._roster.dirty)
        needed = [(live, change) for live, change in changes if change.sets_resources]
        self._roster.dirty = {live: None for live, _ in needed}
        return needed

    def take(self) -> list[Update]:
        """Those that give up CPUs come first, so that an exclusive container never gains a neighbour."""
        if not (needed := self.pending()):
            return []
        needed.sort(key=lambda pair: pair[0].grant.mode is Mode.EXCLUSIVE)
        for live, change in needed:
            live.container, live.doubted = change.applied_to(live.container), False
        self._roster.dirty.clear()
        return [change for _, change in needed]

    @property
    def _let_through(self) -> CpuSet:
        """Reserved CPUs that the fence must include, for containers behind it that belong on them."""
        modes = self._roster.modes_behind_fence
        needed = self._unshared.mask and (modes[Mode.PLATFORM] or modes[Mode.RESERVED])
        return self._unshared if needed else EMPTY

    def _outlook(self) -> tuple[bool, int]:
        """What the cpusets of those behind the fence depend on."""
        return self.fenced, self._let_through.mask

    def _notice_pool_changes(self) -> None:
        outlook, shared = self._outlook(), self._ledger.shared.mask
        if outlook != self._seen or (shared != self._seen_shared and not self.fenced):
            self._roster.dirty.update(dict.fromkeys(self._roster.by_id.values()))
        elif shared != self._seen_shared:
            self._roster.dirty.update(self._roster.outside_fence)
        self._seen, self._seen_shared = outlook, shared

    def _update(self, live: RunningContainer) -> Update:
        container = live.container
        change = Update(container.id, *self._differences(live, creating=False))
        if not live.doubted or live.grant.mode is Mode.UNTOUCHED:
            return change
        quota = NO_QUOTA if container.resources.quota == NO_QUOTA else None
        return Update(container.id, container.cpus, container.mems, quota).then(change)

    def _differences(self, live: RunningContainer, creating: bool) -> tuple[CpuSet, CpuSet, int | None]:
        """Its CPUs, memory nodes and quota, as far as they are to change."""
        container, grant, may = live.container, live.grant, self._intake.permissions
        if grant.mode is Mode.UNTOUCHED or not may.cpusets:
            return EMPTY, EMPTY, None
        if live.waiting:
            # Its cpuset is the evidence of where it belongs, so it only makes way for pinned containers.
            rest = container.cpus - (self._ledger.held - grant.held)
            if (self.fenced and live.behind_fence) or (rest and rest == container.cpus):
                return EMPTY, EMPTY, None
            if rest:
                return rest, EMPTY, None
        cpus, now = self._cpus(live), container.cpus.mask
        if not (now or creating or grant.cpus):
            now = self._ledger.domains.machine.online.mask
        cpus = EMPTY if cpus.mask == now else cpus
        if not may.memory_nodes:
            return cpus, EMPTY, None
        # One that we bound to a node and that now runs anywhere needs memory anywhere.
        roams = container.record and container.mems and not grant.cpus and grant.request.local_memory
        mems = self._ledger.domains.memory_nodes if roams and not live.preset else grant.mems
        return cpus, EMPTY if mems.mask == container.mems.mask else mems, self._quota(live)

    def _cpus(self, live: RunningContainer) -> CpuSet:
        """Empty if whatever it has will do."""
        grant, shareable = live.grant, self._ledger.pools.shareable
        if not (self.fenced and live.behind_fence):
            return cpus_of(live, self._ledger)
        # The fence takes away what is pinned, so these sets need never change.
        if grant.mode is not Mode.SHARED:
            return cpus_of(live, self._ledger) if self._ledger.pools.reserved else shareable
        if live.preset & shareable:
            return live.preset & shareable
        if grant.confined:
            return grant.cpus & shareable
        open_enough = not live.container.cpus or shareable <= live.container.cpus
        return EMPTY if open_enough and not self._let_through else shareable

    def _quota(self, live: RunningContainer) -> int | None:
        resources = live.container.resources
        if live.grant.mode is Mode.EXCLUSIVE and self._intake.config.lift_quota:
            return NO_QUOTA if resources.quota > 0 else None
        was_lifted = resources.quota == NO_QUOTA and live.pod.qos is QoS.GUARANTEED
        if was_lifted and resources.millicpu and not resources.millicpu % 1000:
            return resources.millicpu * resources.period // 1000
        return None


def write_record(grant: Grant, preset: CpuSet = EMPTY) -> str:
    request = grant.request
    if grant.taken.mask and not (request.devices.mask or request.unlocated_devices):
        return _of_pinned(len(grant.taken))
    if not request.located:
        return msgspec.json.encode(Record(VERSION, preset=str(preset))).decode() if preset else ""
    record = Record(
        VERSION,
        exclusive=len(grant.taken),
        fell_back=not grant.cpus,
        domain=str(grant.cpus) if grant.mode is Mode.SHARED else "",
        devices=str(request.devices),
        devices_on={node: count for node, count in request.device_counts.items() if count != 1},
        devices_unlocated=bool(request.unlocated_devices),
    )
    return msgspec.json.encode(record).decode()


@lru_cache(maxsize=64)
def _of_pinned(count: int) -> str:
    return msgspec.json.encode(Record(VERSION, exclusive=count)).decode()
