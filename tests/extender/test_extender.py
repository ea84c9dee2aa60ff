"""The extender over HTTP, against a stand-in API server. tests/apiserver has it under the real scheduler."""

import json
import time
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import aiohttp
import pytest

from bench.cluster.control_plane import free_port
from bench.cluster.objects import pod
from nri_plugin.engine.environment import Abilities
from nri_plugin.extender.main import serve
from nri_plugin.extender.protocol import MAX_REQUEST_BYTES
from nri_plugin.formats.node_placement import PLACEMENTS, read_placement
from nri_plugin.formats.node_state import VERSION, encode
from nri_plugin.kube.client import Api
from nri_plugin.kube.publish.node_placement import describe
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import parse_config
from nri_plugin.whatif.node_model import Resident
from nri_plugin.whatif.remote_node import STALE, RemoteNode
from nri_plugin.whatif.simulator import Simulator
from tests.support.kube import StandInApi, running, write_kubeconfig
from tests.support.nri import eventually
from tests.support.rig import FLAT

NUMA = {"align": "numa"}


def placement(name, *pods, config="", abilities=Abilities(), **status):  # noqa: B008
    """Of a node with 7 and 8 CPUs to give on its two NUMA nodes, before these pods."""
    model = Simulator(FLAT, parse_config(config), abilities=abilities)
    for each in pods:
        model.start(replace(read_pod(each), uid=each["metadata"]["name"]))
    found = PLACEMENTS.typed(describe(name, "uid", model.engine.view, encode(model.engine.view.export())))
    return found | {"status": found["status"] | status}


@pytest.fixture
async def ask(tmp_path, monkeypatch):
    server, port = StandInApi(), free_port()
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "kubeconfig", server.url)))
    halves = pod("a", 4, NUMA, {"app": "a"}), pod("b", 4, NUMA)
    for each in (
        placement("empty"),
        placement("halved", *halves),
        placement("full", pod("all", 14)),
        placement("windows", abilities=Abilities(intercept=False, cgroups=False)),
        placement("stale", updated=(datetime.now(UTC) - timedelta(minutes=6)).isoformat()),
        placement("newer", version=VERSION + 1),
        placement("garbled", state="{}"),
        placement("choosy", config="exclusive: annotated"),
        placement("dry", config="dryRun: true"),
    ):
        server.put(each)
    async with running(serve(Api(), ("127.0.0.1", port))), aiohttp.ClientSession() as session:

        async def ask(verb, body, status=200):
            data = body if isinstance(body, bytes) else json.dumps(body)
            async with session.post(f"http://127.0.0.1:{port}/{verb}", data=data) as answer:
                assert answer.status == status
                return await answer.json()

        await eventually(lambda: any("pods" in str(each) for each in server.requests))
        yield ask
    server.stop()


async def test_filter_drops_the_nodes_that_would_refuse_and_says_why(ask):
    answer = await ask("filter", {"Pod": pod("db", 6, NUMA), "NodeNames": ["empty", "halved", "windows"]})
    assert answer["NodeNames"] == ["empty", "windows"]
    assert "the roomiest has 4 to give" in answer["FailedNodes"]["halved"]


@pytest.mark.parametrize(
    ("node", "why"),
    [
        ("absent", "no NodePlacement"),
        ("stale", "stale"),
        ("newer", "newer"),
        ("garbled", "read"),
    ],
)
async def test_a_node_that_cannot_be_asked_is_a_last_resort_and_none_for_a_requirement(ask, node, why):
    assert why in (await ask("filter", {"Pod": pod("db", 2, NUMA), "NodeNames": [node]}))["FailedNodes"][node]
    lenient = {"Pod": pod("db", 2), "NodeNames": [node]}
    assert (await ask("filter", lenient))["NodeNames"] == [node]
    assert await ask("prioritize", lenient) == [{"Host": node, "Score": 0}]


async def test_a_node_on_a_dry_run_refuses_nothing(ask):
    assert (await ask("filter", {"Pod": pod("db", 12, NUMA), "NodeNames": ["dry"]}))["NodeNames"] == ["dry"]


async def test_prioritize_prefers_aligned_then_pinned_and_then_preferred_terms(ask):
    async def scores(found):
        return [
            each["Score"]
            for each in await ask("prioritize", {"Pod": found, "NodeNames": ["empty", "halved", "full"]})
        ]

    aligned, misaligned, shared = await scores(pod("db", 6))
    assert aligned > misaligned > shared
    alone, beside, _ = await scores(pod("db", 2, {"affinity": "[{matchLabels: {app: a}, required: false}]"}))
    assert beside > alone > misaligned


async def test_preempt_keeps_only_the_nodes_where_the_victims_make_room(ask):
    victims = {"halved": {"Pods": [{"UID": "a"}]}, "full": {"Pods": [{"UID": "another"}]}}
    answer = await ask("preempt", {"Pod": pod("db", 6, NUMA), "NodeNameToMetaVictims": victims})
    assert list(answer["NodeNameToMetaVictims"]) == ["halved"]


async def test_whole_nodes_come_back_as_they_were_sent(ask):
    nodes = [{"metadata": {"name": name}, "spec": {"x": 1}} for name in ("empty", "halved")]
    assert (await ask("filter", {"Pod": pod("db", 6, NUMA), "Nodes": {"items": nodes}}))["Nodes"][
        "items"
    ] == nodes[:1]


@pytest.mark.parametrize(
    ("body", "status", "why"),
    [
        (b"{", 400, "not a valid filter request"),
        (b"\xff", 400, "not a valid filter request"),
        ({"Pod": pod("db", 1)}, 400, "NodeNames"),
        ({"Pod": pod("db", "many"), "NodeNames": []}, 400, "cpu"),
        (b" " * (MAX_REQUEST_BYTES + 1), 413, "16 MiB"),
    ],
    ids=["cut short", "not text", "no nodes", "bad pod", "too large"],
)
async def test_a_bad_request_gets_a_clear_error(ask, body, status, why):
    assert why in (await ask("filter", body, status))["Error"]


async def test_a_node_that_would_not_pin_it_scores_as_one_with_no_room(ask):
    answer = await ask("prioritize", {"Pod": pod("db", 6), "NodeNames": ["empty", "choosy", "full"]})
    assert [each["Score"] for each in answer] == [10, 1, 1]


def test_a_pod_that_its_node_never_lists_does_not_make_that_stale():
    def published(seconds_ago):
        when = datetime.now(UTC) - timedelta(seconds=seconds_ago)
        return read_placement(placement("node", updated=when.isoformat()))

    node = RemoteNode(published(100))
    node.add(Resident(replace(read_pod(pod("db", 2)), uid="db")))
    node.running("db")
    node.model.prepare()
    node.review(time.time() + 60)
    assert node.unusable == STALE
    node.update(published(0))
    assert not node.unusable and node.unreported
