"""Room that was given is kept, preemption understands topology, and no tenant holds up another."""

import asyncio
import json
from functools import partial

import pytest

from bench.cluster import objects
from nri_plugin.extender import filtering, workers
from nri_plugin.extender.binding import Failure
from nri_plugin.formats.kinds import PODS
from nri_plugin.manifests.files import read_manifests
from nri_plugin.whatif.plan_cluster import ClusterObjects, plan_cluster
from tests.extender.world import L3, NUMA, SELECTED, hasten, world

THREE = [(name, 6) for name in "abc"]  # one in each cache that has 8 to give
ZONES = [{"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}]


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    hasten(monkeypatch)


def asking(name, cpus, wants=L3, **spec):
    pod = objects.pod(name, cpus, wants, **spec)
    pod["metadata"]["uid"] = f"uid-{name}"
    return pod


@pytest.mark.parametrize("mishap", ["crash", "reboot", "reboot and a new extender"])
async def test_a_bound_pod_keeps_its_place_while_it_is_not_running(mishap):
    async with world(1) as found:
        await found.fill("node-0", *THREE)
        node = found.nodes["node-0"]
        node.paused = True
        node.crash("b") if mishap == "crash" else node.boot()
        await found.heard()
        if "extender" in mishap:
            await found.start_extender()
        assert not (await found.extender.filter(asking("d", 6), ["node-0"])).passed
        await found.api.delete(PODS, "b")
        node.paused = False
        found.add("d", 6)
        await found.running("a", "c", "d")


async def test_a_container_that_has_finished_for_good_keeps_nothing():
    async with world(1) as found:
        await found.fill("node-0", *THREE, restartPolicy="OnFailure")
        found.nodes["node-0"].crash("b")
        found.pods["b"]["status"] = {
            "containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": 0}}}]
        }
        found.api.put("pods", found.pods["b"])
        found.add("d", 6)
        await found.running("d")


@pytest.mark.parametrize("lag", [0, 0.3])
async def test_two_pods_volumes_are_not_made_where_only_one_fits(lag):
    async with world(2) as found:
        await found.fill("node-0", *THREE[:2])
        await found.fill("node-1", ("z", 6))
        await found.heard()
        found.api.lag["persistentvolumeclaims"], found.volume_seconds = lag, 0.2
        for name in "pq":
            found.add(name, 6, volume=True)
        await found.running("p", "q")


async def test_a_new_extender_finds_the_room_that_a_volume_is_being_made_for():
    async with world(1) as found:
        found.scheduling = False
        await found.fill("node-0", *THREE[:2])
        found.add("p", 6, volume=True)
        found.api.objects["persistentvolumeclaims"]["p"]["metadata"]["annotations"][SELECTED] = "node-0"
        await found.start_extender()
        assert "kept for a pod" in (await found.extender.filter(asking("q", 6), ["node-0"])).failed["node-0"]


async def test_no_room_is_kept_for_a_pod_that_was_deleted_just_before_its_filter():
    async with world(1) as found:
        found.scheduling = False
        pod = found.add("p", 6, volume=True)
        await found.api.delete(PODS, "p")
        await found.until(lambda: found.fleet.is_settled("uid-p"))
        await found.extender.filter(pod, ["node-0"])
        assert not found.extender.holds.by_uid


async def test_a_pod_with_claims_holds_its_room_and_is_bound_only_once_they_are_allocated():
    async with world(1) as found:
        found.scheduling = False
        await found.fill("node-0", *THREE[:2])
        await found.heard()
        found.api.put("resourceclaims", claim := {"metadata": {"name": "gpu"}})
        pod = found.add("p", 6, resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}])
        assert (await found.extender.filter(pod, ["node-0"])).passed
        assert not (await found.extender.filter(asking("q", 6), ["node-0"])).passed
        with pytest.raises(Failure, match="gpu is not allocated"):
            await found.extender.bind("default", "p", "uid-p", "node-0")
        claim["status"] = {"allocation": {}}
        await found.extender.bind("default", "p", "uid-p", "node-0")
        await found.running("p")


@pytest.mark.parametrize(("grace", "lag"), [(0, 0), (30, 0.1), (0, 0.1)])
async def test_one_victim_is_enough_and_the_room_goes_to_the_urgent_pod(grace, lag):
    async with world(3) as found:
        for node in found.nodes:
            pods = [(f"{node}-{n}", cpus) for n, cpus in enumerate([8, 8, 8, 3])]
            await found.fill(node, *pods, terminationGracePeriodSeconds=grace)
        await found.heard()
        found.api.lag |= {"pods": lag, "nodeplacements": 2 * lag}
        found.add("urgent", 8, priority=9)
        found.add("replacement", 8)
        found.add("shared", 7.5, {})
        await found.running("urgent")
        assert len(found.api.deleted) == 1


