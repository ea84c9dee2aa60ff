"""Changes that have no reply to ride on, the moment to register, and the check against the kernel."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from grpclib import GRPCError, Status

from nri_plugin.model.outputs import Topic
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.service import audit
from nri_plugin.sim.hostroot import write_files
from nri_plugin.sim.kubelet import Size
from nri_plugin.sim.link import CONTAINERD_1_7, Release
from nri_plugin.topology.cpuset import CpuSet
from tests.support.cri import FakeRuntime
from tests.support.kube import api_pod, configured_api
from tests.support.nri import eventually, grid

cpus = CpuSet.parse
MOVE = "reservedCPUs: 0-3"


class Containerd(FakeRuntime):
    """Its CRI socket. As in the real one, each update comes back to the plugin through NRI."""

    def __init__(self, node, folder):
        super().__init__(folder)
        self._node, self.failures = node, 0

    def _unary(self, method, answer):
        async def update(stream):
            self.updates.append(request := await stream.recv_message())
            if len(self.updates) <= self.failures:
                raise GRPCError(Status.UNKNOWN, "runc is sulking")
            cpu = {"cpus": request.linux.cpuset_cpus, "mems": request.linux.cpuset_mems}
            await self._node.runtime.update(request.container_id, api.LinuxResources(cpu=cpu))
            await stream.send_message(cri.Empty())

        return update if method == "UpdateContainerResources" else super()._unary(method, answer)


@pytest.fixture
async def with_cri(boot):
    async with AsyncExitStack() as stack:

        async def with_cri():
            node = await boot(grid(1, 8), daemon=False)
            (folder := node.sim.root / "run/containerd").mkdir(parents=True)
            await (containerd := Containerd(node, folder)).start()
            stack.push_async_callback(containerd.stop)
            (folder / "cri.sock").rename(folder / "containerd.sock")
            await node.start_daemon()
            return node, containerd

        yield with_cri


@pytest.fixture
def server(nothing_real, tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "node-a")
    with configured_api(tmp_path, monkeypatch) as found:
        yield found


def stopping(container):
    sandbox = container.pod.sandbox
    return api_pod(sandbox.name, metadata={"uid": sandbox.uid, "deletionTimestamp": "2030-01-01T00:00:00Z"})


def said(notices, topic, words):
    return any(each.topic is topic and words in each.text for each in notices)


@pytest.mark.parametrize("failures", [0, 2])
async def test_a_move_goes_through_cri_with_no_reconnection(with_cri, failures):
    node, containerd = await with_cri()
    db, containerd.failures = await node.start("db", 2), failures
    node.sim.config.write_text(MOVE)
    await eventually(lambda: db.cpus <= cpus("4-7"))
    assert (len(containerd.updates), node.runtime.synchronizations) == (failures + 1, 1)
    assert (len(db.cpus), db.quota) == (2, -1)


async def test_with_no_cri_socket_it_reconnects_only_once_nothing_is_stopping(server, boot, notices):
    node = await boot(grid(1, 8))
    db, slow = await node.start("db", 2), await node.burstable("slow")
    server.put(stopping(slow))
    await asyncio.sleep(0.5)
    node.sim.config.write_text(MOVE)
    await eventually(lambda: said(notices, Topic.UPDATES, "default/slow"))
    assert node.runtime.synchronizations == 1
    server.remove(stopping(slow))
    await eventually(lambda: db.cpus <= cpus("4-7"))


async def test_a_start_waits_for_a_stop_that_is_under_way(server, boot, notices):
    node = await boot(grid(1, 8), daemon=False)
    server.put(pod := stopping(await node.burstable("slow")))
    starting = asyncio.create_task(node.start_daemon())
    await eventually(lambda: said(notices, Topic.RUNTIME, "default/slow has yet to stop"))
    assert node.runtime.synchronizations == 0
    server.remove(pod)
    await starting


async def test_a_second_daemon_does_not_register(boot, notices):
    node = await boot(grid(1, 8))
    other = type(node)(node.sim)
    second = asyncio.create_task(other.start_daemon())
    await eventually(lambda: said(notices, Topic.RUNTIME, "another nri-topology daemon"))
    assert len((await node.start("db", 2)).cpus) == 2 and node.runtime.synchronizations == 1
    await node.stop_daemon()
    await second
    await other.stop_daemon()


async def test_a_pin_that_the_kernel_does_not_have_is_sent_again_and_then_a_warning(with_cri, monkeypatch):
    monkeypatch.setattr(audit, "LOOK_AGAIN", (0.01, 0.01, 0.01))
    monkeypatch.setattr(audit, "PASS_INTERVAL", 0.05)
    monkeypatch.setattr(audit, "_DUTY", 1)
    node, containerd = await with_cri()
    db = await node.start("db", 2)

    async def warnings_become(expected):
        async with asyncio.timeout(60):
            while (
                any("the kernel has CPUs 0-7" in each for each in (await node.view("db")).warnings)
                != expected
            ):
                await asyncio.sleep(0.02)

    write_files(cgroup := node.kubelet.cgroup(db.spec.linux.cgroups_path), {"cpuset.cpus": "0-7"})
    await warnings_become(True)
    assert containerd.updates
    write_files(cgroup, {"cpuset.cpus": str(db.cpus)})
    await warnings_become(False)


async def test_only_the_cpus_of_kubepods_are_handed_out(boot):
    node = await boot(grid(1, 8), daemon=False)
    write_files(node.kubelet.cgroup("/kubepods"), {"cpuset.cpus": "4-7", "cpuset.cpus.effective": "4-7"})
    await node.start_daemon()
    db = await node.start("db", 2)
    assert len(db.cpus) == 2 and db.cpus <= cpus("4-7")


async def test_a_creation_that_synchronize_leaves_out_keeps_its_cpus(boot):
    node = await boot(grid(1, 8), release=CONTAINERD_1_7)
    pod = await node.kubelet.run_pod("slow", Size(2))
    linux = api.LinuxContainer(resources=Size(2).resources(pod.qos))
    await node.runtime.create(
        slow := api.Container(id="slow", pod_sandbox_id=pod.sandbox.id, name="main", linux=linux), start=False
    )
    del node.runtime.containers["slow"]
    node.runtime.plugin.connection.close()
    await node.runtime.synchronized(2)
    assert not (await node.start("next", 2)).cpus & cpus(slow.linux.resources.cpu.cpus)


async def test_after_a_restart_of_cri_o_the_kernels_size_wins(boot):
    node = await boot(grid(1, 12), release=Release("cri-o", "1.33.0"))
    db = await node.start("db", 2)
    as_created = api.LinuxResources.FromString(db.spec.linux.resources.SerializeToString())
    await db.resize(6)
    grown = db.cpus
    await node.stop_daemon()
    write_files(
        node.kubelet.cgroup(db.spec.linux.cgroups_path), {"cpuset.cpus": str(grown), "cpu.max": "max 100000"}
    )
    db.spec.linux.resources.CopyFrom(as_created)
    await node.start_daemon()
    assert not (await node.start("next", 4)).cpus & grown
