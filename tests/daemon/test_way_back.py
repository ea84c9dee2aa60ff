"""Each way back leaves the node as kubelet alone would have it, and a restart leaves it as it is."""

import asyncio
import shutil
import signal
import sys
from asyncio.subprocess import PIPE
from contextlib import asynccontextmanager

import pytest

from nri_plugin.daemon import leaving
from nri_plugin.daemon import reset as reset_module
from nri_plugin.daemon.reset import Sockets, reset
from nri_plugin.host.footprint import Footprint, RuntimeAddress
from nri_plugin.sim.hostroot import write_host_root
from nri_plugin.topology.cpuset import CpuSet
from tests.support.cri import FakeRuntime, linux
from tests.support.kube import configured_api
from tests.support.nri import eventually, grid
from tests.support.quiet import Kernel

MACHINE = grid(2, 8)
CONFIG = """
strictMemory: true
trustedNamespaces: [default]
platform: {pods: [{namespaces: [kube-system]}]}
"""


class Pods:
    """One pod of each kind, placed by the daemon."""

    @classmethod
    async def start(cls, node):
        self = cls()
        self.kernel = Kernel(node.sim.root, len(MACHINE.online))
        self.pinned = await node.start("pinned", 4, wants={"quiet": "c-states"})
        self.all = [
            self.pinned,
            await node.start("fraction", 0.5),
            await node.burstable("shared"),
            await node.burstable("confined", wants={"align": "numa"}),
            await node.burstable("dns", namespace="kube-system"),
        ]
        await eventually(lambda: self.pod_quota == "max" and Footprint(node.sim.root).runtime().socket)
        await eventually(lambda: len(self.kernel.latencies) == 4)
        self.placed = self.settings
        assert (len(self.pinned.cpus), len(self.pinned.mems)) == (4, 1)
        return self

    @property
    def pod_quota(self):
        return (self.pinned.pod.cgroup / "cpu.max").read_text().partition(" ")[0]

    @property
    def settings(self):
        return (
            [(each.cpus, each.mems, each.quota) for each in self.all],
            self.pod_quota,
            self.kernel.latencies,
        )

    @property
    def released(self):
        kubelets = [(MACHINE.online, CpuSet.parse("0-1"), quota) for quota in (400_000, 50_000, 0, 0, 0)]
        return self.settings == (kubelets, "400000", {})


async def busy_node(boot):
    node = await boot(MACHINE, CONFIG)
    return node, await Pods.start(node)


def sockets(node):
    return Sockets(node.sim.root / "nowhere.sock", node.runtime.socket)


@pytest.mark.parametrize("by", ["reload", "restart"])
async def test_a_dry_run_releases_the_node_and_its_end_pins_again(boot, by):
    node, pods = await busy_node(boot)
    if by == "restart":
        await node.stop_daemon()
    node.sim.config.write_text(CONFIG + "dryRun: true")
    if by == "restart":
        await node.start_daemon()
    await eventually(lambda: pods.released)
    await eventually(lambda: not (node.sim.root / "run/nri-topology/acted.json").exists())

    node.sim.config.write_text(CONFIG)
    await eventually(lambda: len(pods.pinned.cpus) == 4 and pods.pod_quota == "max")
    await eventually(lambda: not any(each.cpus & pods.pinned.cpus for each in pods.all[1:]))


async def test_a_dry_run_on_the_first_day_changes_nothing(boot):
    node = await boot(MACHINE, "dryRun: true", daemon=False)
    theirs = await node.start("theirs", 2)
    theirs.spec.linux.resources.cpu.cpus = "2-3"
    for _ in range(2):
        await node.restart_daemon()
        await node.view("theirs")
    await node.stop_daemon()
    result = await reset(node.sim.root, sockets(node))
    assert (result.done, result.failures, node.runtime.synchronizations) == ([], [], 2)
    assert (theirs.cpus, theirs.quota, node.runtime.updates) == (CpuSet.parse("2-3"), 200_000, 0)


async def test_reset_waits_for_the_daemon_and_releases_through_nri_once(boot):
    node, pods = await busy_node(boot)
    assert "still running" in (await reset(node.sim.root, sockets(node))).failures[0]
    assert pods.settings == pods.placed
    resetting = asyncio.create_task(reset(node.sim.root, sockets(node), wait=60))
    await node.stop_daemon()
    assert not (await resetting).failures and pods.released
    assert not (await reset(node.sim.root, sockets(node))).done

    await pods.pinned.resize(6)
    assert (pods.pinned.cpus, pods.pinned.quota) == (MACHINE.online, 600_000)


async def test_with_no_runtime_reset_undoes_the_host_and_can_be_run_again(boot):
    node, pods = await busy_node(boot)
    await node.stop_daemon()
    await node.runtime.close()

    async def command():
        arguments = "-m", "nri_plugin", "reset", f"--host-root={node.sim.root}"
        process = await asyncio.create_subprocess_exec(sys.executable, *arguments, stdout=PIPE, stderr=PIPE)
        output = b"".join(await process.communicate()).decode()
        return process.returncode, " ".join(output.split())

    status, output = await command()
    assert status == 1 and "running containers keep their CPUs" in output
    assert (pods.all[2].cpus, pods.pod_quota) == (MACHINE.online, "400000")
    await node.runtime.listen()
    status, output = await command()  # with no flag, it finds the socket that the daemon had
    assert status == 0 and "got back what kubelet had given" in output and pods.released


async def test_reset_knows_an_earlier_release_by_its_notes(boot):
    node, pods = await busy_node(boot)
    await node.stop_daemon()
    (node.sim.root / "run/nri-topology/acted.json").unlink()
    shutil.rmtree(node.sim.root / "run/nri-topology/places")
    assert not (await reset(node.sim.root, sockets(node))).failures and pods.released


