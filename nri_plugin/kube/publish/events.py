"""What is worth a Kubernetes Event, and how it is worded."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from zlib import crc32

from nri_plugin.model.outputs import Class, Decision, Notice, Topic, Trigger
from nri_plugin.model.pod import Pod
from nri_plugin.model.reasons import TOLD_BY_TEXT, Code

MAX_NOTE_BYTES = 1024

# An Event has one reason, so the gravest comes first.
_WARNINGS = {
    Code.NOT_IN_FORCE: "NotInForce",
    Code.MEMORY_SHORT: "MemoryShort",
    Code.UNMET: "RequirementUnmet",
    Code.FELL_BACK: "FellBackToShared",
    Code.OVERFLOWED: "Overflowed",
    Code.NOT_QUIET: "NotQuiet",
    Code.MISALIGNED: "Misaligned",
    Code.NEEDS_RESTART: "NeedsRestart",
    Code.UNKNOWN: "NotKnown",
    Code.IGNORED: "SettingIgnored",
}
_CLASSES = {
    Class.EXCLUSIVE: "Pinned",
    Class.MIXED: "Pinned",
    Class.PLATFORM: "Platform",
    Class.SHARED: "Shared",
    Class.UNTOUCHED: "Untouched",
}
_ORDINARY = {"Shared", "Untouched"}
# Topic.RUNTIME has no Events: it changes at every restart, and readiness shows it.
_TOPICS = {
    Topic.PLACEMENT: ("PlacementDisabled", "PlacementEnabled"),
    Topic.FENCE: ("FenceDegraded", "FenceHolding"),
    Topic.CONFIG: ("ConfigRejected", "ConfigAccepted"),
    Topic.TOPOLOGY: ("TopologyUnreadable", "TopologyChanged"),
    Topic.KUBELET: ("KubeletSettingsUnknown", "KubeletSettingsRead"),
    Topic.PODS: ("PodsNotWatched", "PodsWatched"),
    Topic.UPDATES: ("UpdatesDegraded", "UpdatesWorking"),
    Topic.HOST: ("HostSettingFailed", "HostSettingsApplied"),
    Topic.LOCALITY: ("LocalityDegraded", "LocalityWorking"),
}


@dataclass(slots=True)
class Subject:
    """One container of a pod, or one topic of the node. Its Events are numbered from 0."""

    kind: str
    namespace: str
    name: str
    uid: str
    part: str
    state: str = ""  # as last reported; empty for a container that was never worth an Event
    warned: bool = False
    next_number: int = 0
    dry_run: bool | None = None  # as last reported


@dataclass(frozen=True, slots=True)
class Event:
    """One Event about a subject, ready to post."""

    subject: Subject
    state: str  # equal for two Events if the second would be a repeat
    warning: bool
    reason: str
    note: str
    time: datetime = field(default_factory=lambda: datetime.now(UTC))


class EventFilter:
    """Remembers what has been reported, and gives an Event only for what differs."""

    def __init__(self, node_name: str) -> None:
        # kubelet too gives a node's name as its UID, and `kubectl describe node` looks for that.
        self._topics = {topic: Subject("Node", "", node_name, node_name, topic) for topic in _TOPICS}
        self._pods: dict[str, dict[str, Subject]] = {}

    def of_container(self, decision: Decision, dry_run: bool) -> Event | None:
        pod, container = decision.pod, decision.container
        reason, warning = _reason(decision)
        subject = self._pods.get(pod.uid, {}).get(container)
        if subject is None:
            if reason in _ORDINARY:
                return None
            # For a static pod this is not its mirror's UID, but it is the one that `kubectl describe` uses.
            subject = Subject("Pod", pod.namespace, pod.name, pod.uid, container)
            self._pods.setdefault(pod.uid, {})[container] = subject

        state = _digest(f"{reason} {dry_run} {_essence(decision)}")
        changed, cleared = state != subject.state, subject.warned and not warning
        as_it_was = decision.trigger is Trigger.RESTORED and subject.dry_run in (None, dry_run)
        subject.state, subject.warned, subject.dry_run = state, warning, dry_run
        if not changed or as_it_was:
            return None
        # Warnings first, since a reader stops early.
        texts = [each.text for each in sorted(decision.reasons, key=lambda each: not each.warning)]
        if cleared:
            texts.append("the earlier warning no longer applies")
        lead = f"{'Dry run, nothing was changed. ' if dry_run else ''}Container {container}"
        lead += " cannot start: " if decision.class_ is Class.REFUSED else ": "
        return Event(subject, state, warning, reason, fit_note(lead, texts))

    def of_node(self, notice: Notice) -> Event | None:
        subject = self._topics.get(notice.topic)
        state = _digest(f"{notice.ok} {notice.text}")
        if subject is None or subject.state == state:
            return None
        subject.state = state
        reason = _TOPICS[notice.topic][notice.ok]
        return Event(subject, state, not notice.ok, reason, fit_note("", [notice.text]))

    def forget(self, pod: Pod) -> None:
        self._pods.pop(pod.uid, None)


def _reason(decision: Decision) -> tuple[str, bool]:
    """Return the Event's reason, and whether it is a Warning."""
    if decision.class_ is Class.REFUSED:
        return "Refused", True
    if codes := {reason.code for reason in decision.reasons if reason.warning}:
        return next((name for code, name in _WARNINGS.items() if code in codes), _WARNINGS[Code.UNMET]), True
    if decision.class_ is Class.SHARED and decision.confined:
        return "Confined", False
    return _CLASSES[decision.class_], False


def _essence(decision: Decision) -> str:
    """Return what tells two states apart. Figures and the size of the shared pool are left out."""
    # A refusal mentions the node's free CPUs whenever that figure dips below the request.
    codes = sorted({each.code.value for each in decision.reasons if each.warning} - {Code.NO_CPUS.value})
    codes += sorted(each.text for each in decision.reasons if each.code in TOLD_BY_TEXT)
    if decision.class_ is Class.MIXED:
        return f"{codes} mixed {decision.cpus - decision.shared_cpus} {decision.mems}"
    if decision.class_ in (Class.EXCLUSIVE, Class.PLATFORM):
        return f"{codes} {decision.cpus} {decision.mems}"
    return f"{codes} {[reason.text for reason in decision.reasons if reason.code is Code.CONFINED]}"


def _digest(text: str) -> str:
    return f"{crc32(text.encode(errors='replace')):08x}"


def fit_note(lead: str, texts: Sequence[str]) -> str:
    """Join the texts into one note. If they do not fit, the longest are cut, so that each still shows."""
    lead = _cut(_printable(lead), MAX_NOTE_BYTES // 4)
    parts = [_printable(text[: MAX_NOTE_BYTES + 1]) for text in texts]
    room = MAX_NOTE_BYTES - len(lead.encode()) - len("; ") * (len(parts) - 1)
    shortest_first = sorted(range(len(parts)), key=lambda index: len(parts[index].encode()))
    for done, index in enumerate(shortest_first):
        parts[index] = _cut(parts[index], max(room // (len(parts) - done), 48))
        room -= len(parts[index].encode())
    return _cut(lead + "; ".join(parts), MAX_NOTE_BYTES)


def _printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def _cut(text: str, size: int) -> str:
    data = text.encode()
    return text if len(data) <= size else data[: size - 3].decode(errors="ignore") + "..."
