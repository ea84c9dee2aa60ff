"""Just enough of the Kubernetes API and of kubelet to make the daemon load and use its clients."""

import json
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import grpc

from nri_plugin.kubelet.podresources import LIST, SOCKET
from nri_plugin.kubelet.settings import DEFAULT_ROOT_DIR


@contextmanager
def api_server(kubeconfig: Path, calls: Counter[str]) -> Iterator[None]:
    """On loopback. Lists are empty, watches stay silent, and writes are echoed."""
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self) -> None:
            if "watch=" in self.path:
                calls["namespace watch"] += 1
                self.send_response(200)
                self.end_headers()
                closing.wait()
            else:
                self._answer(b'{"metadata": {"resourceVersion": "1"}, "items": []}')

        def do_POST(self) -> None:
            calls["Events" if "/events" in self.path else "NodeResourceTopology"] += 1
            self._answer(self.rfile.read(int(self.headers["Content-Length"])))

        do_PATCH = do_POST

        def _answer(self, body: bytes) -> None:
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        def handle_error(self, *details: object) -> None:
            """The daemon is killed in the middle of its calls. `calls` shows whether they worked."""

    with Server(("127.0.0.1", 0), Handler) as server:
        config = {
            "current-context": "bench",
            "contexts": [{"name": "bench", "context": {"cluster": "bench", "user": "bench"}}],
            "clusters": [{"name": "bench", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "bench", "user": {}}],
        }
        kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=server.serve_forever).start()
        try:
            yield
        finally:
            closing.set()
            server.shutdown()


@contextmanager
def pod_resources(host_root: Path, calls: Counter[str]) -> Iterator[None]:
    """Says that no pod has devices."""

    def list_pods(request: bytes, context: object) -> bytes:
        calls["PodResources"] += 1
        return b""

    socket = host_root / DEFAULT_ROOT_DIR.lstrip("/") / SOCKET
    socket.parent.mkdir(parents=True)
    _, service, method = LIST.split("/")
    methods = {method: grpc.unary_unary_rpc_method_handler(list_pods)}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler(service, methods)])
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()
