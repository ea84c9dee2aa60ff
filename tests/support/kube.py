"""Stand-ins for the Kubernetes API server and for kubelet, and decisions to tell them about."""

import asyncio
import json
import queue
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import grpc

from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.pod import Container, Pod, QoS, Resources
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine, Node

# Cores of two CPUs, L3s of four, and a socket for each node.
TWO_NODES = Machine(
    CpuSet.parse("0-15"),
    *(tuple(CpuSet.of(range(cpu, cpu + size)) for cpu in range(0, 16, size)) for size in (2, 4, 8)),
    nodes=(
        Node(0, CpuSet.parse("0-7"), 20 << 30, {2 << 20: 512}, {0: 10, 1: 21}),
        Node(1, CpuSet.parse("8-15"), 20 << 30, {1 << 30: 2}, {0: 21, 1: 10}),
    ),
)
PINNED = Reason(Code.PINNED, "pinned inside one L3")


def make_pod(name="db", namespace="default", uid=None, **more):
    return Pod(f"sandbox-{name}", uid or f"uid-{name}", namespace, name, QoS.GUARANTEED, **more)


def place(engine, name, cpus, **more):
    pod = make_pod(name, cgroup_parent=f"/kubepods/poduid-{name}", **more)
    engine.run_pod(pod)
    engine.create(
        pod, Container(name, pod.id, "main", Resources(cpus * 1000, cpus * 100_000, memory=1 << 30))
    )
    return engine.view.decision(name)


def decision(class_=Class.EXCLUSIVE, *reasons, cpus="2-5", trigger=Trigger.CREATED, pod=None, **more):
    where = CpuSet.parse(cpus), CpuSet.parse("0")
    return Decision(pod or make_pod(), "main", "id", class_, trigger, reasons or (PINNED,), *where, **more)


def refusal(text="4 CPUs asked, 2 free", code=Code.NO_CPUS, **more):
    return decision(Class.REFUSED, Reason(code, text), cpus="", **more)


async def eventually(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.01)
    return result


