"""The live containers, and the ledger that their grants add up to."""

from collections import Counter
from dataclasses import dataclass

from nri_plugin.engine.cgroups import parse_pod_cgroup, top_level_of
from nri_plugin.policy.ledger import Grant, Ledger
from nri_plugin.policy.reasons import Reason
from nri_plugin.policy.request import Mode
from nri_plugin.policy.workload import Container, Pod, QoS


@dataclass(slots=True, eq=False)
class Live:
    container: Container  # as the runtime has it
    grant: Grant
    notes: tuple[Reason, ...] = ()
    waiting: bool = False  # found running, and not yet judged
    behind_fence: bool = False  # under one of the two QoS parents
    doubted: bool = False  # the kernel may not have what the runtime has, so that is to be sent again

    @property
    def pod(self) -> Pod:
        return self.grant.request.pod


class Roster:
    """Indexed so that no event needs a walk over the containers that the fence looks after."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.by_id: dict[str, Live] = {}
        self.by_pod: dict[str, dict[str, Live]] = {}  # by pod UID and container name
        self.outside_fence: dict[Live, None] = {}  # those whose own cpuset must follow the shared pool
        self.confined: dict[Live, None] = {}
        self.modes_behind_fence: Counter[Mode] = Counter()
        self.dirty: dict[Live, None] = {}  # those whose settings may differ from the runtime's

    def add(self, live: Live) -> None:
        pod, grant = live.pod, live.grant
        in_qos_parent = pod.qos is not QoS.GUARANTEED and parse_pod_cgroup(pod.cgroup_parent) is not None
        live.behind_fence = in_qos_parent and not top_level_of(live.container.cgroup_path)
        self.ledger.add(grant)
        self.by_id[live.container.id] = live
        self.by_pod.setdefault(pod.uid, {})[live.container.name] = live
        self.dirty[live] = None
        if live.behind_fence:
            self.modes_behind_fence[grant.mode] += 1
        elif grant.mode not in (Mode.EXCLUSIVE, Mode.UNTOUCHED):
            self.outside_fence[live] = None
        if grant.confined:
            self.confined[live] = None

    def remove(self, live: Live) -> None:
        self.ledger.remove(live.grant)
        del self.by_id[live.container.id]
        siblings = self.by_pod[live.pod.uid]
        del siblings[live.container.name]
        if not siblings:
            del self.by_pod[live.pod.uid]
        self.modes_behind_fence[live.grant.mode] -= live.behind_fence
        for index in (self.dirty, self.outside_fence, self.confined):
            index.pop(live, None)

    def find(self, uid: str, name: str) -> Live | None:
        return self.by_pod.get(uid, {}).get(name)

    def of_pod(self, uid: str) -> list[Live]:
        return list(self.by_pod.get(uid, {}).values())
