"""A container's life, adoption, and what the host is asked to do."""

import json
from dataclasses import replace

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Abilities, Probes
from nri_plugin.formats.record import Record, read_record
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.outputs import Class, Trigger
from nri_plugin.model.pod import CAPPED_MILLICPU, QoS, millicpu_from_cgroup
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.shapes import Shape
from tests.support.rig import BEST_EFFORT, BURSTABLE, FLAT, GIB, SMALL, Rig, cpus, resources

PLATFORM = "{strictReservation: true, platform: {pods: [{namespaces: [kube-system]}]}}"
APART = {"anti-affinity": json.dumps([{"matchLabels": {"app": "db"}}])}


def test_a_restart_lands_where_it_was_and_others_take_its_cpus_last():
    rig = Rig()
    first = rig.start("first", 4)
    pod, was = rig.pod_of(first), rig.cpus(first)
    rig.stop(first)
    assert rig.engine.view.shared_pool == FLAT.online
    assert not rig.cpus(rig.start("other", 4)) & was
    again = rig.create(pod, 4)
    assert rig.cpus(again) == was

    rig.stop(again)
    rig.start("other", 4)
    assert rig.cpus(rig.start("last", 4)) == was


def test_a_resize_keeps_what_it_can_and_never_narrows_memory():
    rig = Rig(config="strictMemory: true")
    id_ = rig.start("db", 4)
    rig.resize(id_, 10)
    assert cpus("4-7") <= rig.cpus(id_) and (len(rig.cpus(id_)), rig.bound_mems(id_)) == (10, "0-1")
    grown = rig.cpus(id_)
    rig.resize(id_, 2)
    assert rig.cpus(id_) <= grown and rig.bound_mems(id_) == "0-1" and Code.NEEDS_RESTART in rig.warnings(id_)


def test_a_resized_container_keeps_its_quota_in_the_runtimes_record():
    rig = Rig()
    id_ = rig.start("db", 2)
    rig.resize(id_, 3)
    assert rig.restart_plugin() == [] and rig.quota(id_) == 300_000 and rig.engine.view.keeps_quota(id_)
    rig.engine.lift_quota(id_)
    assert [update.quota for update in rig.settle()] == [-1]


def test_a_resize_to_a_fraction_gives_the_cpus_back_and_keeps_its_quota():
    rig = Rig()
    id_ = rig.start("db", 2)
    rig.resize(id_, 1.5)
    assert rig.mems(id_) == "0-1"
    assert (rig.cpus(id_), rig.quota(id_), rig.engine.view.desired_host().unthrottled_pods) == (
        FLAT.online,
        150_000,
        set(),
    )


def test_shrinking_keeps_a_container_pinned_when_the_shared_pool_is_short():
    rig = Rig()
    id_ = rig.start("db", 8)
    rig.start("web", 12, BURSTABLE)
    rig.resize(id_, 6)
    assert len(rig.cpus(id_)) == 6


def test_a_stopped_confined_container_returns_to_its_domain_and_claims_no_cpus():
    rig = Rig()
    first, second = (rig.start("web", cpu, BURSTABLE, wants={"align": "numa"}) for cpu in (8, 1))
    pod = rig.pod_of(second)
    rig.stop(first), rig.stop(second)
    assert rig.mems(rig.create(pod, 1)) == "1"
    assert rig.cpus(rig.start("db", 3)) == cpus("1-3")


def test_with_every_cpu_reserved_even_a_strict_node_runs_containers_shared():
    rig = Rig(config="{reservedCPUs: 0-15, alignment: restricted, wholeCores: true}")
    assert Code.FELL_BACK in rig.warnings(rig.start("db", 2))


def test_a_memory_resize_keeps_the_cpus_that_a_confined_neighbour_might_have_had():
    rig = Rig(config="reservedCPUs: 15")
    rig.start("filler", 3)
    db = rig.start("db", 6, labels={"app": "db"})
    was = rig.cpus(db)
    rig.start("web", 2, BURSTABLE, wants={"affinity": "[{level: l3, matchLabels: {app: db}}]"})
    rig.resize(db, 6, memory=2 * GIB)
    assert rig.cpus(db) == was


def test_a_memory_resize_keeps_a_single_threaded_containers_odd_thread():
    rig = Rig(SMALL, "reservedCPUs: 0-1,8-9")
    db = rig.start("db", 3, wants={"smt": "single-thread"})
    assert rig.cpus(rig.start("other", 1)) == cpus("11")
    rig.resize(db, 3, memory=2 * GIB)
    assert rig.cpus(db) == cpus("2-3")


