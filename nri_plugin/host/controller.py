"""Background work that must never overlap itself."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from nri_plugin.engine.engine import Engine
from nri_plugin.host.cgroup.tree import HOST_FAULTS
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.model.reasons import Reason
from nri_plugin.topology.cpuset import EMPTY, CpuSet

log = logging.getLogger(__name__)

Tell = Callable[[Callable[[Engine], None]], None]

_ALL_APPLIED = Notice(Topic.HOST, True, "All that the plugin sets on the host is in force again.")
_MAX_FAILURES = 4


class Failures:
    """The tasks whose last try failed, and why. Each is logged when it starts, rather than at every retry."""

    def __init__(self) -> None:
        self._standing: dict[tuple[str, str], str] = {}

    def __iter__(self) -> Iterator[tuple[str, str, str]]:
        """Each task, its cgroup if it has one, and the cause."""
        return ((task, cgroup, cause) for (task, cgroup), cause in self._standing.items())

    def about(self, task: str) -> str:
        """Why its last try failed, if it did."""
        return self._standing.get((task, ""), "")

    @contextmanager
    def trying_to(self, task: str, cgroup: str = "") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._standing.get((task, cgroup)) != str(error):
                what = f"{task} ({cgroup})" if cgroup else task
                log.warning("Cannot %s: %s", what, error, exc_info=not isinstance(error, HOST_FAULTS))
            self._standing[task, cgroup] = str(error)
        else:
            self._standing.pop((task, cgroup), None)


class Reports:
    """The host's way back to the engine. Each call replaces all that its `source` said before."""

    def __init__(self, notice: Callable[[Notice], None] = lambda _: None, tell: Tell | None = None) -> None:
        self._notice = notice
        self._tell: Tell = tell or (lambda job: None)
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
            self._notice(state)

    def on_containers(self, source: str, reasons: Mapping[str, Reason]) -> None:
        """By container id."""
        if reasons != self._containers.get(source, {}):
            self._tell(lambda engine: self._note(engine, source, reasons))

    def on_pods(self, source: str, reasons: Mapping[str, Reason]) -> None:
        """By pod cgroup. Each goes to the containers that the pod has now."""

        def note(engine: Engine) -> None:
            by_container = {
                container.id: reasons[cgroup.path]
                for pod, container in engine.view.containers()
                if (cgroup := parse_pod_cgroup(pod.cgroup_parent)) and cgroup.path in reasons
            }
            self._note(engine, source, by_container)

        if reasons or self._containers.get(source):
            self._tell(note)

    def withhold(self, cpus: CpuSet) -> None:
        if cpus != self._withheld:
            self._withheld = cpus
            self._tell(lambda engine: engine.withhold(cpus))

    def _note(self, engine: Engine, source: str, reasons: Mapping[str, Reason]) -> None:
        before, self._containers[source] = self._containers.get(source, {}), reasons
        for container_id in before.keys() | reasons.keys():
            if before.get(container_id) != reasons.get(container_id):
                engine.note(container_id, source, reasons.get(container_id))
