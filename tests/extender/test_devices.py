"""Pods with GPUs, on nodes whose kubelet hands them out. The world fails a test if any node refuses a pod."""

import asyncio
import json
import os
from itertools import count

import msgspec
import pytest

from bench.cluster import objects
from nri_plugin.extender import cluster
from nri_plugin.extender.binding import Failure
from nri_plugin.formats.kinds import PODS
from nri_plugin.formats.node_state import decode, encode
from nri_plugin.manifests.files import read_manifests
from nri_plugin.model.devices import NO_INVENTORY, DeviceInventory
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.whatif import remote_node
from nri_plugin.whatif.plan_cluster import ClusterObjects, plan_cluster
from tests.extender.world import GPU, MACHINE, NUMA, RESERVED, STEP, gpus, hasten, world

BOTH = ["node-0", "node-1"]


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    hasten(monkeypatch)


async def hold(found, node, *pods, **spec):
    """Start these, each a name, its CPUs and its GPUs, in this order."""
    for name, cpus, number in pods:
        await found.fill(node, (name, cpus, {}), gpus=number, **spec)


async def one_in_use_on_each(found, node, **spec):
    await hold(found, node, (f"{node}-a", 1, 1), (f"{node}-gap", 1, 3), (f"{node}-b", 1, 1), **spec)
    await found.api.delete(PODS, f"{node}-gap")
    await found.until(lambda: f"{node}-gap" not in found.pods)
    await counted(found)


async def counted(found):
    def current(name, node):
        state = found.fleet.node(name).placement.state()
        return state.device_holders.keys() == {uid for uid in node.devices.pods if node.gpus(uid)}

    await found.heard()
    await found.until(lambda: all(current(*each) for each in found.nodes.items()))


def is_beside(found, name):
    sides = [MACHINE.nodes[each].cpus for each in found.nodes[found.node_of(name)].gpus(f"uid-{name}")]
    return found.cpus(name) <= CpuSet.union(sides) and all(found.cpus(name) & side for side in sides)


async def ask(found, cpus, wants, number, nodes=BOTH):
    found.scheduling = False
    pod = found.add(f"asks-{len(found.pods)}", cpus, wants, gpus=number)
    answer = await found.extender.filter(pod, nodes)
    return answer, await found.extender.prioritize(pod["metadata"]["uid"], pod, answer.passed)


@pytest.mark.parametrize("cpus", [4, 0.5], ids=["pinned", "shared"])
async def test_a_pod_waits_where_kubelet_would_fail_it(cpus):
    async with world(1, policy="single-numa-node") as found:
        await one_in_use_on_each(found, "node-0")
        found.add("train", cpus, {}, gpus=4)
        await found.until(lambda: "would fit on node-0 without node-0-" in str(found.said.get("train")))
        assert "TopologyAffinityError" in found.said["train"]["node-0"]
        await found.api.delete(PODS, "node-0-b")
        await found.running("train")


@pytest.mark.parametrize("wants", [NUMA, {}])
async def test_it_goes_where_the_next_gpu_has_cpus(wants):
    async with world(2, policy="best-effort") as found:
        await hold(found, "node-0", ("full", 12, 1))
        await counted(found)
        found.add("train", 4, wants, gpus=1)
        await found.running("train")
        assert found.node_of("train") == "node-1" and is_beside(found, "train")


async def test_a_burstable_pod_with_every_gpu_and_align_is_never_bound():
    async with world(2, policy="best-effort") as found:
        answer, _ = await ask(found, 3.5, NUMA, 8)
        assert not answer.passed and "remove align" in answer.failed["node-0"]


async def test_gpus_that_are_together_are_preferred():
    async with world(2, policy="best-effort") as found:
        await one_in_use_on_each(found, "node-0")
        _, scores = await ask(found, 0.5, {}, 4)
        assert scores["node-1"] > scores["node-0"]


