import asyncio
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from nri_plugin.cli.doctor import runtime
from nri_plugin.cli.doctor.command import doctor
from nri_plugin.cli.doctor.node import examine
from nri_plugin.host.cgroup.systemd import SystemdBus
from nri_plugin.sim.hostroot import write_host_root
from nri_plugin.sim.link import CONTAINERD_2_1
from nri_plugin.sim.runtime import Runtime
from tests.support.cri import FakeRuntime
from tests.support.kube import TWO_NODES, configured_api, stand_in_kubelet
from tests.support.machines import write_files

KUBELET = "var/lib/kubelet/config.yaml"


@pytest.fixture
def root(monkeypatch):
    for name in ("KUBECONFIG", "KUBERNETES_SERVICE_HOST", "NRI_TOPOLOGY_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NODE_NAME", "node-a")
    with tempfile.TemporaryDirectory() as short:  # a socket's path has room for 107 bytes
        write_host_root(Path(short), TWO_NODES)
        write_files(Path(short), {"config.yaml": "", KUBELET: "reservedSystemCPUs: 0-1"})
        yield Path(short)


@pytest.fixture
def api(root, monkeypatch):
    with configured_api(root, monkeypatch) as server:
        yield server


async def look(root, check=None, files=None):
    write_files(root, files or {})
    findings = await examine(root / "config.yaml", root / "nri.sock", None, root)
    assert all(finding.fix for finding in findings if finding.status != "ok")
    return [finding for finding in findings if check in (None, finding.check)]


def invoke(root, *more):
    app = typer.Typer()
    app.command()(doctor)
    paths = ["--config", root / "config.yaml", "--socket", root / "nri.sock", "--host-root", root]
    return CliRunner().invoke(app, [*map(str, paths), *more], catch_exceptions=False)


async def test_a_sound_node_passes_and_is_left_as_it_was(root, api):
    def contents():
        return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    with stand_in_kubelet(root, lambda context: b""):
        before = contents()
        await (cri := FakeRuntime(root)).start()
        async with Runtime(root / "nri.sock") as containerd:
            result = await asyncio.to_thread(invoke, root, "-o", "json", "--update-socket", cri.endpoint)
            await cri.stop()
            assert (containerd.synchronizations, containerd.plugin) == (0, None)
        assert contents() == before
    findings = {each["check"]: each for each in json.loads(result.stdout)["findings"]}
    assert (result.exit_code, {each["status"] for each in findings.values()}) == (0, {"ok"})
    assert findings["runtime"]["text"].startswith("containerd 2.1")


def test_every_fault_comes_in_one_run_each_with_its_fix(root):
    write_files(
        root,
        {
            "config.yaml": '"[red]\\e[2J": 1',
            KUBELET: "cpuManagerPolicy: static\nmemoryManagerPolicy: Static",
            "sys/fs/cgroup/cgroup.controllers": "cpu memory",
        },
    )
    result = invoke(root)
    faults = [line.split()[1] for line in result.stdout.splitlines() if line.startswith("fault ")]
    assert (result.exit_code, faults) == (1, ["config", "nri", "cgroups", "kubelet", "kubelet"])
    assert result.stdout.count("fix: ") >= len(faults)
    assert r"[red]\x1b[2J" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


async def test_what_cannot_be_seen_is_unchecked_rather_than_a_fault(root):
    (root / KUBELET).unlink()
    (root / "sys/fs").rename(root / "elsewhere")
    statuses = {finding.check: finding.status for finding in await look(root)}
    assert {statuses[check] for check in ("cgroups", "driver", "kubelet", "reserved")} == {"unchecked"}


@pytest.mark.parametrize(
    ("ours", "kubelets", "status"),
    [
        ("", "reservedSystemCPUs: 4-7", "ok"),
        ("reservedCPUs: 0-1", "reservedSystemCPUs: 4-5", "fault"),
        ("reservedCores: 2", "reservedSystemCPUs: 0-1", "fault"),
        ("", "kubeReserved: {cpu: 1500m}\nsystemReserved: {cpu: 0.5}", "ok"),
        ("", "kubeReserved: {cpu: 100m}", "warning"),
        ("", "kubeReserved: {cpu: 4}", "warning"),
        ("", "kind: KubeletConfiguration", "warning"),
        ("reservedCPUs: 0-15", "reservedSystemCPUs: 0-15", "fault"),
    ],
)
async def test_reserved_cpus_are_compared_with_kubelets(root, ours, kubelets, status):
    assert (await look(root, "reserved", {"config.yaml": ours, KUBELET: kubelets}))[0].status == status


@pytest.mark.parametrize(("config", "status"), [("", "warning"), ("fence: per-container", "ok")])
async def test_cgroup_v1(root, config, status):
    (root / "sys/fs/cgroup/cgroup.controllers").unlink()
    [finding] = await look(root, "cgroups", {"config.yaml": config, "sys/fs/cgroup/cpuset/tasks": ""})
    assert (finding.status, "v1" in finding.text) == (status, True)


