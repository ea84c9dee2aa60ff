"""Which nodes a pod may go to by its nodeSelector, its required node affinity and its tolerations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nri_plugin.formats.kinds import Object
from nri_plugin.manifests.fields import Fields

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
_NAME = "metadata.name"


class _Test(NamedTuple):
    """One of a node affinity term's matchExpressions or matchFields."""

    key: str
    operator: str
    values: tuple[str, ...]

    def holds(self, labels: Mapping[str, str]) -> bool:
        value = labels.get(self.key)
        if self.operator in ("Gt", "Lt"):
            if not (value and self.values and (value + self.values[0]).isdecimal()):
                return False
            return (
                int(value) > int(self.values[0])
                if self.operator == "Gt"
                else int(value) < int(self.values[0])
            )
        found = value in self.values if self.operator in ("In", "NotIn") else value is not None
        return found == (self.operator in ("In", "Exists"))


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
        """Raises BadInput."""
        wanted = spec.texts("nodeSelector") | (
            {_NAME: spec.text("nodeName")} if spec.text("nodeName") else {}
        )
        affinity = spec.section("affinity").section("nodeAffinity")
        terms = affinity.section("requiredDuringSchedulingIgnoredDuringExecution").sections(
            "nodeSelectorTerms"
        )
        return cls(
            tuple(_Test(key, "In", (value,)) for key, value in wanted.items()),
            tuple(map(_tests, terms)),
            tuple(map(_toleration, spec.sections("tolerations"))),
        )

    def admits(self, node: Object) -> bool:
        metadata, spec = node["metadata"], node.get("spec") or {}
        labels = {**(metadata.get("labels") or {}), _NAME: metadata["name"]}
        taints = [*(spec.get("taints") or ()), *([_CORDON] if spec.get("unschedulable") else ())]
        barring = (taint for taint in taints if taint.get("effect") != "PreferNoSchedule")
        return (
            all(test.holds(labels) for test in self.required)
            and any(all(test.holds(labels) for test in term) for term in self.any_of or [()])
            and all(any(each.covers(taint) for each in self.tolerations) for taint in barring)
        )


def _tests(term: Fields) -> tuple[_Test, ...]:
    written = (*term.sections("matchExpressions"), *term.sections("matchFields"))
    return tuple(
        _Test(each.text("key"), each.text("operator"), each.list_of_texts("values")) for each in written
    )


def _toleration(fields: Fields) -> _Toleration:
    value = None if fields.text("operator") == "Exists" else fields.text("value")
    return _Toleration(fields.text("key"), value, fields.text("effect"))