async def test_small_jobs_and_cpu_pods_leave_room_for_large_jobs():
    async with world(2, policy="best-effort") as found:
        await hold(found, "node-0", ("first", 1, 3))
        await counted(found)
        for number in 0, 1:
            _, scores = await ask(found, 4, {}, number)
            assert scores["node-0"] == 10 > scores["node-1"] >= 7


@pytest.mark.parametrize("wants", [NUMA, {}])
async def test_a_later_pod_that_starts_first_leaves_a_bound_one_the_cpus_beside_its_gpu(wants):
    async with world(1, policy="best-effort") as found:
        await found.fill("node-0", ("half", 12, NUMA))
        node = found.nodes["node-0"]
        node.crashed.add("first")
        found.add("first", 8, wants, gpus=1)
        await found.until(lambda: found.node_of("first"))
        found.add("second", 8, {}, gpus=1)
        await found.running("second")
        node.crashed.clear()
        await found.running("first")
        assert is_beside(found, "first")


async def test_pods_on_their_way_count_once():
    async with world(1, policy="single-numa-node") as found:
        found.api.lag["nodeplacements"] = 0.15
        for name, number in ("a", 3), ("b", 3), ("c", 2), ("d", 1), ("e", 1):
            found.add(name, 1, {}, gpus=number, preemptionPolicy="Never")
            await found.until(lambda name=name: found.node_of(name) or name in found.said)
            await asyncio.sleep(0.05)
        await found.running("a", "b", "d", "e")
        assert not found.node_of("c")


async def test_with_no_policy_it_prefers_a_node_where_any_gpu_would_do():
    async with world(2, policy="none") as found:
        await found.fill("node-0", ("full", 16, NUMA))
        await counted(found)
        assert (await ask(found, 4, NUMA, 1))[0].passed == ["node-1"]
        assert (await ask(found, 4, NUMA, 1, ["node-0"]))[0].passed == ["node-0"]
        answer, scores = await ask(found, 4, {}, 1)
        assert answer.passed == BOTH and scores["node-1"] > scores["node-0"]

        name = max(name for name in found.pods if name.startswith("asks"))
        await found.extender.bind("default", name, f"uid-{name}", "node-0")
        await found.until(lambda: found.api.objects["events"])
        (event,) = found.api.objects["events"].values()
        assert event["reason"] == "NotKnown" and "topologyManagerPolicy is none" in event["note"]


async def test_it_waits_to_hear_which_gpus_the_pod_before_it_got():
    async with world(1, policy="best-effort") as found:
        await one_in_use_on_each(found, "node-0")
        found.nodes["node-0"].stop()
        await hold(found, "node-0", ("wide", 2, 4))  # it leaves two on one node, or one on each
        await found.until(lambda: "uid-wide" in found.fleet.node("node-0").residents)
        answer, _ = await ask(found, 2, NUMA, 2, ["node-0"])
        assert "depends on which devices kubelet gives" in answer.failed["node-0"]


@pytest.mark.parametrize("doubt", ["a pod left", "a pod is leaving", "the extender restarted"])
async def test_it_waits_to_hear_of_a_pod_that_may_have_had_other_gpus_to_pick_from(doubt):
    async with world(1, policy="single-numa-node") as found:
        await hold(found, "node-0", ("leaves", 1, 3), ("stays", 1, 1), ("other", 1, 2))
        await counted(found)
        node = found.nodes["node-0"]
        node.stop()
        found.add("unreported", 1, {}, gpus=1)
        await found.running("unreported")
        assert (await ask(found, 1, {}, 1, ["node-0"]))[0].passed

        if doubt == "the extender restarted":
            await found.start_extender()
        else:
            node.paused = doubt == "a pod is leaving"
            await found.api.delete(PODS, "leaves")
            seen = found.fleet.node("node-0").residents
            await found.until(lambda: seen["uid-leaves"].manifest.deleting if node.paused else len(seen) == 3)
        answer, _ = await ask(found, 1, {}, 1, ["node-0"])
        assert "depends on which devices kubelet gives" in answer.failed["node-0"]

        node.publish()
        await found.until(lambda: "uid-unreported" in found.fleet.node("node-0").model.state().device_holders)
        assert (await ask(found, 1, {}, 1, ["node-0"]))[0].passed


