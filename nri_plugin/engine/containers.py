"""The running containers, indexed, and the ledger that their grants add up to."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, replace

from nri_plugin.model.cgroup_names import parse_pod_cgroup, top_level_of
from nri_plugin.model.pod import Container, Pod, QoS, Resources
from nri_plugin.model.reasons import Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.request.sizing import CountedSize
from nri_plugin.policy.rules.quiet import Quiet
from nri_plugin.topology.cpuset import EMPTY, CpuSet


@dataclass(slots=True, eq=False)
class RunningContainer:
    """A running container, and what it was given."""

    container: Container  # as the runtime has it
    grant: Grant
    notes: tuple[Reason, ...] = ()
    unjudged: bool = False  # found running, and not yet judged
    behind_fence: bool = False  # under one of the two QoS parents
    resend: bool = False  # the kernel may not have what the runtime has, so that is to be sent again
    size: CountedSize | None = None  # what it counts for
    preset: CpuSet = EMPTY  # the cpuset that the runtime gave it of its own accord
    keeps_quota: bool = False  # the runtime's record keeps its quota, which is lifted in its cgroup alone
    refused_resize: tuple[Reason, ...] = ()  # why its last resize was refused, if it was
    earlier: Grant | None = None  # while it waits to be judged: its grant from before the reload
    previous: CpuSet = EMPTY  # and if it was mixed, what it should keep of its CPUs as exclusive ones

    @property
    def pod(self) -> Pod:
        return self.grant.request.pod


class ContainerIndex:
    """The running containers, indexed so that no event needs a walk over those behind the fence."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.by_id: dict[str, RunningContainer] = {}
        self.by_pod: dict[str, dict[str, RunningContainer]] = {}  # by pod UID and container name
        self.outside_fence: dict[
            RunningContainer, None
        ] = {}  # those whose own cpuset must follow the shared pool
        self.confined: dict[RunningContainer, None] = {}
        self.without_room: dict[
            RunningContainer, None
        ] = {}  # those that want a place of their own and have none
        self.mixed: dict[RunningContainer, None] = {}
        self.quiet: dict[RunningContainer, None] = {}
        self.modes_behind_fence: Counter[Mode] = Counter()
        self.dirty: dict[RunningContainer, None] = {}  # those whose settings may differ from the runtime's
        self.undo_log: list[tuple[RunningContainer, RunningContainer | None]] | None = None
        """During a transaction, each one that came or went, and for the latter what it was like."""

    def copy(self, ledger: Ledger) -> "ContainerIndex":
        """Return the same containers on `ledger`, which is a copy of this one's."""
        twin, grants = ContainerIndex(ledger), dict(zip(self.ledger.grants(), ledger.grants(), strict=True))
        for running in self.by_id.values():
            twin._index(replace(running, grant=grants.get(running.grant) or copy(running.grant)))
        return twin

    def add(self, running: RunningContainer) -> None:
        pod, path = running.pod, running.container.cgroup_path
        in_qos_parent = pod.qos is not QoS.GUARANTEED and parse_pod_cgroup(pod.cgroup_parent) is not None
        running.behind_fence = in_qos_parent and not top_level_of(path)
        self.ledger.add(running.grant)
        self._index(running)
        if self.undo_log is not None:
            self.undo_log.append((running, None))

    def _index(self, running: RunningContainer) -> None:
        grant, container = running.grant, running.container
        request, pod = grant.request, grant.request.pod
        self.by_id[container.id] = running
        self.by_pod.setdefault(pod.uid, {})[container.name] = running
        self.dirty[running] = None
        if running.behind_fence:
            self.modes_behind_fence[request.mode] += 1
        elif (grant.domain.mask or not grant.exclusive.mask) and request.mode is not Mode.UNTOUCHED:
            self.outside_fence[running] = None
        if grant.held.mask:
            if grant.domain.mask:
                self.mixed[running] = None
            if Quiet.of(request):
                self.quiet[running] = None
        elif grant.confined:
            self.confined[running] = None
        elif not grant.cpus.mask and request.located:
            self.without_room[running] = None

    def remove(self, running: RunningContainer) -> None:
        self.ledger.remove(running.grant)
        del self.by_id[running.container.id]
        siblings = self.by_pod[running.pod.uid]
        del siblings[running.container.name]
        if not siblings:
            del self.by_pod[running.pod.uid]
        self.modes_behind_fence[running.grant.request.mode] -= running.behind_fence
        for index in self.dirty, self.outside_fence, self.without_room, self.confined, self.mixed, self.quiet:
            index.pop(running, None)
        if self.undo_log is not None:
            self.undo_log.append((running, copy(running)))

    def find(self, uid: str, name: str) -> RunningContainer | None:
        return self.by_pod.get(uid, {}).get(name)

    def of_pod(self, uid: str) -> list[RunningContainer]:
        return list(self.by_pod.get(uid, {}).values())

    def counted_beside(self, uid: str, name: str) -> list[Resources]:
        """Return what the pod's other containers count for."""
        if not (siblings := self.by_pod.get(uid)):
            return []
        return [running.grant.request.resources for other, running in siblings.items() if other != name]
