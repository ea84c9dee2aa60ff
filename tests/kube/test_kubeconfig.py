"""A kubeconfig is read as kubectl reads it. tests/apiserver compares the two against a real server."""

import json
import os
import select
import socket
import ssl
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import aclosing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from nri_plugin.formats.kinds import NODES
from nri_plugin.kube import kubeconfig
from nri_plugin.kube.client import Api
from nri_plugin.kube.kubeconfig import service_context, user_context
from nri_plugin.kube.proxy import proxy_from_environment
from nri_plugin.support.text import BadInput
from tests.support.command import command
from tests.support.kube import write_exec_plugin, write_kubeconfig

NAME = "api.cluster.test"


class Handler(BaseHTTPRequestHandler):
    """An API server that records who calls, and a proxy that leads only to that server."""

    protocol_version = "HTTP/1.1"

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        certificate = self.connection.getpeercert() if hasattr(self.connection, "getpeercert") else None
        self.server.headers.append(self.headers)
        self.server.callers.append(
            certificate["subject"][0][0][1] if certificate else self.headers["Authorization"]
        )
        self.send_response(401 if self.server.callers[-1] in self.server.revoked else 200)
        self.send_header("Content-Length", "13")
        self.end_headers()
        self.wfile.write(b'{"items": []}')

    def do_CONNECT(self):
        self.server.callers.append(self.path)
        self.send_response(200)
        self.end_headers()
        with socket.create_connection(self.server.upstream) as upstream:
            other = {self.connection: upstream, upstream: self.connection}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[ready].sendall(data)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Self-signed certificates: NAME.crt and NAME.key."""
    folder = tmp_path_factory.mktemp("keys")
    for name in NAME, "alice", "bob":
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
        names = f"-subj /CN={name} -addext subjectAltName=DNS:{name} -keyout {name}.key -out {name}.crt"
        subprocess.run(f"{request} {names}".split(), cwd=folder, check=True, capture_output=True)
    return folder


def serve(request, tls=None):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.callers, server.headers, server.revoked = [], [], set()
    if tls:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    request.addfinalizer(server.server_close)
    request.addfinalizer(server.shutdown)
    return server


@pytest.fixture
def server(request, keys, tmp_path, monkeypatch):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(keys / f"{NAME}.crt", keys / f"{NAME}.key")
    tls.load_verify_locations(cadata=(keys / "alice.crt").read_text() + (keys / "bob.crt").read_text())
    tls.verify_mode = ssl.CERT_OPTIONAL
    server = serve(request, tls)

    def configure(user=None, url=f"https://127.0.0.1:{server.server_port}", **cluster):
        cluster = {"certificate-authority": str(keys / f"{NAME}.crt"), "tls-server-name": NAME} | cluster
        monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "config", url, user, **cluster)))

    server.configure = configure
    return server


@pytest.fixture
def proxy(request, server):
    proxy = serve(request)
    proxy.upstream, proxy.url = server.server_address, f"http://127.0.0.1:{proxy.server_port}"
    return proxy


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith("KUBE"):
            monkeypatch.delenv(name)


def test_the_default_is_in_the_home_directory(tmp_path):
    with pytest.raises(BadInput, match=r"no kubeconfig at .*\.kube"):
        user_context(None, None)
    (tmp_path / ".kube").mkdir()
    write_kubeconfig(tmp_path / ".kube/config", "https://127.0.0.1:1")
    assert user_context(None, None).cluster.server == "https://127.0.0.1:1"


def test_the_first_file_wins_and_each_has_its_own_relative_paths(tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    first = {
        "current-context": "mine",
        "clusters": None,
        "contexts": [{"name": "mine", "context": {"cluster": "test", "user": "test", "namespace": "team"}}],
        "users": [{"name": "test", "user": {"token": "first"}}],
    }
    (tmp_path / "first").write_text("\ufeff" + json.dumps(first))
    second = tmp_path / "other/second"
    write_kubeconfig(second, "https://127.0.0.1:2", {"as": "second"}, **{"certificate-authority": "ca.crt"})
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(map(str, (tmp_path / "no", tmp_path / "first", second))))
    context = user_context(None, None)
    assert context == service_context()
    assert (context.namespace, context.user.token, context.user.as_user) == ("team", "first", "")
    assert context.cluster.certificate_authority == str(tmp_path / "other/ca.crt")
    with pytest.raises(BadInput, match=r"no context 'mien'.*mine"):
        user_context(None, "mien")


def test_a_pod_uses_its_service_account(tmp_path, monkeypatch):
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "::1")
    context = service_context()
    assert (context.cluster.server, context.user.token_file) == ("https://[::1]:443", str(tmp_path / "token"))
    assert user_context(None, None) == context


@pytest.mark.parametrize("text", ["users: [{token: secret", "[1]", "users: [1]", "users: [{user: {}}]", "\0"])
def test_a_bad_file_is_named_but_not_quoted(tmp_path, text):
    (tmp_path / "bad").write_text(text)
    done = command("nodes", "--kubeconfig", tmp_path / "bad")
    assert done.status == 2 and "cannot be read" in done.err and "secret" not in done.err


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_an_exec_plugin_beside_the_kubeconfig_is_told_of_the_cluster(server, keys, tmp_path, version):
    plugin = write_exec_plugin(tmp_path, version, {"token": "issued"}) | {"provideClusterInfo": True}
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "us"}}
    server.configure({"exec": plugin}, extensions=[extension])
    assert (command("nodes").status, server.callers) == (0, ["Bearer issued"])
    assert json.loads((tmp_path / "calls").read_text())["spec"] == {
        "interactive": False,
        "cluster": {
            "server": f"https://127.0.0.1:{server.server_port}",
            "tls-server-name": NAME,
            "certificate-authority-data": b64encode((keys / f"{NAME}.crt").read_bytes()).decode(),
            "config": {"audience": "us"},
        },
    }


def test_an_exec_plugin_may_give_a_certificate(server, keys, tmp_path):
    certificate, key = ((keys / f"bob.{kind}").read_text() for kind in ("crt", "key"))
    status = {"clientCertificateData": certificate, "clientKeyData": key}
    server.configure({"exec": write_exec_plugin(tmp_path, "v1", status)})
    assert (command("nodes").status, server.callers) == (0, ["bob"])


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"interactiveMode": "Always"}, "not a terminal"),
        ({"command": "./absent", "installHint": "Ask IT."}, "Ask IT."),
        ({"command": sys.executable, "args": ["-c", "exit(3)"]}, "status 3"),
        ({"command": sys.executable, "args": ["-c", "print(1)"]}, "no ExecCredential"),
        ({"apiVersion": "client.authentication.k8s.io/v1beta1"}, "answered in"),
        ({"apiVersion": "client.authentication.k8s.io/v1alpha1"}, "apiVersion"),
    ],
)
def test_a_failed_plugin_stops_the_command(server, tmp_path, change, complaint):
    server.configure({"exec": write_exec_plugin(tmp_path, "v1", {"token": "issued"}) | change})
    done = command("nodes")
    assert (done.status, server.callers) == (2, []) and complaint in " ".join(done.err.split())


@pytest.mark.parametrize(
    ("expiry", "runs"), [(None, 2), ("2999-01-01T00:00:00Z", 2), ("2001-01-01T00:00:00Z", 3)]
)
async def test_a_plugin_runs_again_once_its_token_expires_or_is_rejected(server, tmp_path, expiry, runs):
    server.configure(
        {"exec": write_exec_plugin(tmp_path, "v1", {"token": "a", "expirationTimestamp": expiry})}
    )
    async with aclosing(Api()) as api:
        await api.list_all(NODES)
        await api.list_all(NODES)
        server.revoked.add("Bearer a")
        write_exec_plugin(tmp_path, "v1", {"token": "b"})
        await api.list_all(NODES)
    assert (server.callers[-1], len((tmp_path / "calls").read_text().splitlines())) == ("Bearer b", runs)


async def test_rotated_files_are_used_at_the_next_request(server, keys, tmp_path):
    server.configure({"client-certificate": "my.crt", "client-key": "my.key", "tokenFile": "token"})
    async with aclosing(Api()) as api:
        for name in "alice", "bob":
            (tmp_path / "token").write_text(f"{name}\n")
            for kind in "crt", "key":
                (tmp_path / f"my.{kind}").write_bytes((keys / f"{name}.{kind}").read_bytes())
            await api.list_all(NODES)
    assert server.callers == ["alice", "bob"]
    assert [each["Authorization"] for each in server.headers] == ["Bearer alice", "Bearer bob"]


def test_impersonation_is_sent_whole_or_refused(server):
    others = {"as-uid": "7", "as-groups": ["a", "b"], "as-user-extra": {"acme.com/project": ["x", "y"]}}
    server.configure(others)
    assert (command("nodes").status, server.callers) == (2, [])
    server.configure({"as": "viewer"} | others)
    command("nodes")
    sent = [f"{name[12:]}={value}" for name, value in server.headers[0].items() if name.startswith("Imp")]
    project = "Extra-acme.com%2Fproject"
    assert sent == ["User=viewer", "Uid=7", "Group=a", "Group=b", f"{project}=x", f"{project}=y"]


def test_a_server_with_another_name_is_refused(server):
    server.configure(**{"tls-server-name": None})
    assert "CERTIFICATE_VERIFY_FAILED" in command("nodes").err and not server.callers


def test_proxy_url_and_for_commands_alone_https_proxy(server, proxy, monkeypatch):
    server.configure(**{"proxy-url": proxy.url})
    assert command("nodes").status == 0
    monkeypatch.setenv("HTTPS_PROXY", proxy.url)
    server.configure(url=f"https://{NAME}")
    assert command("nodes").status == 0
    assert proxy.callers == [f"127.0.0.1:{server.server_port}", f"{NAME}:443"]
    assert service_context().environment_proxy == ""


def test_no_token_crosses_a_network_in_the_clear(server, proxy):
    server.configure({"token": "secret"}, f"http://{NAME}", **{"proxy-url": proxy.url})
    assert (command("nodes").status, proxy.callers) == (0, [None])


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("a.b.test", "", False),
        ("a.b.test", "*", True),
        ("a.b.test", "x, B.test", True),
        ("a.b.test", "*.b.test", True),
        ("b.test", ".b.test", False),
        ("ab.test", "b.test", False),
        ("b.test:6443", "b.test:6443", True),
        ("b.test", "b.test:6443", False),
        ("192.0.2.7", "192.0.2.0/24", True),
        ("192.0.2.7", "192.0.2.8", False),
        ("[2001:db8::1]", "[2001:db8::1]:443", True),
        ("127.0.0.2", "", True),
        ("localhost", "", True),
    ],
)
def test_no_proxy(monkeypatch, host, no_proxy, direct):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_from_environment(f"https://{host}") == ("" if direct else "http://proxy.test:3128")
