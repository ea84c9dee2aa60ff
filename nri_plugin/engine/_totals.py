"""Each pod's total CPU request, which caps what is inferred for its containers."""

from nri_plugin.engine.roster import Live
from nri_plugin.policy.workload import Pod


class Totals:
    """The pods' totals in millicpu. A sandbox shows its own as at its creation, so resizes are kept here."""

    def __init__(self) -> None:
        self._changed: dict[str, int] = {}  # by pod UID

    def of(self, pod: Pod) -> int:
        """0 if the runtime does not say."""
        return self._changed.get(pod.uid, pod.total.millicpu)

    def after_resize(self, live: Live, millicpu: int) -> int:
        """A container that had its pod's whole size still has it. Any other changes the total by as much."""
        total, old = self.of(live.pod), live.container.resources.millicpu
        if not total or (live.size and live.size.capped):
            return total
        return millicpu if old >= total else total + millicpu - old

    def set(self, pod: Pod, millicpu: int) -> None:
        self._changed[pod.uid] = millicpu

    def end(self, uid: str) -> None:
        self._changed.pop(uid, None)
