"""The model of kubelet's choice of devices, against a stand-in that merges every combination of hints."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from bench.cluster.device_kubelet import DeviceKubelet
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.devices import NO_NODE, tidied
from nri_plugin.whatif.device_manager import MAX_CHOICES, DeviceManager
from nri_plugin.whatif.topology_manager import TopologyPolicy

GPU, NIC = "a.io/gpu", "a.io/nic"
FOUR_EACH = {GPU: {0: 4, 1: 4}}


def pod(*apps, inits=(), **limits):
    def container(name, asked):
        own = {resource: str(count) for resource, count in asked.items() if "/" in resource and count}
        sidecar = {"restartPolicy": "Always"} if asked.get("sidecar") else {}
        return {"name": name, "resources": {"limits": own | limits}} | sidecar

    spec = {"containers": [container(f"app-{n}", each) for n, each in enumerate(apps)]}
    spec["initContainers"] = [container(f"init-{n}", each) for n, each in enumerate(inits)]
    return {"metadata": {"name": "pod"}, "spec": spec}


def choices(policy, manifest, free, stock=FOUR_EACH, nodes=2, **settings):
    manager = replace(DeviceManager(stock, frozenset(range(nodes)), TopologyPolicy(policy)), **settings)
    return manager.choices(read_pod(manifest).spec, free)


def held(*arguments, **settings):
    return [dict(each.held) for each in choices(*arguments, **settings).allocations]


def counted(kubelet, devices):
    nodes = {name: [kubelet.stock[name][each] for each in ids] for name, ids in devices.items()}
    return tidied({name: Counter(NO_NODE if n is None else n for n in each) for name, each in nodes.items()})


@pytest.mark.parametrize("scope", ["container", "pod"])
@pytest.mark.parametrize("policy", TopologyPolicy)
def test_what_kubelet_does_is_among_the_choices(policy, scope):
    tally = Counter()
    for seed in range(40):
        chance = random.Random(seed)
        nodes = chance.choice([1, 2, 2, 3, 4, 4])
        places = [[*range(nodes)] * 6 + [None], [*range(nodes)], [None]]
        stock = {GPU: chance.choices(places[1], k=8), NIC: chance.choices(chance.choice(places), k=6)}
        kubelet = DeviceKubelet(stock, nodes, policy, chance, scope)
        everything = counted(kubelet, {name: range(len(each)) for name, each in stock.items()})
        for uid in range(12):
            asks = [
                {GPU: chance.choice([0, 1, 1, 2, 4]), NIC: chance.choice([0, 0, 1, 2]), "sidecar": n == 3}
                for n in range(4)
            ]
            manifest = pod(*asks[: chance.choice([1, 1, 2])], inits=asks[2 : chance.choice([2, 2, 3, 4])])
            free = counted(kubelet, {name: kubelet.free(name) for name in stock})
            found = choices(policy, manifest, free, everything, nodes, pod_scope=scope == "pod")
            real = None
            if kubelet.admit(uid, manifest):
                real = {name: counted(kubelet, each) for name, each in kubelet.pods[uid][1].items()}
            if found.complete:
                assert real in [None if e.rejection else e.containers for e in found.allocations], (seed, uid)
                tally[len(found.allocations) > 1, bool(real)] += 1
            if kubelet.pods and chance.random() < 0.6:
                kubelet.release(chance.choice(list(kubelet.pods)))
    assert tally[False, True] > 20 and tally[False, False] > 20
    assert tally[True, True] > 10 or policy.is_strict


@pytest.mark.parametrize("policy", ["single-numa-node", "restricted"])
def test_a_strict_policy_rejects_four_gpus_where_each_node_has_three(policy):
    (only,) = choices(policy, pod({GPU: 4}), {GPU: {0: 3, 1: 3}}).allocations
    assert "TopologyAffinityError" in only.rejection


def test_among_several_nodes_the_pick_is_open():
    assert held("best-effort", pod({GPU: 4}), {GPU: {0: 3, 1: 3}}) == [
        {GPU: each} for each in ({0: 2, 1: 2}, {0: 3, 1: 1}, {0: 1, 1: 3})
    ]
    assert held("none", pod({GPU: 1}), FOUR_EACH) == [{GPU: {0: 1}}, {GPU: {1: 1}}]


def test_the_lowest_node_wins_unless_the_memory_manager_has_a_say():
    guaranteed = pod({GPU: 1}, cpu="1", memory="1Gi")
    assert held("restricted", guaranteed, FOUR_EACH) == [{GPU: {0: 1}}]
    assert held("restricted", guaranteed, FOUR_EACH, static_memory=True) == [{GPU: {0: 1}}, {GPU: {1: 1}}]


def test_an_init_container_ties_its_pod_to_a_node_that_is_too_small():
    manifest, free = pod({GPU: 4}, inits=[{GPU: 1}]), {GPU: {0: 1, 1: 4}}
    assert choices("single-numa-node", manifest, free).allocations[0].rejection
    assert held("single-numa-node", manifest, free, pod_scope=True) == [{GPU: {1: 4}}]


def test_the_choices_are_bounded():
    stock = {name: dict.fromkeys(range(16), 1_000_000) for name in (GPU, NIC)}
    found = choices("none", pod(*[{GPU: 5000, NIC: 3}] * 20), stock, stock, 16)
    assert len(found.allocations) == MAX_CHOICES and not found.complete
