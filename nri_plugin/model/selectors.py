"""Label selectors, for affinity terms, platform pods and node affinity."""

from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum

from msgspec import Struct

from nri_plugin.model.config import Platform, matches_any
from nri_plugin.model.pod import Pod


class Operator(StrEnum):
    """How an expression tests a label."""

    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    DOES_NOT_EXIST = "DoesNotExist"


class Expression(Struct, frozen=True, gc=False):
    """One of a selector's matchExpressions."""

    key: str
    operator: Operator
    values: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if bool(self.values) != (self.operator in (Operator.IN, Operator.NOT_IN)):
            raise ValueError(f"{self.operator} {'takes no' if self.values else 'needs'} values")

    def holds(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator is Operator.IN or self.operator is Operator.EXISTS)


def selects(
    labels: Mapping[str, str], match_labels: Mapping[str, str], expressions: Iterable[Expression] = ()
) -> bool:
    """Return whether a selector's matchLabels and matchExpressions all hold for these labels."""
    return match_labels.items() <= labels.items() and all(each.holds(labels) for each in expressions)


def is_platform(
    pod: Pod, platform: Platform, namespace_labels: Callable[[str], Mapping[str, str] | None]
) -> bool | None:
    """Return whether it is a platform pod, or None if that depends on namespace labels not yet known."""
    answer: bool | None = False
    for entry in platform.pods:
        if entry.namespaces and not matches_any(pod.namespace, entry.namespaces):
            continue
        if not selects(pod.labels, entry.match_labels):
            continue
        labels = namespace_labels(pod.namespace) if entry.namespace_labels else {}
        if labels is None:
            answer = None
        elif selects(labels, entry.namespace_labels):
            return True
    return answer
