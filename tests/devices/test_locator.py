import os
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from nri_plugin.devices import locator as module
from nri_plugin.devices.locator import DeviceLocator
from nri_plugin.devices.sysfs import count_by_node
from nri_plugin.kube.client import Api
from nri_plugin.kubelet.podresources_pb2 import Listing
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.pod import NO_DEVICES, Container, DeviceNode, DeviceReport
from nri_plugin.topology.cpuset import CpuSet
from tests.support.kube import configured_api, eventually, make_pod, running, stand_in_kubelet
from tests.support.machines import write_files

POD = make_pod()
MAIN = Container("id", POD.id, "main")


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory() as short:  # a socket's path has room for 107 bytes
        yield Path(short)


def listing(*nodes_of_each_device, names=("db",)):
    devices = [{"topology": {"nodes": [{"id": id_} for id_ in nodes]}} for nodes in nodes_of_each_device]
    containers = [{"name": "helper"}, {"name": "main", "devices": devices}]
    pods = [{"name": name, "namespace": "default", "containers": containers} for name in names]
    return Listing(pods=pods).SerializeToString()


def locator(root, manifest=lambda uid: None):
    return DeviceLocator(root, manifest, lambda uid: None)


async def look_up(devices, pod=POD):
    devices.start(pod)
    await devices.wait(pod, 30)
    return str(devices.report(pod, MAIN).nodes)


@pytest.mark.parametrize(
    ("devices", "nodes"),
    [
        ([[1]], "1"),
        ([[0]], "0"),
        ([[0], [3]], "0,3"),
        ([[]], ""),
        ([[-1]], ""),
        ([[1 << 40]], ""),
        ([[0, 1], [1]], "1"),
        ([[0, 1]], ""),
    ],
)
async def test_kubelet_says_where_devices_are(root, devices, nodes):
    with stand_in_kubelet(root, lambda context: listing(*devices)):
        assert await look_up(locator(root)) == nodes


async def test_pods_that_start_together_share_a_call_and_their_containers_make_none(root):
    calls, names = [], [f"pod-{number}" for number in range(50)]
    with stand_in_kubelet(root, lambda context: calls.append(1) or listing([1], names=names)):
        devices = locator(root)
        for name in names:
            devices.start(make_pod(name))
        for name in names:
            await devices.wait(make_pod(name), 30)
            assert str(devices.report(make_pod(name), MAIN).nodes) == "1"
    assert len(calls) == 1


async def test_a_pod_does_not_inherit_its_namesakes_devices_from_a_call_under_way(root):
    asked, go, answers = threading.Event(), threading.Event(), [listing([0]), listing([1])]

    def answer(context):
        asked.set()
        go.wait()
        return answers.pop(0)

    with stand_in_kubelet(root, answer):
        devices = locator(root)
        devices.start(POD)
        await eventually(asked.is_set)
        devices.start(make_pod(uid="new"))
        go.set()
        await devices.wait(POD, 30)
        assert str(devices.report(POD, MAIN).nodes) == "1"


async def test_running_pods_are_looked_up_for_adoption_and_ended_ones_forgotten(root):
    answers = [listing([1]), listing(names=())]
    with stand_in_kubelet(root, lambda context: answers.pop(0)):
        devices = locator(root)
        await devices.refresh(30)
        assert str(devices.report(POD, MAIN).nodes) == "1"
        await devices.refresh(30)
    assert not (devices._listing or devices._awaited)


async def test_kubelets_rate_limit_is_waited_out(root):
    refusals = [1, 2]

    def answer(context):
        if refusals and refusals.pop():
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "rejected by rate limit")
        return listing([1])

    with stand_in_kubelet(root, answer):
        assert await look_up(locator(root)) == "1"


async def test_a_hung_kubelet_is_not_waited_for_until_it_answers_again(root, monkeypatch, caplog):
    monkeypatch.setattr(module, "CALL_SECONDS", 0.1)
    go = threading.Event()
    with stand_in_kubelet(root, lambda context: go.wait() and listing([1])):
        devices = locator(root)
        assert await look_up(devices) == ""
        assert "did not say where devices are" in caplog.text
        monkeypatch.setattr(module, "CALL_SECONDS", 60)
        await devices.wait(POD, 3600)
        go.set()
        await eventually(lambda: devices.report(POD, MAIN).nodes)