async def test_d_bus_matters_under_the_systemd_driver_and_for_host_services(root, monkeypatch):
    assert (await look(root, "d-bus", {"config.yaml": "fenceHostServices: true"}))[0].status == "fault"
    assert await look(root, "d-bus", {"config.yaml": ""}) == []
    (root / "sys/fs/cgroup/kubepods").rename(root / "sys/fs/cgroup/kubepods.slice")
    assert (await look(root, "d-bus"))[0].status == "warning"
    platform = {"config.yaml": "platform: {pods: [{namespaces: [kube-system]}]}"}
    assert (await look(root, "d-bus", platform))[0].status == "fault"
    monkeypatch.setattr(SystemdBus, "ping", lambda self: asyncio.sleep(0))
    assert (await look(root, "d-bus"))[0].status == "ok"


@pytest.mark.parametrize(
    ("version", "status"),
    [
        *[(each, "fault") for each in ("v1.6.30", "1.7.15")],
        *[(each, "warning") for each in ("1.7.16", "1.7.24~ds1", "v2.0.2")],
        *[(each, "ok") for each in ("1.7.26", "v2.0.3", "v2.1.4-k3s1")],
        ("main", "unchecked"),
    ],
)
async def test_the_runtimes_version(root, version, status):
    async with Runtime(root / "nri.sock", replace(CONTAINERD_2_1, version=version)):
        assert (await look(root, "runtime"))[0].status == status


@pytest.mark.parametrize(
    ("answer", "status"), [(b"", "unchecked"), (b"HTTP/1.1 400 Bad Request\r\n\r\n", "fault")]
)
async def test_a_socket_that_does_not_speak_nri(root, monkeypatch, answer, status):
    monkeypatch.setattr(runtime, "ANSWER_SECONDS", 30 if answer else 0.05)

    async def talk(reader, writer):
        writer.write(answer)
        await reader.read()
        writer.close()

    async with await asyncio.start_unix_server(talk, root / "nri.sock"):
        assert (await look(root, "nri"))[0].status == status


async def test_a_cri_endpoint_is_checked_instead_of_nri(root):
    findings = await examine(None, root / "nri.sock", f"unix://{root}/cri.sock", root)
    assert [finding.check for finding in findings if finding.status == "fault"] == ["cri"]


async def test_no_api_is_a_fault_only_if_the_config_needs_it(root):
    assert (await look(root, "api"))[0].status == "warning"
    assert (await look(root, "api", {"config.yaml": "nodeResourceTopology: true"}))[0].status == "fault"


async def test_only_permissions_in_use_are_asked_for(root, api):
    api.denied = {"noderesourcetopologies"}
    assert (await look(root, "api"))[0].status == "ok"
    [finding] = await look(root, "api", {"config.yaml": "nodeResourceTopology: true"})
    assert (finding.status, "patch noderesourcetopologies" in finding.text) == ("fault", True)


@pytest.mark.parametrize(("status", "verdict"), [(201, "unchecked"), (404, "unchecked"), (401, "fault")])
async def test_a_server_that_reviews_no_access_is_not_taken_for_a_dead_one(root, api, status, verdict):
    api.canned["POST", "selfsubjectaccessreviews"] = status, b"{}"
    assert (await look(root, "api"))[0].status == verdict


async def test_a_dead_api_server_is_a_fault(root, api):
    api.stop()
    assert (await look(root, "api"))[0].status == "fault"


async def test_no_cri_socket_is_a_warning(root):
    async with Runtime(root / "nri.sock"):
        [finding] = await look(root, "updates")
    assert finding.status == "warning"
    assert "run/containerd/containerd.sock" in finding.text


async def test_k3s_reserves_through_its_own_config(root):
    (root / KUBELET).unlink()
    generated = {"var/lib/rancher/k3s/agent/etc/kubelet.conf.d/00-k3s-defaults.conf": "maxPods: 110"}
    assert (await look(root, "reserved", generated))[0].status == "unchecked"
    config = {"etc/rancher/k3s/config.yaml": 'kubelet-arg: ["reserved-cpus=4-5"]'}
    [finding] = await look(root, "reserved", config)
    assert (finding.status, "4-5" in finding.text) == ("ok", True)


@pytest.mark.parametrize(
    ("policy", "status"), [("", "warning"), ("none", "warning"), ("Single-NUMA-Node", "ok")]
)
async def test_with_devices_kubelet_needs_a_topology_policy(root, policy, status):
    def about_it(findings):
        return [each.status for each in findings if "topologyManagerPolicy" in each.text]

    assert about_it(await look(root, "devices", {KUBELET: f"topologyManagerPolicy: '{policy}'"})) == []
    assert about_it(await look(root, "devices", {"var/lib/kubelet/device-plugins/gpu.sock": ""})) == [status]


async def test_locality_needs_the_nodes_counters(root):
    assert not await look(root, "locality")
    [blind] = await look(root, "locality", {"config.yaml": "locality: {enabled: true}"})
    [fine] = await look(root, "locality", {"proc/stat": "cpu0 0 0 0 0 0"})
    assert (blind.status, fine.status) == ("warning", "ok") and "proc/stat" in blind.text
