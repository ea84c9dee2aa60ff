import asyncio

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.kube import jobs
from nri_plugin.kube.jobs import ApiJobs
from nri_plugin.kube.publish import resource_topology
from nri_plugin.model.config import parse_config
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.model.reasons import Refused
from tests.support.kube import TWO_NODES, StandInApi, api_pod, eventually, place, running, write_kubeconfig

ON = "nodeResourceTopology: true\nalignment: single-numa-node\n"
GIB = 1 << 30


def attributes(body):
    return {each["name"]: each["value"] for each in body["attributes"]}


def resources(zone):
    keys = ("capacity", "allocatable", "available")
    return {each["name"]: tuple(int(each[key]) for key in keys) for each in zone["resources"]}


def test_zones_show_what_is_left_of_each_node():
    engine = Engine(TWO_NODES, parse_config(ON + "memoryHeadroom: 0%"))
    assert str(place(engine, "db", 8).cpus) == "8-15"
    first, second = resource_topology.describe("node-a", engine.view)["zones"]
    assert (first["name"], first["type"], second["name"]) == ("node-0", "Node", "node-1")
    assert first["costs"] == [{"name": "node-0", "value": 10}, {"name": "node-1", "value": 21}]
    assert resources(first)["cpu"] == (8, 6, 6)
    assert resources(first)["hugepages-2Mi"] == (GIB, GIB, GIB)
    assert resources(second)["cpu"] == (8, 8, 0)
    assert resources(second)["memory"] == (18 * GIB, 18 * GIB, 17 * GIB)
    assert resources(second)["hugepages-1Gi"] == (2 * GIB, 2 * GIB, 2 * GIB)


def test_attributes_give_the_policy_and_the_pods_that_are_not_pending():
    engine = Engine(TWO_NODES, parse_config(ON))
    place(engine, "db", 2)
    with pytest.raises(Refused):
        place(engine, "huge", 12, annotations={"align.topology.nri.io": "l3"})
    assert attributes(resource_topology.describe("node-a", engine.view)) == {
        "topologyManagerPolicy": "single-numa-node",
        "topologyManagerScope": "container",
        "topologyManagerMaxNUMANodes": "8",
        "nodeTopologyPodsFingerprint": resource_topology.fingerprint([("default", "db")]),
        "nodeTopologyPodsFingerprintMethod": "all",
    }


def test_the_fingerprint_does_not_drift():
    pods = [("default", "db"), ("kube-system", "dns"), ("a", "b")]
    assert (
        resource_topology.fingerprint(pods)
        == resource_topology.fingerprint(reversed(pods))
        == "pfp0v00190015967eae3436d"
    )
    assert resource_topology.fingerprint([]) == "pfp0v001ef46db3751d8e999"  # XXH64 of nothing


@pytest.mark.parametrize("later", ["", ON + "dryRun: true"])
async def test_it_is_written_when_it_is_true_and_has_changed_and_deleted_when_unwanted(
    tmp_path, monkeypatch, later
):
    api = StandInApi()
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "kubeconfig", api.url)))
    monkeypatch.setattr(resource_topology, "DEBOUNCE_SECONDS", 0.01)
    monkeypatch.setattr(jobs, "CONFIG_POLL_SECONDS", 0.01)
    engine, ours = Engine(TWO_NODES, parse_config(ON)), ApiJobs("node-a")
    async with running(ours.run(engine.view, lambda: None)):
        ours.noticed(Notice(Topic.PLACEMENT, True, "enabled"))
        await eventually(api.reasons)
        await asyncio.sleep(0.05)
        assert api.topology is None

        ours.noticed(Notice(Topic.RUNTIME, True, "connected"))
        empty = await eventually(lambda: api.topology)
        for name in "abc":
            place(engine, name, 2)
        await eventually(lambda: api.topology != empty)
        await asyncio.sleep(0.05)
        assert [method for method, _ in api.requests].count("PATCH") == 2

        engine.reconfigure(config=parse_config(later))
        await eventually(lambda: api.topology is None)
    api.stop()


async def test_the_fingerprint_counts_the_pods_that_the_scheduler_counts(tmp_path, monkeypatch):
    api = StandInApi()
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "kubeconfig", api.url)))
    monkeypatch.setattr(resource_topology, "DEBOUNCE_SECONDS", 0.01)
    mirror = {"annotations": {"kubernetes.io/config.mirror": "hash"}}
    api.put(api_pod("static", metadata=mirror, status={"phase": "Running"}))
    api.put(api_pod("job", status={"phase": "Succeeded"}))
    api.put(api_pod("pulling"))
    engine, ours = Engine(TWO_NODES, parse_config(ON)), ApiJobs("node-a")
    place(engine, "pulling", 2)
    ours.noticed(Notice(Topic.RUNTIME, True, "connected"))
    expected = resource_topology.fingerprint([("default", "static"), ("default", "job")])
    async with running(ours.run(engine.view, lambda: None, [ours.pods.run])):
        await eventually(lambda: api.topology and expected in attributes(api.topology).values())
    api.stop()
