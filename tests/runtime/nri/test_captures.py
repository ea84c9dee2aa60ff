"""The plugin against the bytes that real containerds sent."""

import pytest

from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import NO_QUOTA, QoS
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri import ttrpc_pb2 as ttrpc
from nri_plugin.runtime.nri.frames import RESPONSE, Decoder
from nri_plugin.topology.cpuset import CpuSet
from tests.support.nri import CAPTURES, NotingPlacer, captured_frames, raw_runtime, running, socket_path

PINNED = CpuSet.parse("2-3"), CpuSet.parse("0"), NO_QUOTA


@pytest.fixture(params=CAPTURES, ids=lambda path: path.name)
async def replayed(request):
    """A placer that heard the whole recording and decided as the recording plugin did."""
    placer = NotingPlacer()

    def own(container):
        pod = next(pod for pod, created in placer.called("create") if created.id == container.id)
        if pod.name == "besteffort":
            return Update(container.id, cgroup_path=f"platform.slice:cri-containerd:{container.id}")
        return Update(container.id, *PINNED) if pod.name == "guaranteed" else None

    placer.own, placer.capture = own, request.param
    async with socket_path() as path, raw_runtime(path) as peers, running(placer.serve(path)):
        peer = await peers.get()
        placer.registration = await peer.receive()
        peer.writer.writelines(captured_frames(request.param, "runtime"))
        placer.replies = [await peer.receive() for _ in range(67)]
        yield placer


def payload(message):
    response = ttrpc.Response.FromString(message.body)
    assert response.status.code == 0
    return response.payload


def test_registration(replayed):
    request = ttrpc.Request.FromString(replayed.registration.body)
    assert (request.service, request.method) == ("nri.pkg.api.v1alpha1.Runtime", "RegisterPlugin")
    assert request.payload == b"\x0a\x0cnri-topology\x12\x0210"


def test_replies_mean_what_those_that_containerd_accepted_did(replayed):
    recorded = Decoder().feed(b"".join(captured_frames(replayed.capture, "plugin")))[1:]
    assert [each[:3] for each in replayed.replies] == [(1, each.stream, RESPONSE) for each in recorded]
    kinds = {"CreateContainer": api.CreateContainerResponse, "UpdateContainer": api.UpdatesResponse}
    for method, ours, theirs in zip(replayed.methods, replayed.replies, recorded, strict=True):
        if method != "Configure":
            read = kinds.get(method, api.UpdatesResponse).FromString
            assert read(payload(ours)) == read(payload(theirs)), method
    assert not replayed.failures


def test_configure(replayed):
    assert api.ConfigureResponse.FromString(payload(replayed.replies[0])).events == 0b111_1100_1111
    assert replayed.timeout == (2 if "1.7" in replayed.capture.name else 30)


def test_synchronize(replayed):
    [(pods, containers)] = replayed.called("synchronize")
    by_id = {pod.id: pod for pod in pods}
    assert {
        (by_id[each.pod_id].name, by_id[each.pod_id].qos, each.resources.millicpu) for each in containers
    } == {
        ("old-guaranteed", QoS.GUARANTEED, 1000),
        ("old-burstable", QoS.BURSTABLE, 250),
    }


def test_creations(replayed):
    created = replayed.called("create")
    assert [(pod.name, pod.qos, each.name, each.resources.millicpu) for pod, each in created] == [
        ("guaranteed", QoS.GUARANTEED, "init", 1000),
        ("guaranteed", QoS.GUARANTEED, "main", 2000),
        ("burstable", QoS.BURSTABLE, "main", 250),
        ("besteffort", QoS.BEST_EFFORT, "main", 0),
        ("fractional", QoS.GUARANTEED, "main", 1500),
        ("fractional", QoS.GUARANTEED, "second", 500),
        ("guaranteed", QoS.GUARANTEED, "main", 2000),
    ]
    pod, container = created[4]
    assert (pod.namespace, pod.total.millicpu, container.resources.quota) == ("default", 2000, 150_000)
    assert container.pod_id == pod.id
    assert container.resources.memory > 0
    assert container.cgroup_path.endswith(f":cri-containerd:{container.id}")


def test_a_resize_keeps_the_cpus_that_kubelet_did_not_mention(replayed):
    [(container,)] = replayed.called("resize")
    assert (container.resources.millicpu, container.resources.quota) == (3000, 300_000)
    assert (container.cpus, container.mems) == PINNED[:2]
    assert [pod.name for (pod,) in replayed.called("resized")] == ["guaranteed"]


def test_everything_that_started_ends(replayed):
    created = {container.id for _, container in replayed.called("create")}
    assert created <= {id_ for (id_,) in replayed.called("stop")}
    assert created <= {id_ for (id_,) in replayed.called("stop")}
    assert len(replayed.called("stop_pod")) == 12
