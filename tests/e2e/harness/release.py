"""The real image and the chart, installed with Helm."""

import json
import os
import shutil
from functools import cache

from bench.cluster.control_plane import LAB_DIR
from tests.e2e.harness.process import PATIENCE, PROJECT, execute

CHART = "deploy/helm/nri-topology"
API = {"KUBERNETES_SERVICE_HOST": "10.0.2.100", "KUBERNETES_SERVICE_PORT": 6443}  # the lab has no Services


@cache
def load_image(node, tag="test", tree=PROJECT):
    """Builds a tree's image and imports it. With LAB_KEEP_IMAGE set, the guest keeps the one it has."""
    if os.environ.get("LAB_KEEP_IMAGE") and f"nri-topology:{tag}" in node.run("ctr -n k8s.io images ls -q"):
        return
    archive = LAB_DIR / "image.tar"
    execute(PROJECT / "tests/e2e/build_image.sh", archive, tree, tag, timeout=5 * PATIENCE)
    node.put(archive, "/var/tmp/image.tar")
    node.run("ctr -n k8s.io images import /var/tmp/image.tar && rm /var/tmp/image.tar", timeout=3 * PATIENCE)


class Release:
    def __init__(self, node, cluster):
        self.node = node
        self.cluster = cluster
        self.program = shutil.which("helm") or _install_helm()

    def helm(self, *arguments, **options):
        common = [f"--kubeconfig={LAB_DIR}/run/admin.conf", "--namespace=kube-system"]
        return execute(self.program, *common, *arguments, timeout=3 * PATIENCE, **options)

    def upgrade(self, tree=PROJECT, **values):
        # The other tests' daemon has made the service account and its role already.
        flags = ["--install", "--take-ownership", "--server-side=false"]
        self._with_values("upgrade", tree, flags, values)

    def template(self, *flags, **values):
        return self._with_values("template", PROJECT, flags, values)

    def _with_values(self, verb, tree, flags, values):
        text = json.dumps({"image": {"tag": "test"}, "env": API} | values)
        return self.helm(verb, "nri-topology", tree / CHART, *flags, "--values=-", input=text)

    def configure(self, **config):
        """Touching the pod makes kubelet update its ConfigMap volume at once."""
        self.upgrade(config=config)
        selector = "--selector=app.kubernetes.io/component=plugin"
        self.kubectl("annotate", "pods", selector, "--overwrite", f"config={json.dumps(config)}")

    def uninstall(self, **options):
        self.helm("uninstall", "nri-topology", f"--timeout={2 * PATIENCE}s", **options)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", "kube-system", *arguments, **options)

    def wait_ready(self):
        self.kubectl("rollout", "status", "daemonset/nri-topology", f"--timeout={PATIENCE}s")

    def cli(self, *arguments):
        return self.kubectl("exec", "daemonset/nri-topology", "--", "nri-topology", *arguments)

    def log(self):
        return self.kubectl("logs", "daemonset/nri-topology", check=False)

    def plugins(self):
        return [each for (_, name), each in self.node.containers().items() if name == "plugin"]

    def workloads(self):
        return {key: each for key, each in self.node.containers().items() if each.namespace != "kube-system"}


def _install_helm():
    prefix = LAB_DIR / "helm"
    if not prefix.exists():
        channel = ["--override-channels", "-c", "conda-forge"]
        execute("micromamba", "create", "-qy", "-p", prefix, *channel, "kubernetes-helm=4")
    return prefix / "bin/helm"
