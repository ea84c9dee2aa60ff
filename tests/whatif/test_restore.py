"""A node's published state, and the scheduler's plan."""

import json
from contextlib import suppress

import pytest
from msgspec import structs

from bench.cluster.objects import pod
from nri_plugin.engine.environment import NO_PROBES
from nri_plugin.formats.node_state import decode, encode
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.devices import NO_NODE, DeviceInventory
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.pod import Container, Pod, QoS
from nri_plugin.model.reasons import Refused
from nri_plugin.whatif.estimate import Estimator
from nri_plugin.whatif.node_model import summarize
from nri_plugin.whatif.restore import restore
from nri_plugin.whatif.verdict import Candidate, judge
from tests.policy import hard_histories
from tests.policy.histories import KINDS, History
from tests.support.rig import BURSTABLE, Rig, cpus, planned, resources


def next_place(engine, count):
    annotations = {"align.topology.nri.io": "numa"} if count % 2 else {}
    pod = Pod(
        "next", "next", "default", "next", QoS.GUARANTEED, {"app": "a"}, annotations, "/kubepods/podnext"
    )
    try:
        update = engine.copy(NO_PROBES).create(pod, Container("next", "next", "main", resources(count)))
    except Refused as refusal:
        return {reason.code for reason in refusal.reasons}
    return update.cpus, update.mems


@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_engine_decides_as_the_node_does(kind):
    for seed in range(16):
        (history := History(kind, seed)).play()
        engine = history.rig.engine
        restored = restore(decode(encode(engine.view.export())), whole=()).engine
        for count in 1, 4, 7, 12:
            assert next_place(restored, count) == next_place(engine, count), (seed, count)


def test_of_a_shared_pod_it_shows_no_labels_or_annotations():
    rig = Rig()
    rig.start("web", 0.5, BURSTABLE, labels={"customer": "secret"}, annotations={"note": "secret"})
    assert "secret" not in encode(rig.engine.view.export())


@pytest.mark.parametrize(
    ("plan", "followed"),
    [("12-15", True), ("6-9", False), ("0-3", False), ("4-7", False), ("8-15", False), ("nonsense", False)],
    ids=["as good", "misaligned", "reserved", "another's", "too many", "no cpulist"],
)
def test_a_plan_is_followed_only_if_it_is_as_good_as_the_nodes_own_choice(plan, followed):
    def place(annotations):
        rig = Rig()
        assert rig.cpus(rig.start("first", 4)) == cpus("4-7")
        return rig.cpus(rig.start("db", 4, annotations=annotations))

    assert place(planned(plan)) == (cpus("12-15") if followed else place({}))


def as_shown(engine):
    status = engine.view.snapshot()
    containers = sorted((structs.replace(each, id="") for each in status.containers), key=repr)
    return *containers, status.reserved, status.shared, status.dry_run, status.warnings


def assert_shown_alike(engine):
    for remote, own in zip(
        as_shown(restore(decode(encode(engine.view.export()))).engine), as_shown(engine), strict=True
    ):
        assert remote == own


@pytest.mark.parametrize("kind", hard_histories.KINDS)
def test_status_from_afar_is_what_the_node_itself_says(kind):
    configs = [
        {},
        {"platform": {"pods": [{"namespaces": ["kube-system"]}]}},
        {"dryRun": True},
        {"strictMemory": True, "wholeCores": True, "adopt": "report"},
    ]
    for seed in range(12):
        (history := hard_histories.HardHistory(kind, seed)).play()
        rig = history.rig
        assert_shown_alike(rig.engine)
        rig.reconfigure(json.dumps(configs[seed % len(configs)]))
        for _ in range(3):
            with suppress(Refused):
                history.start()
        rig.create(rig.pod("agent", BURSTABLE, namespace="kube-system"), 0.1)
        rig.create(rig.pod("preset", BURSTABLE), 0.1, on="2-3")
        assert_shown_alike(rig.engine)
        rig.engine.reconfigure(kubelet=KubeletSettings(static_cpu_policy=True))
        assert_shown_alike(rig.engine)


def test_a_trial_refuses_a_mixed_pod_that_would_have_no_shared_cpu_near():
    rig = Rig()
    rig.start("first", 7), rig.start("second", 4)
    node = restore(decode(encode(rig.engine.view.export())), whole=())
    for count, kind in (4, "no-cpus"), (3.5, ""):
        candidate = Candidate(read_pod(pod("db", count, {"cpus": "mixed", "align": "numa"})))
        assert Estimator(candidate)(summarize(node)) is None
        assert judge(node.copy().start(candidate.manifest), candidate).kind == kind


def test_mixed_containers_are_restored_with_what_they_keep_shared():
    rig = Rig()
    rig.start("filler", 7), rig.start("db", 2.5, wants={"cpus": "mixed"}), rig.start("web", 1.6, BURSTABLE)
    assert_shown_alike(rig.engine)
    restored = restore(decode(encode(rig.engine.view.export())), whole=()).engine
    assert restored.view.capacity()[1:] == rig.engine.view.capacity()[1:]
    assert all(next_place(restored, count) == next_place(rig.engine, count) for count in range(1, 8))


def test_the_inventory_of_devices_is_restored_and_each_copy_has_its_own():
    gpus = {"nvidia.com/gpu": {0: 4, 1: 4, NO_NODE: 1}}
    inventory = DeviceInventory(gpus, gpus).given_to("a", {"nvidia.com/gpu": {0: 4}})
    engine = Rig().engine
    engine.set_devices(inventory)
    engine.reconfigure()
    state = decode(encode(engine.view.export()))
    assert state.free_devices == {"nvidia.com/gpu": {NO_NODE: 1, 1: 4}}

    model = restore(state)
    twin = model.copy()
    twin.engine.set_devices(twin.engine.view.inventory.without({"a"}))
    assert model.engine.view.inventory == inventory
    assert twin.engine.view.inventory == DeviceInventory(gpus, gpus)
