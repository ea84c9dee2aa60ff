"""The chart's objects on a real API server: a node may write only its own NodePlacement."""

import json
import ssl
import time
from urllib.error import HTTPError
from urllib.request import HTTPSHandler, ProxyHandler, Request, build_opener

import pytest

from tests.support.chart import needs_helm, render

pytestmark = needs_helm

NAMESPACE = "admission"
PLACEMENTS = "apis/topology.nri.io/v1alpha1/nodeplacements"
NODES = ["own", "other"]


class Client:
    """Asks with a service account's token, or as the administrator for another user."""

    def __init__(self, plane, token, as_user=None):
        trust = ssl.create_default_context(cafile=plane.folder / "apiserver.crt")
        self._open = build_opener(ProxyHandler({}), HTTPSHandler(context=trust)).open
        self._server = f"https://127.0.0.1:{plane.port}"
        self._headers = {"Authorization": f"Bearer {token}"} | (
            {"Impersonate-User": as_user} if as_user else {}
        )

    def ask(self, method, path, body=None):
        kind = "application/apply-patch+yaml" if method == "PATCH" else "application/json"
        data, headers = body and json.dumps(body).encode(), self._headers | {"Content-Type": kind}
        try:
            with self._open(Request(f"{self._server}/{path}", data, headers, method=method), timeout=60):
                return "ok"
        except HTTPError as error:
            with error:
                return f"{error.code} {json.load(error)['message']}"

    def apply(self, name):
        return self.ask("PATCH", f"{PLACEMENTS}/{name}?fieldManager=test&force=true", placement(name=name))

    def delete(self, name):
        return self.ask("DELETE", f"{PLACEMENTS}/{name}")


def placement(**metadata):
    status = {"version": 1, "updated": "2026-01-01T00:00:00Z", "freeCPUs": time.time_ns() % 1000}
    kind = {"apiVersion": "topology.nri.io/v1alpha1", "kind": "NodePlacement"}
    return kind | {"metadata": metadata, "status": status}


def binding(role, user):
    return {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRoleBinding",
        "metadata": {"name": f"{NAMESPACE}-{role}"},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "User", "name": user}],
    }


def administrator(plane, as_user=None):
    return Client(plane, (plane.folder / "tokens.csv").read_text().partition(",")[0], as_user)


def account(plane, *bound):
    return Client(plane, plane.kubectl("create", "token", "-n", NAMESPACE, "nri-topology", *bound).strip())


@pytest.fixture(scope="module")
def plane(control_plane):
    """Our objects go under other names, and in a namespace of their own, beside the other tests'."""
    objects = render(f"--namespace={NAMESPACE}", config={"publishState": True})
    guard = [each for (kind, _), each in objects.items() if kind.startswith("ValidatingAdmission")]
    for each in guard:
        each["metadata"]["name"] = NAMESPACE
    guard[-1]["spec"]["policyName"] = NAMESPACE
    objects["ClusterRoleBinding", "nri-topology-publisher"]["metadata"]["name"] = NAMESPACE
    pod = {
        "nodeName": "own",
        "serviceAccountName": "nri-topology",
        "containers": [{"name": "a", "image": "a"}],
    }
    control_plane.apply(
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        *({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}} for name in NODES),
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "own", "namespace": NAMESPACE}, "spec": pod},
        objects["ServiceAccount", "nri-topology"],
        objects["CustomResourceDefinition", "nodeplacements.topology.nri.io"],
        objects["ClusterRole", "nri-topology-publisher"],
        objects["ClusterRole", "nri-topology-viewer"],
        objects["ClusterRoleBinding", "nri-topology-publisher"],
        binding("nri-topology-publisher", "system:node:own"),
        binding("nri-topology-viewer", "viewer"),
        *guard,
    )
    unbound, deadline = account(control_plane), time.monotonic() + 60
    while "belongs to no node" not in (said := unbound.apply("other")):  # a new policy takes a moment
        assert time.monotonic() < deadline, said
        time.sleep(0.5)
    yield control_plane
    control_plane.kubectl(
        "delete", "validatingadmissionpolicies,validatingadmissionpolicybindings", NAMESPACE
    )
    control_plane.kubectl("delete", "pod", "own", "-n", NAMESPACE, "--force")
    control_plane.kubectl("delete", "nodes,nodeplacements", *NODES, "--ignore-not-found")


@pytest.mark.parametrize("identity", ["a pod's token", "kubelet's"])
def test_a_node_writes_its_own_and_no_other(plane, identity):
    own = administrator(plane, as_user="system:node:own")
    if identity == "a pod's token":
        own = account(plane, "--bound-object-kind=Pod", "--bound-object-name=own")
    assert administrator(plane).apply("other") == "ok"
    assert [own.apply("own"), own.apply("own"), own.delete("own")] == ["ok"] * 3
    created = own.ask("POST", PLACEMENTS, placement(generateName="own"))
    for said in own.apply("other"), own.apply("new"), own.delete("other"), created:
        assert said.startswith("403") and "node own may write only its own NodePlacement" in said


def test_a_token_of_no_node_writes_none(plane):
    assert "belongs to no node" in account(plane).apply("own")


def test_the_viewer_reads_and_cannot_write(plane):
    viewer = administrator(plane, as_user="viewer")
    assert viewer.ask("GET", PLACEMENTS) == "ok"
    assert viewer.apply("own").startswith("403") and viewer.ask("GET", "api/v1/secrets").startswith("403")


def test_the_server_accepts_every_object_of_a_full_release(plane):
    values = {"scheduler": {"enabled": True, "evictAfter": "5m"}, "hostConfigs": ["/etc/crio/"]}
    values |= {"poolLabel": "example.com/kind", "pools": {"Standard_D4.v3": {}, "64": {}}}
    objects = render(f"--namespace={NAMESPACE}", **values)
    listed = {"apiVersion": "v1", "kind": "List", "items": list(objects.values())}
    said = plane.kubectl("apply", "--dry-run=server", "--validate=strict", "-f-", input=json.dumps(listed))
    assert len(said.splitlines()) == len(objects)