async def test_a_restarted_kubelet_is_heard_at_once(root):
    write_files(root, {"var/lib/kubelet/pod-resources/kubelet.sock": "nobody listens"})
    devices = locator(root)
    assert await look_up(devices) == ""
    (root / "var/lib/kubelet/pod-resources/kubelet.sock").unlink()
    with stand_in_kubelet(root, lambda context: listing([1])):
        assert await look_up(devices) == "1"


def test_without_kubelets_socket_grpc_is_not_loaded(root):
    script = (
        "import asyncio, pathlib, sys; from nri_plugin.devices.locator import DeviceLocator\n"
        "asyncio.run(DeviceLocator(pathlib.Path(sys.argv[1]), print, print).refresh(30))\n"
        "assert 'grpc' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, root], check=True)


@pytest.fixture
def sysfs(tmp_path):
    near, far = "devices/pci0000:00/0000:00:01.0", "devices/pci0000:80/0000:80:01.0/0000:81:00.0"
    unknown = "devices/pci0000:40/0000:40:01.0"
    write_files(tmp_path / "sys", {f"{near}/numa_node": 0, f"{far}/numa_node": 1, f"{unknown}/numa_node": -1})
    links = {
        "dev/char/226:128": f"{far}/drm/renderD128",
        "dev/char/226:129": f"{unknown}/drm/renderD129",
        "dev/char/231:192": f"{near}/infiniband_verbs/uverbs0",
        "dev/char/240:1": "devices/virtual/vfio/42",
        "kernel/iommu_groups/42/devices/0000:81:00.0": far,
        "dev/char/1:3": "devices/virtual/mem/null",
        "dev/block/259:1": f"{far}/nvme/nvme0/nvme0n1/nvme0n1p1",
        "dev/block/253:0": "devices/virtual/block/dm-0",
        "devices/virtual/block/dm-0/slaves/nvme0n1p1": f"{far}/nvme/nvme0/nvme0n1/nvme0n1p1",
    }
    for name, target in links.items():
        link, target = tmp_path / "sys" / name, tmp_path / "sys" / target
        link.parent.mkdir(parents=True, exist_ok=True)
        target.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))
    return tmp_path


GPU = DeviceNode("/dev/dri/renderD128", "c", 226, 128)
RDMA = DeviceNode("/dev/infiniband/uverbs0", "c", 231, 192)
NULL = DeviceNode("/dev/null", "c", 1, 3)


@pytest.mark.parametrize(
    ("files", "nodes"),
    [
        ([GPU, NULL], "1"),
        ([GPU, RDMA], "0-1"),
        ([DeviceNode("/dev/dri/renderD129", "c", 226, 129)], ""),
        ([DeviceNode("/dev/renamed", "c", 240, 1)], "1"),
        ([DeviceNode("/dev/vfio/42", "c", 241, 9)], "1"),
        ([DeviceNode("/dev/xvda", "b", 259, 1)], "1"),
        ([DeviceNode("/dev/data", "b", 253, 0)], "1"),
        ([DeviceNode("/dev/nvidia0", "c", 195, 0)], ""),
        ([GPU, NULL, DeviceNode("/dev/kmsg", "c", 1, 11)], ""),
        ([GPU, *(DeviceNode(f"/dev/loop{minor}", "b", 7, minor) for minor in range(200))], ""),
    ],
    ids=[
        "drm",
        "two",
        "no-node",
        "vfio",
        "vfio-by-name",
        "partition",
        "lvm",
        "nvidia",
        "privileged",
        "everything",
    ],
)
def test_device_files_are_traced_through_sysfs(sysfs, files, nodes):
    assert str(CpuSet.of(count_by_node(sysfs, files))) == nodes
    assert (
        str(locator(sysfs).report(POD, Container("id", POD.id, "main", devices=tuple(files))).nodes) == nodes
    )


def listed(resource, id_, *nodes):
    device = {"resource": resource, "ids": [id_], "topology": {"nodes": [{"id": node} for node in nodes]}}
    pod = {"name": "db", "namespace": "default", "containers": [{"name": "main", "devices": [device]}]}
    return Listing(pods=[pod]).SerializeToString()


VFIO, DISK = DeviceNode("/dev/vfio/42", "c", 241, 9), DeviceNode("/dev/xvda", "b", 259, 1)