@pytest.mark.parametrize(
    ("qos", "wants", "size"),
    [(QoS.GUARANTEED, {"cpus": "exclusive"}, 2.5), (BURSTABLE, {"align": "l3", "scope": "pod"}, 8)],
)
def test_a_resize_cannot_drop_a_requirement(qos, wants, size):
    rig = Rig()
    pod = rig.pod("pod", qos, wants=wants)
    id_, _ = rig.create(pod, 1), rig.create(pod, 1, "other")
    with pytest.raises(Refused):
        rig.resize(id_, size)


def test_a_container_that_fell_back_in_a_resize_is_pinned_once_there_is_room():
    rig = Rig()
    filler, db = rig.start("filler", 8), rig.start("db", 2)
    rig.resize(db, 10)
    assert rig.restart_plugin() == []
    rig.delete(filler)
    assert len(rig.cpus(db)) == 10


def test_a_stopped_container_claims_its_idle_spares_too():
    rig = Rig(SMALL, "reservedCPUs: 0-1,8-9")
    first = rig.start("db", 3, wants={"smt": "whole-cores"})
    pod, was = rig.pod_of(first), rig.cpus(first)
    rig.stop(first)
    rig.start("other", 1)
    rig.reconfigure()
    assert rig.cpus(rig.create(pod, 3)) == was


def test_turning_whole_cores_on_moves_nobody():
    rig = Rig(SMALL)
    rig.start("a", 1), rig.start("b", 1)
    assert rig.reconfigure("wholeCores: true") == []


def test_a_shared_pool_of_just_the_right_size_is_not_taken_for_a_grant():
    rig = Rig(config="strictReservation: true")
    rig.start("db", 11, wants={"anti-affinity": "[{matchLabels: {app: web}}]"})
    web = rig.start("web", 4, labels={"app": "web"})
    rig.reconfigure("")
    assert rig.decision(web).class_ is Class.SHARED


def test_adoption_gives_no_right_to_the_cpus_of_a_small_shared_pool():
    rig = Rig(config="{strictReservation: true, reservedCPUs: 0-3}")
    rig.start("a", 4), rig.start("b", 4), rig.start("c", 3)
    web = rig.start("web", 0.5, wants={"align": "l3"})
    rig.start_unseen("found", 1)
    rig.restart_plugin()
    rig.reconfigure("reservedCPUs: 0-2")
    assert rig.cpus(web) == cpus("15")


def test_a_stopped_sandbox_of_another_cgroup_driver_does_not_mislead():
    rig = Rig()
    rig.start("db", 1)
    stale = replace(rig.pod("old"), cgroup_parent="/kubepods.slice/kubepods-podold.slice")
    rig.pods[stale.id] = stale
    assert not rig.fresh_engine().view.desired_host().hierarchy.systemd


def test_a_refused_resize_changes_nothing():
    rig = Rig()
    id_ = rig.start("db", 4, wants={"align": "l3"})
    with pytest.raises(Refused):
        rig.resize(id_, 5)
    assert rig.settle() == [] and rig.decision(id_).cpus == cpus("4-7")


def test_the_fence_spares_burstable_containers_every_update():
    rig = Rig()
    behind = [rig.start("web", 0.1, BURSTABLE), rig.start("idle", 0, BEST_EFFORT, wants={"align": "numa"})]
    outside = rig.start("fraction", 0.5)
    db = rig.start("db", 2)
    assert not any(rig.cpus(id_) & rig.cpus(db) for id_ in (*behind, outside))
    rig.delete(db)
    assert {change.container_id for change in rig.updates} == {outside}


def test_switching_the_fence_off_and_on():
    rig = Rig()
    web, db = rig.start("web", 0.1, BURSTABLE), rig.start("db", 2)
    rig.reconfigure("fence: per-container")
    assert rig.fence is None and rig.cpus(web) == FLAT.online - rig.cpus(db)
    rig.reconfigure("")
    rig.delete(db)
    assert rig.cpus(web) == FLAT.online


def test_a_pod_has_no_quota_while_any_of_its_containers_is_pinned():
    rig = Rig()
    pod = rig.pod("db")
    sidecar = rig.create(pod, 0.1, "sidecar")
    assert not rig.engine.view.desired_host().unthrottled_pods
    main = rig.create(pod, 2)
    rig.create(pod, 0, "debugger", memory=0)
    assert (
        rig.engine.view.desired_host().unthrottled_pods == {pod.cgroup_parent}
        and rig.quota(sidecar) == 10_000
    )
    rig.stop(main)
    assert not rig.engine.view.desired_host().unthrottled_pods


