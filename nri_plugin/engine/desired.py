"""What each container's own settings should be, and the changes that get them there."""

import msgspec

from nri_plugin.engine.containers import ContainerIndex, RunningContainer
from nri_plugin.engine.environment import Environment
from nri_plugin.formats.record import VERSION, Record, read_record
from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import NO_QUOTA, QoS
from nri_plugin.policy.explain.describe import runs_on, shared_part
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.rules.mixed import may_run_unthrottled
from nri_plugin.policy.rules.quiet import housekeeping_core
from nri_plugin.topology.cpuset import EMPTY, CpuSet


def cpus_of(running: RunningContainer, ledger: Ledger) -> CpuSet:
    """Return the CPUs on which a container is to run."""
    cpus = runs_on(running.grant, ledger)
    return (running.preset & cpus or cpus) if running.preset.mask else cpus


class DesiredSettings:
    """Compares each container's cpuset, memory nodes and quota with what they should be."""

    def __init__(self, containers: ContainerIndex, env: Environment) -> None:
        self._containers, self._ledger, self._env = containers, containers.ledger, env
        self.fenced = False
        self.to_release: set[str] = set()  # in a dry run, the ids of those that may have settings of ours
        self.to_let_go: set[str] = set()  # the ids of untouched ones that have yet to lose settings of ours
        self._unshared = self._ledger.pools.reserved - self._ledger.pools.shareable
        self._seen, self._seen_shared = self._outlook(), self._ledger.shared.mask

    @property
    def fence(self) -> CpuSet:
        shared, also = self._ledger.shared, self._let_through
        return shared | also if also.mask else shared

    def for_creation(self, running: RunningContainer, cgroup_path: str) -> Update:
        may, grant, env = self._env.permissions, running.grant, {}
        if may.dry_run:
            return Update(running.container.id)
        record = write_record(grant, running.preset) if may.shape_creation else ""
        if grant.held.mask and may.shape_creation:
            env = self._variables(running)
        change = Update(
            running.container.id, *self._differences(running, creating=True), cgroup_path, record, env
        )
        running.container = change.applied_to(running.container)
        del self._containers.dirty[running]
        return change

    def resend(self, container_id: str) -> None:
        if running := self._containers.by_id.get(container_id):
            running.resend = True
            self._containers.dirty[running] = None

    def pending(self) -> list[tuple[RunningContainer, Update]]:
        """Return the updates that running containers need."""
        if not (self._env.permissions.cpusets or self.to_release):
            self._containers.dirty.clear()
            return []
        self._notice_pool_changes()
        if not self._containers.dirty:
            return []
        changes = ((running, self._update(running)) for running in self._containers.dirty)
        needed = [(running, change) for running, change in changes if change.sets_resources]
        self._containers.dirty = {running: None for running, _ in needed}
        return needed

    def take(self) -> list[Update]:
        """Return the updates and count them as sent.

        Those that give up CPUs come first, so pinned ones stay alone.
        """
        if not (needed := self.pending()):
            return []
        needed.sort(key=lambda pair: (bool(pair[0].grant.exclusive), not pair[0].grant.mixed))
        for running, change in needed:
            running.container, running.resend = change.applied_to(running.container), False
            self.to_let_go.discard(running.container.id)
        self._containers.dirty.clear()
        return [change for _, change in needed]

    def _variables(self, running: RunningContainer) -> dict[str, str]:
        """Return the environment variables that tell a pinned container where it starts."""
        grant, domains = running.grant, self._ledger.domains
        mems = grant.mems or running.container.mems or domains.memory_nodes
        env = {"NRI_TOPOLOGY_CPUS": str(grant.exclusive), "NRI_TOPOLOGY_MEMS": str(mems)}
        if grant.domain.mask:
            env["NRI_TOPOLOGY_SHARED_CPUS"] = str(shared_part(grant, self._ledger))
        if (core := housekeeping_core(grant, domains)).mask:
            env["OPENSHIFT_HOUSEKEEPING_CPUS"] = str(core & grant.exclusive)  # CRI-O's name for it
        return env

    @property
    def _let_through(self) -> CpuSet:
        """Reserved CPUs that the fence must include, for containers behind it that belong on them."""
        modes = self._containers.modes_behind_fence
        needed = self._unshared.mask and (modes[Mode.PLATFORM] or modes[Mode.RESERVED])
        return self._unshared if needed else EMPTY

    def _outlook(self) -> tuple[bool, int]:
        """Return what the cpusets of those behind the fence depend on."""
        return self.fenced, self._let_through.mask

    def _notice_pool_changes(self) -> None:
        outlook, shared = self._outlook(), self._ledger.shared.mask
        if outlook != self._seen or (shared != self._seen_shared and not self.fenced):
            self._containers.dirty.update(dict.fromkeys(self._containers.by_id.values()))
        elif shared != self._seen_shared:
            self._containers.dirty.update(self._containers.outside_fence)
        self._seen, self._seen_shared = outlook, shared

    def _update(self, running: RunningContainer) -> Update:
        container = running.container
        change = Update(container.id, *self._differences(running, creating=False))
        ours = self._env.permissions.cpusets or container.id in self.to_release
        if not (running.resend and ours) or running.grant.request.mode is Mode.UNTOUCHED:
            return change
        quota = NO_QUOTA if container.resources.quota == NO_QUOTA else self._recorded_quota(running)
        return Update(container.id, container.cpus, container.mems, quota).then(change)

    def _differences(self, running: RunningContainer, creating: bool) -> tuple[CpuSet, CpuSet, int | None]:
        """Return its CPUs, memory nodes and quota, as far as they are to change."""
        container, grant, may = running.container, running.grant, self._env.permissions
        if grant.request.mode is Mode.UNTOUCHED:
            return self._released(running) if container.id in self.to_let_go else (EMPTY, EMPTY, None)
        if not may.cpusets:
            return self._released(running) if container.id in self.to_release else (EMPTY, EMPTY, None)
        if running.unjudged:
            # Its cpuset is the evidence of where it belongs, so it only makes way for pinned containers.
            rest = container.cpus - (self._ledger.held - grant.held)
            if (self.fenced and running.behind_fence) or (rest and rest == container.cpus):
                return EMPTY, EMPTY, None
            if rest:
                return rest, EMPTY, None
        cpus, now = self._cpus(running), container.cpus.mask
        if not (now or creating or grant.cpus):
            now = self._ledger.domains.machine.online.mask
        cpus = EMPTY if cpus.mask == now else cpus
        if not may.memory_nodes:
            return cpus, EMPTY, None
        return cpus, self._mems(running, creating), self._quota(running)

    def _released(self, running: RunningContainer) -> tuple[CpuSet, CpuSet, int | None]:
        """Return what it takes to give it all CPUs and nodes and its own quota, as kubelet alone would."""
        container = running.container
        # An update cannot unset a cpuset, so it names all that there are.
        every = running.preset or self._ledger.pools.for_pods
        cpus = every if container.cpus and not every <= container.cpus else EMPTY
        if not self._env.abilities.cgroups:
            return cpus, EMPTY, None
        quota = _own_quota(running) or (self._recorded_quota(running) if cpus else None)
        return cpus, self._unbound_mems(running), quota

    def _recorded_quota(self, running: RunningContainer) -> int | None:
        """Return the quota in the runtime's record, if we may have lifted it in the kernel alone."""
        size = running.container.resources
        pinnable = running.pod.qos is QoS.GUARANTEED and size.millicpu >= 1000
        return size.quota if pinnable and size.quota > 0 and self._env.abilities.cgroups else None

    def _cpus(self, running: RunningContainer) -> CpuSet:
        """Return the cpuset that it should have; empty if whatever it has will do."""
        grant, shareable = running.grant, self._ledger.pools.shareable
        if not (self.fenced and running.behind_fence):
            return cpus_of(running, self._ledger)
        # The fence takes away what is pinned, so these sets need never change.
        if not grant.only_shared:
            return cpus_of(running, self._ledger) if self._ledger.pools.reserved else shareable
        if running.preset & shareable:
            return running.preset & shareable
        if grant.confined:
            return grant.domain & shareable
        open_enough = not running.container.cpus or shareable <= running.container.cpus
        return EMPTY if open_enough and not self._let_through else shareable

    def _mems(self, running: RunningContainer, creating: bool) -> CpuSet:
        grant, now = running.grant, running.container.mems
        if grant.memory_bound:
            return EMPTY if grant.mems == now or not (now or creating) else grant.mems
        return EMPTY if creating else self._unbound_mems(running)

    def _unbound_mems(self, running: RunningContainer) -> CpuSet:
        """Return every node, if it was we who bound its memory. Widening moves no page."""
        container, request, nodes = (
            running.container,
            running.grant.request,
            self._ledger.domains.memory_nodes,
        )
        if not container.mems or nodes <= container.mems:
            return EMPTY
        record = read_record(container.record)
        # Releases whose record names no nodes bound every container that they placed.
        by_default = not record.mems and request.local_memory and (request.located or container.record)
        by_others = running.preset or self._env.kubelet.static_memory_policy
        return nodes if record.memory_bound or (by_default and not by_others) else EMPTY

    def _quota(self, running: RunningContainer) -> int | None:
        if may_run_unthrottled(running.grant) and self._env.config.lift_quota:
            return NO_QUOTA if running.container.resources.quota > 0 and not running.keeps_quota else None
        return _own_quota(running)


def _own_quota(running: RunningContainer) -> int | None:
    """Return the quota that kubelet gave it, if we have lifted that."""
    size = running.container.resources
    was_lifted = size.quota == NO_QUOTA and running.pod.qos is QoS.GUARANTEED
    return size.millicpu * size.period // 1000 if was_lifted and size.millicpu >= 1000 else None


def write_record(grant: Grant, preset: CpuSet = EMPTY) -> str:
    request = grant.request
    if not request.located:
        return msgspec.json.encode(Record(VERSION, preset=str(preset))).decode() if preset else ""
    record = Record(
        VERSION,
        exclusive=len(grant.taken),
        fell_back=not grant.cpus,
        domain="" if grant.mixed else str(grant.domain),
        devices=str(request.devices.nodes),
        devices_on={node: count for node, count in request.devices.counts.items() if count != 1},
        devices_unlocated=bool(request.devices.unlocated),
        mems=str(grant.mems),
        memory_bound=grant.memory_bound,
        mixed=str(grant.exclusive) if grant.mixed else "",
    )
    return msgspec.json.encode(record).decode()
