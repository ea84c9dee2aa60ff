"""What pods would like to have back, or are still to ask for. All of it is free meanwhile."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from nri_plugin.policy.request import Request
from nri_plugin.topology.cpuset import EMPTY, CpuSet


class LastPlace(NamedTuple):
    """Where a stopped container was."""

    place: CpuSet = EMPTY  # the CPUs that it took, or the domain that it was confined to
    held: CpuSet = EMPTY  # what it kept from others


Former = LastPlace


class Claims:
    """The containers that are expected to start: stopped ones, the rest of a pod, and those that wait."""

    def __init__(self) -> None:
        self._stopped: dict[str, dict[str, LastPlace]] = {}  # by pod UID and container name
        self._earmarked: dict[str, CpuSet] = {}  # under `scope: pod`, for containers yet to start
        self.waiting: dict[str, dict[str, Request]] = {}
        """By pod UID and container name, the longest waiting pod first."""

    def __bool__(self) -> bool:
        """Whether any particular CPUs are claimed."""
        return bool(self._stopped or self._earmarked)

    def stopped(self, uid: str, name: str, former: LastPlace) -> None:
        self._stopped.setdefault(uid, {})[name] = former

    def started(self, uid: str, name: str) -> None:
        _drop(self._stopped, uid, name)
        _drop(self.waiting, uid, name)

    def earmark(self, uid: str, cpus: CpuSet) -> None:
        self._earmarked[uid] = cpus

    def wait(self, uid: str, requests: Iterable[Request]) -> None:
        """These are all of a pod's containers that were refused or are yet to start. Empty clears it."""
        if hopeful := {each.name: each for each in requests if each.located and not each.problems}:
            self.waiting[uid] = hopeful
        else:
            self.waiting.pop(uid, None)

    def end(self, uid: str) -> None:
        self._stopped.pop(uid, None)
        self._earmarked.pop(uid, None)
        self.waiting.pop(uid, None)

    def former(self, uid: str, name: str) -> LastPlace:
        return self._stopped.get(uid, {}).get(name, LastPlace())

    def places_of(self, uid: str) -> CpuSet:
        return CpuSet.union(former.place for former in self._stopped.get(uid, {}).values())

    def earmarked_by_others(self, uid: str) -> CpuSet:
        return CpuSet.union(cpus for other, cpus in self._earmarked.items() if other != uid)

    def of_others(self, uid: str) -> CpuSet:
        others = (stopped for other, stopped in self._stopped.items() if other != uid)
        held = CpuSet.union(former.held for stopped in others for former in stopped.values())
        return held | self.earmarked_by_others(uid)


def _drop(pods: dict[str, dict[str, Any]], uid: str, name: str) -> None:
    if uid in pods and pods[uid].pop(name, None) and not pods[uid]:
        del pods[uid]