@pytest.mark.parametrize(
    ("held", "victims"),
    [
        ([("leaves", 1, 4), ("b", 1, 1)], []),
        ([("leaves", 1, 2), ("a", 1, 2), ("b", 1, 2)], ["a"]),
    ],
)
async def test_no_victim_is_chosen_by_a_guess_at_where_a_pods_gpus_are(held, victims):
    async with world(1, policy="single-numa-node") as found:
        await hold(found, "node-0", *held)
        await counted(found)
        found.nodes["node-0"].stop()
        found.add("unreported", 1, {}, gpus=2, priority=20)  # beside b, as the other node is still full
        await found.running("unreported")
        await found.api.delete(PODS, "leaves")
        await found.until(lambda: "uid-leaves" not in found.fleet.node("node-0").residents)
        found.add("urgent", 1, {}, gpus=4, priority=9)
        await found.until(lambda: "urgent" in found.said)
        await asyncio.sleep(0.3)
        found.nodes["node-0"].publish()
        await found.running("urgent")
        assert found.api.deleted == ["leaves", *victims]


async def test_the_next_plan_goes_by_the_gpus_that_an_unreported_pod_had_to_pick_from():
    async with world(1, policy="single-numa-node") as found:
        await hold(found, "node-0", ("leaves", 1, 4))
        await counted(found)
        found.nodes["node-0"].stop()
        found.add("unreported", 12, {}, gpus=4)
        await found.running("unreported")
        await found.api.delete(PODS, "leaves")
        await found.until(lambda: "uid-leaves" not in found.fleet.node("node-0").residents)
        found.add("next", 12, NUMA)
        await found.running("next")
        assert found.plan("next") == found.cpus("next") == MACHINE.nodes[0].cpus - RESERVED


async def test_a_pod_keeps_to_its_plan_while_the_nodes_count_of_idle_gpus_lags():
    async with world(1, policy="single-numa-node") as found:
        await counted(found)
        node = found.nodes["node-0"]
        freeze(found, node.engine.view.inventory)
        node.stop()
        for name, cpus, wants, number in ("gpus", 2, {}, 4), ("cpus", 4, {}, 0), ("train", 16, NUMA, 4):
            found.add(name, cpus, wants, gpus=number)
            await found.running(name)
            assert found.plan(name) == found.cpus(name)


async def test_a_pod_whose_gpus_are_never_reported_is_not_waited_for_for_good(monkeypatch):
    monkeypatch.setattr(cluster, "REVIEW_SECONDS", 0.02)
    async with world(1, policy="single-numa-node") as found:
        await counted(found)
        freeze(found, found.nodes["node-0"].engine.view.inventory)
        await hold(found, "node-0", ("unreported", 1, 1))
        await found.heard()
        found.add("next", 1, {}, gpus=1)
        await found.until(lambda: "depends on which devices" in str(found.said.get("next")))
        monkeypatch.setattr(remote_node, "REPORT_SECONDS", 0)
        await found.running("next")


async def test_a_terminating_pods_gpu_may_be_the_one_that_kubelet_gives():
    async with world(1, policy="best-effort") as found:
        await hold(found, "node-0", ("stays", 11, 3), ("leaves", 1, 1))
        await counted(found)
        assert (await ask(found, 4, NUMA, 1, ["node-0"]))[0].passed
        found.nodes["node-0"].paused = True
        await found.api.delete(PODS, "leaves")
        await found.until(lambda: found.fleet.node("node-0").residents["uid-leaves"].manifest.deleting)
        assert not (await ask(found, 4, NUMA, 1, ["node-0"]))[0].passed


async def test_victims_give_their_gpus_back():
    async with world(1, policy="single-numa-node") as found:
        await hold(found, "node-0", ("a", 1, 2), ("b", 1, 2), ("c", 1, 3), ("d", 1, 1), ("cpus", 2, 0))
        await found.api.delete(PODS, "b")
        await found.until(lambda: "b" not in found.pods)
        await counted(found)
        found.add("urgent", 2, {}, gpus=4, priority=9)
        await found.running("urgent")
        assert found.api.deleted == ["b", "a"]


