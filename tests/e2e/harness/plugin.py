"""Our daemon in the guest, under the systemd unit and the RBAC that we ship."""

import json
import re
import sys

import yaml

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness.node import ALL_NODES
from tests.e2e.harness.process import PROJECT, eventually, execute, lab

UNIT = "nri-topology"
CONFIG = "/etc/nri-topology/config.yaml"
ADMIN_SOCKET = "/run/nri-topology/admin.sock"
KUBECONFIG = "/etc/nri-topology/kubeconfig"
ENVIRONMENT = f"KUBECONFIG={KUBECONFIG} NODE_NAME=localhost"


class Plugin:
    def __init__(self, node, cluster, scratch):
        self._socket = scratch / "admin.sock"
        self.node = node
        self._config = None  # None unless it is running as `start` starts it by default
        self._override = None
        self._cluster = cluster
        self.renew_access()
        node.write("/etc/nri-topology/environment", ENVIRONMENT.replace(" ", "\n"))
        unit = (PROJECT / f"deploy/systemd/{UNIT}.service").read_text()
        node.write(f"/etc/systemd/system/{UNIT}.service", unit)
        quiet = (PROJECT / "deploy/systemd/quiet.conf").read_text()
        node.write(f"/etc/systemd/system/{UNIT}.service.d/quiet.conf", quiet)

    def renew_access(self):
        self.node.write(KUBECONFIG, json.dumps(_kubeconfig(_grant_access(self._cluster))))

    def start(self, config=None, args=""):
        override = (
            f"[Service]\nExecStart=\nExecStart=/usr/local/bin/nri-topology run --config {CONFIG} {args}\n"
        )
        if override != self._override:
            self.node.write(f"/etc/systemd/system/{UNIT}.service.d/lab.conf", override)
            self.node.run("systemctl daemon-reload")
            self._override = override
        self.stop()
        self.node.write(CONFIG, yaml.safe_dump(config or {}))
        self.node.restart(UNIT)
        self.wait_ready()
        self._config = None if args else config or {}

    def ensure_running(self):
        if self._config is None:
            self.start()
        self.wait_ready()
        self.configure({})

    def configure(self, config):
        """Changes the file, and waits for the daemon to have read it."""
        if config != self._config:
            reloads = self._reloads()
            self.node.write(CONFIG, yaml.safe_dump(config))
            eventually(lambda: self._reloads() > reloads)
            self._config = config

    def stop(self):
        self._config = None
        self.node.run(f"systemctl stop {UNIT}")

    def kill(self, wait=True):
        """systemd starts it again."""
        pid = self.node.main_pid(UNIT)
        assert pid, "the plugin was not running"
        self.node.run(f"kill -9 {pid}")
        if wait:
            eventually(lambda: self.node.main_pid(UNIT) not in (0, pid))
            self.wait_ready()

    def reset(self):
        return self.cli("reset")

    def uninstall(self):
        self.stop()
        self.reset()

    def wait_ready(self):
        eventually(lambda: self._get("/readyz"))

    def cli(self, arguments):
        return self.node.run(f"{ENVIRONMENT} NRI_TOPOLOGY_CONFIG={CONFIG} nri-topology {arguments}")

    def status(self):
        """Asked from the host, as starting Python in the guest takes many seconds."""
        lab("forward", self._socket, ADMIN_SOCKET)
        said = execute(
            sys.executable, "-m", "nri_plugin", "status", "-o", "json", "--admin-socket", self._socket
        )
        entries = json.loads(said)["containers"]
        return {(entry["pod"], entry["container"]): entry for entry in entries}

    def assert_agrees_with_kernel(self, timeout=None):
        """Every container is where `status` says, and none runs on another's exclusive CPUs."""

        def agrees():
            said = {key: entry for key, entry in self.status().items() if entry["class"] != "refused"}
            seen = self.node.containers()
            ours = {
                (key, each["cpus"], each["mems"] if each["memoryBound"] else str(ALL_NODES))
                for key, each in said.items()
            }
            kernels = {(key, str(each.cpus), str(each.mems)) for key, each in seen.items()}
            assert ours == kernels, f"status has {ours - kernels}, and the kernel {kernels - ours}"
            for key in (key for key, entry in said.items() if entry["class"] in ("exclusive", "mixed")):
                others = CpuSet.union(each.cpus for other, each in seen.items() if other != key)
                exclusive = seen[key].cpus - CpuSet.parse(said[key].get("sharedCpus", ""))
                assert not exclusive & others, f"{key} is not alone in {seen}"
            return [said]

        return eventually(agrees, timeout)[0]

    def metric(self, name, *labels):
        """The sum of the samples whose labels hold all of the given texts."""
        samples = re.findall(rf"^(?:nri_topology_)?{name}(\{{.*\}})? (\S+)$", self._get("/metrics"), re.M)
        return sum(float(value) for found, value in samples if all(label in found for label in labels))

    def log(self):
        """What it has logged since the last call."""
        cursor = "--cursor-file /var/tmp/plugin-log-cursor"
        return self.node.run(f"journalctl -q -o cat -u {UNIT} {cursor}")

    def _reloads(self):
        return self.node.run(f"journalctl -q -o cat -u {UNIT}").count(" config: ")

    def _get(self, path):
        return self.node.run(f"busybox wget -q -T 30 -O - http://127.0.0.1:9847{path}")


def _grant_access(cluster):
    """Applies the shipped RBAC, and returns a token of its service account."""
    files = sorted((PROJECT / "deploy/manifests").glob("*.yaml"))
    documents = [each for file in files for each in yaml.safe_load_all(file.read_text()) if each]
    kinds = ("Namespace", "ServiceAccount", "ClusterRole", "ClusterRoleBinding")
    cluster.apply(*(each for each in documents if each["kind"] in kinds))
    account = next(each["metadata"] for each in documents if each["kind"] == "ServiceAccount")
    token = cluster.kubectl("create", "token", account["name"], "-n", account["namespace"], "--duration=24h")
    return token.strip()


def _kubeconfig(token):
    server = {"server": "https://10.0.2.100:6443", "certificate-authority": "/etc/kubernetes/ca.crt"}
    return {
        "current-context": "lab",
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        "clusters": [{"name": "lab", "cluster": server}],
        "users": [{"name": "lab", "user": {"token": token}}],
    }
