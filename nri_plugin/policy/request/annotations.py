"""Finds the annotation or the profile's setting that applies to a container, and reads its value."""

from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from nri_plugin.formats.scheduler_hint import HINT_KEY, RETRY_KEY, hinted_cpus, read_hint
from nri_plugin.model.annotation_keys import (
    KATALYST,
    NRI_PLUGINS,
    OURS,
    PEERS,
    is_steering_key,
    is_unhonoured,
)
from nri_plugin.model.config import Config
from nri_plugin.model.pod import Pod
from nri_plugin.model.pod_spec import PodSpec
from nri_plugin.model.profiles import Matched, Setting
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.request.terms import MAX_ANNOTATION_BYTES
from nri_plugin.support.schema import BOOLEANS
from nri_plugin.support.text import BadInput, describe_size, quote, suggest

T = TypeVar("T")

_MAX_UNKNOWN_KEYS = 4
_MAX_SHOWN = 24  # characters of a profile's value
_GO_BOOLEANS = BOOLEANS | {"1": True, "t": True, "0": False, "f": False}


class ExclusiveAsk(NamedTuple):
    """A setting that means something only on exclusive CPUs."""

    setting: str
    insists: bool  # with no such CPUs left, the container is refused rather than run shared
    refuses: bool  # and so is one that could never have them

    @property
    def key(self) -> str:
        return self.setting.partition(OURS)[0]


class _Index:
    """A pod's annotations by key and scope. Made once: a pod may have thousands, and many containers."""

    def __init__(self, annotations: Mapping[str, str]) -> None:
        self.values: dict[str, dict[str, str]] = {}
        self.containers: dict[str, str] = {}  # each one that is named, with a key that names it
        self._ours: list[str] = []
        self._unhonoured: list[Reason] = []
        self._warnings: list[Reason] | None = None
        for key in sorted(filter(is_steering_key, annotations.keys() - {HINT_KEY, RETRY_KEY})):
            whole = key.strip().lower()
            prefix, slash, scope = (whole, "", "") if whole.startswith(KATALYST) else whole.partition("/")
            self.values.setdefault(prefix, {})[slash + scope] = annotations[key]
            if f".{prefix}".endswith(OURS):
                self._ours.append(whole)
            elif is_unhonoured(whole) and len(self._unhonoured) < _MAX_UNKNOWN_KEYS:
                text = f"ignored: {quote(whole)} is another tool's annotation, which is not honoured here"
                self._unhonoured.append(Reason(Code.IGNORED, text))
            if scope.startswith("container."):
                self.containers.setdefault(scope.removeprefix("container."), prefix)
        self.hint = read_hint(annotations.get(HINT_KEY, ""))
        self.may_have_terms = any("affinity" in prefix for prefix in self.values)

    def warnings(self, keys: tuple[str, ...]) -> list[Reason]:
        if self._warnings is None:
            unknown = islice((key for key in self._ours if not _is_known(key, keys)), _MAX_UNKNOWN_KEYS)
            self._warnings = [*(_unknown(key, keys) for key in unknown), *self._unhonoured]
        return self._warnings


def _is_known(key: str, keys: tuple[str, ...]) -> bool:
    prefix, slash, scope = key.partition("/")
    return prefix.removesuffix(OURS) in keys and is_scope(slash + scope)


def is_scope(text: str) -> bool:
    return text in ("", "/pod") or text.startswith("/container.")


@lru_cache(maxsize=256)
def _unknown(key: str, keys: tuple[str, ...]) -> Reason:
    prefix, _, scope = key.partition("/")
    name = prefix.removesuffix(OURS)
    if name in keys:
        advice = "after the slash, write pod or container.NAME"
    else:
        advice = suggest((scope if name == prefix else name)[:24], keys, OURS)
    return Reason(Code.IGNORED, f"ignored: unknown annotation {quote(key)}; {advice}")


_indexes: WeakKeyDictionary[Pod, _Index] = WeakKeyDictionary()


