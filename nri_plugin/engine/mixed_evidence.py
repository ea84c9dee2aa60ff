"""Finds out which of a running mixed container's CPUs are its exclusive ones, which its cpuset cannot tell.

Its record has those that it was created with, but a resize changes them and CRI mode leaves no record. So
newer memories come first, and the other containers' cpusets are the last resort.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain

from nri_plugin.formats.record import read_record
from nri_plugin.model.outputs import LastPlace
from nri_plugin.model.pod import Container, Pod, QoS
from nri_plugin.policy.allocator.existing import recognise
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Request
from nri_plugin.policy.rules.mixed import is_mixed
from nri_plugin.topology.cpuset import EMPTY, CpuSet

SavedPlaces = Mapping[str, Mapping[str, LastPlace]]  # by pod UID and container name


class MixedEvidence:
    """What is known at an adoption. None of it can give a container a CPU that its cpuset lacks."""

    def __init__(self, ledger: Ledger, listed: Iterable[tuple[Pod, Container]], saved: SavedPlaces) -> None:
        self._ledger, self._listed, self._saved = ledger, listed, saved

    def judge(
        self, request: Request, container: Container, earlier: Grant | None, in_use: CpuSet
    ) -> tuple[Grant | None, CpuSet]:
        """Return the grant of one that is or was mixed, or else the CPUs to keep when it is placed again."""
        saved = self._saved.get(request.pod.uid, {}).get(container.name, LastPlace())
        record = read_record(container.record)
        memories = earlier.taken if earlier else EMPTY, saved.place, record.mixed_cpus
        had = [cpus & container.cpus for cpus in memories if cpus & container.cpus]
        deduced = self._deduced(container.cpus) if is_mixed(request) else ()
        for cpus in chain(had, deduced, [container.cpus]):  # the last, if it was pinned before it was mixed
            if grant := recognise(request, self._ledger, cpus, record.exclusive, in_use - cpus):
                return grant, EMPTY
        if had:
            return None, had[0]
        return None, EMPTY if self._ledger.shared <= container.cpus else container.cpus

    def _deduced(self, cpus: CpuSet) -> Iterator[CpuSet]:
        """Yield what is left of a cpuset without each other one, which may be the shared pool."""
        for other in self._outside_fence:
            if cpus & other and cpus <= self._ledger.domains.numa.around(cpus - other):
                yield cpus - other

    @cached_property
    def _outside_fence(self) -> list[CpuSet]:
        return list(dict.fromkeys(each.cpus for pod, each in self._listed if pod.qos is QoS.GUARANTEED))
