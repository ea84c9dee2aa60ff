import json
import sys

import pytest

from nri_plugin.model.pod import QoS
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.cri.endpoint import Endpoint
from nri_plugin.runtime.cri.translate import linux_qos, read_pod, windows_resources
from tests.support.cri import linux, windows

SLICE = "/kubepods.slice/kubepods-pod1_a.slice"


def pod_with(info):
    return read_pod(cri.PodSandboxStatusResponse(info={"info": json.dumps(info)}))


@pytest.mark.parametrize(
    ("info", "parent", "qos"),
    [
        ({"config": {"linux": {"cgroup_parent": SLICE}}}, SLICE, QoS.GUARANTEED),
        ({"runtimeSpec": {"linux": {"cgroupsPath": "kubepods-pod1_a.slice:crio:7"}}}, SLICE, QoS.GUARANTEED),
        (
            {"runtimeSpec": {"linux": {"cgroupsPath": "/kubepods/besteffort/pod1-a/crio-7"}}},
            "/kubepods/besteffort/pod1-a",
            QoS.BEST_EFFORT,
        ),
        ({"config": None, "runtimeSpec": []}, "", QoS.BURSTABLE),
    ],
)
def test_the_cgroup_parent_is_found_in_containerds_and_crios_verbose_status(info, parent, qos):
    assert (pod_with(info).cgroup_parent, pod_with(info).qos) == (parent, qos)


def test_the_pods_totals_are_read():
    resources = {"cpu_shares": 3072, "memory_limit_in_bytes": 4096, "unified": {"a": "b"}}
    total = pod_with({"config": {"linux": {"resources": resources}}}).total
    assert (total.millicpu, total.memory) == (3000, 4096)


@pytest.mark.parametrize(
    ("resources", "qos"),
    [
        (linux(2, oom_score_adj=-997), QoS.GUARANTEED),
        (linux(0.1, oom_score_adj=-997), QoS.GUARANTEED),
        (linux(2, limit=4, oom_score_adj=-997), QoS.BURSTABLE),
        (linux(2, memory=0, oom_score_adj=-997), QoS.BURSTABLE),
        (linux(2, oom_score_adj=969), QoS.BURSTABLE),
        (linux(memory=0, oom_score_adj=1000), QoS.BEST_EFFORT),
    ],
)
def test_qos_from_a_containers_resources(resources, qos):
    assert linux_qos(resources.linux) is qos


@pytest.mark.parametrize("machine_cpus", [1, 6, 72, 96, 384, 2048])
def test_kubelets_cpu_rate_gives_back_every_whole_limit_and_no_half(machine_cpus):
    def millicpu(limit):
        return windows_resources(windows(limit, machine_cpus=machine_cpus).windows, machine_cpus).millicpu

    for cpus in range(1, machine_cpus + 1):
        assert millicpu(cpus) == cpus * 1000
        assert millicpu(cpus - 0.5) % 1000


def test_a_windows_cpu_limit_alone_is_no_request():
    assert windows_resources(windows(4, memory=0).windows, 96).millicpu == 0


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("unix:///run/c.sock", "unix:/run/c.sock"),
        (" /run/c.sock ", "unix:/run/c.sock"),
        ("./c.sock", "unix:./c.sock"),
        ("TCP://127.0.0.1:3735", "127.0.0.1:3735"),
        ("[::1]:3735", "[::1]:3735"),
    ],
)
def test_socket_endpoints(text, address):
    assert Endpoint.parse(text) == Endpoint(address)


@pytest.mark.parametrize(
    "text", ["npipe:////./pipe/c-c", "npipe://./pipe/c-c", r"\\.\pipe\c-c", r"npipe://\\.\pipe\c-c"]
)
def test_pipe_endpoints(text, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert Endpoint.parse(text) == Endpoint(r"\\.\pipe\c-c", pipe=True)
    monkeypatch.setattr(sys, "platform", "linux")
    with pytest.raises(ValueError, match="only Windows"):
        Endpoint.parse(text)


@pytest.mark.parametrize("text", ["", "containerd", "http://localhost:80", "tcp://localhost"])
def test_anything_else_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="such as unix://"):
        Endpoint.parse(text)
