"""Which nodes a pod may go to by its nodeSelector, its required node affinity and its tolerations."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from nri_plugin.formats.kinds import Object, labels_of
from nri_plugin.manifests.fields import Fields
from nri_plugin.model.selectors import Expression, Operator

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_NAME = "metadata.name"


class _Comparison(NamedTuple):
    """The Gt and Lt that only node affinity has. A malformed expression becomes one that never holds."""

    key: str
    operator: str
    bound: str

    def holds(self, labels: Mapping[str, str]) -> bool:
        with suppress(KeyError, ValueError):
            excess = int(labels[self.key]) - int(self.bound)
            return {"Gt": excess > 0, "Lt": excess < 0}[self.operator]
        return False


_Test = Expression | _Comparison


class _Toleration(NamedTuple):
    """The taints that a pod puts up with. An empty key or effect, or no value, stands for any."""

    key: str
    value: str | None
    effect: str

    def covers(self, taint: Object) -> bool:
        return (
            self.key in ("", taint.get("key"))
            and self.value in (None, taint.get("value", ""))
            and self.effect in ("", taint.get("effect"))
        )


@dataclass(frozen=True)
class NodeFilter:
    """The part of kube-scheduler's own filters that needs only the pod and the Node."""

    required: tuple[_Test, ...] = ()
    any_of: tuple[tuple[_Test, ...], ...] = ()
    tolerations: tuple[_Toleration, ...] = ()

    @classmethod
    def of(cls, spec: Fields) -> "NodeFilter":
        """Read it from a pod's spec. Raises BadInput."""
        wanted = spec.texts("nodeSelector") | (
            {_NAME: spec.text("nodeName")} if spec.text("nodeName") else {}
        )
        affinity = spec.section("affinity").section("nodeAffinity")
        terms = affinity.section("requiredDuringSchedulingIgnoredDuringExecution").sections(
            "nodeSelectorTerms"
        )
        return cls(
            tuple(Expression(key, Operator.IN, frozenset([value])) for key, value in wanted.items()),
            tuple(map(_tests, terms)),
            tuple(map(_toleration, spec.sections("tolerations"))),
        )

    def admits(self, node: Object) -> bool:
        metadata, spec = node["metadata"], node.get("spec") or {}
        labels = {**labels_of(node), _NAME: metadata["name"]}
        taints = [*(spec.get("taints") or ()), *([_CORDON] if spec.get("unschedulable") else ())]
        barring = (taint for taint in taints if taint.get("effect") != "PreferNoSchedule")
        return (
            all(test.holds(labels) for test in self.required)
            and any(all(test.holds(labels) for test in term) for term in self.any_of or [()])
            and all(any(each.covers(taint) for each in self.tolerations) for taint in barring)
        )


def _tests(term: Fields) -> tuple[_Test, ...]:
    return tuple(map(_test, (*term.sections("matchExpressions"), *term.sections("matchFields"))))


def _test(fields: Fields) -> _Test:
    key, operator, values = fields.text("key"), fields.text("operator"), fields.list_of_texts("values")
    with suppress(ValueError):
        return Expression(key, Operator(operator), frozenset(values))
    return _Comparison(key, operator, values[0] if values else "")


def _toleration(fields: Fields) -> _Toleration:
    value = None if fields.text("operator") == "Exists" else fields.text("value")
    return _Toleration(fields.text("key"), value, fields.text("effect"))
