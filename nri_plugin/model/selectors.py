"""Selecting pods by their labels and namespaces."""

from collections.abc import Callable, Mapping
from enum import StrEnum

from msgspec import Struct

from nri_plugin.model.config import Platform, matches_any
from nri_plugin.model.pod import Pod


def is_platform(
    pod: Pod, platform: Platform, namespace_labels: Callable[[str], Mapping[str, str] | None]
) -> bool | None:
    """None if it depends on labels of the namespace that are not known yet."""
    answer: bool | None = False
    for entry in platform.pods:
        if entry.namespaces and not matches_any(pod.namespace, entry.namespaces):
            continue
        if not entry.match_labels.items() <= pod.labels.items():
            continue
        labels = namespace_labels(pod.namespace) if entry.namespace_labels else {}
        if labels is None:
            answer = None
        elif entry.namespace_labels.items() <= labels.items():
            return True
    return answer


class Operator(StrEnum):
    """How an expression tests a label."""

    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    DOES_NOT_EXIST = "DoesNotExist"


class Expression(Struct, frozen=True, gc=False):
    """One of a term's matchExpressions."""

    key: str
    operator: Operator
    values: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        if bool(self.values) != (self.operator in (Operator.IN, Operator.NOT_IN)):
            raise ValueError(f"{self.operator} {'takes no' if self.values else 'needs'} values")

    def holds(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator is Operator.IN or self.operator is Operator.EXISTS)
