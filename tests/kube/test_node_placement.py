"""What a node publishes, how large it may get, and how often it is written."""

import asyncio
import json
import random
import time
import uuid
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from bench.cluster import objects
from bench.cluster.objects import container, pod
from nri_plugin.formats.node_placement import read_placement
from nri_plugin.formats.node_state import BadState, encode, pack
from nri_plugin.kube.publish.node_placement import describe
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import Config
from nri_plugin.topology.shapes import MACHINES
from nri_plugin.whatif.node_model import Resident
from nri_plugin.whatif.remote_node import RemoteNode
from nri_plugin.whatif.restore import restore
from nri_plugin.whatif.simulator import Simulator
from nri_plugin.whatif.verdict import Candidate
from tests.extender.world import MACHINE, RESERVED, hasten, world

NUMA = {"align": "numa"}
CHANCE = random.Random(1)


def published(pods, machine=MACHINE):
    node = Simulator(machine, Config())
    for each in pods:
        node.start(
            replace(
                read_pod(each), uid=each["metadata"].get("uid") or str(uuid.UUID(int=CHANCE.getrandbits(128)))
            )
        )
    return describe("node", "uid", node.engine.view, encode(node.engine.view.export()))


def noise(size):
    return CHANCE.randbytes(size // 2).hex()


def test_a_full_node_takes_under_ten_kilobytes():
    pinned = [pod(f"db-{noise(16)}", 4, NUMA, {"app": "db", "revision": noise(10)}) for _ in range(20)]
    shared = [pod(f"web-{noise(16)}", f"{n + 1}0m", guaranteed=False) for n in range(90)]
    found = published(pinned + shared, MACHINES["epyc-9654-2p-nps1"].build())
    assert len(json.dumps(found)) < 9_000  # the API server adds about 1,000 bytes
    assert len(read_placement(found).state().pods) == 110


@pytest.mark.parametrize("kind", ["unknown keys", "quotes", "other tools' keys", "labels", "containers"])
def test_no_tenant_can_close_a_node(kind):
    def bulky():
        found = pod("bulky", 0, NUMA, containers=[{"name": "main"}])
        metadata = found["metadata"]
        if kind == "labels":
            metadata["labels"] = {noise(60): noise(60) for _ in range(4000)}
        elif kind == "containers":
            found["spec"]["containers"] = [{"name": noise(60)} for _ in range(100)]
            metadata["annotations"] |= {f"{noise(60)}.topology.nri.io": "" for _ in range(4)}
        else:
            suffix = "crio.io" if kind == "other tools' keys" else "topology.nri.io"
            value = (lambda: '"' * 2400) if kind == "quotes" else (lambda: noise(2400))
            metadata["annotations"] |= {f"{noise(8)}.{suffix}": value() for _ in range(100)}
        return found

    found = published([bulky() for _ in range(10)])
    assert len(json.dumps(found)) < 500_000
    assert RemoteNode(read_placement(found)).verdict(Candidate(read_pod(pod("db", 4, NUMA)))).score == 10


def test_the_terms_that_a_state_had_to_leave_out_are_taken_from_the_pod():
    apart = {"anti-affinity": json.dumps([{"level": "socket", "matchLabels": {"app": "x"}}] * 30)}
    pods = [pod(name, 0.5, apart, {noise(60): noise(60) for _ in range(9000)}) for name in "ab"]
    for each in pods:
        each["metadata"] |= {
            "uid": each["metadata"]["name"],
            "labels": each["metadata"]["labels"] | {"app": "x"},
        }
    node = RemoteNode(read_placement(published(pods)))
    assert all(each.abridged for each in node.placement.state().pods)
    for each in pods:
        node.add(Resident(read_pod(each)))
    assert node.verdict(Candidate(read_pod(pod("late", 2, labels={"app": "x"})))).refusal


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"online": "0-65535"}, "past 4095"),
        ({"nodes": [{"id": n, "cpus": str(n)} for n in range(4096)]}, "more than 128 NUMA nodes"),
        ({"l3": ["0"] * 1000}, "more than 512 L3 caches"),
    ],
    ids=["CPUs", "NUMA nodes", "caches"],
)
def test_an_absurd_machine_is_refused(change, why):
    found = published([])
    state = json.loads(found["status"]["state"])
    found["status"]["state"] = json.dumps(state | {"machine": state["machine"] | change})
    with pytest.raises(BadState, match=why):
        restore(read_placement(found).state())


def test_a_state_that_unpacks_to_too_much_is_refused():
    found = published([])
    found["status"]["state"] = pack("{" + " " * (9 << 20) + found["status"]["state"][1:])
    with pytest.raises(BadState):
        read_placement(found).state()


def test_the_api_servers_clock_outranks_the_nodes():
    found = published([])
    found["status"]["updated"] = datetime.fromtimestamp(time.time() - 600, UTC).isoformat()
    assert RemoteNode(read_placement(found)).unusable
    found["metadata"]["managedFields"] = [{"manager": "nri-topology", "time": datetime.now(UTC).isoformat()}]
    assert not RemoteNode(read_placement(found)).unusable


async def test_a_plain_pods_life_costs_one_write_and_its_room_is_free_at_once(monkeypatch):
    hasten(monkeypatch)
    async with world(1) as found:
        before, node = found.api.writes["nodeplacements"], found.nodes["node-0"]
        node.paused = True
        found.add("web", 0.5, {}, containers=[container(name, 10, False) for name in ("main", "helper")])
        await found.until(lambda: node.engine.view.manifest("uid-web"))
        await asyncio.sleep(0.05)
        node.paused = False
        await found.until(lambda: found.api.writes["nodeplacements"] > before)
        node.crash("web")
        await asyncio.sleep(0.05)
        found.api.remove("pods", "web")
        await found.start_extender()
        assert (await found.extender.filter(pod("db", 16, NUMA), ["node-0"])).passed
        await asyncio.sleep(0.05)
        assert found.api.writes["nodeplacements"] == before + 1


async def test_a_node_that_is_made_again_is_published_at_once(monkeypatch):
    hasten(monkeypatch)
    async with world(1) as found:
        found.api.remove("nodes", "node-0")
        found.api.remove("nodeplacements", "node-0")
        await asyncio.sleep(0.05)
        again = objects.node("node-0", MACHINE, RESERVED)
        again["metadata"]["uid"] = "again"
        found.api.put("nodes", again)
        await found.until(lambda: found.api.objects["nodeplacements"], 5)
        assert (
            found.api.objects["nodeplacements"]["node-0"]["metadata"]["ownerReferences"][0]["uid"] == "again"
        )
