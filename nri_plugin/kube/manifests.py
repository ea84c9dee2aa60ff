"""Reads Kubernetes manifests into the pods that they would start."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nri_plugin.kube.manifests_fields import Fields
from nri_plugin.kube.manifests_pods import read_pod_spec
from nri_plugin.policy._spec import PodManifest as PodManifest
from nri_plugin.policy.documents import BadInput, quote, stream_documents

MAX_MANIFEST_BYTES = 64 << 20
MAX_CONTAINERS = 5000  # a plan is for one node

_WORKLOADS = ("pod", "deployment", "statefulset", "daemonset", "job", "cronjob")
# Add-ons reuse these kinds' names in groups of their own.
_GROUPS = ("", "apps", "batch", "extensions", "node.k8s.io")


@dataclass
class Manifests:
    """What a set of files holds that bears on placement."""

    pods: list[PodManifest] = field(default_factory=list)
    namespaces: dict[str, Mapping[str, str]] = field(default_factory=dict)  # name -> labels
    handlers: dict[str, str] = field(default_factory=dict)  # a RuntimeClass's name -> its handler
    skipped: Counter[str] = field(default_factory=Counter)  # by kind

    def namespace_labels(self, namespace: str) -> Mapping[str, str]:
        return {**self.namespaces.get(namespace, {}), "kubernetes.io/metadata.name": namespace}

    def runtime_handler(self, pod: PodManifest) -> str:
        """A class that is not in the input is taken to be named after its handler, as most are."""
        return self.handlers.get(pod.spec.runtime_class, pod.spec.runtime_class)


class _Object(NamedTuple):
    """One Kubernetes object in a file."""

    source: str
    written_kind: str
    kind: str  # in lower case; empty for an add-on's
    namespace: str
    name: str
    owners: tuple[tuple[str, str, str], ...]  # as keys
    fields: Fields

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.namespace, self.name

    @property
    def title(self) -> str:
        return f"{self.source}: {self.written_kind} {quote(self.name)}"


def read_manifests(files: Iterable[tuple[str, bytes]]) -> Manifests:
    """Read files, each given with its name. Raises BadInput, naming the file, the object and the field."""
    objects: list[_Object] = []
    lone_pods = 0
    for each in _objects(files):
        objects.append(each)
        if each.kind == "pod" and not each.owners:
            with blame(each.title):
                lone_pods += not _has_ended(each)
        if lone_pods > MAX_CONTAINERS:
            break  # it will be refused below, whatever the rest holds

    # `kubectl get all` lists a Deployment and its pods too. The owner stands for them.
    planned = {each.key for each in objects if each.kind in _WORKLOADS}
    planned |= {each.key for each in objects if planned.intersection(each.owners)}

    found = Manifests()
    containers = 0
    for each in objects:
        with blame(each.title):
            if each.kind == "namespace":
                found.namespaces[each.name] = _labels(each.fields.section("metadata"))
            elif each.kind == "runtimeclass":
                found.handlers[each.name] = each.fields.text("handler")
            elif each.kind not in _WORKLOADS or planned.intersection(each.owners) or _has_ended(each):
                found.skipped[each.written_kind] += 1
            else:
                for pod in _pods(each):
                    containers += len(pod.spec.containers)
                    if containers > MAX_CONTAINERS:
                        raise BadInput(f"it takes the plan past the limit of {MAX_CONTAINERS} containers")
                    found.pods.append(pod)
    return found


@contextmanager
def blame(what: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{what}: {error}") from None


def _objects(files: Iterable[tuple[str, bytes]]) -> Iterator[_Object]:
    for source, data in files:
        with blame(source):
            for document in stream_documents(data, MAX_MANIFEST_BYTES):
                yield from _unpack(source, _as_fields(document))


def _as_fields(document: Any) -> Fields:
    # `jq .items` gives a bare list.
    return Fields({"kind": "List", "items": document} if isinstance(document, list) else document)


def _unpack(source: str, fields: Fields, implied_kind: str = "") -> Iterator[_Object]:
    """The object itself, or the items of a list. Those of a PodList and its like may have no kind."""
    if not fields:
        return
    kind = fields.text("kind") or implied_kind
    if not kind:
        raise BadInput(f"{fields.path or 'a document'} has no kind, so it is not a Kubernetes manifest")
    if not (kind.isascii() and kind.replace("-", "").isalnum()):
        raise BadInput(f"{fields.path_of('kind')} cannot be {quote(kind)}: write one word, such as Pod")
    built_in = fields.text("apiVersion").lower().rpartition("/")[0] in _GROUPS
    if built_in and kind.lower().endswith("list") and "items" in fields:
        for item in fields.sections("items"):
            yield from _unpack(source, item, kind[: -len("list")])
        return
    metadata = fields.section("metadata")
    namespace = metadata.text("namespace") or "default"
    yield _Object(
        source,
        kind[:64],
        kind.lower() if built_in else "",
        namespace,
        metadata.text("name") or metadata.text("generateName").rstrip("-"),
        tuple(
            (owner.text("kind").lower(), namespace, owner.text("name"))
            for owner in metadata.sections("ownerReferences")
        ),
        fields,
    )


def _has_ended(workload: _Object) -> bool:
    return workload.fields.section("status").text("phase") in ("Succeeded", "Failed")


def _pods(workload: _Object) -> Iterator[PodManifest]:
    if not workload.name:
        raise BadInput("metadata.name is missing")
    spec = workload.fields.section("spec")
    if workload.kind == "cronjob":
        spec = spec.section("jobTemplate").section("spec")
    template = workload.fields if workload.kind == "pod" else spec.section("template")
    metadata = template.section("metadata")
    labels, annotations = _labels(metadata), metadata.texts("annotations")
    pod_spec = read_pod_spec(template.section("spec"))
    for name, added in _replicas(workload.kind, workload.name, spec):
        yield PodManifest(
            workload.namespace, name, labels | added if added else labels, annotations, pod_spec
        )


def _replicas(kind: str, name: str, spec: Fields) -> Iterator[tuple[str, dict[str, str]]]:
    """The name of each pod that runs at once, and the labels that its controller adds."""
    if kind in ("pod", "daemonset"):
        yield name, {}
    elif kind == "deployment":
        yield from ((f"{name}-{index}", {}) for index in range(spec.count("replicas", 1)))
    elif kind == "statefulset":
        start = spec.section("ordinals").count("start", 0)
        for index in range(start, start + spec.count("replicas", 1)):
            pod = f"{name}-{index}"
            yield pod, {"statefulset.kubernetes.io/pod-name": pod, "apps.kubernetes.io/pod-index": str(index)}
    else:
        parallelism = spec.count("parallelism", 1)
        for index in range(min(parallelism, spec.count("completions", parallelism))):
            yield f"{name}-{index}", {"job-name": name, "batch.kubernetes.io/job-name": name}


def _labels(metadata: Fields) -> dict[str, str]:
    return {key: value.strip() for key, value in metadata.texts("labels").items()}
