"""Finds the annotation that applies to a container, and reads its value."""

from collections.abc import Callable, Collection, Mapping
from functools import lru_cache, partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from nri_plugin.policy._plan import PLAN_KEY, planned_cpus, read_plan
from nri_plugin.policy.config import Config
from nri_plugin.policy.documents import BadInput, describe_size, quote, suggest
from nri_plugin.policy.reasons import Code, Reason
from nri_plugin.policy.schema import BOOLEANS
from nri_plugin.policy.terms import MAX_ANNOTATION_BYTES
from nri_plugin.policy.workload import Pod

T = TypeVar("T")

OURS = ".topology.nri.io"
NRI_PLUGINS = ".resource-policy.nri.io"
KATALYST = "katalyst.kubewharf.io/microtopology_"

KEYS = ("cpus", "align", "scope", "smt", "l3", "memory", "affinity", "anti-affinity", "quiet")

_KUBELETS = "kubernetes.io/config."
_CRIOS = (".crio.io", ".workload.openshift.io")
_MAX_UNKNOWN_KEYS = 4
_GO_BOOLEANS = BOOLEANS | {"1": True, "t": True, "0": False, "f": False}


def concerning_us(annotations: Mapping[str, str]) -> dict[str, str]:
    """The few of a pod's annotations that are worth keeping in memory."""
    return {key: annotations[key] for key in annotations if _steers(key) or key.startswith(_KUBELETS)}


@lru_cache(maxsize=512)  # most keys recur in every pod
def _steers(key: str) -> bool:
    key = key.strip().lower()
    return f".{key.partition('/')[0]}".endswith((OURS, NRI_PLUGINS, *_CRIOS)) or key.startswith(KATALYST)


class _Index:
    """A pod's annotations by key and scope. Made once: a pod may have thousands, and many containers."""

    def __init__(self, annotations: Mapping[str, str]) -> None:
        self.values: dict[str, dict[str, str]] = {}
        unknown = []
        for key in sorted(filter(_steers, annotations.keys() - {PLAN_KEY})):
            whole = key.strip().lower()
            prefix, slash, scope = (whole, "", "") if whole.startswith(KATALYST) else whole.partition("/")
            self.values.setdefault(prefix, {})[slash + scope] = annotations[key]
            known_scope = not slash or scope == "pod" or scope.startswith("container.")
            if f".{prefix}".endswith(OURS) and not (prefix.removesuffix(OURS) in KEYS and known_scope):
                unknown.append(whole)
        self.plan = read_plan(annotations.get(PLAN_KEY, ""))
        self.may_have_terms = any("affinity" in prefix for prefix in self.values)
        self.warnings = [_unknown(key) for key in unknown[:_MAX_UNKNOWN_KEYS]]


@lru_cache(maxsize=256)
def _unknown(key: str) -> Reason:
    prefix, _, scope = key.partition("/")
    name = prefix.removesuffix(OURS)
    if name in KEYS:
        advice = "after the slash, write pod or container.NAME"
    else:
        advice = suggest((scope if name == prefix else name)[:24], KEYS, OURS)
    return Reason(Code.IGNORED, f"ignored: unknown annotation {quote(key)}; {advice}")


_indexes: WeakKeyDictionary[Pod, _Index] = WeakKeyDictionary()
_NO_ANNOTATIONS = _Index({})


class Annotations:
    """One container's view of its pod's annotations. Collects what is wrong with them as it is read."""

    def __init__(self, pod: Pod, container: str, config: Config) -> None:
        index = _indexes.get(pod) if pod.annotations else _NO_ANNOTATIONS
        if not index:
            index = _indexes[pod] = _Index(pod.annotations)
        self._values, self.may_have_terms = index.values, index.may_have_terms
        self._scopes = (f"/container.{container.lower()}", "/pod", "")
        self._trusted = bool(index.values) and config.trusts(pod.namespace)
        self.planned = planned_cpus(index.plan, container)
        self.problems: list[Reason] = []
        self.warnings = list(index.warnings)

    def __bool__(self) -> bool:
        return bool(self._values)

    def read(self, key: str, parse: Callable[[str], T], privileged: Collection[T] = ()) -> T | None:
        """The most specific value that the pod may use. None if there is none, or it is bad."""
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
        return self.read(key + OURS, partial(_parse_choice, choices), privileged)

    def peer_flag(self, key: str, privileged: bool = False) -> bool | None:
        """One of nri-plugins' true-or-false annotations."""
        return self.read(key + NRI_PLUGINS, _parse_flag, (True,) if privileged else ())

    def permits(self, setting: str) -> bool:
        if not self._trusted:
            self.ignore(f"{setting} needs a namespace in trustedNamespaces")
        return self._trusted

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
