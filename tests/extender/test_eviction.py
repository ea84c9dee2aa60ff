"""Eviction, against a stand-in API server."""

import socket

import pytest

from bench.cluster import objects
from bench.cluster.objects import pod
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.eviction import Evictor
from nri_plugin.extender.workers import Workers
from nri_plugin.formats.kinds import NODES, PODS
from nri_plugin.kube.client import Api
from tests.extender.test_extender import NUMA, placement
from tests.support.kube import configured_api, running
from tests.support.rig import FLAT, cpus


@pytest.fixture
def server(tmp_path, monkeypatch):
    with configured_api(tmp_path, monkeypatch) as server:
        yield server


def node(name, **allocatable):
    found = NODES.typed(objects.node(name, FLAT, cpus("0")))
    found["status"]["allocatable"] |= allocatable
    return found


@pytest.mark.parametrize(
    ("memory", "holder", "evicted"),
    [("8Gi", socket.gethostname(), 1), ("1Mi", socket.gethostname(), 0), ("8Gi", "other", 0)],
    ids=["room elsewhere", "no memory there", "not the leader"],
)
async def test_only_the_leader_evicts_and_only_to_a_node_with_room(server, memory, holder, evicted):
    refused = PODS.typed(pod("db", 6, NUMA, nodeName="halved"))
    owner = {"kind": "ReplicaSet", "uid": "set", "controller": True}
    refused["metadata"] |= {
        "uid": "db",
        "ownerReferences": [owner],
        "creationTimestamp": "2020-01-01T00:00:00Z",
    }
    lease = {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "spec": {"holderIdentity": f"{holder}_1"},
    }
    for each in (
        refused,
        lease | {"metadata": {"namespace": "kube-system", "name": "lead"}},
        placement("halved", pod("a", 4, NUMA), pod("b", 4, NUMA), refused),
        placement("empty"),
        node("empty", memory=memory),
    ):
        server.put(each)
    api, fleet = Api(), Fleet()
    evictor = Evictor(api, fleet, Workers(), 60, "kube-system/lead")
    async with running(fleet.run(api)):
        await fleet.ready.wait()
        for now in 0, 61:
            await evictor._review(now)
    await api.aclose()
    assert evictor.evicted == evicted