def test_turning_lift_quota_off_puts_quotas_back():
    rig = Rig()
    id_ = rig.start("db", 2)
    rig.reconfigure("liftQuota: false")
    assert (rig.quota(id_), rig.cpus(id_)) == (200_000, cpus("1-2"))


@pytest.mark.parametrize(("config", "count"), [("", 2), ("strictMemory: true", 2), ("adopt: report", 12)])
def test_adoption_pins_or_reports_and_leaves_memory_alone(config, count):
    rig = Rig(config=config)
    pinned, found = rig.start("pinned", 4), rig.start_unseen("found", 2)
    rig.restart_plugin()
    assert (rig.cpus(pinned), len(rig.cpus(found)), rig.bound_mems(found)) == (cpus("4-7"), count, "")
    assert (Code.NEEDS_RESTART in rig.warnings(found)) == bool(config)
    assert [each.trigger for each in rig.news()] == [Trigger.RESTORED, Trigger.ADOPTED]
    assert rig.restart_plugin() == []


def test_a_reconnection_is_no_news():
    rig = Rig()
    rig.start("db", 6), rig.start("web", 1, BURSTABLE, wants={"align": "l3"}), rig.start("big", 14)
    rig.news()
    rig.reconfigure()
    assert rig.news() == []


def test_under_adopt_report_a_container_that_fell_back_stays_shared():
    rig = Rig(config="adopt: report")
    first, second = rig.start("first", 10), rig.start("second", 6)
    rig.delete(first)
    assert rig.restart_plugin() == []
    assert "first" not in rig.warnings(second)[Code.FELL_BACK]


@pytest.mark.parametrize("restart", [False, True])
def test_a_container_that_fell_back_is_pinned_once_there_is_room(restart):
    rig = Rig()
    first, second = rig.start("first", 10), rig.start("second", 6)
    if restart:
        assert rig.restart_plugin() == []
    rig.news()
    rig.delete(first)
    assert (len(rig.cpus(second)), rig.quota(second)) == (6, -1)
    assert [each.class_ for each in rig.news()] == [Class.EXCLUSIVE]


def test_one_that_fell_back_does_not_take_a_crashed_containers_place():
    rig = Rig()
    first, second = rig.start("first", 10), rig.start("second", 6)
    rig.stop(first)
    assert rig.decision(second).class_ is Class.SHARED


def test_one_that_still_has_no_room_names_no_deleted_pod():
    rig = Rig()
    rig.start("stays", 10)
    gone, waiting = rig.start("gone", 2), rig.start("waiting", 8)
    assert "gone" in rig.warnings(waiting)[Code.FELL_BACK]
    rig.delete(gone)
    assert "gone" not in rig.warnings(waiting)[Code.FELL_BACK]


def test_one_that_was_resized_while_the_plugin_was_down_is_pinned():
    rig = Rig()
    db = rig.start("db", 3)
    rig.resize(db, 0.5)
    rig.containers[db] = replace(rig.containers[db], resources=resources(2))
    rig.restart_plugin()
    assert (len(rig.cpus(db)), rig.quota(db)) == (2, -1)


def test_adoption_goes_on_after_its_time_is_up_and_terms_still_bind():
    rig = Rig()
    rig.start("db", 2, wants=APART)
    found = rig.start_unseen("found", 1, labels={"app": "db"})
    rig.engine = Engine(FLAT, rig.config)
    rig.engine.synchronize(rig.pods.values(), rig.containers.values(), out_of_time=lambda: True)
    assert rig.engine.view.catching_up and rig.engine.view.shared_pool == FLAT.online - cpus("1-2")
    assert rig.mems(rig.start("new", 1, labels={"app": "db"})) == "1"
    rig.engine.catch_up()
    rig.settle()
    assert len(rig.cpus(found)) == 1 and rig.cpus(found) <= cpus("8-15")


@pytest.mark.parametrize("fence", [False, True])
def test_a_confined_container_is_not_moved_while_it_waits_to_be_judged(fence):
    rig = Rig(fence=fence)
    web = rig.start("web", 1, BURSTABLE, wants=APART)
    rig.start("first", 5)
    rig.start("second", 5)
    assert len(rig.cpus(web)) < 4  # it shares its NUMA node with one of them
    rig.engine.synchronize(rig.pods.values(), rig.containers.values(), out_of_time=lambda: True)
    assert rig.settle() == []