@pytest.mark.parametrize(
    ("resource", "id_", "files", "counts", "unknown"),
    [
        ("intel.com/sriov", "0000:81:00.0", [], {}, False),
        ("intel.com/sriov", "0000:81:00.0", [VFIO], {}, False),
        ("intel.com/sriov", "0000:00:01.0", [RDMA, DISK], {1: 1}, False),
        ("nvidia.com/subfunction", "mlx5_core.sf.4", [RDMA], {}, False),
        ("intel.com/fpga", "0000:81:00.0", [VFIO], {}, False),
        ("nvidia.com/gpu", "GPU-0", [], {}, True),
        ("gpu.intel.com/i915", "card0-0", [GPU], {1: 1}, False),
    ],
)
async def test_a_withheld_node_is_not_looked_up(root, sysfs, resource, id_, files, counts, unknown):
    write_files(sysfs, {"sys/bus/pci/devices/0000:81:00.0/numa_node": 1})
    (root / "sys").symlink_to(sysfs / "sys")
    with stand_in_kubelet(root, lambda context: listed(resource, id_)):
        await look_up(devices := locator(root))
        report = devices.report(POD, replace(MAIN, devices=tuple(files)))
    assert (report.counts, bool(report.unlocated)) == (counts, unknown)


@pytest.mark.parametrize("kubelet_lists_it", [False, True])
async def test_each_container_has_its_own_extended_resources_through_dra(root, monkeypatch, kubelet_lists_it):
    gpu = {"limits": {"example.com/gpu": "1"}}
    asking = {"init": 0, "a": 0, "b": 1}
    mappings = [
        {"containerName": name, "resourceName": "example.com/gpu", "requestName": f"request-{number}"}
        for name, number in asking.items()
    ]
    spec = {
        "initContainers": [{"name": "init", "resources": gpu}],
        "containers": [{"name": "a", "resources": gpu}, {"name": "b", "resources": gpu}, {"name": "none"}],
    }
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "made", "requestMappings": mappings}}
    manifest = read_pod({"metadata": {"name": "db"}, "spec": spec, "status": status})
    results = [
        {"request": f"request-{n}", "driver": "gpu", "pool": "p", "device": f"gpu-{n}"} for n in (0, 1)
    ]
    offered = [{"name": f"gpu-{n}", "attributes": {"numaNode": {"int": n}}} for n in (0, 1)]
    whole = {"name": "made", "devices": [{"driver": "gpu", "pool": "p", "name": f"gpu-{n}"} for n in (0, 1)]}
    containers = [{"name": name, "claims": [whole] * kubelet_lists_it} for name in "ab"]
    answer = Listing(pods=[{"name": "db", "namespace": "default", "containers": containers}])

    with (
        configured_api(root, monkeypatch) as server,
        stand_in_kubelet(root, lambda _: answer.SerializeToString()),
    ):
        pool = {"driver": "gpu", "nodeName": "node-a", "pool": {"name": "p"}, "devices": offered}
        server.put({"kind": "ResourceSlice", "metadata": {"name": "gpus"}, "spec": pool})
        claim = {"kind": "ResourceClaim", "metadata": {"name": "made", "namespace": "default"}}
        server.put(claim | {"status": {"allocation": {"devices": {"results": results}}}})
        devices = locator(root, lambda uid: manifest)
        async with running(devices.run(api := Api(), "node-a")):
            await look_up(devices)
            reports = {name: devices.report(POD, replace(MAIN, name=name)) for name in (*asking, "none")}
        await api.aclose()
    assert reports == {name: DeviceReport({node: 1}) for name, node in asking.items()} | {"none": NO_DEVICES}


def without_devices(uid):
    main = {"name": "main", "resources": {"limits": {"cpu": "2", "memory": "1Gi"}}}
    plain = read_pod({"metadata": {"name": "db"}, "spec": {"containers": [main]}})
    return plain if uid == "plain" else None


async def test_kubelet_is_not_asked_about_a_pod_whose_spec_has_no_devices(root):
    calls, plain = [], replace(POD, uid="plain")
    with stand_in_kubelet(root, lambda context: calls.append(1) or listing([1])):
        devices = locator(root, without_devices)
        assert (await look_up(devices, plain), calls) == ("", [])
        assert await look_up(devices) == "1"
        assert str(devices.report(plain, MAIN).nodes) == ""  # what is listed under its name is another pod's


async def test_any_pods_start_tries_a_failed_call_again(root):
    calls = []

    def answer(context):
        calls.append(1)
        return listing([1]) if len(calls) > 1 else context.abort(grpc.StatusCode.INTERNAL, "not yet")

    with stand_in_kubelet(root, answer):
        devices = locator(root, without_devices)
        assert await look_up(devices) == ""
        devices.start(replace(POD, uid="plain", name="other"))
        await eventually(lambda: str(devices.report(POD, MAIN).nodes) == "1")