def freeze(found, inventory):
    """Have the node publish this, whatever its kubelet has."""
    node = found.nodes["node-0"]
    node._count_devices = lambda: None
    node.engine.set_devices(inventory)


async def test_a_pod_that_was_forced_out_frees_its_gpu_before_the_node_counts_again():
    async with world(1, policy="single-numa-node") as found:
        await hold(found, "node-0", ("forced", 1, 1), terminationGracePeriodSeconds=0)
        await hold(found, "node-0", ("stays", 1, 3))
        await counted(found)
        freeze(found, found.nodes["node-0"].engine.view.inventory)
        await found.api.delete(PODS, "forced")
        await found.until(lambda: len(found.fleet.node("node-0").placement.state().pods) == 1)
        await found.heard()
        found.add("next", 2, NUMA, gpus=1)
        await found.running("next")
        plan = json.loads(found.pods["next"]["metadata"]["annotations"]["topology.nri.io/plan"])
        assert plan == {"main": str(found.cpus("next"))} and is_beside(found, "next")


@pytest.mark.parametrize("lost", ["inventory", "runtime"])
async def test_a_waiting_pod_is_not_bound_while_the_node_restarts(lost, monkeypatch):
    monkeypatch.setattr(cluster, "REVIEW_SECONDS", 0.02)
    async with world(1, policy="single-numa-node") as found:
        await one_in_use_on_each(found, "node-0")
        found.add("train", 4, {}, gpus=4, priority=9, preemptionPolicy="Never")
        await found.until(lambda: "train" in found.said)
        found.scheduling = False
        if lost == "inventory":
            freeze(found, NO_INVENTORY)
        else:
            found.nodes["node-0"].stop()
            placement = found.api.objects["nodeplacements"]["node-0"]
            placement["status"]["mode"] = "disconnected"
            found.api.put("nodeplacements", placement)
        await found.until(lambda: found.fleet.node("node-0").unlisted)
        answer = await found.extender.filter(found.pods["train"], ["node-0"])
        assert "stopped listing its devices" in answer.failed["node-0"]
        with pytest.raises(Failure, match="stopped listing"):
            await found.extender.bind("default", "train", "uid-train", "node-0")
        assert (await ask(found, 4, {}, 0, ["node-0"]))[0].passed

        monkeypatch.setattr(remote_node, "RECOUNT_SECONDS", 0)  # it is for good, so the pod goes as before
        await found.until(lambda: "topology.nri.io/retry" in found.pods["train"]["metadata"]["annotations"])
        await found.until(lambda: not found.fleet.node("node-0").unlisted)
        assert (await found.extender.filter(found.pods["train"], ["node-0"])).passed


async def test_a_pod_whose_gpu_has_failed_is_not_given_another():
    async with world(1, policy="single-numa-node") as found:
        await hold(found, "node-0", ("gap", 1, 4), ("victim", 1, 1))
        await found.api.delete(PODS, "gap")
        await found.until(lambda: "gap" not in found.pods)
        await counted(found)
        healthy = {GPU: {0: 4, 1: 3}}
        freeze(found, DeviceInventory(healthy, healthy, {"uid-victim": {GPU: {}}}))
        await found.until(lambda: found.fleet.node("node-0").placement.state().device_stock == healthy)
        found.add("train", 4, NUMA, gpus=4)
        await found.running("train")


@pytest.mark.parametrize("policy", ["none", "best-effort"])
async def test_a_plan_does_not_wait_to_hear_of_its_own_pods(policy):
    async with world(1, policy=policy) as found:
        await counted(found)
        pods = [objects.with_devices(objects.pod(f"p{n}", 2, NUMA), gpu=1) for n in range(9)]
        manifests = read_manifests([("pods", json.dumps(each).encode()) for each in pods])
        plan = plan_cluster(manifests, ClusterObjects([found.fleet.node("node-0").placement], {}, {}, {}, []))
        assert [node for node, _ in plan.landings] == ["node-0"] * 8 + [""]


