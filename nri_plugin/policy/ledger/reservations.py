"""What pods would like to have back, or are still to ask for. All of it is free meanwhile."""

from collections.abc import Iterator, Mapping
from itertools import islice

from nri_plugin.model.outputs import LastPlace
from nri_plugin.policy.request.request import Mode, Request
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
        self.pending: dict[str, dict[str, Request]] = {}
        """By pod UID and container name, the longest waiting pod first."""

    def __bool__(self) -> bool:
        """Return whether any particular CPUs are reserved."""
        return bool(self._stopped or self._earmarked or self._for_replicas)

    def copy(self) -> "Reservations":
        twin = Reservations()
        twin._stopped = {uid: dict(places) for uid, places in self._stopped.items()}
        twin.pending = {uid: dict(requests) for uid, requests in self.pending.items()}
        twin._earmarked, twin._for_replicas = dict(self._earmarked), dict(self._for_replicas)
        return twin

    def stopped(self, uid: str, name: str, former: LastPlace) -> None:
        self._stopped.setdefault(uid, {})[name] = former

    def started(self, uid: str, name: str) -> None:
        for pods in self._stopped, self.pending:
            if name in pods.get(uid, ()):
                del pods[uid][name]
                if not pods[uid]:
                    del pods[uid]

    def earmark(self, uid: str, cpus: CpuSet) -> None:
        self._earmarked[uid] = cpus

    def keep_for_replicas(self, uid: str, cpus: CpuSet) -> None:
        self._for_replicas[uid] = cpus

    def joined(self, domain: CpuSet) -> None:
        """Drop the reservation for a replica in this domain, now that one has come."""
        self._for_replicas = {uid: cpus for uid, cpus in self._for_replicas.items() if not cpus & domain}

    def made_way_for(self) -> Iterator[Request]:
        """Return the waiting containers that others make way for.

        Limits keep a tenant from slowing every start.
        """
        waiting = (request for pod in self.pending.values() for request in pod.values())
        return (each for each in islice(waiting, MAX_PENDING) if len(each.terms) <= _MAX_WAITING_TERMS)

    def planned_for_others(self, uid: str) -> CpuSet:
        """Return the CPUs in the scheduler's plans for other pods' waiting pinned containers."""
        pinned = (each for each in self.made_way_for() if each.mode is Mode.EXCLUSIVE)
        return CpuSet.union(e.hint for e in pinned if e.pod.uid != uid and len(e.hint) == e.count)

    def add_pending(self, request: Request) -> None:
        """Note a container that was refused or is yet to start, if a place could ever be found for it."""
        uid = request.pod.uid
        if request.located and not request.problems:
            self.pending.setdefault(uid, {})[request.name] = request
        elif self.pending.get(uid, {}).pop(request.name, None) and not self.pending[uid]:
            del self.pending[uid]

    def cancel_pending(self, uid: str) -> None:
        self.pending.pop(uid, None)

    def end(self, uid: str) -> None:
        self._stopped.pop(uid, None)
        self._earmarked.pop(uid, None)
        self._for_replicas.pop(uid, None)
        self.pending.pop(uid, None)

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