@pytest.mark.parametrize("lift", ["true", "false"])
@pytest.mark.parametrize("details", [{"labels": {"app": "db"}}, {"wants": {"align": "l3"}}])
def test_a_cpuset_of_the_right_size_is_kept_only_if_it_meets_the_requirements(details, lift):
    rig = Rig(config=f"liftQuota: {lift}")
    db = rig.start("db", 2, wants=APART)
    lookalike = rig.start_unseen("lookalike", 2, on="3-4", **details)
    foreign = rig.start_unseen("foreign", 2, on="11-12")
    rig.restart_plugin()
    assert (rig.cpus(db), rig.cpus(foreign)) == (cpus("1-2"), cpus("11-12"))
    assert len(rig.cpus(lookalike)) == 2 and rig.cpus(lookalike) != cpus("3-4")


def test_one_that_we_pinned_does_not_make_way_for_one_that_we_find():
    rig = Rig(config="liftQuota: false")
    ours = rig.start("ours", 2, wants=APART)
    found = rig.start_unseen("found", 2, on="3-4", labels={"app": "db"})
    rig.containers[found] = replace(rig.containers[found], resources=replace(resources(2), quota=-1))
    rig.restart_plugin()
    assert rig.cpus(ours) == cpus("1-2")


def test_a_pod_is_idle_only_if_nothing_runs_in_it():
    rig = Rig()
    empty = rig.pod("empty")
    rig.pod("vm", runtime_handler="kata")
    rig.start("db", 2)
    assert rig.engine.view.idle_pod_ids() == {empty.id}


def test_an_idle_spare_is_not_lost_to_a_confined_container_that_looks_pinned():
    rig = Rig(SMALL)
    db = rig.start("db", 1, wants={"smt": "whole-cores"})
    held = rig.decision(db).held
    rig.start_unseen("web", 2, BURSTABLE, on=str(held), wants={"align": "l3"})
    rig.restart_plugin()
    assert rig.decision(db).held == held != rig.cpus(db)


def test_a_container_that_waits_to_be_judged_only_makes_way():
    rig = Rig(fence=False)
    db = rig.start("db", 2)
    found = rig.start_unseen("found", 1, BURSTABLE, on="0-7", wants={"align": "numa"})
    rig.engine.synchronize(rig.pods.values(), rig.containers.values(), out_of_time=lambda: True)
    rig.settle()
    assert rig.cpus(found) == cpus("0-7") - rig.cpus(db) != cpus("0-7")


def test_a_container_past_the_cap_on_shares_keeps_its_size():
    rig = Rig(Shape(2, 1, 12, 96, 2, 768).build())
    id_ = rig.start("huge", 300)
    container = rig.containers[id_]
    rig.containers[id_] = replace(container, resources=replace(container.resources, millicpu=CAPPED_MILLICPU))
    assert rig.restart_plugin() == [] and len(rig.decision(id_).cpus) == 300


