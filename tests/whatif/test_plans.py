"""What a node makes of the scheduler's plans, true and forged, when pods start in any order."""

import os
from random import Random

import pytest

from bench.cluster import objects
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Probes
from nri_plugin.formats.scheduler_hint import HINT_KEY, write_hint
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import parse_config
from nri_plugin.model.devices import DeviceInventory
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod import Container
from nri_plugin.model.pod_spec import as_pod
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.whatif.device_manager import DeviceManager
from nri_plugin.whatif.simulator import Simulator
from tests.extender.world import GPU, L3, MACHINE, NUMA, RESERVED

WHOLE_CORES, SINGLE_THREAD = {"smt": "whole-cores"}, {"smt": "single-thread"}
WANTS = [{}, {}, L3, NUMA, WHOLE_CORES, SINGLE_THREAD, {"l3": "exclusive"}, {"cpus": "mixed"}]
WANTS += [NUMA | {"cpus": "mixed"}, NUMA | {"scope": "pod"}, L3 | {"scope": "pod"}]
WANTS += [{"spread": "numa"}, {"spread": "l3"}]
GPUS = {GPU: {0: 4, 1: 4}}


def pod(name, sizes, wants=None, init=(), plan=None):
    """`sizes` are its containers' CPUs, by name."""
    containers = [objects.container(*each) for each in sizes.items()]
    found = objects.pod(name, 1, wants or {}, containers=containers, initContainers=list(init))
    found["metadata"]["uid"] = name
    if plan:
        found["metadata"]["annotations"][HINT_KEY] = write_hint(plan)
    return found


class Node:
    """The plugin's engine, and the scheduler's model of it."""

    def __init__(self, config=""):
        config, self.pods = parse_config(f"reservedCPUs: '{RESERVED}'\n{config}"), {}
        self.engine = Engine(
            MACHINE, config, probes=Probes(manifest=self.pods.get, manifests=self.pods.values)
        )
        self.model = Simulator(MACHINE, config)

    def count_gpus(self, idle, idle_to_the_model):
        self.engine.set_devices(DeviceInventory(GPUS, {GPU: idle}))
        manager = DeviceManager.of(GPUS, MACHINE, self.engine.view.kubelet)
        self.model.set_devices(DeviceInventory(GPUS, {GPU: idle_to_the_model}), manager)

    def schedule(self, found):
        """Bind it with a true plan, if it fits."""
        fit = (model := self.model.copy()).arrive(read_pod(found))
        if fits := not (fit.refusals or fit.fell_back):
            self.model, found["metadata"]["annotations"][HINT_KEY] = model, write_hint(fit.plan)
            self.bind(found)
        return fits

    def bind(self, found):
        uid = found["metadata"]["uid"]
        self.pods[uid] = read_pod(found)
        self.engine.pod_changed(uid)
        self.engine.catch_up()
        return uid

    def start(self, uid):
        """Returns its containers' decisions, by name. Raises Refused."""
        decisions = {}
        for spec in (manifest := self.pods[uid]).spec.containers:
            id_ = f"{uid}/{spec.name}"
            self.engine.create(as_pod(manifest, uid), Container(id_, uid, spec.name, spec.resources))
            decisions[spec.name] = self.engine.view.decision(id_)
            if spec.finishes:
                self.engine.stop(id_)
            self.engine.catch_up()
        return decisions

    def fill_caches(self, number):
        for name in "abc"[:number]:
            assert self.schedule(pod(name, {"main": 8}))
            self.start(name)


@pytest.mark.parametrize("config", ["", "trustedNamespaces: [default]"], ids=["untrusted", "trusted"])
@pytest.mark.parametrize("gpus", [False, True], ids=["no GPUs", "GPUs that the two count differently"])
def test_every_planned_pod_gets_cpus_of_its_own(config, gpus):
    for seed in range(int(os.environ.get("SEEDS", 60))):
        chance, node = Random(seed), Node(config)
        if gpus:
            node.count_gpus(*({n: chance.randint(0, 4) for n in range(2)} for _ in range(2)))
        for number in range(chance.randint(2, 7)):
            sizes = {f"c{n}": chance.randint(1, 6) for n in range(chance.choice([1, 1, 2]))}
            sidecar = objects.container("sidecar", 1) | {"restartPolicy": "Always"}
            init = chance.choice([[], [], [objects.container("init", chance.randint(1, 4))], [sidecar]])
            node.schedule(pod(f"p{number}", sizes, chance.choice(WANTS), init))
        for uid in chance.sample(sorted(node.pods), len(node.pods)):
            assert Class.SHARED not in {each.class_ for each in node.start(uid).values()}, seed


def test_an_init_container_may_have_the_cores_that_are_planned_for_its_own_pod():
    (node := Node()).fill_caches(3)
    assert node.schedule(pod("db", {"main": 4}, WHOLE_CORES, [objects.container("init", 1)]))
    decisions = node.start("db")
    assert decisions["init"].cpus <= decisions["main"].cpus


@pytest.mark.parametrize(
    "init", [[], [objects.container("init", 1)]], ids=["alone", "after an init container"]
)
def test_a_pod_starts_on_one_thread_of_a_core_whose_other_thread_started_first(init):
    (node := Node()).fill_caches(3)
    assert node.schedule(pod("one", {"main": 1}, SINGLE_THREAD, init))
    assert node.schedule(pod("three", {"main": 3}))
    three, one = (node.start(uid)["main"].cpus for uid in ("three", "one"))
    assert three | one == MACHINE.l3[0] - RESERVED


@pytest.mark.parametrize(
    ("wants", "init"), [(WHOLE_CORES, []), ({}, [objects.container("init", 2)])], ids=["sibling", "init"]
)
def test_a_pod_on_its_way_keeps_what_it_needs_to_start_until_it_has_gone(wants, init):
    (node := Node()).fill_caches(3)
    assert node.schedule(pod("one", {"main": 1}, wants, init))
    assert not node.schedule(pod("three", {"main": 3}))
    node.model.end(["one"])
    assert node.schedule(pod("four", {"main": 4}))


@pytest.mark.parametrize("size", [1, 28], ids=["wider than it asks", "as wide"])
def test_a_waiting_pods_plan_keeps_no_other_pod_from_its_cores(size):
    node = Node()
    node.bind(pod("stuck", {"main": size}, plan={"main": MACHINE.online - RESERVED}))
    assert node.schedule(pod("db", {"main": 3}, WHOLE_CORES))
    assert len(node.start("db")["main"].held) == 4


def test_one_containers_plan_does_not_make_its_siblings_look_good():
    node, plan = Node(), {"a": CpuSet.parse("4,8,12"), "b": MACHINE.online}
    assert node.start(node.bind(pod("scatters", {"a": 3, "b": 1}, plan=plan)))["a"].aligned


def test_a_plan_does_not_take_a_stopped_containers_place_while_there_is_other_room():
    (node := Node()).fill_caches(3)
    place = node.engine.view.decision("a/main").cpus
    node.engine.stop("a/main")
    node.start(
        node.bind(pod("other", {"main": 2}, plan={"main": next(c for c in MACHINE.cores if c <= place)}))
    )
    assert node.start("a")["main"].cpus == place
