"""Label selectors and globs, for affinity terms, profiles, platform pods and node affinity."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache

from msgspec import Struct

_WILDCARDS = re.compile(r"[*?]|\[.*", re.DOTALL)


class Operator(StrEnum):
    """How an expression tests a label."""

    IN = "In"
    NOT_IN = "NotIn"
    EXISTS = "Exists"
    DOES_NOT_EXIST = "DoesNotExist"


class Expression(Struct, frozen=True, gc=False, forbid_unknown_fields=True):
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


def matches_any(name: str, globs: Iterable[str]) -> bool:
    # To compile every glob of a long list would take seconds, in the middle of a reply.
    return any(fnmatchcase(name, glob) for glob, plain in _with_plain_parts(tuple(globs)) if plain in name)


@lru_cache(maxsize=1024)
def _with_plain_parts(globs: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each glob, with a stretch of it that every name that it matches must contain."""
    # Kubernetes' names are lower case, so a capital in a glob can only be a slip.
    return [(glob, max(_WILDCARDS.split(glob), key=len)) for glob in map(str.lower, globs)]
