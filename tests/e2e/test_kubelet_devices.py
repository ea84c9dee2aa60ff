"""The model of kubelet's choice of devices, against the real kubelet. The devices are only names.

kubelet chooses as it admits a pod. These pods name a runtime that does not exist, so no sandbox is paid for.
"""

import json
import random
from collections import Counter

import pytest

from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.devices import NO_NODE, add, subtract
from nri_plugin.whatif.device_manager import DeviceManager
from nri_plugin.whatif.topology_manager import TopologyPolicy
from tests.e2e.harness import container, eventually, pod
from tests.e2e.test_devices import drivers  # noqa: F401

STOCK = {
    "lab.test/gpu": {0: 4, 1: 4},
    "lab.test/nic": {0: 2, 1: 3},
    "lab.test/key": {NO_NODE: 4},
    "lab.test/disk": {NO_NODE: 2, 1: 2},
}
CHECKPOINT = "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"
NO_RUNTIME = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "absent"},
    "handler": "absent",
}


def plugin_arguments():
    for name, counts in STOCK.items():
        nodes = ("?" if node == NO_NODE else str(node) for node in Counter(counts).elements())
        yield f"{name}={','.join(nodes)}"


def draw(chance, name):
    """One or two containers, sometimes after an init container or a sidecar."""

    def with_devices(name, gpus, **fields):
        counts = {"gpu": chance.choice(gpus), "nic": chance.choice([0, 0, 0, 1, 1, 2])}
        counts |= {"key": chance.random() < 0.15, "disk": chance.choice([0] * 10 + [1, 3])}
        limits = {f"lab.test/{kind}": str(int(count)) for kind, count in counts.items() if count}
        return container(name, resources={"limits": limits}, **fields)

    apps = [with_devices("main", [1, 1, 1, 2, 2, 2, 3, 4, 4, 6])]
    apps += [with_devices("second", [0, 1, 2])] * (chance.random() < 0.25)
    inits = [with_devices("init", [1, 2, 3])] * (chance.random() < 0.25)
    inits += [with_devices("sidecar", [0, 1], restartPolicy="Always")] * (chance.random() < 0.15)
    return pod(name, *apps, initContainers=inits, runtimeClassName="absent")


def admit(node, cluster, manifest):
    """Returns each container's devices and all that the pod holds, or None if kubelet rejects it."""
    name = manifest["metadata"]["name"]
    cluster.apply(manifest)
    found = eventually(
        lambda: (now := cluster.get("pod", name))["status"].get("startTime") and now, every=0.3
    )
    if found["status"]["phase"] == "Failed":
        assert found["status"]["reason"] == "TopologyAffinityError", found["status"]
        return None
    containers, ids = {}, set()
    for entry in json.loads(node.read(CHECKPOINT))["Data"]["PodDeviceEntries"]:
        if entry["PodUID"] == found["metadata"]["uid"]:
            resource, by_node = entry["ResourceName"], entry["DeviceIDs"]
            counts = {int(numa): len(each) for numa, each in by_node.items()}
            containers.setdefault(entry["ContainerName"], {})[resource] = counts
            ids |= {(resource, int(numa), id_) for numa, each in by_node.items() for id_ in each}
    return containers, add(*({resource: {numa: 1}} for resource, numa, _ in ids))


def compare(node, cluster, manager, pods, seed):
    """Starts seeded pods one by one, each once others have left it enough by totals, as a scheduler would."""
    chance, holders, tally = random.Random(seed), {}, Counter()

    def fits(asked, free):
        return all(count <= sum(free.get(name, {}).values()) for name, count in asked.items())

    while tally["pods"] < pods:
        name = f"{seed}-{tally['pods']}"
        spec, leaving = read_pod(manifest := draw(chance, name)).spec, []
        if not fits(asked := manager.asked_by(spec), STOCK):
            continue
        while not fits(asked, free := subtract(STOCK, add(*holders.values()))) or (
            holders and chance.random() < 0.25
        ):
            leaving.append(chance.choice(sorted(holders)))
            del holders[leaving[-1]]
        if leaving:
            cluster.kubectl("delete", "pod", "--force", *leaving)
        choices = manager.choices(spec, free)
        foreseen = [None if each.rejection else (each.containers, each.held) for each in choices.allocations]
        if real := admit(node, cluster, manifest):
            holders[name] = real[1]
        kind = "one outcome" if len(foreseen) == 1 else "several"
        if not choices.complete:
            kind = "too many to list"
        tally.update({"pods": 1, "rejected": not real, kind: 1, f"{kind}, right": real in foreseen})
        tally["the first"] += real == foreseen[0]
        if choices.complete and real not in foreseen:
            tally["wrong"] += 1
            print(f"wrong: {manifest['spec']}\n  free {free}\n  kubelet {real}\n  model {foreseen}")
    return tally


@pytest.mark.long
@pytest.mark.parametrize(
    ("policy", "scope", "pods"),
    [
        ("single-numa-node", "container", 60),
        ("best-effort", "container", 60),
        ("restricted", "pod", 25),
        ("none", "container", 15),
    ],
)
def test_the_model_foresees_what_kubelet_does(node, cluster, stopped_plugin, drivers, policy, scope, pods):  # noqa: F811
    manager = DeviceManager(STOCK, frozenset({0, 1}), TopologyPolicy(policy), scope == "pod")
    totals = {name: str(sum(counts.values())) for name, counts in STOCK.items()}
    cluster.apply(NO_RUNTIME)
    with (
        node.kubelet_with(topologyManagerPolicy=policy, topologyManagerScope=scope),
        drivers(f"serve.py {' '.join(plugin_arguments())}"),
    ):
        eventually(lambda: node.run("ls /var/lib/kubelet/device-plugins/{gpu,nic,key,disk}.sock"))
        eventually(lambda: is_served(node, cluster, totals))
        tally = compare(node, cluster, manager, pods, policy)
    print(f"{policy}, {scope} scope: {dict(sorted(tally.items()))}")
    assert not tally["wrong"]
    assert bool(tally["rejected"]) == (policy in ("single-numa-node", "restricted"))


def is_served(node, cluster, totals):
    """The Node may still show the devices from before kubelet's restart, so only a pod can tell."""
    assert totals.items() <= cluster.get("node", "localhost")["status"]["allocatable"].items()
    containers = [container(name.rpartition("/")[2], resources={"limits": {name: "1"}}) for name in STOCK]
    try:
        found = admit(node, cluster, pod("probe", *containers, runtimeClassName="absent"))
        return found and found[1].keys() == STOCK.keys()
    finally:
        cluster.kubectl("delete", "pod", "--force", "probe")
