"""The cpuset of kubelet's two QoS parents, and whether it is known to hold."""

import logging
from collections.abc import Callable

from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controller import Failures
from nri_plugin.host.earlier_values import Purpose
from nri_plugin.model.cgroup_names import Hierarchy
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.support.tasks import Worker
from nri_plugin.topology.cpuset import CpuSet

log = logging.getLogger(__name__)

_HOLDS = Notice(Topic.FENCE, True, "The fence keeps shared containers off pinned CPUs.")
_UNUSED = Notice(Topic.FENCE, True, "The fence is no longer in use.")
_TAKE_DOWN = "take down the fence"


class FenceController:
    """Keeps the QoS parents on the shared CPUs, and says whether that can be relied on."""

    def __init__(self, settings: CgroupWriter, notice: Callable[[Notice], None]) -> None:
        self.worker = Worker(self._converge)
        self._settings = settings
        self._notice = notice
        self._failures = Failures()
        self._hierarchy: Hierarchy | None = None
        self._parents: tuple[str, ...] = ()
        self._cpus: CpuSet | None = None
        self._state: Notice | None = None

    @property
    def holds(self) -> bool:
        return self._state is _HOLDS and self._cpus is not None

    @property
    def _degraded(self) -> bool:
        return self._state is not None and not self._state.ok

    async def move(self, hierarchy: Hierarchy, cpus: CpuSet | None, timeout: float) -> None:
        """Put the fence around `cpus`, or take it down. Afterwards `holds` is up to date."""
        new_tree = hierarchy is not self._hierarchy and hierarchy != self._hierarchy
        if new_tree:
            self._hierarchy, self._parents = hierarchy, hierarchy.qos_parents
        elif cpus is not None and self._narrow(cpus):
            return
        if new_tree or cpus != self._cpus:
            held, self._cpus = self.holds, cpus
            if cpus is None or new_tree or hierarchy.systemd or not held or self.worker.busy:
                self.worker.wake()
            else:
                await self._converge()  # a few file operations, which cost less than a task would
        if cpus is not None and not self._degraded and not await self.worker.settle(timeout):
            self._degrade("the host is slow to apply it")

    def _narrow(self, cpus: CpuSet) -> bool:
        """Whether it holds around `cpus` now. Only under cgroupfs can it be moved without a wait."""
        if not self.holds or self._hierarchy is None or self.worker.busy:
            return False
        if cpus != self._cpus:
            if self._hierarchy.systemd or not self._settings.narrow(Purpose.FENCE, self._parents, cpus):
                return False
            self._cpus = cpus
        return True

    async def _converge(self) -> None:
        hierarchy, cpus = self._hierarchy, self._cpus
        if hierarchy is None:
            return
        parents = () if cpus is None else self._parents
        problem = "" if cpus is None else await self._try_to_confine(hierarchy, cpus)
        with self._failures.trying_to(_TAKE_DOWN):
            for stale in self._settings.notes.of(Purpose.FENCE).keys() - parents:
                await self._settings.put_back(Purpose.FENCE, stale)

        if problem and self._cpus is not None:
            self._degrade(problem)
        elif (hierarchy, cpus) != (self._hierarchy, self._cpus):
            return  # the next step will tell
        elif cpus is not None:
            self._report(_HOLDS)
        elif cause := self._failures.about(_TAKE_DOWN):
            text = f"The fence cannot be taken down, so its last CPUs stay in force: {cause.rstrip('.')}."
            self._report(Notice(Topic.FENCE, False, text))
        elif self._state:
            self._report(_UNUSED)

    async def _try_to_confine(self, hierarchy: Hierarchy, cpus: CpuSet) -> str:
        """Says what went wrong, if anything did."""
        try:
            self._settings.tree.require_v2()
            if not self.holds:
                self._find_parents(hierarchy)
            await self._settings.confine(Purpose.FENCE, self._parents, cpus)
        except HOST_FAULTS as error:
            return str(error)
        except Exception as error:
            log.exception("A bug while setting the fence")
            return f"a bug in the plugin ({type(error).__name__})"
        return ""

    def _find_parents(self, hierarchy: Hierarchy) -> None:
        tree = self._settings.tree
        if hierarchy.systemd:
            return  # reading the property back tells
        tree.require_kubelets(hierarchy.kubepods)
        for parent in self._parents:
            tree.path(parent).mkdir(parents=True, exist_ok=True)

    def _degrade(self, cause: str) -> None:
        text = f"The fence does not hold, so shared containers are updated one by one: {cause.rstrip('.')}."
        self._report(Notice(Topic.FENCE, False, text))

    def _report(self, state: Notice) -> None:
        if state is not self._state and state != self._state:
            self._state = state
            self._notice(state)
