"""News for the listeners. It is put into words only when it is read, after the reply has gone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.pod import Pod
from nri_plugin.model.reasons import TOLD_BY_TEXT, Code
from nri_plugin.topology.cpuset import CpuSet


class Journal:
    """The decisions that listeners have yet to hear, and the refusals that stand."""

    def __init__(self, decide: Callable[[RunningContainer, Trigger], Decision]) -> None:
        self.dry_run = False  # when this changes, every container is news again
        self._decide = decide
        self._unread: deque[tuple[RunningContainer, Trigger] | Decision | Pod] = deque()
        self._told: dict[str, dict[str, object]] = {}  # by pod UID and container name
        self._refusals: dict[str, dict[str, Decision]] = {}
        self._overflowed: set[str] = set()  # container ids

    def __bool__(self) -> bool:
        return bool(self._unread)

    def placed(self, live: RunningContainer, trigger: Trigger) -> None:
        self._refusals.get(live.pod.uid, {}).pop(live.container.name, None)
        self._unread.append((live, trigger))

    def refused(self, decision: Decision) -> None:
        self._refusals.setdefault(decision.pod.uid, {})[decision.container] = decision
        self._unread.append(decision)

    def refused_resize(self, live: RunningContainer) -> None:
        codes = frozenset(reason.code for reason in live.refused_resize)
        self._unread.append(replace(self._decide(live, Trigger.RESIZED), refused_resize=codes))

    def review(self, confined: Iterable[RunningContainer], shared: CpuSet) -> None:
        overflowed = set()
        for live in confined:
            if overflows := not live.grant.cpus.mask & shared.mask:
                overflowed.add(live.container.id)
            if overflows != (live.container.id in self._overflowed):
                self._unread.append((live, Trigger.CHANGED))
        self._overflowed = overflowed

    def ended(self, pod: Pod) -> None:
        self._refusals.pop(pod.uid, None)
        self._unread.append(pod)

    def refusals(self) -> Iterator[Decision]:
        return (decision for decisions in self._refusals.values() for decision in decisions.values())

    def read(self) -> Iterator[Decision | Pod]:
        """Decisions, and pods that have ended. One that was only judged again is news if it changed."""
        while self._unread:
            entry = self._unread.popleft()
            if isinstance(entry, Pod):
                self._told.pop(entry.uid, None)
                yield entry
            elif isinstance(entry, Decision):
                yield entry if entry.class_ is Class.REFUSED else self._news(entry) or entry
            elif not entry[0].waiting and (decision := self._news(self._decide(*entry))):
                yield decision

    def _news(self, decision: Decision) -> Decision | None:
        told = self._told.setdefault(decision.pod.uid, {})
        codes = frozenset(r if r.code in TOLD_BY_TEXT else r.code for r in decision.reasons if r.warning)
        where = next((r.text for r in decision.reasons if r.code is Code.CONFINED), decision.held)
        before = told.get(decision.container)
        told[decision.container] = decision.class_, where, codes, self.dry_run
        if decision.trigger in (Trigger.CREATED, Trigger.RESIZED) or before is None:
            return decision
        if before == told[decision.container]:
            return None
        return (
            replace(decision, trigger=Trigger.CHANGED) if decision.trigger is Trigger.RESTORED else decision
        )
