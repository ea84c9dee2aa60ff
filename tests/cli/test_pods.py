"""`pods`, `nodes`, and the other commands on a machine with no daemon, against a stand-in API server."""

import json
import random
from dataclasses import replace

import pytest

from bench.cluster.objects import container, pod
from nri_plugin.cli import options
from nri_plugin.formats.kinds import PODS
from nri_plugin.formats.node_placement import PLACEMENTS
from nri_plugin.formats.node_state import encode
from nri_plugin.kube.publish.node_placement import describe
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import Config
from nri_plugin.topology.shapes import Shape
from nri_plugin.whatif.simulator import Simulator
from tests.cli.test_fleet import LONG_AGO, NUMA, placement
from tests.support.command import command
from tests.support.kube import configured_api
from tests.support.rig import Rig

MACHINE = "--machine=epyc-7763-1p-nps1"
BARE_INIT = [{"name": "wait", "image": "none"}]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(options, "ROOT", tmp_path)  # where no daemon runs
    with configured_api(tmp_path, monkeypatch) as server:
        yield server


def within(namespace, found):
    return found | {"metadata": found["metadata"] | {"namespace": namespace}}


def unscheduled(name, message):
    conditions = [{"type": "PodScheduled", "message": message}]
    return PODS.typed(pod(name, 4)) | {"status": {"conditions": conditions}}


def listed(*arguments):
    return [(each["pod"], each["node"]) for each in command(*arguments, "-o", "json").json["containers"]]


@pytest.fixture
def fleet(server):
    typo = pod("typo", 0.1, {"algin": "l3"}, guaranteed=False)
    server.put(placement("a", pod("db", 4, NUMA), pod("web", 0.1, guaranteed=False), typo))
    server.put(placement("b", within("kv", pod("near", 1, NUMA, guaranteed=False)), pod("wide", 9, NUMA)))
    server.put(unscheduled("late", "0/2 nodes: nri-topology: no room"))
    server.put(unscheduled("other", "0/2 nodes: untolerated taint"))
    return server


def test_pods_lists_the_placed_and_those_in_trouble(fleet):
    trouble = [("late", ""), ("typo", "a"), ("wide", "b")]
    assert listed("pods") == [("db", "a"), *trouble]
    assert listed("pods", "-n", "kv") == [("near", "b")]
    assert listed("pods", "-A") == listed("status") == [("db", "a"), *trouble, ("near", "b")]
    assert listed("pods", "-A", "--warnings") == trouble
    assert "'align.topology.nri.io'?" in command("pods", "--warnings").out
    assert "default/db/main a exclusive 4-7 0" in " ".join(command("pods").out.split())
    assert "No container is placed or refused in the namespace x" in command("pods", "-n", "x").out


def test_pods_says_what_status_says(fleet):
    everything = command("pods", "-A", "-o", "json").json
    assert list(everything) == ["containers"]
    for each in everything["containers"]:
        if node := each.pop("node"):
            assert each in command("status", "--node", node, "-o", "json").json["containers"]


def test_pods_says_what_it_could_not_see(server):
    server.put(placement("old", pod("db", 2), updated=LONG_AGO))
    server.put(placement("broken", state="{"))
    server.denied = {"pods"}
    done = command("pods")
    assert done.status == 0 and "default/db/main" in done.out
    assert all(
        each in done.err for each in ("(old): stale", "(broken): left out", "Pending pods are left out")
    )


def test_a_dry_run_says_what_switching_on_would_do(server):
    pods = pod("db", 2), pod("near", 1, NUMA, guaranteed=False), pod("wide", 9, NUMA), pod("odd", 1.5)
    pods += pod("waits", 2, initContainers=BARE_INIT), pod("small", 0.5)
    server.put(placement("dry", *pods, config="dryRun: true"))
    server.put(placement("live", pod("db-1", 2)))
    total = command("pods", "-o", "json").json["dryRun"]
    assert [total[key] for key in ("nodes", "containers", "pinned", "confined", "refused")] == [1, 6, 1, 1, 1]
    assert (total["before"], total["after"]) == (
        {"l3Caches": 8, "numaNodes": 4},
        {"l3Caches": 3, "numaNodes": 2},
    )
    edits = {each["pod"]: each["edit"] for each in total["nearMisses"]}
    assert edits.keys() == {"near", "odd", "waits"}
    assert "1 or 2 CPUs instead of 1500m" in edits["odd"] and "init container 'wait'" in edits["waits"]
    assert "1 would be pinned, 1 confined and 1 refused" in " ".join(command("pods").out.split())


