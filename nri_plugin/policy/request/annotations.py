"""Finds the annotation that applies to a container, and reads its value."""

from collections.abc import Callable, Collection, Mapping
from difflib import get_close_matches
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from nri_plugin.formats.scheduler_hint import HINT_KEY, RETRY_KEY, hinted_cpus, read_hint
from nri_plugin.model.annotation_keys import KATALYST, NRI_PLUGINS, OURS, is_steering_key, is_unhonoured
from nri_plugin.model.config import Config
from nri_plugin.model.pod import Pod
from nri_plugin.model.pod_spec import PodSpec
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.request.terms import MAX_ANNOTATION_BYTES
from nri_plugin.support.schema import BOOLEANS
from nri_plugin.support.text import BadInput, describe_size, quote, suggest

T = TypeVar("T")

_MAX_UNKNOWN_KEYS = 4
_GO_BOOLEANS = BOOLEANS | {"1": True, "t": True, "0": False, "f": False}


class ExclusiveAsk(NamedTuple):
    """A setting that means something only on exclusive CPUs."""

    setting: str
    insists: bool  # with no such CPUs left, the container is refused rather than run shared
    refuses: bool  # and so is one that could never have them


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
    return prefix.removesuffix(OURS) in keys and (
        not slash or scope == "pod" or scope.startswith("container.")
    )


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
    """One container's view of its pod's annotations. Collects what is wrong with them as it is read."""

    def __init__(
        self,
        pod: Pod,
        container: str,
        config: Config,
        keys: tuple[str, ...],
        runtime: str,
        spec: PodSpec | None,
    ) -> None:
        """Take the `keys` that the rules know, and the runtime's name in lower case."""
        if not (index := _indexes.get(pod)):
            index = _indexes[pod] = _Index(pod.annotations)
        self.config, self.runtime, self.spec = config, runtime, spec
        self.steered, self.may_have_terms = bool(index.values), index.may_have_terms
        self.hint = hinted_cpus(index.hint, container)
        self.trusted = self.steered and config.trusts(pod.namespace)
        self.problems: list[Reason] = []
        self.warnings = list(index.warnings(keys))
        self.asks: list[ExclusiveAsk] = []
        self._values, self._named, self._container = index.values, index.containers, container.lower()
        self._scopes = (f"/container.{self._container}", "/pod", "")

    def read(self, key: str, parse: Callable[[str], T], privileged: Collection[T] = ()) -> T | None:
        """Return the most specific value that the pod may use. None if there is none, or it is bad."""
        for scope in self._scopes if key in self._values else ():
            if (text := self._values[key].get(scope)) is None:
                continue
            try:
                if len(text) > MAX_ANNOTATION_BYTES:
                    raise BadInput(f"it is larger than the limit of {describe_size(MAX_ANNOTATION_BYTES)}")
                value = parse(text)
            except Exception as error:  # taken for our own bug, it would let the container run anywhere
                self.problems.append(Reason(Code.BAD_ANNOTATION, f"bad annotation {key}{scope}: {error}"))
                return None
            if value not in privileged or self.permits(f"{key}{scope}: {str(value).lower()}"):
                return value
        return None

    def choice(self, key: str, *choices: str, privileged: Collection[str] = ()) -> str | None:
        return self.read(key + OURS, partial(_parse_choice, choices), privileged) if self.steered else None

    def peer_flag(self, key: str, privileged: bool = False) -> bool | None:
        """Read one of nri-plugins' true-or-false annotations."""
        privileges = (True,) if privileged else ()
        return self.read(key + NRI_PLUGINS, _parse_flag, privileges) if self.steered else None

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

    def permits(self, setting: str) -> bool:
        if not self.trusted:
            self.ignore(f"{setting} needs a namespace in trustedNamespaces")
        return self.trusted

    def ignore(self, why: str) -> None:
        self.warnings.append(Reason(Code.IGNORED, f"ignored: {why}"))


def _parse_choice(choices: tuple[str, ...], text: str) -> str:
    if (word := text.strip().lower()) not in choices:
        raise BadInput(f"{quote(text)} is not one of {', '.join(choices)}")
    return word


def _parse_flag(text: str) -> bool:
    if (flag := _GO_BOOLEANS.get(text.strip().lower())) is None:
        raise BadInput(f"{quote(text)} is not true or false")
    return flag
