"""Profiles, which give settings to pods that nobody edited, and the search for those that match a pod."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from msgspec import Struct, field

from nri_plugin.model.selectors import Expression, matches_any
from nri_plugin.support.text import quote

_SANDBOX_LABELS = ("io.kubernetes.pod.", "io.kubernetes.container.", "io.cri-containerd.")
_MAX_NAME = 63
_MAX_REMEMBERED = 1024

Labels = Mapping[str, str]
_Projection = frozenset[tuple[str, str | None]]


class Profile(Struct, frozen=True, rename="camel", forbid_unknown_fields=True, omit_defaults=True):
    """Settings for the pods for which all of the given conditions hold."""

    name: str
    namespaces: tuple[str, ...] = ()
    namespace_labels: dict[str, str] = field(default_factory=dict)
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Expression, ...] = ()
    defaults: dict[str, Any] = field(default_factory=dict)
    forced: dict[str, Any] = field(default_factory=dict)
    forbidden: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not (0 < len(self.name) <= _MAX_NAME and self.name.isprintable()):
            raise ValueError(f"name cannot be {quote(self.name)}: use 1 to {_MAX_NAME} printable characters")
        for key in *self.match_labels, *(each.key for each in self.match_expressions):
            if key.startswith(_SANDBOX_LABELS):
                raise ValueError(f"{quote(key)} is a label of the runtime's, which the Pod itself lacks")

    @property
    def by_namespace(self) -> bool:
        """Whether a pod's author cannot meet it at will, as with labels in any namespace."""
        if self.namespace_labels or not self.namespaces:
            return bool(self.namespace_labels)
        everywhere = any("*" in glob and not glob.strip("*?") for glob in self.namespaces)
        return not (everywhere and (self.match_labels or self.match_expressions))


class Setting(NamedTuple):
    """One of a profile's settings, written as an annotation would be."""

    profile: Profile
    key: str
    scope: str  # empty, /pod or /container.NAME
    text: str


def settings_of(profile: Profile, written: Mapping[str, Any]) -> list[Setting]:
    """Return a profile's `defaults` or its `forced`, the most specific first."""
    settings = []
    for name, value in written.items():
        key, slash, scope = name.lower().partition("/")
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            value = ",".join(value)
        text = value if isinstance(value, str) else json.dumps(value)
        settings.append(Setting(profile, key, slash + scope, text))
    return sorted(settings, key=lambda each: -len(each.scope))


class Matched:
    """All that its profiles say about one pod.

    A profile is `undecided` while it waits for the labels of the pod's namespace. Then it gives nothing, but
    what it forbids is forbidden.
    """

    def __init__(self, profiles: Iterable[Profile] = (), undecided: Iterable[Profile] = ()) -> None:
        self.profiles, self.undecided = tuple(profiles), tuple(undecided)
        self.defaults: dict[str, list[Setting]] = {}  # by key; the first that fits a container wins
        self.forced: dict[str, list[Setting]] = {}
        self.forbidden: dict[str, Profile] = {}
        for profile in self.profiles:
            for by_key, written in (self.defaults, profile.defaults), (self.forced, profile.forced):
                for setting in settings_of(profile, written):
                    settings = by_key.setdefault(setting.key, [])
                    if not settings or settings[-1].scope:  # nothing gets past one for every container
                        settings.append(setting)
        for profile in self.profiles + self.undecided:
            for key in profile.forbidden:
                self.forbidden.setdefault(key.lower(), profile)
        self.keys = self.defaults.keys() | self.forced.keys()
        self.may_have_terms = any("affinity" in key for key in self.keys)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.profiles)


NO_PROFILES = Matched()


class ProfileIndex:
    """Finds a pod's profiles. Pods that differ in nothing that a profile tests share one answer."""

    def __init__(self, profiles: tuple[Profile, ...]) -> None:
        self._profiles = profiles
        self._tested: dict[str, set[str]] = {}  # by key, the values of pods' labels that a profile names
        for profile in profiles:
            for key, value in profile.match_labels.items():
                self._tested.setdefault(key, set()).add(value)
            for expression in profile.match_expressions:
                self._tested.setdefault(expression.key, set()).update(expression.values)
        self._namespace_labels = {pair for each in profiles for pair in each.namespace_labels.items()}
        self._in_namespace = lru_cache(_MAX_REMEMBERED)(self._find_in_namespace)
        self._answers: dict[tuple[str, _Projection, _Projection | None], Matched] = {}

    def match(self, namespace: str, labels: Labels, namespace_labels: Labels | None) -> Matched:
        """`namespace_labels` is None while they are not known."""
        if not self._profiles:
            return NO_PROFILES
        tested = self._tested
        own = frozenset([(k, v if v in tested[k] else None) for k, v in labels.items() if k in tested])
        around = None if namespace_labels is None else frozenset(self.tested_of(namespace_labels).items())
        if not (answer := self._answers.get((namespace, own, around))):
            if len(self._answers) >= _MAX_REMEMBERED:
                self._answers.clear()
            answer = self._answers[namespace, own, around] = self._find(namespace, labels, namespace_labels)
        return answer

    def tested_of(self, namespace_labels: Labels) -> dict[str, str]:
        """Return those of a namespace's labels that some profile asks for."""
        return dict(sorted(self._namespace_labels.intersection(namespace_labels.items())))

    def gives_terms_in(self, namespace: str) -> bool:
        """Return whether a profile may give this namespace's pods terms that select in other namespaces."""
        return any(
            each.by_namespace and "affinity" in key.lower()
            for each in self._in_namespace(namespace)
            for key in (*each.defaults, *each.forced)
        )

    def _find_in_namespace(self, namespace: str) -> list[Profile]:
        return [p for p in self._profiles if not p.namespaces or matches_any(namespace, p.namespaces)]

    def _find(self, namespace: str, labels: Labels, namespace_labels: Labels | None) -> Matched:
        pairs, profiles, undecided = labels.items(), [], []
        for each in self._in_namespace(namespace):
            if not each.match_labels.items() <= pairs:
                continue
            if each.match_expressions and not all(test.holds(labels) for test in each.match_expressions):
                continue
            if each.namespace_labels and namespace_labels is None:
                undecided.append(each)
            elif each.namespace_labels.items() <= (namespace_labels or {}).items():
                profiles.append(each)
        return Matched(profiles, undecided) if profiles or undecided else NO_PROFILES
