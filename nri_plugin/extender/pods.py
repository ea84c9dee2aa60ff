"""Reads Pod objects for scheduling. What is kept of a pod is bounded, and replicas share most of it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from sys import intern
from typing import Any, NamedTuple

import msgspec

from nri_plugin.engine.abridge import known_settings, shortest, size_of_texts
from nri_plugin.formats.kinds import Object
from nri_plugin.formats.scheduler_hint import HINT_KEY
from nri_plugin.manifests.fields import Fields
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.annotation_keys import is_steering_key
from nri_plugin.model.pod_spec import PodManifest, PodSpec
from nri_plugin.model.selectors import Expression, selects
from nri_plugin.support.text import BadInput, describe_size
from nri_plugin.whatif.node_model import Resident

MAX_CONTAINERS = 256
MAX_TEXT_BYTES = 64 << 10  # of its labels and placement annotations together

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_SMALL_BYTES = 2 << 10
_NO_TEXTS: Mapping[str, str] = {}


class Selector(msgspec.Struct, rename="camel", frozen=True):
    """A label selector, as the API server has it."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()


class Traits(NamedTuple):
    """What kube-scheduler's own rules make of a pod that is still to be scheduled."""

    may_preempt: bool
    has_preferences: bool  # kube-scheduler scores nodes by rules that its author wrote
    entangled: bool  # particular pods can keep it off a node, or it needs them there
    companions: tuple[Selector, ...]  # of its required podAffinity
    volumes: tuple[str, ...]  # its PersistentVolumeClaims, as NAMESPACE/NAME
    claims: tuple[str, ...]  # its ResourceClaims' names, with "" for one that has not been made

    def depends_on(self, other: PodManifest) -> bool:
        return any(
            selects(other.labels, each.match_labels, each.match_expressions) for each in self.companions
        )


def over_limits(pod: Object) -> str:
    """Say which limit the pod is past, if any. Raises BadInput."""
    try:
        spec, metadata = pod["spec"], pod.get("metadata") or {}
        containers = len(spec.get("containers") or ()) + len(spec.get("initContainers") or ())
        size = size_of_texts(_settings(metadata)) + size_of_texts(metadata.get("labels") or {})
    except (AttributeError, KeyError, TypeError) as error:
        raise BadInput(f"it holds no pod: {error!r}") from None
    if containers > MAX_CONTAINERS:
        return f"the pod has {containers} containers, and the limit is {MAX_CONTAINERS}"
    if size > MAX_TEXT_BYTES:
        limit = describe_size(MAX_TEXT_BYTES)
        return (
            f"the pod has {describe_size(size)} of labels and placement annotations, and the limit is {limit}"
        )
    return ""


def read_resident(pod: Object, handlers: Mapping[str, str]) -> Resident:
    """Read a pod, cut down if it is past the limits. `handlers` are by RuntimeClass. Raises BadInput."""
    try:
        metadata, spec, status = pod.get("metadata") or {}, pod["spec"], pod.get("status") or {}
        labels, annotations = metadata.get("labels") or {}, _settings(metadata)
        if size_of_texts(labels) + size_of_texts(annotations) > MAX_TEXT_BYTES:
            labels, annotations = shortest(labels), shortest(annotations)
        if (hint := (metadata.get("annotations") or {}).get(HINT_KEY)) is not None:
            annotations[HINT_KEY] = hint[: 16 << 10]
        manifest = PodManifest(
            intern(metadata.get("namespace") or "default"),
            metadata.get("name") or "",
            _shared(labels),
            _shared(annotations),
            _without(_spec(spec, status), _done(spec, status)),
            metadata.get("uid") or "",
            deleting="deletionTimestamp" in metadata,
            mirror="kubernetes.io/config.mirror" in (metadata.get("annotations") or ()),
            claims=_NO_TEXTS,
        )
        runtime_class = manifest.spec.runtime_class
        return Resident.of(
            manifest,
            handlers.get(runtime_class, runtime_class),
            int(spec.get("priority") or 0),
            bool(_affinity(spec, "podAntiAffinity").get(_REQUIRED)),
            intern(metadata.get("creationTimestamp") or ""),
        )
    except (AttributeError, KeyError, TypeError, msgspec.ValidationError) as error:
        raise BadInput(f"it holds no pod: {error!r}") from None


