"""Measures where containers' memory really is, and warns a bound one whose nodes are running short."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from nri_plugin.engine.view import NodeView
from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.outputs import Decision
from nri_plugin.model.pod import Container
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.service.ports import Listener
from nri_plugin.topology.cpuset import CpuSet, listed

CHECK_SECONDS = 5.0
_LEAST_ROOM = 64 << 20  # even a container at its limit, or with none, needs new pages now and then


class MemoryWatch(Listener):
    """Reads containers' and nodes' memory on a thread, since the kernel may take long to add it up."""

    def __init__(
        self,
        view: NodeView,
        used: Callable[[str], Mapping[int, int]],
        available: Callable[[CpuSet], Mapping[int, int]],
    ) -> None:
        """`used` takes a cgroups path, and `available` some nodes. Both give bytes by node id."""
        self._view, self._used, self._available = view, used, available
        self._due = asyncio.Event()
        self._warned: set[str] = set()  # container ids

    async def local_shares(self) -> dict[str, float]:
        """Return by id, for each pinned or confined container, the share of its memory beside its CPUs."""
        placed, nodes = self._view.placed(), self._view.machine.nodes

        def measure() -> Iterator[tuple[str, float]]:
            for container, grant in placed:
                if total := sum((used := self._used(container.cgroup_path)).values()):
                    local = sum(used.get(node.id, 0) for node in nodes if node.cpus & grant.cpus)
                    yield container.id, round(local / total, 4)

        return await asyncio.to_thread(dict, measure()) if placed else {}

    def decided(self, decision: Decision) -> None:
        if decision.memory_bound:
            self._due.set()

    async def run(self, note: Callable[[str, str, Reason | None], None]) -> None:
        """Check until cancelled. `note` is the placer's."""
        while await self._due.wait():
            self._due.clear()
            bound = [
                (container, grant.mems) for container, grant in self._view.placed() if grant.memory_bound
            ]
            short = await asyncio.to_thread(dict, self._shortages(bound))
            for container_id in self._warned | short.keys():
                note(container_id, "memory", short.get(container_id))
            self._warned = set(short)
            if bound:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._due.wait(), CHECK_SECONDS)
                self._due.set()

    def _shortages(self, bound: list[tuple[Container, CpuSet]]) -> Iterator[tuple[str, Reason]]:
        available = self._available(CpuSet.union(mems for _, mems in bound))
        for container, mems in bound:
            if not all(node in available for node in mems):
                continue
            room, limit = sum(available[node] for node in mems), container.resources.memory
            if room >= max(limit, _LEAST_ROOM):
                continue
            if room < max(limit - sum(self._used(container.cgroup_path).values()), _LEAST_ROOM):
                text = (
                    f"its memory is bound to {listed('node', mems)}, with less available than it may still "
                    f"use, so the kernel may kill processes there; free some, or set memory{OURS}: local"
                )
                yield container.id, Reason(Code.MEMORY_SHORT, text)