@asynccontextmanager
async def running(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    try:
        yield task
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def write_kubeconfig(path, server, user=None, **cluster):
    config = {
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": server, **cluster}}],
        "users": [{"name": "test", "user": user or {}}],
    }
    path.write_text(json.dumps(config))
    return path


def write_exec_plugin(folder, version, status):
    """Return the `exec` of a kubeconfig in this folder. Each run adds its KUBERNETES_EXEC_INFO to `calls`."""
    api_version = f"client.authentication.k8s.io/{version}"
    answer = {"kind": "ExecCredential", "apiVersion": api_version, "status": status}
    (folder / "answer").write_text(json.dumps(answer))
    (folder / "login").write_text('#!/bin/sh\nprintf "%s\\n" "$KUBERNETES_EXEC_INFO" >>"$CALLS"\ncat "$1"\n')
    (folder / "login").chmod(0o755)
    return {
        "apiVersion": api_version,
        "command": "./login",
        "args": [str(folder / "answer")],
        "env": [{"name": "CALLS", "value": str(folder / "calls")}],
        "interactiveMode": "IfAvailable",
    }


class StandInApi(ThreadingHTTPServer):
    """For the failures that a real server cannot be made to show. `mishaps` befall the next Events posted."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.events = {}
        self.mishaps = []
        self.requests = []
        self.keep_alive = False
        self.clients = set()  # addresses
        self.namespaces = {}
        self.watch = queue.SimpleQueue()
        self.topology = None
        self.denied = set()  # plurals
        self.missing = set()  # plurals, or API versions, that are not installed
        self.objects = defaultdict(dict)  # plural -> name, or NAMESPACE/NAME -> object
        self.changes = []  # (plural, type, object); each one's number is its version
        self.changed = threading.Condition()
        self.era = 0
        self.canned = {}  # (method, resource or "watch") -> the status and the bytes to answer with instead
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def handle_error(self, request, address):
        """Clients are cancelled in mid-request."""

    def put(self, body):
        """Store an object of any kind, and tell those who watch."""
        plural, key = _address(body)
        with self.changed:
            change = "MODIFIED" if key in self.objects[plural] else "ADDED"
            self.objects[plural][key] = self._record(plural, change, body)

    def remove(self, body):
        plural, key = _address(body)
        with self.changed:
            self._record(plural, "DELETED", self.objects[plural].pop(key))

    def _record(self, plural, change, body):
        body = body | {"metadata": body["metadata"] | {"resourceVersion": str(len(self.changes) + 1)}}
        self.changes.append((plural, change, json.loads(json.dumps(body))))
        self.changed.notify_all()
        return self.changes[-1][2]

    def end_watches(self):
        with self.changed:
            self.era += 1
            self.changed.notify_all()

    def stop(self):
        self.end_watches()
        self.shutdown()
        self.server_close()

    def reasons(self):
        return [event["reason"] for event in list(self.events.values())]


@contextmanager
def configured_api(folder, monkeypatch):
    """A stand-in API server, which KUBECONFIG names."""
    server = StandInApi()
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(folder / "kubeconfig", server.url)))
    try:
        yield server
    finally:
        server.stop()


def namespace(name, labels):
    return {"metadata": {"name": name, "labels": labels, "resourceVersion": "1"}}


def api_pod(name="db", *containers, node="node-a", namespace="default", metadata=None, status=None, **spec):
    """As the API server gives one. Each container is the `resources` of one, or the whole of it."""
    containers = [
        each if "name" in each else {"name": "main", "resources": each} for each in containers or [{}]
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "uid": f"uid-{name}", **(metadata or {})},
        "spec": {"nodeName": node, "containers": containers, **spec},
        "status": {"phase": "Pending", **(status or {})},
    }


def _address(body):
    metadata = body["metadata"]
    key = "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))
    return body["kind"].lower() + ("es" if body["kind"].endswith("s") else "s"), key


def _locate(path):
    """A path's API version, plural, namespace and name."""
    parts = path.strip("/").split("/")
    start = 2 if parts[0] == "api" else 3
    version, rest, space = "/".join(parts[1:start]), parts[start:], ""
    if len(rest) > 2 and rest[0] == "namespaces":
        space, rest = rest[1], rest[2:]
    return version, rest[0], space, "".join(rest[1:2])


def _selected(body, query):
    for term in filter(None, query.get("fieldSelector", [""])[0].split(",")):
        field, _, wanted = term.partition("=")
        section, _, key = field.removesuffix("!").partition(".")
        if (body.get(section, {}).get(key, "") == wanted) == field.endswith("!"):
            return False
    return True


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def _start(self):
        url = urlsplit(self.path)
        self.server.requests.append((self.command, url.path))
        self.server.clients.add(self.client_address)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        return url.path, parse_qs(url.query), json.loads(body or "{}")

    def _reply(self, status, body):
        line = json.dumps(body).encode() + b"\n"
        if self.server.keep_alive:
            self.protocol_version, self.close_connection = "HTTP/1.1", False
        self.send_response(status)
        if self.server.keep_alive:
            self.send_header("Content-Length", str(len(line)))
        if status == 429:
            self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(line)

    def _canned(self, resource):
        if answer := self.server.canned.get((self.command, resource.rpartition("/")[2])):
            self.send_response(answer[0])
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(answer[1])
        return answer

    def do_POST(self):
        path, _, body = self._start()
        if self._canned(path):
            return None
        if path.endswith("selfsubjectaccessreviews"):
            asked = body["spec"]["resourceAttributes"]
            return self._reply(201, {"status": {"allowed": asked["resource"] not in self.server.denied}})
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if mishap == "hung up":
            return None
        if isinstance(mishap, int):
            return self._reply(mishap, {"code": mishap, "message": "no"})
        if self.server.events.setdefault(body["metadata"]["name"], body) is not body:
            return self._reply(409, {"code": 409, "message": "it exists"})
        return None if mishap == "answer lost" else self._reply(201, body)

    def do_GET(self):
        path, query, _ = self._start()
        if self._canned("watch" if "watch" in query else path):
            return None
        if path.endswith("/events"):
            return self._reply(200, {"items": list(self.server.events.values())})
        if not path.endswith("/namespaces"):
            return self._get_stored(path, query)
        if "watch" not in query:
            items = [namespace(*each) for each in self.server.namespaces.items()]
            return self._reply(200, {"items": items, "metadata": {"resourceVersion": "1"}})
        self.send_response(200)
        self.end_headers()
        while True:
            change, item = self.server.watch.get()
            self.wfile.write(json.dumps({"type": change, "object": item}).encode() + b"\n")
            if change == "ERROR":
                return None

    def _get_stored(self, path, query):
        version, plural, space, name = _locate(path)
        if plural in self.server.denied:
            return self._reply(403, {"code": 403, "message": f"{plural} is forbidden"})
        if {plural, version} & self.server.missing:
            return self._reply(
                404, {"code": 404, "message": "the server could not find the requested resource"}
            )
        if "watch" in query:
            return self._watch(plural, query)
        with self.server.changed:
            stored, now = dict(self.server.objects[plural]), str(len(self.server.changes))
        if name:
            found = stored.get(f"{space}/{name}" if space else name)
            return self._reply(200 if found else 404, found or {"message": f'{plural} "{name}" not found'})
        items = [each for each in stored.values() if _selected(each, query)]
        items = [each for each in items if space in ("", each["metadata"].get("namespace"))]
        return self._reply(200, {"items": items, "metadata": {"resourceVersion": now}})

    def _watch(self, plural, query):
        server, seen = self.server, int(query.get("resourceVersion", [0])[0])
        era = server.era
        self.send_response(200)
        self.end_headers()
        while True:
            with server.changed:
                while len(server.changes) == seen and server.era == era:
                    server.changed.wait()
                if server.era != era:
                    return
                fresh, seen = server.changes[seen:], len(server.changes)
            for _, change, body in (
                each for each in fresh if each[0] == plural and _selected(each[2], query)
            ):
                line = json.dumps({"type": change, "object": body}, ensure_ascii=False)
                self.wfile.write(line.encode() + b"\n")

    def do_PATCH(self):
        path, _, body = self._start()
        if self._canned(path):
            return
        if _locate(path)[1] == "noderesourcetopologies":
            self.server.topology = body
        elif "kind" in body:
            self.server.put(body)
        self._reply(200, body)

    def do_DELETE(self):
        _, plural, space, name = _locate(self._start()[0])
        if plural == "noderesourcetopologies":
            self.server.topology = None
        elif found := self.server.objects[plural].get(f"{space}/{name}" if space else name):
            self.server.remove(found)
        self._reply(200, {})


@contextmanager
def stand_in_kubelet(host_root, answer, allocatable=None):
    """Serves PodResources' List with `answer(context) -> bytes`, and GetAllocatableResources likewise."""
    socket = host_root / "var/lib/kubelet/pod-resources/kubelet.sock"
    socket.parent.mkdir(parents=True, exist_ok=True)
    methods = {"List": grpc.unary_unary_rpc_method_handler(lambda request, context: answer(context))}
    if allocatable:
        handler = grpc.unary_unary_rpc_method_handler(lambda request, context: allocatable(context))
        methods["GetAllocatableResources"] = handler
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)]
    )
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    try:
        yield
    finally:
        server.stop(0).wait()