async def test_a_refused_allocation_is_forgotten_once_another_pod_has_taken_devices():
    async with world(1, policy="none") as found:
        await found.fill("node-0", ("full", 16, NUMA))
        nodes = {"gpu.test": {"pool/a": 1, "pool/b": 0}}
        freeze(found, DeviceInventory(*[{"gpu.test": {0: 1, 1: 1}}] * 2, claimable=nodes))
        await found.until(lambda: found.fleet.node("node-0").placement.state().claimable_devices)
        found.scheduling = False
        results = [{"driver": "gpu.test", "pool": "pool", "device": "a"}]
        status = {"allocation": {"devices": {"results": results}}}
        found.api.put("resourceclaims", {"metadata": {"name": "gpu"}, "status": status})
        (main := objects.container("main", 4))["resources"]["claims"] = [{"name": "gpu"}]
        claims = {"containers": [main], "resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
        pod = found.add("train", 4, NUMA, **claims)
        with pytest.raises(Failure, match="would refuse it with its claims"):
            await found.extender.bind("default", "train", "uid-train", "node-0")
        for name, spec in ("web", {}), ("other", claims):
            await found.fill("node-0", (name, 0.5, {}), **spec)
            await found.heard()
            assert bool((await found.extender.filter(pod, ["node-0"])).passed) == bool(spec)


async def test_an_older_node_lists_no_devices_and_takes_the_pod_as_before():
    async with world(1, policy="single-numa-node") as found:
        await one_in_use_on_each(found, "node-0")
        found.nodes["node-0"].stop()
        placement = found.api.objects["nodeplacements"]["node-0"]
        none = {"device_stock": {}, "free_devices": {}, "device_holders": {}}
        placement["status"]["state"] = encode(
            msgspec.structs.replace(decode(placement["status"]["state"]), **none)
        )
        found.api.put("nodeplacements", placement)
        await found.until(lambda: not found.fleet.node("node-0").placement.state().device_stock)
        assert (await ask(found, 4, NUMA, 4, ["node-0"]))[1] == {"node-0": 10}


@pytest.mark.parametrize("policy", ["single-numa-node", "restricted", "best-effort"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "2"))))
@pytest.mark.parametrize("unheard", [False, True], ids=["announced", "unheard"])
async def test_in_a_seeded_history_no_pod_is_refused_or_failed(policy, seed, unheard):
    """Pods may leave `unheard`, before the extender knows that they will. No `align` is sure then."""
    async with world(3, seed, policy=policy) as found:
        chance, names, started = found.chance, (f"pod-{n}" for n in count()), set()

        def bound():
            return [name for name in sorted(found.pods) if found.node_of(name)]

        def announced(uid):
            return (seen := found.fleet.pods.items.get(uid)) and seen.pod and seen.pod.manifest.deleting

        for node in () if unheard else found.nodes.values():
            node.may_stop = announced

        for step in range(250):
            if step >= 25 and len(started) > 5:  # which takes longer on a busy machine
                break
            for _ in range(chance.randint(1, 4)):
                number = chance.choice([0, 1, 1, 2, 2, 3, 4, 8])
                wants = NUMA if number < 3 and chance.random() < 0.4 and not unheard else {}
                details = {"gpus": number, "priority": chance.choice([0, 0, 0, 0, 1])}
                found.add(next(names), chance.choice([1.5, 2, 4, 6]), wants, **details)
            found.api.lag[chance.choice(["pods", "nodeplacements"])] = chance.choice([0, 0.02, 0.1])
            await asyncio.sleep(chance.uniform(0, 20 * STEP))
            started |= {name for name in bound() if found.cpus(name) and gpus(found.pods[name])}
            for name in chance.sample(sorted(found.pods), max(0, len(found.pods) - 12)):
                await found.api.delete(PODS, name)
            if step == 12:
                await found.until(lambda: not found.binding)
                await found.start_extender()
        await found.until(lambda: all(map(found.cpus, bound())))
        assert len(started) > 5
