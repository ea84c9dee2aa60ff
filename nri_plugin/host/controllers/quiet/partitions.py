"""Makes containers isolated cpuset partitions, which the scheduler and unbound kernel work leave alone.

A partition's CPUs must be in `cpuset.cpus.exclusive` of every cgroup above it. systemd has no property for
either file and never writes them, so both cgroup drivers are served alike.
"""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from nri_plugin.host.cgroup.tree import CPUS, HOST_FAULTS, CgroupTree
from nri_plugin.host.controllers.quiet.base import NEEDS_ACCESS, Outcome, QuietNotes, advice_on
from nri_plugin.host.controllers.quiet.workqueues import Workqueues
from nri_plugin.host.errors import HostError
from nri_plugin.model.outputs import DesiredHost, QuietCpus
from nri_plugin.topology.cpuset import EMPTY, CpuSet, listed

PATIENCE = 30.0  # seconds for the runtime to set a container up, or the kernel to give CPUs back

_EXCLUSIVE = "cpuset.cpus.exclusive"
_PARTITION = "cpuset.cpus.partition"


class Partitions:
    """The partitions that we have made, and the CPUs that are on their way back from former ones."""

    def __init__(self, host_root: Path, notes: QuietNotes) -> None:
        self._tree = CgroupTree(host_root)
        self._online_file = host_root / "sys/devices/system/cpu/online"
        self._notes = notes
        self._workqueues = Workqueues(host_root, notes)
        self._waiting_since: dict[str, float] = {}

    @property
    def taken(self) -> CpuSet:
        """The CPUs that kubepods may lack because of us."""
        noted = self._notes.content
        return CpuSet.union(map(CpuSet.parse, [*noted.partitions.values(), *noted.returning.values()]))

    def apply(self, containers: Sequence[QuietCpus], desired: DesiredHost | None) -> Outcome:
        # No cpuset can reach both into a partition and out of it, so a mixed container gets none.
        mixed = {each.container_id: each.cpus for each in containers if each.mixed}
        outcome, containers = Outcome(), [each for each in containers if not each.mixed]
        if containers or self._notes.content.exclusive:
            self._tree.require_v2()
            self._tree.require_mounted()
        cgroups = {each.container_id: self._find(each) for each in containers}
        # Until the runtime has applied a resize or a move, some of the CPUs may still have other users.
        ready = {
            cgroup: each.cpus & (self._cpus(cgroup, CPUS) or each.cpus)
            for each in containers
            if (cgroup := cgroups[each.container_id])
        }
        self._release(ready, outcome, wait=desired is not None)

        waits, all_ready = {}, CpuSet.union(ready.values())
        for each in containers:
            cgroup = cgroups[each.container_id]
            try:
                if cgroup and ready[cgroup]:
                    self._workqueues.keep_off(all_ready)  # the first call serves them all
                    if not self._isolate(cgroup, ready[cgroup]):
                        waits[each.container_id] = "no process runs in its cgroup"
            except HOST_FAULTS as error:
                if self._tree.exists(cgroup):  # or else it has just ended
                    outcome.not_quiet[each.container_id] = f"its CPUs are still load-balanced: {error}"
            if not cgroup:
                waits[each.container_id] = f"its cgroup is not under {self._tree.path(each.pod_cgroup)}"
            elif missing := each.cpus - ready[cgroup]:
                waits[each.container_id] = f"the runtime has not given it {listed('CPU', missing)}"
        self._wait(waits, outcome)
        self._keep_kernel_work_off(mixed, outcome)
        try:
            if freed := self._workqueues.give_back(all_but=CpuSet.union([self.taken, *mixed.values()])):
                outcome.done.append(f"unbound kernel work may use {listed('CPU', freed)} again")
        except HOST_FAULTS as error:
            outcome.failures.append(str(error))
        return outcome

    def _keep_kernel_work_off(self, containers: Mapping[str, CpuSet], outcome: Outcome) -> None:
        try:
            if containers:
                self._workqueues.keep_off(CpuSet.union(containers.values()))
        except HOST_FAULTS as error:
            outcome.not_quiet |= dict.fromkeys(containers, f"unbound kernel work may use its CPUs: {error}")

    def _find(self, container: QuietCpus) -> str:
        """Return a container's cgroup, once the runtime has made it. It is directly under its pod's."""
        spelled = container.cgroups_path.rpartition("/")[2]
        _, *scope = spelled.split(":")  # systemd's slice, prefix and id
        id_ = container.container_id
        usual = (f"cri-containerd-{id_}.scope", f"crio-{id_}.scope", f"crio-{id_}", id_)
        for name in ("-".join(scope) + ".scope", spelled, *usual):
            cgroup = f"{container.pod_cgroup}/{name}"
            if name.strip(".") and "/" not in name and self._tree.exists(cgroup):
                return cgroup
        return ""

    def _isolate(self, cgroup: str, cpus: CpuSet) -> bool:
        """Make a cgroup an isolated partition. Return False if that must wait until it has a process."""
        noted = self._notes.content
        current = {each: self._cpus(each, _EXCLUSIVE) for each in _lineage(cgroup)}
        added = {
            each: CpuSet.parse(noted.exclusive.get(each, "")) | (cpus - now) for each, now in current.items()
        }
        self._notes.update(
            partitions=noted.partitions | {cgroup: str(cpus)},
            exclusive=noted.exclusive | _as_notes(added),
            returning=_as_notes({each: away - cpus for each, away in _from_notes(noted.returning).items()}),
        )
        for each, now in current.items():
            if not cpus <= now:
                self._write(each, _EXCLUSIVE, str(now | cpus))
        state = self._tree.read(cgroup, _PARTITION)
        if state == "isolated":
            return True
        # Linux resets a partition as it removes the cgroup. One that is made again just then is never freed,
        # and the kernel may panic later. Only an empty cgroup is removed, so this must follow the read above.
        if self._tree.is_deserted(cgroup):
            return False
        if "invalid" in state:
            self._write(cgroup, _PARTITION, "member")  # the kernel would not try again
        self._write(cgroup, _PARTITION, "isolated")
        # The kernel takes any write, and marks the partition invalid.
        if (state := self._tree.read(cgroup, _PARTITION)) != "isolated":
            raise HostError(f"the kernel says {state!r} of its partition; {_advice_on_invalid(state)}")
        return True

    def _release(self, wanted: Mapping[str, CpuSet], outcome: Outcome, wait: bool) -> None:
        """Take from each partition the CPUs that it is not to keep, and then from the cgroups above it."""
        partitions = _from_notes(self._notes.content.partitions)
        returning = defaultdict(CpuSet, _from_notes(self._notes.content.returning))
        for cgroup, cpus in partitions.items():
            kept = cpus & wanted.get(cgroup, EMPTY)
            try:
                if not kept and self._tree.read(cgroup, _PARTITION) not in ("", "member"):
                    self._write(cgroup, _PARTITION, "member")
                    outcome.done.append(f"{cgroup} is load-balanced again")
            except HOST_FAULTS as error:
                if self._tree.exists(cgroup):
                    outcome.failures.append(str(error))
                    continue
            partitions[cgroup] = kept
            returning[str(PurePosixPath(cgroup).parent.parent)] |= cpus - kept
        self._notes.update(partitions=_as_notes(partitions), returning=_as_notes(returning))

        # Some kernels keep a removed partition's CPUs for seconds, unless its pod's cgroup gives them up.
        self._trim(partitions, returning, outcome)
        away = {cgroup: self._missing(cgroup, cpus) if wait else EMPTY for cgroup, cpus in returning.items()}
        self._trim(partitions, away, outcome)
        self._notes.update(returning=_as_notes(away))

    def _trim(self, partitions: Mapping[str, CpuSet], away: Mapping[str, CpuSet], outcome: Outcome) -> None:
        """Take unneeded CPUs out of the exclusive lists. kubepods keeps those that are still `away`."""
        needed: dict[str, CpuSet] = defaultdict(CpuSet)
        for cgroup, cpus in (*partitions.items(), *away.items()):
            for each in _lineage(cgroup):
                needed[each] |= cpus
        added = _from_notes(self._notes.content.exclusive)
        for cgroup in sorted(added, reverse=True):  # children first
            try:
                surplus = added[cgroup] - needed[cgroup]
                if surplus and (now := self._cpus(cgroup, _EXCLUSIVE)) & surplus:
                    self._write(cgroup, _EXCLUSIVE, str(now - surplus))
                    outcome.done.append(f"{cgroup}/{_EXCLUSIVE} is {now - surplus or 'unset'} again")
                added[cgroup] -= surplus
            except HOST_FAULTS as error:
                if self._tree.exists(cgroup) and str(error) not in outcome.failures:
                    outcome.failures.append(str(error))
        self._notes.update(exclusive=_as_notes(added))

    def _missing(self, kubepods: str, cpus: CpuSet) -> CpuSet:
        """Return those of `cpus` that kubepods should have and does not."""
        if not (cpus and (effective := self._cpus(kubepods, f"{CPUS}.effective"))):
            return EMPTY
        for cgroup in _lineage(kubepods):
            cpus &= self._cpus(cgroup, CPUS) or cpus
        return (cpus & CpuSet.parse(self._online_file.read_text())) - effective

    def _wait(self, containers: Mapping[str, str], outcome: Outcome) -> None:
        """Keep track of what is awaited, and report it as a failure once it has taken too long."""
        now, returning = time.monotonic(), self._notes.content.returning
        since = self._waiting_since
        since = self._waiting_since = {key: since.get(key, now) for key in (*containers, *returning.values())}
        overdue = {key for key, start in since.items() if now - start >= PATIENCE}
        outcome.waiting = len(overdue) < len(since)
        for container_id in overdue & containers.keys():
            outcome.not_quiet.setdefault(
                container_id, f"its CPUs are still load-balanced: {containers[container_id]}"
            )
        for cgroup, cpus in returning.items():
            if cpus in overdue:
                outcome.failures.append(
                    f"{cgroup} has not got CPUs {cpus} back, so no container is pinned there"
                )

    def _cpus(self, cgroup: str, file: str) -> CpuSet:
        try:
            return CpuSet.parse(self._tree.read(cgroup, file))
        except HostError:
            if self._tree.exists(cgroup):
                raise
            return EMPTY

    def _write(self, cgroup: str, file: str, value: str) -> None:
        try:
            self._tree.write(cgroup, file, value)
        except HostError as error:
            folder = self._tree.path(cgroup)
            if (folder / CPUS).exists() and not (folder / _EXCLUSIVE).exists():
                raise HostError(f"this kernel has no {_EXCLUSIVE}; it takes Linux 6.11 or later") from error
            raise HostError(f"{error}{advice_on(error.__cause__)}") from error


def _advice_on_invalid(state: str) -> str:
    if "permi" in state.lower():
        return f"that takes CAP_SYS_ADMIN, so {NEEDS_ACCESS}, or systemd's quiet.conf"
    return "it takes Linux 6.11 or later, CPUs that no other partition has, and CAP_SYS_ADMIN (quiet.enabled)"


def _lineage(cgroup: str) -> list[str]:
    """Return the cgroups from the top level down to this one."""
    path = PurePosixPath(cgroup)
    return [str(each) for each in (*reversed(path.parents), path)][1:]


def _from_notes(noted: Mapping[str, str]) -> dict[str, CpuSet]:
    return {cgroup: CpuSet.parse(cpus) for cgroup, cpus in noted.items()}


def _as_notes(by_cgroup: Mapping[str, CpuSet]) -> dict[str, str]:
    return {cgroup: str(cpus) for cgroup, cpus in by_cgroup.items() if cpus}
