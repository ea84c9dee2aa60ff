"""Affinity and anti-affinity terms, in our own syntax and in Katalyst's."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache
from typing import Annotated, Any

from msgspec import UNSET, Meta, Struct, UnsetType

from nri_plugin.model.pod import Pod
from nri_plugin.model.selectors import Expression, selects
from nri_plugin.support.documents import load_document
from nri_plugin.support.schema import convert
from nri_plugin.support.text import BadInput, quote
from nri_plugin.topology.domains import Level

MAX_ANNOTATION_BYTES = 16 << 10
MAX_TERMS = 64


@dataclass(frozen=True, slots=True, eq=False)
class Term:
    """The pods that a container wants to share a domain with, or to keep away from."""

    attracts: bool  # affinity, as against anti-affinity
    level: Level
    required: bool
    weight: int
    labels: Mapping[str, str]
    expressions: tuple[Expression, ...] = ()
    namespaces: frozenset[str] = frozenset()  # empty: its owner's
    same_keys: tuple[str, ...] = ()  # labels in which a pod must be like the term's owner
    different_keys: tuple[str, ...] = ()  # and unlike it

    def selects(self, pod: Pod, owner: Pod) -> bool:
        return (
            (pod.namespace in self.namespaces if self.namespaces else pod.namespace == owner.namespace)
            and selects(pod.labels, self.labels, self.expressions)
            and all(owner.labels.get(key) in (None, pod.labels.get(key)) for key in self.same_keys)
            and all(
                key not in owner.labels or owner.labels[key] != pod.labels.get(key)
                for key in self.different_keys
            )
        )

    def identity(self, owner: Pod) -> Hashable:
        """Return a key that is equal for terms that select the same pods."""
        keys = self.same_keys, self.different_keys
        values = tuple(owner.labels.get(key) for each in keys for key in each) if any(keys) else ()
        return self.namespaces or owner.namespace, tuple(self.labels.items()), self.expressions, keys, values

    def __str__(self) -> str:
        parts = [f"{key}={value}" for key, value in self.labels.items()]
        parts += [f"{e.key} {e.operator} {'|'.join(sorted(e.values))}".strip() for e in self.expressions]
        parts += [f"same {key}" for key in self.same_keys] + [f"other {key}" for key in self.different_keys]
        selector = quote(",".join(parts)) if parts else "any pod"
        return f"{self.level} {'affinity' if self.attracts else 'anti-affinity'} to {selector}"


class WrittenTerm(Struct, rename="camel", forbid_unknown_fields=True):
    """A term as its author wrote it."""

    level: Level = Level.NUMA
    match_labels: dict[str, str] | UnsetType = UNSET
    match_expressions: tuple[Expression, ...] | UnsetType = UNSET
    required: bool = True
    weight: Annotated[int, Meta(ge=1, le=100)] = 1
    namespaces: frozenset[str] = frozenset()
    match_label_keys: tuple[str, ...] = ()
    mismatch_label_keys: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.match_labels is UNSET and self.match_expressions is UNSET:
            raise ValueError("a term needs matchLabels or matchExpressions")
        if both := set(self.match_label_keys) & set(self.mismatch_label_keys):
            raise ValueError(f"{quote(min(both))} is in both matchLabelKeys and mismatchLabelKeys")


class _Zone(StrEnum):
    NUMA = "numa"
    SOCKET = "socket"


class _KatalystSelector(Struct, rename="lower"):
    matchLabels: dict[str, str]
    zone: _Zone = _Zone.NUMA


class _Katalyst(Struct):
    required: tuple[_KatalystSelector, ...] = ()
    preferred: tuple[_KatalystSelector, ...] = ()


# Replicas share their text, and so their terms.
@lru_cache(maxsize=128)
def parse_terms(text: str, attracts: bool) -> tuple[Term, ...]:
    """Parse an affinity or anti-affinity annotation. Raises BadInput."""
    document = load_document(text, MAX_ANNOTATION_BYTES) or []
    if not isinstance(document, list):
        raise BadInput("it must be a list of terms, such as [{matchLabels: {app: db}}]")
    _check_count(len(document))
    return tuple(
        Term(
            attracts,
            t.level,
            t.required,
            t.weight,
            t.match_labels or {},
            t.match_expressions or (),
            t.namespaces,
            t.match_label_keys,
            t.mismatch_label_keys,
        )
        for t in convert(document, tuple[WrittenTerm, ...])
    )


@lru_cache(maxsize=128)
def parse_katalyst_terms(text: str, attracts: bool) -> tuple[Term, ...]:
    """Parse Katalyst's form of such an annotation. Raises BadInput."""
    written = convert(_as_go_reads(load_document(text, MAX_ANNOTATION_BYTES) or {}), _Katalyst)
    _check_count(len(written.required) + len(written.preferred))
    return tuple(
        Term(attracts, Level(selector.zone), required, 1, selector.matchLabels)
        for required, selectors in ((True, written.required), (False, written.preferred))
        for selector in selectors
    )


def _check_count(count: int) -> None:
    if count > MAX_TERMS:
        raise BadInput(f"it has {count} terms, and the limit is {MAX_TERMS}")


def _as_go_reads(value: Any) -> Any:
    """Normalise fields as Go's JSON reader does: names in any case, and an empty string as unset."""
    if isinstance(value, list):
        return [_as_go_reads(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key.lower(): item for key, item in value.items() if item != ""}
    return {key: item if key == "matchlabels" else _as_go_reads(item) for key, item in fields.items()}