async def test_notes_that_cannot_be_looked_for_are_a_failure(tmp_path):
    (tmp_path / "run").symlink_to("run")  # stops root too, as the folder's mode stops other users
    assert "nri-topology" in (await reset(tmp_path, Sockets(tmp_path / "nri.sock"))).failures[0]


@asynccontextmanager
async def pinned_behind_cri(root):
    write_host_root(root, MACHINE)
    Footprint(root).mark(RuntimeAddress())
    await (runtime := FakeRuntime(root)).start()
    resources = linux(2, cpuset_cpus="2-3", cpuset_mems="0")
    resources.linux.cpu_quota = -1
    try:
        yield runtime, runtime.run("db", resources)
    finally:
        await runtime.stop()


@pytest.mark.parametrize("flag", ["cri", "update"])
async def test_reset_releases_through_cri(tmp_path_factory, flag):
    root = tmp_path_factory.mktemp("cri")
    async with pinned_behind_cri(root) as (runtime, db):
        given = {"cri": runtime.endpoint} if flag == "cri" else {"update": root / "cri.sock"}
        assert not (await reset(root, Sockets(root / "nri.sock", **given))).failures
    now = db.resources.linux
    assert (now.cpuset_cpus, now.cpuset_mems, now.cpu_quota) == ("0-15", "0-1", 200_000)
    assert not Footprint(root).exists()


async def test_a_container_that_will_not_be_updated_is_named(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(reset_module, "FAILING_TIMEOUT", 2)
    root = tmp_path_factory.mktemp("cri")
    async with pinned_behind_cri(root) as (runtime, db):
        runtime.faults["UpdateContainerResources", db.id] = "fail"
        [failure] = (await reset(root, Sockets(root / "nri.sock", cri=runtime.endpoint))).failures
    assert "default/db/main" in failure and Footprint(root).exists()


async def test_a_slow_runtime_gets_longer_than_one_that_fails(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(reset_module, "FAILING_TIMEOUT", -1)
    root = tmp_path_factory.mktemp("cri")
    async with pinned_behind_cri(root) as (runtime, db):
        runtime.faults["UpdateContainerResources", db.id] = "hang"
        resetting = asyncio.create_task(reset(root, Sockets(root / "nri.sock", cri=runtime.endpoint)))
        await eventually(lambda: runtime.calls["UpdateContainerResources"])
        await asyncio.sleep(1)
        runtime.faults.clear()
        assert not (await resetting).failures
    assert db.resources.linux.cpuset_cpus == "0-15"


def daemon_set(name="nri-topology", component="plugin", metadata=None, **spec):
    template = {"metadata": {"labels": {"app.kubernetes.io/component": component}}, "spec": spec}
    metadata = {"name": name, "namespace": "kube-system", **(metadata or {})}
    return {"kind": "DaemonSet", "metadata": metadata, "spec": {"template": template}}


def api_node(**spec):
    return {"kind": "Node", "metadata": {"name": "node-a", "labels": {"pool": "a"}}, "spec": spec}


def in_pool(name):
    term = {"matchExpressions": [{"key": "pool", "operator": "In", "values": [name]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


@pytest.fixture
def api(nothing_real, tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "node-a")
    monkeypatch.setenv("NRI_TOPOLOGY_NAMESPACE", "kube-system")
    with configured_api(tmp_path, monkeypatch) as server:
        server.put(api_node())
        yield server


def tainted(key, effect):
    return api_node(unschedulable=True, taints=[{"key": key, "effect": effect}])


@pytest.mark.parametrize(
    ("objects", "denied", "leaves"),
    [
        ([daemon_set()], "", False),
        (
            [daemon_set(affinity=in_pool("b")), daemon_set("a", "plugin-pool", affinity=in_pool("a"))],
            "",
            False,
        ),
        ([daemon_set(), tainted("gpu", "NoSchedule")], "", False),
        ([daemon_set(), tainted("node.kubernetes.io/not-ready", "NoExecute")], "", False),
        ([], "daemonsets", False),
        ([], "nodes", False),
        ([daemon_set(nodeSelector={"pool": "b"})], "", True),
        ([daemon_set(affinity=in_pool("b"))], "", True),
        ([daemon_set(), tainted("gpu", "NoExecute")], "", True),
        ([daemon_set(metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"})], "", True),
        ([daemon_set("nri-topology-reset", "reset")], "", True),
    ],
)
async def test_only_a_node_that_no_daemon_set_selects_is_reset(
    api, tmp_path, monkeypatch, objects, denied, leaves
):
    monkeypatch.setattr(leaving, "SECOND_LOOK", 0)
    calls = []

    async def spy(*arguments):
        calls.append(arguments)
        return await reset(*arguments)

    monkeypatch.setattr(leaving, "reset", spy)
    api.denied.add(denied)
    for each in objects:
        api.put(each)
    await leaving.reset_if_leaving(tmp_path, Sockets(tmp_path / "nri.sock"))
    assert bool(calls) == leaves


async def test_sigterm_releases_a_node_only_once_it_has_left_the_selector(boot, api, tmp_path):
    node = await boot(MACHINE, CONFIG, daemon=False)
    env = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "NRI_TOPOLOGY_NAMESPACE": "kube-system"}
    api.put(daemon_set(nodeSelector={"pool": "a"}))
    async with node.sim.process(env=env) as process:
        pods = await Pods.start(node)
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0 and pods.settings == pods.placed
    async with node.sim.process(env=env) as process:
        api.put(daemon_set(nodeSelector={"pool": "b"}))
        process.send_signal(signal.SIGTERM)
        assert await process.wait() == 0 and pods.released, node.sim.log.read_text()