def test_requests_survive_kubelets_rounding_into_shares():
    assert all(millicpu_from_cgroup(milli * 1024 // 1000, 0, 0) == milli for milli in range(3, 256_001))
    assert millicpu_from_cgroup(262_144, 30_000_000, 100_000) == 300_000


def test_platform_pods_move_at_creation_and_are_reported_if_found_running():
    rig = Rig(config=PLATFORM)
    moved, web = rig.start("dns", 0, BEST_EFFORT, namespace="kube-system"), rig.start("web", 0, BEST_EFFORT)
    assert rig.containers[moved].cgroup_path == f"/platform/{moved}" and not rig.warnings(moved)
    found = rig.start_unseen("proxy", 0, BEST_EFFORT, namespace="kube-system")
    rig.restart_plugin()
    assert [str(rig.cpus(id_)) for id_ in (moved, found, web)] == ["0", "0", "1-15"]
    assert Code.NEEDS_RESTART in rig.warnings(found)


def test_a_cold_namespace_cache_makes_nobody_platform_and_demotes_nobody():
    labels = {}
    rig = Rig(
        config="platform: {pods: [{namespaceLabels: {a: b}}]}", probes=Probes(namespace_labels=labels.get)
    )
    early = rig.start("early", 0, BEST_EFFORT)
    assert rig.decision(early).class_ is Class.SHARED
    labels["default"] = {"a": "b"}
    rig.reconfigure()
    late = rig.start("late", 0, BEST_EFFORT)
    assert Code.NEEDS_RESTART in rig.warnings(early)
    labels.clear()
    rig.restart_plugin()
    assert rig.decision(late).class_ is Class.PLATFORM


@pytest.mark.parametrize("handler", ["kata-qemu", "runsc"])
def test_sandboxed_pods_run_shared_with_their_quota_and_their_cgroup_is_fenced(handler):
    rig = Rig()
    id_ = rig.start("vm", 2, runtime_handler=handler)
    assert (rig.decision(id_).class_, rig.quota(id_)) == (Class.SHARED, 200_000)
    assert rig.engine.view.desired_host().sandboxed_pods == {rig.pod_of(id_).cgroup_parent}
    with pytest.raises(Refused, match="runtime class"):
        rig.start("insists", 2, runtime_handler=handler, wants={"cpus": "exclusive"})


def test_without_interception_an_unmet_requirement_is_a_warning():
    rig = Rig(abilities=Abilities(intercept=False))
    id_ = rig.start("db", 6, wants={"align": "l3"})
    assert rig.decision(id_).class_ is Class.SHARED and Code.UNMET in rig.warnings(id_)


def test_room_counts_only_what_would_be_aligned():
    rig = Rig()
    rig.start_unseen("a", 1, on="9"), rig.start_unseen("b", 1, on="13", mems="1")
    rig.restart_plugin()
    rooms = {(room.level, room.id): (room.free, room.largest_aligned) for room in rig.engine.view.cpu_room()}
    assert (rooms["l3", 2], rooms["numa", 1], rooms["numa", 0]) == ((3, 3), (6, 6), (7, 7))
    assert rig.engine.view.memory_room()[1].allocatable - rig.engine.view.memory_room()[1].free == 2 * GIB


def test_the_first_format_of_the_record_still_opens():
    text = '{"version":1,"exclusive":4,"fellBack":true,"domain":"0-7","devices":"1","later":0}'
    assert read_record(text) == Record(1, 4, True, "0-7", "1")


@pytest.mark.parametrize(
    "record", ["{", '{"version":1,"domain":"9-1"}', '{"version":1,"exclusive":999}', "[" * 9999]
)
def test_a_forged_record_gains_nothing(record):
    rig = Rig()
    id_ = rig.start_unseen("pod", 1, on="1-15")
    rig.containers[id_] = replace(rig.containers[id_], record=record)
    rig.restart_plugin()
    assert len(rig.cpus(id_)) == 1


@pytest.mark.parametrize(
    ("parent", "qos", "burstable"),
    [
        ("/kubepods/podab-12", QoS.GUARANTEED, "/kubepods/burstable"),
        ("/kubelet/kubepods/besteffort/podab", QoS.BEST_EFFORT, "/kubelet/kubepods/burstable"),
        (
            "/kubepods.slice/kubepods-podab_12.slice",
            QoS.GUARANTEED,
            "/kubepods.slice/kubepods-burstable.slice",
        ),
        (
            "/k8s.io.slice/k8s.io-kubepods.slice/k8s.io-kubepods-podab_12.slice",
            QoS.GUARANTEED,
            "/k8s.io.slice/k8s.io-kubepods.slice/k8s.io-kubepods-burstable.slice",
        ),
        (
            "kubelet-kubepods-burstable-podab.slice",
            QoS.BURSTABLE,
            "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-burstable.slice",
        ),
    ],
)
def test_a_cgroup_parent_tells_the_driver_and_the_qos(parent, qos, burstable):
    cgroup = parse_pod_cgroup(parent)
    assert (cgroup.qos, cgroup.hierarchy.qos_parents[0]) == (qos, burstable)


@pytest.mark.parametrize("parent", ["", "/system.slice", "/../kubepods/pod1", "/kubepods/pod1/../.."])
def test_other_cgroups_are_not_kubelets(parent):
    assert parse_pod_cgroup(parent) is None


def test_one_that_was_pinned_for_a_while_has_no_right_to_its_whole_first_domain():
    rig = Rig(config="exclusive: annotated")
    first = rig.start("first", 1, labels={"app": "a"}, wants={"align": "numa"})
    node = rig.cpus(first)
    rig.reconfigure("")
    term = '[{"level": "%s", "matchLabels": {"app": "a"}, "required": true}]'
    wants = {"affinity": term % "numa", "anti-affinity": term % "l3"}
    shy = rig.start("shy", 1, BURSTABLE, wants=wants)
    assert rig.cpus(shy) <= node

    rig.reconfigure("exclusive: annotated")
    assert rig.decision(first).confined and not rig.cpus(first) & rig.cpus(shy)