class Annotations:
    """One container's view of its pod's annotations and profiles. Collects what is wrong as it is read.

    For each key, a forced setting comes first, then the pod's own unless that is forbidden, then a default.
    """

    def __init__(
        self,
        pod: Pod,
        container: str,
        config: Config,
        keys: tuple[str, ...],
        runtime: str,
        spec: PodSpec | None,
        profiles: Matched,
    ) -> None:
        """Take the `keys` that the rules know, and the runtime's name in lower case."""
        if not (index := _indexes.get(pod)):
            index = _indexes[pod] = _Index(pod.annotations)
        self.config, self.runtime, self.spec = config, runtime, spec
        self.steered = bool(index.values or profiles.keys)
        self.may_have_terms = index.may_have_terms or profiles.may_have_terms
        self.hint = hinted_cpus(index.hint, container)
        self.denied = False  # whether it asked for something that needs trust, and has none
        self.problems: list[Reason] = []
        self.warnings = list(index.warnings(keys))
        self.asks: list[ExclusiveAsk] = []
        self._values, self._named, self._container = index.values, index.containers, container.lower()
        self._scopes = (f"/container.{self._container}", "/pod", "")
        self._trusted = bool(index.values) and config.trusts(pod.namespace)
        self._profiles, self._namespace = profiles, pod.namespace
        self._given: dict[str, Setting] = {}  # by key, what was read from a profile
        self._barred: set[str] = set()  # the keys on which the pod has no say
        if index.values and (profiles.forced or profiles.forbidden):
            self._bar_keys()

    def read(
        self,
        key: str,
        parse: Callable[[str], T],
        privileged: Collection[T] = (),
        peer: Callable[[], object] = bool,
    ) -> T | None:
        """Return the value that wins. None if there is none, or it is bad.

        `peer` says whether the pod has set this key in another tool's spelling, which beats a default too.
        """
        ours = key.removesuffix(OURS)
        if ours not in self._profiles.keys:
            return self._read_own(key, parse, privileged) if key in self._values else None
        if not (setting := self._first(self._profiles.forced, ours)):
            if (value := self._read_own(key, parse, privileged)) is not None:
                return value
            if not (setting := self._first(self._profiles.defaults, ours)) or (self._values and peer()):
                return None
        self._given[ours] = setting
        return self._parse(f"{ours} of the profile {quote(setting.profile.name)}", setting.text, parse)

    def choice(
        self, key: str, *choices: str, privileged: Collection[str] = (), peer: Callable[[], object] = bool
    ) -> str | None:
        if key not in self._profiles.keys and (not self._values or key + OURS not in self._values):
            return None
        return self.read(key + OURS, partial(_parse_choice, choices), privileged, peer)

    def peer_flag(self, key: str, privileged: bool = False) -> bool | None:
        """Read one of nri-plugins' true-or-false annotations."""
        privileges = (True,) if privileged else ()
        return self.read(key + NRI_PLUGINS, _parse_flag, privileges) if self._values else None

    def need_exclusive(self, setting: str, or_refuse: bool = True) -> None:
        """Have it refused rather than run shared for want of room, and if `or_refuse`, when ineligible."""
        self.asks.append(ExclusiveAsk(setting, True, or_refuse))

    def suits_exclusive(self, setting: str) -> None:
        """Count it as asking to be pinned, and warn it if it could never be."""
        self.asks.append(ExclusiveAsk(setting, False, False))

    def check_containers(self, alone: bool) -> None:
        """Warn of keys for containers not in the pod. With no spec, only of a lone one's near misses."""
        if not self._named:
            return
        names = [each.name for each in self.spec.containers] if self.spec else []
        known = {name.lower() for name in names} if names else {self._container}
        for name in islice((name for name in self._named if name not in known), _MAX_UNKNOWN_KEYS):
            key = quote(f"{self._named[name]}/container.{name}")
            if names:
                self.ignore(f"{key} names no container of this pod; {suggest(name, islice(names, 64))}")
            elif (
                alone
                and self._container not in self._named
                and get_close_matches(name[:64], known, cutoff=0.8)
            ):
                self.ignore(
                    f"{key} may name no container of this pod; did you mean {quote(self._container)}?"
                )

    def has_say(self, key: str) -> bool:
        """Return whether the pod's own annotations count for this key."""
        return key not in self._barred

    def profile_of(self, key: str) -> str:
        """Return the name of the profile whose value was read for this key, if any."""
        return self._given[key].profile.name if key in self._given else ""

    def trusts(self, key: str) -> bool:
        """Return whether the value that was read for this key has the operator's trust."""
        if key not in self._given:
            return self._trusted
        return self._given[key].profile.by_namespace or self.config.trusts(self._namespace)

    def permits(self, setting: str, key: str = "") -> bool:
        """As `trusts`, with a warning if not. With no key, the setting is the pod's own."""
        if not (trusted := self.trusts(key)):
            self.denied = True
            self.ignore(f"{setting} needs a namespace in trustedNamespaces")
        return trusted

    def profile_notes(self) -> Iterator[Reason]:
        """Yield what each profile gave it, and which ones still wait for its namespace's labels."""
        for key, setting in self._given.items():
            forced = setting in self._profiles.forced.get(key, ())
            yield _given_note(setting.profile.name, forced, key, setting.text)
        if undecided := self._profiles.undecided:
            names = ", ".join(quote(each.name) for each in undecided[:_MAX_UNKNOWN_KEYS])
            text = f"its namespace's labels are not known yet, so it has no settings from the profile {names}"
            yield Reason(Code.UNKNOWN, text)

    def ignore(self, why: str) -> None:
        self.warnings.append(Reason(Code.IGNORED, f"ignored: {why}"))

    def _first(self, settings: Mapping[str, list[Setting]], key: str) -> Setting | None:
        for setting in settings.get(key, ()):
            if setting.scope in self._scopes:
                return setting
        return None

    def _bar_keys(self) -> None:
        """Hide the pod's annotations for the keys that are forced or forbidden, in every spelling."""
        self._values = dict(self._values)
        for key in sorted(self._profiles.forced.keys() | self._profiles.forbidden.keys()):
            forced = self._first(self._profiles.forced, key)
            if not (profile := forced.profile if forced else self._profiles.forbidden.get(key)):
                continue
            self._barred.add(key)
            for spelling in key + OURS, *PEERS.get(key, ()):
                written = self._values.pop(spelling, {})
                # CRI-O's keys name a container with no `container.` before it.
                scope = next((s for s in (*self._scopes, f"/{self._container}") if s in written), None)
                if scope is None or (forced and written[scope].strip().lower() == forced.text.lower()):
                    continue
                verb = "forces" if forced else "forbids"
                self.ignore(f"{quote(spelling + scope)}: the profile {quote(profile.name)} {verb} {key}")

    def _read_own(self, key: str, parse: Callable[[str], T], privileged: Collection[T]) -> T | None:
        """Return the most specific value that the pod may use."""
        for scope in self._scopes if key in self._values else ():
            if (text := self._values[key].get(scope)) is None:
                continue
            value = self._parse(f"annotation {key}{scope}", text, parse)
            if value not in privileged or self.permits(f"{key}{scope}: {str(value).lower()}"):
                return value
        return None

    def _parse(self, name: str, text: str, parse: Callable[[str], T]) -> T | None:
        try:
            if len(text) > MAX_ANNOTATION_BYTES:
                raise BadInput(f"it is larger than the limit of {describe_size(MAX_ANNOTATION_BYTES)}")
            return parse(text)
        except Exception as error:  # taken for our own bug, it would let the container run anywhere
            self.problems.append(Reason(Code.BAD_ANNOTATION, f"bad {name}: {error}"))
            return None


@lru_cache(maxsize=1024)
def _given_note(profile: str, forced: bool, key: str, text: str) -> Reason:
    setting = f"{key}: {text.lower()}" if 0 < len(text) <= _MAX_SHOWN else key
    return Reason(Code.PROFILE, f"the profile {quote(profile)} {'forces' if forced else 'sets'} {setting}")


def _parse_choice(choices: tuple[str, ...], text: str) -> str:
    if (word := text.strip().lower()) not in choices:
        raise BadInput(f"{quote(text)} is not one of {', '.join(choices)}")
    return word


def _parse_flag(text: str) -> bool:
    if (flag := _GO_BOOLEANS.get(text.strip().lower())) is None:
        raise BadInput(f"{quote(text)} is not true or false")
    return flag
