"""A CRI server, on a unix socket, TCP or a named pipe, whose kernel can differ from its records."""

import asyncio
import itertools
import json
import sys
import uuid
from collections import Counter
from dataclasses import dataclass

from grpclib.const import Cardinality, Handler, Status
from grpclib.exceptions import GRPCError
from grpclib.server import Server

from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.topology.cpuset import EMPTY, CpuSet

GIB = 1 << 30


def linux(cpu=0.0, *, limit=None, memory=GIB, **more):
    """What kubelet sends for a container that requests `cpu`."""
    return cri.ContainerResources(
        linux=cri.LinuxContainerResources(
            cpu_shares=max(int(cpu * 1024), 2),
            cpu_quota=round((cpu if limit is None else limit) * 100_000),
            cpu_period=100_000,
            memory_limit_in_bytes=memory,
            **more,
        )
    )


def windows(limit=0.0, *, machine_cpus=96, memory=GIB):
    """What kubelet sends for a container with these limits."""
    rate = min(max(10 * round(limit * 1000) // machine_cpus, 1), 10_000) if limit else 0
    return cri.ContainerResources(
        windows=cri.WindowsContainerResources(cpu_maximum=rate, memory_limit_in_bytes=memory)
    )


def cgroup_info(qos):
    parent = {"guaranteed": "/kubepods"}.get(qos, f"/kubepods/{qos}")
    return {"config": {"linux": {"cgroup_parent": f"{parent}/pod{uuid.uuid4()}"}}}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


@dataclass
class FakeContainer:
    listed: cri.Container
    resources: cri.ContainerResources
    cpus: CpuSet = EMPTY  # in the kernel
    spec: dict | None = None  # its OCI spec, which a verbose status shows

    @property
    def id(self):
        return self.listed.id

    @property
    def masks(self):
        return {each.cpu_group: each.cpu_mask for each in self.resources.windows.affinity_cpus}


class FakeRuntime:
    """An update replaces all resources, the strictest reading of CRI, and is lost on a starting container."""

    def __init__(self, directory, name="containerd", version="v2.3.3"):
        self.name, self.version = name, version
        self.pods, self.ready, self.containers = {}, set(), {}
        self.calls = Counter()
        self.updates = []
        self.faults = {}  # (method, container id or "") -> "fail", "hang" or "ignore"
        self._directory, self._pipe = directory, uuid.uuid4().hex
        self._subscribers, self._connections = [], []
        self._serial = itertools.count(1)

    def add_pod(self, name, info=None, annotations=None, labels=None, handler=""):
        status = cri.PodSandboxStatus(
            id=f"sandbox-{name}",
            metadata=cri.PodSandboxMetadata(name=name, uid=f"uid-{name}", namespace="default"),
            labels=labels,
            annotations=annotations,
            runtime_handler=handler,
        )
        verbose = {} if info is None else {"info": json.dumps(info)}
        self.pods[status.id] = cri.PodSandboxStatusResponse(status=status, info=verbose)
        self.ready.add(status.id)
        return status.id

    def add_container(self, pod_id, resources, name="main", state=cri.CONTAINER_RUNNING):
        serial = next(self._serial)
        listed = cri.Container(
            id=f"{self._pipe}{serial}", pod_sandbox_id=pod_id, metadata={"name": name}, created_at=serial
        )
        container = self.containers[listed.id] = FakeContainer(listed, resources)
        self.set_state(container, state)
        return container

    def run(self, name, resources, qos="guaranteed", **pod):
        if resources.HasField("linux"):
            pod.setdefault("info", cgroup_info(qos))
        return self.add_container(self.add_pod(name, **pod), resources)

    def set_state(self, container, state):
        container.listed.state = state
        for subscriber in self._subscribers:
            subscriber.put_nowait(cri.Empty())

    def updates_of(self, container):
        return [update for update in self.updates if update.container_id == container.id]

    async def listed(self, times=3):
        """Wait until the client has been round its loop."""
        target = self.calls["ListContainers"] + times
        await until(lambda: self.calls["ListContainers"] >= target)

    async def start(self, *, tcp=False):
        self._server = Server([self])
        make_protocol = self._server._protocol_factory

        def accept():
            self._connections.append(make_protocol())
            return self._connections[-1]

        loop = asyncio.get_running_loop()
        if tcp:
            self._listener = await loop.create_server(accept, "127.0.0.1", 0)
            self.endpoint = f"tcp://127.0.0.1:{self._listener.sockets[0].getsockname()[1]}"
        elif sys.platform == "win32":
            [self._listener] = await loop.start_serving_pipe(accept, rf"\\.\pipe\{self._pipe}")
            self.endpoint = f"npipe:////./pipe/{self._pipe}"
        else:
            self._listener = await loop.create_unix_server(accept, self._directory / "cri.sock")
            self.endpoint = f"unix://{self._directory}/cri.sock"

    async def stop(self):
        self._listener.close()
        for connection in self._connections:
            if hasattr(connection, "processor"):
                connection.processor.close()
        self._connections.clear()
        await asyncio.sleep(0)

    def __mapping__(self):
        methods = {
            "Version": (self._version, cri.Empty, cri.VersionResponse),
            "ListPodSandbox": (self._list_pods, cri.Empty, cri.ListPodSandboxResponse),
            "PodSandboxStatus": (self._pod_status, cri.StatusRequest, cri.PodSandboxStatusResponse),
            "ListContainers": (self._list_containers, cri.Empty, cri.ListContainersResponse),
            "ContainerStatus": (self._container_status, cri.StatusRequest, cri.ContainerStatusResponse),
            "UpdateContainerResources": (self._update, cri.UpdateContainerResourcesRequest, cri.Empty),
        }
        handlers = {
            name: Handler(self._unary(name, answer), Cardinality.UNARY_UNARY, request, response)
            for name, (answer, request, response) in methods.items()
        }
        handlers["GetContainerEvents"] = Handler(self._events, Cardinality.UNARY_STREAM, cri.Empty, cri.Empty)
        return {f"/runtime.v1.RuntimeService/{name}": handler for name, handler in handlers.items()}

    def _unary(self, method, answer):
        async def handle(stream):
            request = await stream.recv_message()
            self.calls[method] += 1
            key = method, getattr(request, "id", getattr(request, "container_id", ""))
            await until(lambda: self.faults.get(key) != "hang")
            if self.faults.get(key) == "fail":
                raise GRPCError(Status.UNKNOWN, "the shim is sulking")
            await stream.send_message(cri.Empty() if self.faults.get(key) == "ignore" else answer(request))

        return handle

    async def _events(self, stream):
        self.calls["GetContainerEvents"] += 1
        if ("GetContainerEvents", "") in self.faults:
            raise GRPCError(Status.UNIMPLEMENTED)
        self._subscribers.append(queue := asyncio.Queue())
        while True:
            await stream.send_message(await queue.get())

    def _version(self, request):
        return cri.VersionResponse(runtime_name=self.name, runtime_version=self.version)

    def _list_pods(self, request):
        states = {id_: cri.SANDBOX_READY if id_ in self.ready else cri.SANDBOX_NOTREADY for id_ in self.pods}
        return cri.ListPodSandboxResponse(
            items=[{"id": id_, "state": state} for id_, state in states.items()]
        )

    def _pod_status(self, request):
        answer = self.pods[request.id]
        return answer if request.verbose else cri.PodSandboxStatusResponse(status=answer.status)

    def _list_containers(self, request):
        return cri.ListContainersResponse(
            containers=[each.listed for each in reversed(self.containers.values())]
        )

    def _container_status(self, request):
        if request.id not in self.containers:
            raise GRPCError(Status.NOT_FOUND, "no such container")
        container = self.containers[request.id]
        status = cri.ContainerStatus(state=container.listed.state, resources=container.resources)
        verbose = request.verbose and container.spec
        info = {"info": json.dumps({"runtimeSpec": container.spec})} if verbose else {}
        return cri.ContainerStatusResponse(status=status, info=info)

    def _update(self, request):
        self.updates.append(request)
        container = self.containers[request.container_id]
        system = "windows" if request.HasField("windows") else "linux"
        container.resources = cri.ContainerResources(**{system: getattr(request, system)})
        if container.listed.state == cri.CONTAINER_RUNNING:
            on_windows = CpuSet(sum(mask << 64 * group for group, mask in container.masks.items()))
            container.cpus = on_windows or CpuSet.parse(request.linux.cpuset_cpus)
        return cri.Empty()
