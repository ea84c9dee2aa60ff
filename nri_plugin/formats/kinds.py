"""The kinds of object that we read and write, and where the API server keeps them."""

from typing import Any, NamedTuple
from urllib.parse import quote

Object = dict[str, Any]

MANAGER = "nri-topology"  # the API server records our writes under this name


class Resource(NamedTuple):
    """One kind of object in the API. A subresource's `kind` is that of the body which is sent to it."""

    api_version: str  # such as v1 or apps/v1
    kind: str
    plural: str
    subresource: str = ""

    def path(self, namespace: str = "", name: str = "") -> str:
        root = "apis" if "/" in self.api_version else "api"
        scope = ("namespaces", namespace) if namespace else ()
        parts = (*scope, self.plural, name, self.subresource)
        return "/".join((root, self.api_version, *(_segment(part) for part in parts if part)))

    def typed(self, body: Object) -> Object:
        """Return the body with its apiVersion and kind, unless it has its own."""
        return {"apiVersion": self.api_version, "kind": self.kind, **body}


def labels_of(found: Object) -> dict[str, str]:
    return found["metadata"].get("labels") or {}


def _segment(name: str) -> str:
    """Escape a name, so that it stays one part of a URL's path."""
    return quote(name, safe="") if name.strip(".") else name.replace(".", "%2E")


NAMESPACES = Resource("v1", "Namespace", "namespaces")
NODES = Resource("v1", "Node", "nodes")
PODS = Resource("v1", "Pod", "pods")
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"  # a field selector for pods
POD_STATUS = Resource("v1", "Pod", "pods", "status")
BINDINGS = Resource("v1", "Binding", "pods", "binding")
EVENTS = Resource("events.k8s.io/v1", "Event", "events")
REVIEWS = Resource("authorization.k8s.io/v1", "SelfSubjectAccessReview", "selfsubjectaccessreviews")
TOPOLOGIES = Resource("topology.node.k8s.io/v1alpha2", "NodeResourceTopology", "noderesourcetopologies")
RUNTIME_CLASSES = Resource("node.k8s.io/v1", "RuntimeClass", "runtimeclasses")
