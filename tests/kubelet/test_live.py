"""Asking a mock kubelet for its settings."""

import json
import os
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest

from nri_plugin.kubelet import configz, live, peer
from nri_plugin.kubelet.podresources_pb2 import Allocatable
from nri_plugin.kubelet.settings import KubeletReader, read_kubelet
from tests.support.machines import write_files

SOCKET = "var/lib/kubelet/pod-resources/kubelet.sock"


def certificate(directory, name):
    pem = directory / f"{name}.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *names, "-keyout", pem, "-out", pem], check=True, capture_output=True)
    return pem


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.tokens.append(self.headers["Authorization"])
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.page).encode())

    def log_message(self, *_):
        pass


class Server(HTTPServer):
    def __init__(self, pem, page):
        super().__init__(("127.0.0.1", 0), Handler)
        self.page, self.status, self.statuses, self.tokens = page, 200, [], []
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(pem)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("r")
    write_files(root, {SOCKET: "", "run/nri-topology/other": "", "sys/fs/cgroup/kubepods/pod1/cpu.max": ""})
    return root


@pytest.fixture
def serve(tmp_path, monkeypatch, request):
    """Call it to start a kubelet, and an API server whose Node names that kubelet's port."""

    def start(self_signed=False, **config):
        trusted = certificate(tmp_path, "ca")
        kubelet = Server(certificate(tmp_path, "own") if self_signed else trusted, {"kubeletconfig": config})
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.server_port}},
        }
        api = Server(trusted, {"status": status})
        request.addfinalizer(kubelet.stop)
        request.addfinalizer(api.stop)
        write_files(tmp_path, {"token": "secret", "ca.crt": trusted.read_text()})
        monkeypatch.setattr(configz, "ACCOUNT", tmp_path)
        monkeypatch.delenv("KUBECONFIG", raising=False)
        monkeypatch.setenv("NODE_NAME", "node")
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.server_port))
        return kubelet, api

    return start


def restart(root):
    before = (root / SOCKET).stat().st_ctime_ns
    while (root / SOCKET).stat().st_ctime_ns == before:
        (root / SOCKET).touch()


def test_live_settings_beat_files_and_follow_a_restart(root, serve):
    kubelet, _ = serve(reservedSystemCPUs="0-3", cpuManagerPolicy="none", kubeReserved={"cpu": "1"})
    write_files(root, {"var/lib/kubelet/config.yaml": "cpuManagerPolicy: static"})
    reader = KubeletReader(root)
    facts = reader.read()
    assert (str(facts.reserved_cpus), facts.reserved_millicpu, facts.static_cpu_policy) == (
        "0-3",
        1000,
        False,
    )
    assert (reader.read(), reader.due, kubelet.tokens) == (facts, False, ["Bearer secret"])

    kubelet.page["kubeletconfig"] |= {"cpuManagerPolicy": "static", "memoryManagerPolicy": "Static"}
    restart(root)
    assert reader.due
    settings = reader.read().for_placement()
    assert settings.static_cpu_policy and settings.static_memory_policy


def test_the_last_answer_holds_while_nobody_answers_even_in_a_new_process(root, serve):
    _, api = serve(reservedSystemCPUs="0-3")
    read_kubelet(root)
    api.status = 503
    restart(root)
    assert str(read_kubelet(root).reserved_cpus) == "0-3"


def test_the_first_reading_waits_for_a_kubelet_that_is_not_ready(root, serve):
    kubelet, _ = serve(reservedSystemCPUs="0-3")
    kubelet.statuses = [500]
    assert str(KubeletReader(root).wait().reserved_cpus) == "0-3"


@pytest.mark.parametrize("status", [403, 404])
def test_files_stand_in_for_a_page_that_is_forbidden_or_off(root, serve, status):
    kubelet, _ = serve()
    kubelet.status = status
    facts = KubeletReader(root).wait()
    assert (facts.config_seen, facts.evident, len(kubelet.tokens)) == (False, True, 1)
    assert str(status) in facts.configz_failure
    write_files(root, {"etc/kubernetes/kubelet/config": "reservedSystemCPUs: 2"})
    assert str(read_kubelet(root).reserved_cpus) == "2"


def test_files_replace_the_last_answer_once_the_page_is_off(root, serve):
    kubelet, _ = serve(reservedSystemCPUs="0-3")
    read_kubelet(root)
    kubelet.status = 404
    restart(root)
    facts = read_kubelet(root)
    assert (str(facts.reserved_cpus), facts.config_seen) == ("0-3", False)
    write_files(root, {"etc/kubernetes/kubelet/config": "maxPods: 17"})
    assert not read_kubelet(root).reserved_cpus


@pytest.mark.parametrize(
    ("uid", "cgroup", "trusted"),
    [
        (0, "system.slice/kubelet.service", True),
        (0, "podruntime/kubelet", True),
        (1000, "system.slice/web.service", False),
        (0, "kubepods/pod1", False),
        (0, "platform.slice/cri-containerd-1.scope", False),
    ],
)
def test_a_self_signed_listener_gets_the_token_only_as_a_host_service(
    root, serve, monkeypatch, uid, cgroup, trusted
):
    kubelet, _ = serve(self_signed=True, reservedSystemCPUs="0-3")
    (directory := root / "sys/fs/cgroup" / cgroup).mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(peer, "peer_of", lambda _: (uid, directory.stat().st_ino))
    assert (bool(read_kubelet(root).reserved_cpus), bool(kubelet.tokens)) == (trusted, trusted)


def test_the_kernel_names_the_owner_of_a_connection():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0],
    ):
        try:
            uid, _ = peer.peer_of(client)
        except OSError as error:
            pytest.skip(f"this kernel cannot say: {error}")
    assert uid == os.geteuid()


def test_static_policies_show_in_the_pod_resources_api(root, monkeypatch):
    replies = [Allocatable()]
    method = grpc.unary_unary_rpc_method_handler(lambda *_: replies[-1].SerializeToString())
    service = grpc.method_handlers_generic_handler(
        "v1.PodResourcesLister", {"GetAllocatableResources": method}
    )
    server = grpc.server(ThreadPoolExecutor(1), [service])
    (root / SOCKET).unlink()
    server.add_insecure_port(f"unix:{root / SOCKET}")
    server.start()
    reader = KubeletReader(root)

    def after_restart(reply):
        replies.append(reply)
        restart(root)
        facts = reader.read()
        return facts.policy_seen, facts.static_cpu_policy, facts.static_memory_policy

    try:
        assert after_restart(Allocatable()) == (True, False, False)
        assert after_restart(Allocatable(cpu_ids=[2, 3], memory=[{}])) == (True, True, True)
        assert after_restart(Allocatable()) == (True, True, True)  # its managers may not have started yet
        monkeypatch.setattr(live, "_STARTING_SECONDS", 0)
        assert after_restart(Allocatable()) == (True, False, False)
    finally:
        server.stop(0).wait()
