"""What every controller of the host does, and how it reports."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping

from nri_plugin.engine.engine import Engine
from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.host.cgroup.writer import Undoing
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.outputs import DesiredHost, Notice, Topic
from nri_plugin.model.reasons import Reason
from nri_plugin.support.tasks import Worker
from nri_plugin.topology.cpuset import EMPTY, CpuSet

log = logging.getLogger(__name__)

EngineCall = Callable[[Callable[[Engine], None]], None]

_ALL_APPLIED = Notice(Topic.HOST, True, "All that the plugin sets on the host is in force again.")
_MAX_FAILURES = 4


class Controller(ABC):
    """Keeps one kind of host setting as desired. Failures go to `Reports`, and no method raises.

    Each has a worker of its own, so that none holds up another or writes out of order. Until the desired
    host has a hierarchy, a controller changes nothing: an earlier run's settings may still be needed.
    """

    def __init__(self) -> None:
        self._worker = Worker(self._converge)

    @abstractmethod
    async def apply(self, desired: DesiredHost, deadline: float) -> None:
        """Start to match `desired`. Wait only for what a container needs, and not past `deadline`.

        This is called before every reply, so it must cost next to nothing when nothing has changed.
        """

    def repair(self) -> None:
        """Start to read back what is set, to repair drift and retry failures."""
        self._worker.wake()

    @abstractmethod
    async def reset(self) -> Undoing:
        """Put back all that any run of the plugin has noted."""

    def close(self) -> None:
        """Stop, and leave everything in force."""
        self._worker.cancel()

    @abstractmethod
    async def _converge(self) -> None:
        """Make one pass of the worker."""


def describe_failure(error: Exception) -> str:
    """Return the cause to report. A bug of ours is also logged."""
    if isinstance(error, HOST_FAULTS):
        return str(error)
    log.error("a bug while changing the host", exc_info=error)
    return f"a bug in the plugin ({type(error).__name__})"


class Reports:
    """Reports failures on the node or on containers. A call replaces all that its `source` said before."""

    def __init__(self, notice: Callable[[Notice], None], call: EngineCall) -> None:
        self.notice, self._call = notice, call
        self._node: dict[str, list[str]] = {}
        self._node_state = _ALL_APPLIED
        self._containers: dict[str, Mapping[str, Reason]] = {}
        self._withheld = EMPTY

    def on_node(self, source: str, failures: Iterable[tuple[str, str]]) -> None:
        """Each failure is a task, as in "Cannot TASK", and its cause."""
        self._node[source] = [f"Cannot {task}: {cause.rstrip('.')}." for task, cause in failures]
        texts = sorted({text for texts in self._node.values() for text in texts})
        if (more := len(texts) - _MAX_FAILURES) > 0:
            texts[_MAX_FAILURES:] = [f"The log has {more} more."]
        state = Notice(Topic.HOST, False, " ".join(texts)) if texts else _ALL_APPLIED
        if state != self._node_state:
            self._node_state = state
            self.notice(state)

    def on_containers(self, source: str, reasons: Mapping[str, Reason]) -> None:
        """`reasons` are by container id."""
        if reasons != self._containers.get(source, {}):
            self._call(lambda engine: self._note(engine, source, reasons))

    def on_pods(self, source: str, reasons: Mapping[str, Reason]) -> None:
        """`reasons` are by pod cgroup. Each goes to the containers that the pod has now."""

        def note(engine: Engine) -> None:
            by_container = {
                container.id: reasons[cgroup.path]
                for pod, container in engine.view.containers()
                if (cgroup := parse_pod_cgroup(pod.cgroup_parent)) and cgroup.path in reasons
            }
            self._note(engine, source, by_container)

        if reasons or self._containers.get(source):
            self._call(note)

    def withhold(self, cpus: CpuSet) -> None:
        """Keep the engine from handing out these CPUs."""
        if cpus != self._withheld:
            self._withheld = cpus
            self._call(lambda engine: engine.withhold(cpus))

    def _note(self, engine: Engine, source: str, reasons: Mapping[str, Reason]) -> None:
        before, self._containers[source] = self._containers.get(source, {}), reasons
        for container_id in before.keys() | reasons.keys():
            if before.get(container_id) != reasons.get(container_id):
                engine.note(container_id, source, reasons.get(container_id))
