"""The commands that read a cluster, against a stand-in API server."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from bench.cluster import objects
from bench.cluster.objects import pod
from nri_plugin.formats.kinds import NODES, PODS
from tests.extender.test_extender import NUMA, placement
from tests.support.command import command
from tests.support.kube import configured_api
from tests.support.rig import FLAT, cpus

LONG_AGO = (datetime.now(UTC) - timedelta(minutes=6)).isoformat()


@pytest.fixture
def server(tmp_path, monkeypatch):
    with configured_api(tmp_path, monkeypatch) as server:
        yield server


def node(name, taints=(), labels=None, **allocatable):
    found = NODES.typed(objects.node(name, FLAT, cpus("0")))
    found["status"]["allocatable"] |= allocatable
    found["metadata"]["labels"] = labels or {}
    return found | {"spec": {"taints": list(taints)}}


def plan(*pods):
    return command("plan", "--cluster", "-o", "json", stdin="\n---\n".join(map(json.dumps, pods)))


def landings(*pods):
    return [each["node"] for each in plan(*pods).json["containers"]]


def test_nodes_counts_only_those_that_are_current_and_placing(server):
    server.put(placement("halved", pod("a", 4, NUMA), pod("b", 4, NUMA)))
    server.put(placement("old", updated=LONG_AGO))
    server.put(placement("dry", config="dryRun: true"))
    dry, halved, old = command("nodes", "-o", "json").json["nodes"]
    assert (dry["mode"], old["stale"]) == ("dry-run", True)
    assert (halved["freeCPUs"], halved["largestAlignedCPUs"], halved["exclusive"]) == (7, 4, 2)
    assert (
        "2 of 3 nodes are current and placing, 1 of them in a dry run. They have 22" in command("nodes").out
    )
    server.put(placement("mute", state=""))
    assert "no state" in command("nodes").out


def test_status_shows_a_node_and_warns_if_it_is_stale(server):
    server.put(placement("old", pod("db", 4, NUMA), updated=LONG_AGO))
    status = command("status", "--node", "old", "-o", "json").json
    assert [(each["pod"], each["class"]) for each in status["containers"]] == [("db", "exclusive")]
    assert "stale" in status["warnings"][0]
    assert "has no NodePlacement" in command("status", "--node", "other").err


def test_explain_finds_a_pod_on_its_node_or_says_why_it_has_none(server):
    server.put(PODS.typed(pod("db", 4, NUMA, nodeName="a")))
    server.put(placement("a", pod("db", 4, NUMA)))
    unscheduled = {"conditions": [{"type": "PodScheduled", "message": "no room"}]}
    server.put(PODS.typed(pod("late", 4)) | {"status": unscheduled})
    assert "on node a" in command("explain", "--cluster", "db").out
    assert "Pending, with no node: no room" in command("explain", "--cluster", "default/late").out
    assert "has no pod 'default/other'" in command("explain", "--cluster", "other").err


def test_plan_fills_the_nodes_in_turn_and_counts_the_room_left(server):
    server.put(placement("a"))
    server.put(placement("b"))
    done = plan(pod("one", 6, NUMA), pod("two", 6, NUMA))
    assert [each["node"] for each in done.json["containers"]] == ["a", "b"]
    assert [(each["more"], each["exact"]) for each in done.json["room"]] == [(2, True)]
    assert plan(pod("wide", 9, NUMA)).status == 1
    assert (
        "Then 3 more like default/one"
        in command("plan", "--cluster", stdin=json.dumps(pod("one", 6, NUMA))).out
    )


def test_plan_heeds_taints_and_totals(server):
    for name in "ab":
        server.put(placement(name))
    server.put(node("a", [{"key": "gpu", "effect": "NoSchedule"}]))
    server.put(node("b", memory="1Mi"))
    reasons = str(plan(pod("db", 2)).json["containers"][0]["reasons"])
    assert "1 node: its taints" in reasons and "1 node: insufficient memory" in reasons
    assert landings(pod("db", 2, tolerations=[{"key": "gpu", "operator": "Exists"}])) == ["a"]


@pytest.mark.parametrize(
    ("operator", "values", "chosen"),
    [
        ("In", ["8"], "b"),
        ("NotIn", ["4"], "b"),
        ("Gt", ["5"], "b"),
        ("Lt", ["5"], "a"),
        ("DoesNotExist", [], ""),
    ],
)
def test_plan_heeds_node_affinity(server, operator, values, chosen):
    for name, size in ("a", "4"), ("b", "8"):
        server.put(placement(name))
        server.put(node(name, labels={"size": size}))
    terms = [{"matchExpressions": [{"key": "size", "operator": operator, "values": values}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    assert landings(pod("db", 2, affinity={"nodeAffinity": required})) == [chosen]


def test_plan_knows_the_clusters_runtime_classes(server):
    kata = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "safe"}}
    server.put(kata | {"handler": "kata"})
    server.put(placement("empty"))
    assert plan(pod("db", 2, runtimeClassName="safe")).json["containers"][0]["class"] == "shared"


def test_plan_takes_a_node_that_cannot_be_asked_as_a_last_resort(server):
    server.put(placement("old", updated=LONG_AGO))
    plain, strict = plan(pod("web", 2), pod("db", 2, NUMA)).json["containers"]
    assert (plain["node"], plain["class"]) == ("old", "untouched")
    assert strict["class"] == "refused" and "stale" in str(strict["reasons"])


def test_plan_shows_what_a_node_in_a_dry_run_would_do(server):
    server.put(placement("dry", config="dryRun: true"))
    found = plan(pod("db", 2, NUMA)).json
    assert [(each["node"], each["class"]) for each in found["containers"]] == [("dry", "exclusive")]
    assert "dryRun is set on 1 node" in found["warnings"][0]


def test_plan_counts_a_bound_pod_that_is_not_running(server):
    server.put(placement("a", pod("first", 6, NUMA)))
    assert landings(pod("db", 6, NUMA)) == ["a"]
    crashed = pod("second", 6, NUMA, nodeName="a")
    server.put(crashed | {"metadata": crashed["metadata"] | {"uid": "second"}})
    assert landings(pod("db", 6, NUMA)) == [""]


def test_a_missing_permission_or_crd_is_named(server):
    server.put(placement("a"))
    server.denied = {"nodes"}
    assert "permission to list nodes" in plan(pod("db", 2)).json["warnings"][0]
    server.missing = {"nodeplacements"}
    assert "no CRD nodeplacements.topology.nri.io" in command("nodes").err