def test_nodes_shows_trouble_and_what_fits(fleet):
    a, b = command("nodes", "-o", "json").json["nodes"]
    assert [a[key] for key in ("warned", "freeL3Caches", "largestL3CPUs", "largestNumaCPUs")] == [1, 2, 4, 8]
    assert (b["warned"], b["refused"]) == (0, 1)
    assert "In trouble: 2 containers" in command("nodes").out


@pytest.mark.parametrize("seed", range(20))
def test_the_columns_predict_what_fits(seed):
    chance = random.Random(seed)
    model = Simulator(Shape(2, 1, 2, 8, 2, 64).build(), Config(whole_cores=seed % 3 == 0))
    for number in range(chance.randrange(9)):
        model.start(read_pod(pod(f"p{number}", chance.randint(1, 7), guaranteed=chance.random() < 0.7)))

    def fits(count, level):
        manifest = read_pod(pod("new", count, {"align": level, "cpus": "exclusive"}))
        return not model.copy().start(replace(manifest, uid="new")).refusals

    fit = model.engine.view.fit()
    for level, largest in ("l3", fit.largest_in_l3), ("numa", fit.largest_in_numa):
        assert (not largest or fits(largest, level)) and not fits(largest + 1, level)
    wholes = [model.start(read_pod(pod(f"w{n}", 8, {"align": "l3"}))) for n in range(4)]
    assert sum(not each.refusals for each in wholes) == fit.free_l3_caches


@pytest.mark.parametrize("words", ["kv/near", "near -n kv", "pod/near --namespace=kv", "-n kv kv/near"])
def test_explain_uses_the_cluster_untold(fleet, words):
    fleet.put(PODS.typed(within("kv", pod("near", 1, nodeName="b"))))
    assert "on node b" in command("explain", *words.split()).out


def test_explain_stays_on_the_node_when_told_of_one(fleet, tmp_path):
    for option in "--host-root", "--admin-socket":
        assert "no daemon is listening" in command("explain", "db", option, tmp_path).err
    assert "name only one" in command("explain", "a/db", "-n", "b").err
    assert "not a namespace's name" in command("pods", "-n", "a/b").err


def test_a_gated_pod_is_not_called_refused(server):
    server.put(
        unscheduled("db", "gated") | pod("db", 2, schedulingGates=[{"name": "kueue.x-k8s.io/admission"}])
    )
    done = command("explain", "db")
    assert "pending" in done.out and "kueue.x-k8s.io/admission" in done.out and "refused" not in done.out


def test_plan_uses_the_cluster_untold_and_takes_a_namespace(fleet):
    manifest = json.dumps(pod("new", 2) | {"metadata": {"name": "new"}})
    (landed,) = command("plan", "-n", "kv", "-o", "json", stdin=manifest).json["containers"]
    assert landed["node"] and landed["namespace"] == "kv"
    assert "node" not in command("plan", MACHINE, "-o", "json", stdin=manifest).json["containers"][0]


def test_plan_fails_on_no_pod_and_on_more_than_the_machine_has(fleet):
    custom = json.dumps(
        {"apiVersion": "postgresql.cnpg.io/v1", "kind": "Cluster", "metadata": {"name": "pg"}}
    )
    assert (
        command("plan", MACHINE, stdin=custom).status
        == command("plan", "--cluster", stdin=custom).status
        == 1
    )
    heavy = {"name": "main", "resources": {"requests": {"memory": "100Gi"}}}
    for each in container("main", 50, guaranteed=False), container("main", 50), heavy:
        pods = [pod(f"p{number}", 1, containers=[each]) for number in range(9)]
        assert command("plan", MACHINE, stdin=json.dumps(pods[0])).status == 0
        done = command("plan", MACHINE, stdin=json.dumps(pods))
        assert done.status == 1 and "together they request" in " ".join(done.out.split())


def test_plan_names_the_one_container_that_makes_a_pod_burstable():
    manifest = json.dumps(pod("db", 2, initContainers=BARE_INIT))
    _, main = command("plan", MACHINE, "-o", "json", stdin=manifest).json["containers"]
    assert "only because its init container 'wait' lacks" in main["reasons"][0]


def test_a_dry_run_counts_a_running_container_that_would_be_refused(server):
    rig = Rig(config="dryRun: true")
    rig.start_unseen("wide", 9, wants=NUMA)
    rig.start_unseen("db", 2)
    rig.restart_plugin()
    server.put(PLACEMENTS.typed(describe("dry", "uid", rig.engine.view, encode(rig.engine.view.export()))))
    total = command("pods", "-o", "json").json["dryRun"]
    assert [total[key] for key in ("containers", "pinned", "refused", "warned")] == [2, 1, 1, 0]
