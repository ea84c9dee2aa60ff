"""Reads Kubernetes manifests into the pods that they would start."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nri_plugin.manifests.fields import Fields
from nri_plugin.manifests.node_filter import NodeFilter
from nri_plugin.manifests.pod import read_pod_spec
from nri_plugin.manifests.workloads import is_workload, templates
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.support.documents import stream_documents
from nri_plugin.support.text import BadInput, quote

MAX_MANIFEST_BYTES = 64 << 20
MAX_CONTAINERS = 5000  # a plan is for one node

# Add-ons reuse these kinds' names in groups of their own.
_GROUPS = ("", "apps", "batch", "extensions", "node.k8s.io")
_MOST_NAMED = 5  # of the skipped objects of one kind


@dataclass
class Manifests:
    """What a set of files holds that bears on placement."""

    pods: list[PodManifest] = field(default_factory=list)
    namespaces: dict[str, Mapping[str, str]] = field(default_factory=dict)  # name -> labels
    handlers: dict[str, str] = field(default_factory=dict)  # a RuntimeClass's name -> its handler
    skipped_names: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # by kind and reason
    node_filters: list[NodeFilter] = field(default_factory=list)  # one for each of `pods`
    daemon_sets: list[str] = field(default_factory=list)  # their names; each gives one pod

    def namespace_labels(self, namespace: str) -> Mapping[str, str]:
        return {**self.namespaces.get(namespace, {}), "kubernetes.io/metadata.name": namespace}

    def runtime_handler(self, pod: PodManifest) -> str:
        """Return the pod's handler. An unknown RuntimeClass is taken to be named after it, as most are."""
        return self.handlers.get(pod.spec.runtime_class, pod.spec.runtime_class)

    def describe_skipped(self) -> Iterator[str]:
        """Yield a line for each reason that objects were skipped, with the first few names of each kind."""
        by_reason: dict[str, list[str]] = {}
        for (kind, why), names in self.skipped_names.items():
            shown = ", ".join(map(quote, names[:_MOST_NAMED])) + (", ..." if len(names) > _MOST_NAMED else "")
            by_reason.setdefault(why, []).append(f"{len(names)} {kind} ({shown})")
        return (f"skipped: {', '.join(kinds)}: {why}" for why, kinds in by_reason.items())


class _Object(NamedTuple):
    """One Kubernetes object in a file."""

    source: str
    written_kind: str
    group: str  # empty for Kubernetes' own
    kind: str  # in lower case
    namespace: str
    name: str
    owners: tuple[tuple[str, str, str], ...]  # as keys
    fields: Fields

    @property
    def key(self) -> tuple[str, str, str]:
        return self.kind, self.namespace, self.name

    @property
    def type(self) -> tuple[str, str]:
        return self.group, self.kind

    @property
    def title(self) -> str:
        return f"{self.source}: {self.written_kind} {quote(self.name)}"


def read_manifests(files: Iterable[tuple[str, bytes]], namespace: str = "default") -> Manifests:
    """Read files, each given with its name. `namespace` is for the objects that name none.

    Raises BadInput, naming the file, the object and the field.
    """
    objects: list[_Object] = []
    lone_pods = 0
    for each in _objects(files, namespace):
        objects.append(each)
        if each.type == ("", "pod") and not each.owners:
            with blame(each.title):
                lone_pods += not _has_ended(each)
        if lone_pods > MAX_CONTAINERS:
            break  # it will be refused below, whatever the rest holds

    # `kubectl get all` lists a Deployment and its pods too. The owner stands for them.
    planned = {each.key for each in objects if is_workload(*each.type)}
    planned |= {each.key for each in objects if planned.intersection(each.owners)}

    found = Manifests()
    containers = 0
    for each in objects:
        with blame(each.title):
            if each.type == ("", "namespace"):
                found.namespaces[each.name] = _labels(each.fields.section("metadata"))
            elif each.type == ("", "runtimeclass"):
                found.handlers[each.name] = each.fields.text("handler")
            elif why := _why_skipped(each, planned):
                found.skipped_names.setdefault((each.written_kind, why), []).append(each.name)
            else:
                found.daemon_sets += [each.name] * (each.type == ("", "daemonset"))
                for pod, node_filter in _pods(each):
                    containers += len(pod.spec.containers)
                    if containers > MAX_CONTAINERS:
                        raise BadInput(f"it takes the plan past the limit of {MAX_CONTAINERS} containers")
                    found.pods.append(pod)
                    found.node_filters.append(node_filter)
    return found


@contextmanager
def blame(what: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{what}: {error}") from None


def _objects(files: Iterable[tuple[str, bytes]], namespace: str) -> Iterator[_Object]:
    for source, data in files:
        with blame(source):
            for document in stream_documents(data, MAX_MANIFEST_BYTES, lenient=True):
                yield from _unpack(source, _as_fields(document), namespace)


def _as_fields(document: Any) -> Fields:
    # `jq .items` gives a bare list.
    return Fields({"kind": "List", "items": document} if isinstance(document, list) else document)


def _unpack(source: str, fields: Fields, namespace: str, implied_kind: str = "") -> Iterator[_Object]:
    """Yield the object, or the items of a list. Those of a PodList and its like may have no kind."""
    if not fields:
        return
    kind = fields.text("kind") or implied_kind
    if not kind:
        raise BadInput(f"{fields.path or 'a document'} has no kind, so it is not a Kubernetes manifest")
    if not (kind.isascii() and kind.replace("-", "").isalnum()):
        raise BadInput(f"{fields.path_of('kind')} cannot be {quote(kind)}: write one word, such as Pod")
    group = fields.text("apiVersion").lower().rpartition("/")[0]
    built_in = group in _GROUPS
    if built_in and kind.lower().endswith("list") and "items" in fields:
        for item in fields.each("items", skip_empty=True):
            yield from _unpack(source, item, namespace, kind[: -len("list")])
        return
    metadata = fields.section("metadata")
    namespace = metadata.text("namespace") or namespace
    yield _Object(
        source,
        kind[:64],
        "" if built_in else group,
        kind.lower(),
        namespace,
        metadata.text("name") or metadata.text("generateName").rstrip("-"),
        tuple(
            (owner.text("kind").lower(), namespace, owner.text("name"))
            for owner in metadata.sections("ownerReferences")
        ),
        fields,
    )


def _why_skipped(each: _Object, planned: set[tuple[str, str, str]]) -> str:
    if planned.intersection(each.owners):
        return "an owner in the input stands for it"
    if not is_workload(*each.type):
        if each.fields.holds("containers"):
            return "it has containers, but its kind is not known; plan its pods instead"
        return "no pod template"
    if _has_ended(each):
        return "it has finished"
    return "" if any(templates(*each.type, each.name, each.fields)) else "no pod template"


def _has_ended(workload: _Object) -> bool:
    return workload.fields.section("status").text("phase") in ("Succeeded", "Failed")


def _pods(workload: _Object) -> Iterator[tuple[PodManifest, NodeFilter]]:
    if not workload.name:
        raise BadInput("metadata.name is missing")
    for template in templates(*workload.type, workload.name, workload.fields):
        metadata = template.fields.section("metadata")
        labels, annotations = _labels(metadata), metadata.texts("annotations")
        spec = read_pod_spec(template.fields.section("spec"))
        node_filter = NodeFilter.of(template.fields.section("spec"))
        for name, added in template.pods:
            own_labels = labels | added if added else labels
            yield PodManifest(workload.namespace, name, own_labels, annotations, spec), node_filter


def _labels(metadata: Fields) -> dict[str, str]:
    return {key: value.strip() for key, value in metadata.texts("labels").items()}
