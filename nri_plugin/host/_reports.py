"""Turns what the host would not do into Warnings on containers and on the node."""

from collections.abc import Callable, Iterable, Mapping

from nri_plugin.engine.cgroups import parse_pod_cgroup
from nri_plugin.engine.changes import Notice, Topic
from nri_plugin.engine.engine import Engine
from nri_plugin.policy.reasons import Reason
from nri_plugin.topology.cpuset import EMPTY, CpuSet

Tell = Callable[[Callable[[Engine], None]], None]

_ALL_APPLIED = Notice(Topic.HOST, True, "All that the plugin sets on the host is in force again.")
_MAX_FAILURES = 4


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
                for pod, container in engine.containers()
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
