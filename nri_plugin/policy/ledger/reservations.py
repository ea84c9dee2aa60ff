"""What pods would like to have back, or are still to ask for. All of it is free meanwhile."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from nri_plugin.model.outputs import LastPlace
from nri_plugin.policy.request.request import Request
from nri_plugin.topology.cpuset import EMPTY, CpuSet

MAX_PENDING = 128
_MAX_WAITING_TERMS = 8


_NOWHERE = LastPlace()


class Reservations:
    """The containers that are expected to start: stopped ones, the rest of a pod, and those that wait."""

    def __init__(self) -> None:
        self._stopped: dict[str, dict[str, LastPlace]] = {}  # by pod UID and container name
        self._earmarked: dict[str, CpuSet] = {}  # under `scope: pod`, for containers yet to start
        self._for_replicas: dict[str, CpuSet] = {}  # by the UID of a pod that is the first of its kind
        self.waiting: dict[str, dict[str, Request]] = {}
        """By pod UID and container name, the longest waiting pod first."""

    def __bool__(self) -> bool:
        """Whether any particular CPUs are claimed."""
        return bool(self._stopped or self._earmarked or self._for_replicas)

    def stopped(self, uid: str, name: str, former: LastPlace) -> None:
        self._stopped.setdefault(uid, {})[name] = former

    def started(self, uid: str, name: str) -> None:
        for pods in self._stopped, self.waiting:
            if name in pods.get(uid, ()):
                del pods[uid][name]
                if not pods[uid]:
                    del pods[uid]

    def earmark(self, uid: str, cpus: CpuSet) -> None:
        self._earmarked[uid] = cpus

    def keep_for_replicas(self, uid: str, cpus: CpuSet) -> None:
        self._for_replicas[uid] = cpus

    def joined(self, domain: CpuSet) -> None:
        """A replica has come to this domain, so the room that was kept there has served."""
        self._for_replicas = {uid: cpus for uid, cpus in self._for_replicas.items() if not cpus & domain}

    def made_way_for(self) -> Iterator[Request]:
        """The waiting containers that others make way for. Limits keep a tenant from slowing every start."""
        waiting = (request for pod in self.waiting.values() for request in pod.values())
        return (each for each in islice(waiting, MAX_PENDING) if len(each.terms) <= _MAX_WAITING_TERMS)

    def wait(self, uid: str, requests: Iterable[Request]) -> None:
        """These are all of a pod's containers that were refused or are yet to start. Empty clears it."""
        if placeable := {each.name: each for each in requests if each.located and not each.problems}:
            self.waiting[uid] = placeable
        else:
            self.waiting.pop(uid, None)

    def end(self, uid: str) -> None:
        self._stopped.pop(uid, None)
        self._earmarked.pop(uid, None)
        self._for_replicas.pop(uid, None)
        self.waiting.pop(uid, None)

    def stopped_of(self, uid: str) -> Mapping[str, LastPlace]:
        return self._stopped.get(uid, {})

    def earmark_of(self, uid: str) -> CpuSet:
        return self._earmarked.get(uid, EMPTY)

    def kept_for_replicas(self, uid: str) -> CpuSet:
        return self._for_replicas.get(uid, EMPTY)

    def former(self, uid: str, name: str) -> LastPlace:
        return self.stopped_of(uid).get(name, _NOWHERE)

    def places_of(self, uid: str) -> CpuSet:
        return CpuSet.union(former.place for former in self._stopped.get(uid, {}).values())

    def earmarked_by_others(self, uid: str) -> CpuSet:
        return CpuSet.union(cpus for other, cpus in self._earmarked.items() if other != uid)

    def stopped_of_others(self, uid: str) -> Iterator[LastPlace]:
        return (last for other, stopped in self._stopped.items() if other != uid for last in stopped.values())

    def of_others(self, uid: str) -> CpuSet:
        held = CpuSet.union(former.held for former in self.stopped_of_others(uid))
        return CpuSet.union([held, self.earmarked_by_others(uid), *self._for_replicas.values()])
