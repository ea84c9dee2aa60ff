"""The API server, as an administrator sees it."""

import json
from contextlib import contextmanager

from tests.e2e.harness.process import PATIENCE, eventually, lab


class Cluster:
    def __init__(self, node):
        self.node = node

    def kubectl(self, *arguments, **options):
        return lab("kubectl", *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, *manifests):
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("apply", "--validate=false", "-f", "-", input=json.dumps(listed))

    def start(self, *pods):
        """Creates the pods and waits for all of their containers. Returns the first pod's first container."""
        self.apply(*pods)
        for pod in pods:
            self.wait_ready(pod["metadata"]["name"], pod["metadata"]["namespace"], PATIENCE + 20 * len(pods))
        return self.node.container(pods[0]["metadata"]["name"], pods[0]["spec"]["containers"][0]["name"])

    def wait_ready(self, name, namespace="default", seconds=PATIENCE):
        """A watch on the API server leaves the guest's CPU time to the start itself."""
        condition = ("--for=condition=Ready", f"--timeout={seconds}s")
        self.kubectl("wait", "-n", namespace, *condition, f"pod/{name}", timeout=2 * seconds)

    def delete(self, *names, namespace="default"):
        """Waits until the pods' processes are gone."""
        self.kubectl("delete", "pod", "-n", namespace, "--wait=false", *names)
        eventually(lambda: not {pod for pod, _ in self.node.containers(pause=True)} & set(names))

    def clear(self):
        self.kubectl("delete", "jobs,pods,events", "--all", "--all-namespaces", "--wait=false")
        eventually(lambda: not self.node.containers(pause=True), timeout=2 * PATIENCE)

    def resize(self, name, cpu, namespace="default"):
        amounts = {"cpu": str(cpu)}
        patch = {
            "spec": {"containers": [{"name": "main", "resources": {"requests": amounts, "limits": amounts}}]}
        }
        self.kubectl(
            "patch", "pod", "-n", namespace, name, "--subresource=resize", "--patch", json.dumps(patch)
        )

    def namespace(self, name, labels=None):
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels or {}}}
        )
        eventually(lambda: self.get("serviceaccount", "default", "-n", name))

    @contextmanager
    def api_server_stopped(self):
        lab("stop-api")
        try:
            yield
        finally:
            lab("start-api")

    def events(self, name):
        """Our own Events about the pod or node of that name."""
        events = self.get("events.events.k8s.io", "--all-namespaces")["items"]
        ours = (event for event in events if "topology" in event.get("reportingController", ""))
        return [event for event in ours if event["regarding"]["name"] == name]

    def described_events(self, name, namespace="default"):
        return self.kubectl("describe", "pod", "-n", namespace, name).partition("\nEvents:")[2]