def read_traits(pod: Object) -> Traits:
    """Raises BadInput."""
    try:
        metadata, spec = pod.get("metadata") or {}, pod["spec"]
        spreading = {each.get("whenUnsatisfiable") for each in spec.get("topologySpreadConstraints") or ()}
        affinities = [_affinity(spec, kind) for kind in ("nodeAffinity", "podAffinity", "podAntiAffinity")]
        containers = (*(spec.get("initContainers") or ()), *spec["containers"])
        ports = any(port.get("hostPort") for each in containers for port in each.get("ports") or ())
        volumes = [
            each["persistentVolumeClaim"]["claimName"]
            if "persistentVolumeClaim" in each
            else f"{metadata.get('name')}-{each['name']}"
            for each in spec.get("volumes") or ()
            if "persistentVolumeClaim" in each or "ephemeral" in each
        ]
        claims, companions = _claims(spec, pod.get("status") or {}), []
        for term in affinities[1].get(_REQUIRED) or ():
            with suppress(msgspec.ValidationError):
                companions.append(msgspec.convert(term.get("labelSelector"), Selector))
        return Traits(
            spec.get("preemptionPolicy") != "Never",
            "ScheduleAnyway" in spreading or any(each.get(_PREFERRED) for each in affinities),
            bool(ports or claims or "DoNotSchedule" in spreading or affinities[2].get(_REQUIRED)),
            tuple(companions),
            tuple(f"{metadata.get('namespace') or 'default'}/{name}" for name in volumes),
            claims,
        )
    except (AttributeError, KeyError, TypeError) as error:
        raise BadInput(f"it holds no pod: {error!r}") from None


def _affinity(spec: Object, kind: str) -> Object:
    return (spec.get("affinity") or {}).get(kind) or {}


def _claims(spec: Object, status: Object) -> tuple[str, ...]:
    """A status entry with no name says that the pod turned out not to need that claim."""
    made = {each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses") or ()}
    names = (e.get("resourceClaimName") or made.get(e["name"], "") for e in spec.get("resourceClaims") or ())
    return tuple(name for name in names if name is not None)


def _settings(metadata: Object) -> dict[str, str]:
    annotations = metadata.get("annotations") or {}
    return {key: text for key, text in known_settings(annotations).items() if is_steering_key(key)}


def _done(spec: Object, status: Object) -> set[str]:
    """Return the app containers that have exited and that kubelet will not start again."""
    if (policy := spec.get("restartPolicy")) not in ("Never", "OnFailure"):
        return set()
    own_policy = {each.get("name") for each in spec["containers"] if each.get("restartPolicy")}
    return {
        each["name"]
        for each in status.get("containerStatuses") or ()
        if (exit_ := (each.get("state") or {}).get("terminated")) is not None
        and (policy == "Never" or not exit_.get("exitCode"))
    } - own_policy


def _without(spec: PodSpec, names: set[str]) -> PodSpec:
    return (
        replace(spec, containers=tuple(e for e in spec.containers if e.name not in names)) if names else spec
    )


def _spec(spec: Object, status: Object) -> PodSpec:
    essence = _only(spec, "resources", "overhead", "runtimeClassName")
    for key in "initContainers", "containers":
        containers = (spec.get(key) or ())[:MAX_CONTAINERS]
        essence[key] = [_only(each, "name", "resources", "restartPolicy") for each in containers]
    text = msgspec.json.encode({"spec": essence, "status": _only(status, "qosClass")})
    return (_small_spec if len(text) < _SMALL_BYTES else _large_spec)(text)


def _only(found: Object, *keys: str) -> Object:
    return {key: found[key] for key in keys if key in found}


def _read_spec(text: bytes) -> PodSpec:
    return read_pod(msgspec.json.decode(text)).spec


def _read_texts(text: bytes) -> Mapping[str, str]:
    return {intern(key): value for key, value in Fields({"t": msgspec.json.decode(text)}).texts("t").items()}


_small_spec, _large_spec = lru_cache(maxsize=2048)(_read_spec), lru_cache(maxsize=32)(_read_spec)
_small_texts, _large_texts = lru_cache(maxsize=4096)(_read_texts), lru_cache(maxsize=32)(_read_texts)


def _shared(texts: Mapping[str, Any]) -> Mapping[str, str]:
    if not texts:
        return _NO_TEXTS
    text = msgspec.json.encode(texts)
    return (_small_texts if len(text) < _SMALL_BYTES else _large_texts)(text)
