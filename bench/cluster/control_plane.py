"""A real kube-apiserver and etcd on loopback, with the RBAC that we ship."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
LAB_DIR = Path(
    os.environ.get("LAB_DIR") or Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "nri-lab")
).expanduser()
WORKLOADS = ("DaemonSet", "Deployment", "ConfigMap")
EMPTIED = (
    "/apis/apps/v1/namespaces/default/deployments",
    "/apis/apps/v1/namespaces/default/replicasets",
    "/api/v1/namespaces/default/pods",
    "/api/v1/nodes",
    "/apis/topology.nri.io/v1alpha1/nodeplacements",
)


class Missing(Exception):
    """A program that is not installed."""


def find(program):
    if found := shutil.which(program, path=LAB_DIR / "k8s/bin") or shutil.which(program):
        return found
    raise Missing(f"needs {program}, on PATH or from `lab/lab build`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class ControlPlane:
    def __init__(self, folder):
        self.folder = folder
        self.programs = {name: find(name) for name in ("etcd", "kube-apiserver", "kubectl", "openssl")}
        self.processes = {}
        self.port, self.etcd = free_port(), f"http://127.0.0.1:{free_port()}"
        token = secrets.token_hex()
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        subprocess.run([self.programs["openssl"], "genrsa", "-out", folder / "sa.key"], check=True)
        self.admin = self.kubeconfig("admin", token)

    def kubeconfig(self, name, token):
        cluster = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": "apiserver.crt"}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.conf").write_text(json.dumps(config))
        return path

    def kubeconfig_of(self, namespace, account, node=""):
        """With `node`, the token names that node, as a pod's there would."""
        bound = ["--bound-object-kind=Node", f"--bound-object-name={node}"] if node else []
        token = self.kubectl("create", "token", "-n", namespace, account, "--duration=12h", *bound)
        return self.kubeconfig(account + node, token.strip())

    def spawn(self, name, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            self.processes[name] = subprocess.Popen([find(name), *arguments], stdout=log, stderr=log)

    def start_etcd(self):
        self.spawn(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            f"--listen-client-urls={self.etcd}",
            f"--advertise-client-urls={self.etcd}",
            f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
            "--unsafe-no-fsync",
        )

    def start(self):
        self.spawn(
            "kube-apiserver",
            f"--etcd-servers={self.etcd}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--feature-gates=MutatingAdmissionPolicy=true",
            "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            # No controller makes the default accounts, or finds that a node is ready.
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.folder}/sa.key",
            f"--service-account-signing-key-file={self.folder}/sa.key",
        )
        deadline = time.monotonic() + 200
        while not self.kubectl("get", "--raw=/readyz", check=False):
            alive = self.processes["kube-apiserver"].poll() is None
            assert alive and time.monotonic() < deadline, f"see the logs in {self.folder}"
            time.sleep(0.5)

    def start_controllers(self):
        controllers = "deployment,replicaset,statefulset,garbagecollector,disruption"
        options = "--leader-elect=false", "--secure-port=0", f"--controllers={controllers}"
        self.spawn("kube-controller-manager", f"--kubeconfig={self.admin}", *options)

    def install(self, *files):
        """The manifests that we ship, less the pods, which have no kubelet here."""
        shipped = [each for file in files for each in yaml.safe_load_all((DEPLOY / file).read_text())]
        self.apply(*(each for each in shipped if each and each["kind"] not in WORKLOADS))
        self.kubectl("wait", "--for=condition=Established", "crd", "--all", check=False)

    def empty(self):
        """Deletes each kind in one call, where kubectl would make one for each object."""
        for path in EMPTIED:
            self.kubectl("delete", "--raw", f"{path}?gracePeriodSeconds=0")

    def kill(self, name="kube-apiserver"):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def kubectl(self, *arguments, input=None, check=True):
        command = [self.programs["kubectl"], f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache"]
        done = subprocess.run([*command, *arguments], input=input, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout

    def apply(self, *objects):
        self.kubectl("apply", "-f-", input=yaml.safe_dump_all(objects))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "-ojson", "--ignore-not-found", *arguments) or "{}")

    def reasons(self, name):
        """Of the Events about this pod or node, oldest first."""
        found = self.get("events.events.k8s.io", "-A", f"--field-selector=regarding.name={name}")
        return [each["reason"] for each in sorted(found.get("items", []), key=lambda each: each["eventTime"])]


@contextmanager
def control_plane(folder, *files):
    """With the daemon's own manifests installed, and these. Raises Missing."""
    plane = ControlPlane(folder)
    try:
        plane.start_etcd()
        plane.start()
        plane.install("manifests/nri-topology.yaml", *files)
        yield plane
    finally:
        for name in list(plane.processes):
            plane.kill(name)