async def test_nobody_is_preempted_while_a_pod_that_was_forced_out_is_still_to_be_stopped():
    async with world(1) as found:
        await found.fill("node-0", ("a", 5), ("b", 5))
        await found.fill("node-0", ("c", 5), priority=20, terminationGracePeriodSeconds=0)
        await found.heard()
        found.api.lag["nodeplacements"] = 0.3
        await found.api.delete(PODS, "c")
        await found.until(lambda: len(found.fleet.node("node-0").residents) == 2)
        found.add("urgent", 6, priority=9)
        await found.running("urgent")
        assert found.api.deleted == ["c"]


async def test_a_profile_can_give_a_shared_pod_a_requirement():
    async with world(
        1, config="profiles: [{name: p, matchLabels: {app: db}, defaults: {align: l3}}]"
    ) as found:
        for labels, passed in ({"app": "db"}, []), ({"app": "web"}, ["node-0"]):
            pod = asking("p", 9, {}, labels=labels, guaranteed=False)
            assert (await found.extender.filter(pod, ["node-0"])).passed == passed


async def test_victims_are_taken_from_one_numa_node():
    async with world(1) as found:
        await found.fill("node-0", *((f"p{n}", 4, NUMA) for n in range(7)))
        by_age = sorted(found.pods, key=lambda name: found.cpus(name).first)
        for number, name in enumerate([*by_age[1:-1], by_age[0], by_age[-1]]):
            found.pods[name]["metadata"]["creationTimestamp"] = f"9{number}"
        await found.heard()
        found.add("urgent", 8, NUMA, priority=9)
        await found.running("urgent")
        assert len(found.api.deleted) == 2


async def test_a_pod_that_fits_by_totals_preempts_the_lowest_that_no_budget_guards():
    async with world(1) as found:
        for name, priority in zip("abc", (1, 2, 3), strict=True):
            await found.fill("node-0", (name, 5), priority=priority, labels={"app": name})
        spec = {"selector": {"matchLabels": {"app": "a"}}}
        found.api.put(
            "poddisruptionbudgets", {"metadata": {"name": "a", "namespace": "default"}, "spec": spec}
        )
        await found.until(lambda: found.fleet.budgets.items)
        victim = found.pods["b"]
        found.add("urgent", 6, priority=9)
        await found.running("urgent")
        assert found.api.deleted == ["b"]
        assert victim["status"]["conditions"][0]["reason"] == "PreemptionByScheduler"


async def test_nobody_is_preempted_for_a_preference_or_by_a_pod_that_may_not_preempt():
    async with world(1) as found:
        await found.fill("node-0", ("a", 5))
        await found.fill("node-0", ("b", 5), ("c", 5), namespace="secret")
        await found.heard()
        found.add("patient", 16, NUMA, priority=9, preemptionPolicy="Never")
        found.add("easy", 6, {}, priority=9)
        await found.running("easy")
        await asyncio.sleep(0.1)
        assert not found.api.deleted


async def test_a_pending_pod_is_told_what_would_have_to_leave_but_not_other_namespaces_names():
    async with world(1) as found:
        await found.fill("node-0", ("mine", 12, NUMA))
        await found.fill("node-0", ("one", 8, NUMA), ("two", 8, NUMA), namespace="secret")
        await found.heard()
        for cpus, leaving in (12, "mine"), (16, "2 pods in other namespaces"):
            why = (await found.extender.filter(asking(f"p{cpus}", cpus, NUMA), ["node-0"])).failed["node-0"]
            assert why.endswith(f"it would fit on node-0 without {leaving}")


async def test_alignment_is_only_a_tie_break_for_a_pod_with_preferences_of_its_own():
    async with world(2) as found:
        await found.fill("node-0", *((name, 5) for name in "abc"))
        await found.heard()

        async def scores(**spec):
            return list(
                (await found.extender.prioritize("", asking("p", 6, {}, **spec), [*found.nodes])).values()
            )

        assert await scores() == [2, 10]
        assert await scores(topologySpreadConstraints=ZONES) == [1, 2]


@pytest.mark.parametrize("wants", [{}, L3, {"smt": "whole-cores"}])
async def test_every_node_that_fits_passes_on_a_large_cluster(wants):
    async with world(1) as found:
        names = [f"copy-{n}" for n in range(300)]
        published = found.api.objects["nodeplacements"]["node-0"]
        for name in names:
            found.api.put("nodeplacements", published | {"metadata": {"name": name}})
        await found.start_extender()
        pod = asking("p", 4, wants, topologySpreadConstraints=ZONES)
        assert (await found.extender.filter(pod, names)).passed == names


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (
            {"containers": [objects.container(f"c{n}", 1) for n in range(1000)]},
            "1000 containers, and the limit is 256",
        ),
        ({"wants": {"affinity": "x" * 70_000}}, "the limit is 64 KiB"),
    ],
    ids=["containers", "annotations"],
)
async def test_a_pod_past_the_limits_is_refused_with_the_limit_and_preempts_nobody(change, why):
    async with world(1) as found:
        pod = asking("p", 1, **change)
        assert why in (await found.extender.filter(pod, ["node-0"])).failed["node-0"]
        assert not await found.extender.preempt(pod, {"node-0": frozenset(["any"])})


