"""The decisions that have yet to be reported. They are put into words only after the reply has gone."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import replace

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.pod import Pod
from nri_plugin.model.reasons import TOLD_BY_TEXT, Code, Reason
from nri_plugin.topology.cpuset import CpuSet


class Journal:
    """The decisions that have yet to be reported, and the refusals that stand."""

    def __init__(self) -> None:
        self._unread: deque[tuple[RunningContainer, Trigger] | Decision | Pod] = deque()
        self._reported: dict[str, dict[str, object]] = {}  # by pod UID and container name
        self._refusals: dict[str, dict[str, Decision]] = {}
        self._overflowed: set[str] = set()  # container ids

    def copy(self) -> "Journal":
        twin = Journal()
        twin._unread, twin._overflowed = copy(self._unread), copy(self._overflowed)
        twin._reported = {uid: dict(states) for uid, states in self._reported.items()}
        twin._refusals = {uid: dict(refusals) for uid, refusals in self._refusals.items()}
        return twin

    def __bool__(self) -> bool:
        return bool(self._unread)

    def placed(self, running: RunningContainer, trigger: Trigger) -> None:
        self._refusals.get(running.pod.uid, {}).pop(running.container.name, None)
        self._unread.append((running, trigger))

    def refused(self, decision: Decision) -> None:
        self._refusals.setdefault(decision.pod.uid, {})[decision.container] = decision
        self._unread.append(decision)

    def refused_resize(self, decision: Decision, reasons: Iterable[Reason]) -> None:
        self._unread.append(replace(decision, refused_resize=frozenset(reason.code for reason in reasons)))

    def review(self, with_domains: Iterable[RunningContainer], shared: CpuSet) -> None:
        overflowed = set()
        for running in with_domains:
            if overflows := not running.grant.domain.mask & shared.mask:
                overflowed.add(running.container.id)
            if overflows != (running.container.id in self._overflowed):
                self._unread.append((running, Trigger.CHANGED))
        self._overflowed = overflowed

    def ended(self, pod: Pod) -> None:
        self._refusals.pop(pod.uid, None)
        self._unread.append(pod)

    def refusals(self) -> Iterator[Decision]:
        return (decision for decisions in self._refusals.values() for decision in decisions.values())

    def read(
        self, decide: Callable[[RunningContainer, Trigger], Decision], dry_run: bool
    ) -> Iterator[Decision | Pod]:
        """Yield decisions, and pods that have ended. Skip those that were only judged again, to no effect."""
        while self._unread:
            entry = self._unread.popleft()
            if isinstance(entry, Pod):
                self._reported.pop(entry.uid, None)
                yield entry
            elif isinstance(entry, Decision):
                yield entry if entry.class_ is Class.REFUSED else self._if_changed(entry, dry_run) or entry
            elif not entry[0].unjudged and (decision := self._if_changed(decide(*entry), dry_run)):
                yield decision

    def _if_changed(self, decision: Decision, dry_run: bool) -> Decision | None:
        reported = self._reported.setdefault(decision.pod.uid, {})
        codes = frozenset(r if r.code in TOLD_BY_TEXT else r.code for r in decision.reasons if r.warning)
        where = next((r.text for r in decision.reasons if r.code is Code.CONFINED), decision.held)
        before = reported.get(decision.container)
        reported[decision.container] = decision.class_, where, codes, dry_run
        if decision.trigger in (Trigger.CREATED, Trigger.RESIZED) or before is None:
            return decision
        if before == reported[decision.container]:
            return None
        return (
            replace(decision, trigger=Trigger.CHANGED) if decision.trigger is Trigger.RESTORED else decision
        )
