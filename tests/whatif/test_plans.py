"""What a node makes of the scheduler's plans, true and forged, when pods start in any order."""

import os
from contextlib import suppress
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
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from nri_plugin.whatif.device_manager import DeviceManager
from nri_plugin.whatif.simulator import Simulator
from tests.extender.world import GPU, L3, MACHINE, NUMA, RESERVED

WHOLE_CORES, SINGLE_THREAD = {"smt": "whole-cores"}, {"smt": "single-thread"}
WANTS = [{}, {}, L3, NUMA, WHOLE_CORES, SINGLE_THREAD, {"l3": "exclusive"}, {"cpus": "mixed"}]
WANTS += [NUMA | {"cpus": "mixed"}, NUMA | {"scope": "pod"}, L3 | {"scope": "pod"}]
WANTS += [{"spread": "numa"}, {"spread": "l3"}]
SEEDS = int(os.environ.get("SEEDS", "60"))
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

    def __init__(self, config="", machine=MACHINE):
        config, self.pods = parse_config(f"reservedCPUs: '{RESERVED}'\n{config}"), {}
        self.engine = Engine(
            machine, config, probes=Probes(manifest=self.pods.get, manifests=self.pods.values)
        )
        self.model = Simulator(machine, config)

    def count_gpus(self, idle, idle_to_the_model):
        self.engine.set_devices(DeviceInventory(GPUS, {GPU: idle}))
        manager = DeviceManager.of(GPUS, self.engine.view.machine, self.engine.view.kubelet)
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
            held = [cpu for _, grant in self.engine.view.placed() for cpu in grant.held]
            assert len(held) == len(set(held))
            if spec.finishes:
                self.engine.stop(id_)
            self.engine.catch_up()
        return decisions

    def remove(self, uid):
        del self.pods[uid]
        self.engine.stop_pod(uid)
        self.engine.pod_changed(uid)
        self.engine.catch_up()

    def fill_caches(self):
        for name in "abc":
            assert self.schedule(pod(name, {"main": 8}))
            self.start(name)


@pytest.mark.parametrize("config", ["", "trustedNamespaces: [default]"], ids=["untrusted", "trusted"])
@pytest.mark.parametrize("gpus", [False, True], ids=["no GPUs", "GPUs that the two count differently"])
def test_every_planned_pod_gets_cpus_of_its_own(config, gpus):
    for seed in range(SEEDS):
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
    (node := Node()).fill_caches()
    assert node.schedule(pod("db", {"main": 4}, WHOLE_CORES, [objects.container("init", 1)]))
    decisions = node.start("db")
    assert decisions["init"].cpus <= decisions["main"].cpus


@pytest.mark.parametrize("wants", [SINGLE_THREAD, WHOLE_CORES], ids=str)
@pytest.mark.parametrize("init", [[], [objects.container("init", 1)]], ids=["alone", "with init"])
def test_an_odd_count_starts_and_restarts_though_another_has_its_last_cores_other_thread(wants, init):
    (node := Node()).fill_caches()
    node.model.arrivals_lend = True
    assert node.schedule(pod("one", {"main": 1}, wants, init)) and node.schedule(pod("three", {"main": 3}))
    three, one = (node.start(uid)["main"] for uid in ("three", "one"))
    assert one.held == MACHINE.l3[0] - RESERVED - three.held
    assert any("it shares a core" in each.text for each in one.reasons) == (wants == WHOLE_CORES)
    node.engine.stop("one/main")
    assert node.start("one")["main"].held == one.held


def test_a_lender_restarts_while_the_shared_pool_needs_its_sibling():
    (node := Node()).fill_caches()
    before = node.start(node.bind(pod("odd", {"main": 3}, WHOLE_CORES)))["main"].cpus
    node.start(node.bind(pod("web", {"main": 4.5})))
    node.engine.stop("odd/main")
    assert node.start("odd")["main"].held == before


def test_init_containers_cpus_are_kept_until_their_pod_has_gone():
    (node := Node()).fill_caches()
    assert node.schedule(pod("one", {"main": 1}, init=[objects.container("init", 2)]))
    assert not node.schedule(pod("three", {"main": 3}))
    node.model.end(["one"])
    assert node.schedule(pod("four", {"main": 4}))


@pytest.mark.parametrize(
    "machine", [MACHINE, Shape(2, 1, 2, 4, 4, 64).build()], ids=["2 threads", "4 threads"]
)
def test_no_plan_makes_two_containers_hold_one_cpu(machine):
    for seed in range(3 * SEEDS):
        chance, node = Random(seed), Node(machine=machine)
        node.count_gpus(*[{0: chance.randint(0, 4), 1: 0}] * 2)
        for number in range(12):
            sizes = {name: chance.randint(1, 5) for name in ("init", "main")}
            near = [cpu for core in chance.sample(machine.cores, 4) for cpu in core]
            plan = {name: CpuSet.of(chance.sample(near[: size + 2], size)) for name, size in sizes.items()}
            init = [objects.container("init", sizes.pop("init"))] * chance.randint(0, 1)
            wants = chance.choice([{}, SINGLE_THREAD, WHOLE_CORES])
            uid = node.bind(pod(f"p{number}", sizes, wants, init, plan))
            with suppress(Refused):
                node.start(uid)
            if chance.random() < 0.3:
                node.remove(chance.choice(sorted(node.pods)))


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
    (node := Node()).fill_caches()
    place = node.engine.view.decision("a/main").cpus
    node.engine.stop("a/main")
    node.start(
        node.bind(pod("other", {"main": 2}, plan={"main": next(c for c in MACHINE.cores if c <= place)}))
    )
    assert node.start("a")["main"].cpus == place