async def test_a_costly_pod_is_tried_in_the_background_and_still_runs(monkeypatch):
    monkeypatch.setattr(filtering, "COSTLY_SECONDS", 0)
    terms = json.dumps([{"matchLabels": {"app": f"a{n}"}, "required": False} for n in range(64)])
    containers = [objects.container(name, "1m", guaranteed=False) for name in ("main", "b", "c")]
    async with world(2) as found:
        found.add("costly", 0.5, {"affinity": terms, "anti-affinity": terms}, containers=containers)
        await found.running("costly")
        assert "still being tried" in found.said["costly"]["node-0"]


async def test_a_namespace_with_no_time_left_is_still_scheduled(monkeypatch):
    monkeypatch.setattr(workers, "CLUSTER_SHARE", (0, 0))
    monkeypatch.setattr(filtering, "FEW_NODES", 0)
    apart = {"anti-affinity": json.dumps([{"matchLabels": {"app": "db"}}])}
    async with world(2) as found:
        for name in "abcde":
            found.add(name, 2, apart, labels={"app": "db"})
        await found.until(lambda: sum(bool(found.cpus(name)) for name in "abcde") == 4)
        [left] = [name for name in "abcde" if not found.cpus(name)]
        await found.until(lambda: "would fit on" in str(found.said[left]))


@pytest.mark.parametrize("first", ["tight", "loose"])
async def test_pods_keep_to_their_plans_whichever_starts_first(first):
    async with world(1) as found:
        await found.fill("node-0", ("a", 6), ("b", 6), ("c", 6))  # which leaves 4, 2, 2 and 2 in the caches
        await found.heard()
        node = found.nodes["node-0"]
        node.crashed = {"tight", "loose"}
        for name in "tight", "loose":
            found.add(name, 4, {})
            await found.until(partial(node.has_heard_of, name))
        node.crashed.remove(first)
        await found.running(first)
        node.crashed.clear()
        await found.running("tight", "loose")
        assert found.cpus("tight") == found.plan("tight") and found.cpus("loose") == found.plan("loose")


async def test_a_pod_waits_for_a_sibling_that_will_be_lent_and_preempts_nobody():
    async with world(1) as found:
        await found.fill("node-0", *[(name, 8) for name in "abc"])
        await found.heard()
        pods = [("one", 1, {"smt": "whole-cores"}), ("three", 3, L3)]
        manifests = read_manifests([("pods", json.dumps(objects.pod(*each)).encode()) for each in pods])
        plan = plan_cluster(manifests, ClusterObjects([found.fleet.node("node-0").placement], {}, {}, {}, []))
        assert [node for node, _ in plan.landings] == ["node-0"] * 2

        node = found.nodes["node-0"]
        node.crashed = {"one"}
        found.add(*pods[0], priority=9)
        await found.until(partial(node.has_heard_of, "one"))
        found.add(*pods[1], priority=9)
        await found.until(lambda: "three" in found.said)
        await asyncio.sleep(0.3)
        node.crashed.clear()
        await found.running("one", "three")
        assert not found.api.deleted


async def test_a_running_container_lends_while_another_of_its_pod_is_down():
    async with world(1) as found:
        await found.fill("node-0", ("a", 8), ("b", 8), ("c", 4))
        containers = [objects.container("main", 7), objects.container("log", 0.1)]
        await found.fill("node-0", ("lender", 7, {"smt": "whole-cores"}), containers=containers)
        (node := found.nodes["node-0"]).crashed = {"lender"}
        node.engine.stop("uid-lender/log")
        await found.heard()
        await asyncio.sleep(0.1)
        assert (await found.extender.filter(asking("one", 1, {"cpus": "exclusive"}), ["node-0"])).passed


async def test_a_pod_is_given_its_reason_though_the_node_changes_while_advice_is_sought(monkeypatch):
    async with world(1) as found:
        await found.fill("node-0", *THREE)
        await found.heard()

        async def advice(pending, names):
            found.fleet.room_on("node-0")
            found.extender.requeuer.catch_up(pending)
            return ""

        monkeypatch.setattr(found.extender, "_advice", advice)
        assert "in one L3 cache" in (await found.extender.filter(asking("q", 6), ["node-0"])).failed["node-0"]
