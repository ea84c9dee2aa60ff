"""Cases in which placement is easily wrong: memory, affinity, tenants and the reasons given."""

import json

import pytest

from bench.joining import second_replicas, stuck_after_reboot
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.shapes import Shape
from tests.support.rig import BURSTABLE, GIB, SMALL, Rig, cpus, resources

TWO_BY_32 = Shape(2, 1, 1, 16, 2, 128).build()
EIGHT_L3S = Shape(1, 1, 8, 64, 2, 512).build()
TWO_CORES = "reservedCores: 2"
NUMA, L3 = {"align": "numa"}, {"align": "l3"}


def terms(level, app, **more):
    return json.dumps([{"level": level, "matchLabels": {"app": app}, **more}])


def test_a_memory_limit_that_nobody_counted_holds_nothing_back():
    rig = Rig(TWO_BY_32, TWO_CORES)
    rig.start("greedy", 0.01, BURSTABLE, 4 << 40, wants={"affinity": terms("numa", "x", required=False)})
    assert rig.mems(rig.start("db", 2, namespace="other", wants=NUMA)) in ("0", "1")


def test_every_set_of_nodes_holds_what_is_bound_inside_it():
    rig = Rig(Shape(2, 2, 2, 16, 2, 128).build(), TWO_CORES)
    bound = {rig.start("db", cpu, memory=gib * GIB): gib for cpu, gib in ((2, 192), (16, 128), (24, 100))}
    for left_out in range(4):
        assert sum(gib for id_, gib in bound.items() if left_out not in cpus(rig.mems(id_))) <= 3 * 128


def test_a_pod_that_spills_keeps_off_anothers_only_node():
    rig = Rig(TWO_BY_32, TWO_CORES)
    assert rig.mems(rig.start("bound", 2, memory=60 * GIB, wants=NUMA)) == "0"
    assert rig.cpus(rig.start("large", 2, memory=150 * GIB)) <= TWO_BY_32.nodes[1].cpus


def test_a_first_replica_leaves_room_for_the_second():
    rig, together = Rig(EIGHT_L3S, TWO_CORES), {"affinity": terms("l3", "chatty")}
    rig.start("odd", 11)
    first, second = (rig.cpus(rig.start("chatty", 1, wants=together, labels={"app": "chatty"})) for _ in "ab")
    assert any(first | second <= l3 for l3 in EIGHT_L3S.l3)
    assert second_replicas(EIGHT_L3S, seed=7, pairs=100) <= 1


def test_a_refused_pod_counts_when_others_are_placed():
    rig = Rig(Shape(2, 1, 4, 32, 2, 128).build(), TWO_CORES)
    client = rig.pod("client", wants={"affinity": terms("numa", "db")})
    with pytest.raises(Refused):
        rig.create(client, 4)
    db = rig.start("db", 8, labels={"app": "db"})
    rig.start("other", 52)
    assert rig.mems(rig.create(client, 4)) == rig.mems(db)


def test_a_reboot_in_any_order_seldom_leaves_a_pod_stuck():
    assert sum(bool(stuck_after_reboot(EIGHT_L3S, seed)) for seed in range(20)) <= 1


def test_match_label_keys_let_a_rollout_end():
    rig, apart = Rig(), {"anti-affinity": terms("numa", "db", matchLabelKeys=["pod-template-hash"])}

    def replica(version):
        return rig.mems(rig.start("db", 2, wants=apart, labels={"app": "db", "pod-template-hash": version}))

    assert {replica("old"), replica("old")} == {replica("new"), replica("new")} == {"0", "1"}
    with pytest.raises(Refused):
        replica("new")


def test_mismatch_label_keys_select_other_tenants():
    rig, apart = Rig(), {"anti-affinity": terms("numa", "db", mismatchLabelKeys=["tenant"])}
    a, b, also_a = (rig.start("db", 2, wants=apart, labels={"app": "db", "tenant": each}) for each in "aba")
    assert rig.mems(a) == rig.mems(also_a) != rig.mems(b)


def test_small_confined_pods_leave_whole_caches():
    rig = Rig(EIGHT_L3S, TWO_CORES)
    assert len({rig.cpus(rig.start("web", 0.01, BURSTABLE, wants=L3)) for _ in range(8)}) == 1
    assert len(rig.cpus(rig.start("db", 16, wants=L3))) == 16


def test_a_confined_pod_spares_a_crashed_containers_cache():
    rig = Rig(Shape(1, 1, 2, 16, 2, 64).build(), "reservedCores: 0")
    db = rig.start("db", 16, wants=L3)
    pod, before = rig.pod_of(db), rig.cpus(db)
    rig.stop(db)
    rig.start("web", 0.01, BURSTABLE, wants=L3)
    assert rig.cpus(rig.create(pod, 16)) == before


def test_a_finished_init_container_keeps_no_room_for_its_pod():
    rig, whole = Rig(Shape(2, 1, 12, 96, 2, 768).build(), TWO_CORES), NUMA | {"scope": "pod"}
    rig.start("first", 180, wants=NUMA)
    pod = rig.pod("loader", wants=whole, total=resources(160))
    rig.stop(rig.create(pod, 160, "init"))
    rig.create(pod, 8)
    assert len(rig.cpus(rig.start("last", 64, wants=whole, total=resources(64)))) == 64


@pytest.mark.parametrize(("namespace", "pinned"), [("default", True), ("kube-system", False)])
def test_idle_spares_go_to_other_tenants_unless_the_operator_chose_otherwise(namespace, pinned):
    rig = Rig(TWO_BY_32, TWO_CORES)
    pod = rig.pod("greedy", namespace=namespace, wants={"smt": "whole-cores"})
    ids = [rig.create(pod, 1, f"c{number}") for number in range(30)]
    other = rig.start("other", 8, namespace="other")
    assert (rig.decision(other).class_ == "exclusive") == pinned
    assert sum(Code.UNMET in rig.warnings(id_) for id_ in ids) == 8 * pinned


def test_explain_names_the_rule_that_ruled_a_cache_out():
    rig = Rig(EIGHT_L3S, TWO_CORES)
    rig.start("cache", 2, namespace="kube-system", wants={"l3": "exclusive"})
    [(_, passed_over)] = rig.engine.view.explain("kube-system", "cache")
    assert "l3.topology.nri.io: exclusive" in passed_over[0]


def test_a_cache_that_is_found_shared_is_mended_or_a_warning():
    rig = Rig(EIGHT_L3S, TWO_CORES)
    own = rig.start_unseen("own", 2, on="4-5", namespace="kube-system", wants={"l3": "exclusive"})
    other = rig.start_unseen("other", 2, on="6-7")
    rig.restart_plugin()
    shared = any(rig.cpus(own) & l3 and rig.cpus(other) & l3 for l3 in EIGHT_L3S.l3)
    assert shared == (Code.UNMET in rig.warnings(own))


def test_a_pod_that_fell_back_is_pinned_once_there_is_room():
    rig = Rig()
    first, second = rig.start("first", 12), rig.start("second", 8)
    assert Code.FELL_BACK in rig.warnings(second)
    rig.delete(first)
    assert len(rig.cpus(second)) == 8 and "by first" not in str(rig.engine.view.explain("default", "second"))


def test_one_that_grew_whole_while_the_plugin_was_down_is_pinned():
    rig = Rig()
    rig.resize(id_ := rig.start("db", 3), 0.5)
    rig.engine = Rig().engine
    rig.resize(id_, 2)
    rig.restart_plugin()
    assert len(rig.cpus(id_)) == 2


def test_a_single_thread_restarts_in_place_though_its_sibling_was_taken():
    rig = Rig(SMALL)
    lone = rig.start("lone", 1, wants={"smt": "single-thread"})
    pod, before = rig.pod_of(lone), rig.cpus(lone)
    sibling = rig.cpus(rig.start("sibling", 1))
    assert before | sibling in SMALL.cores
    rig.stop(lone)
    assert rig.cpus(rig.create(pod, 1)) == before


def test_an_unquoted_label_value_keeps_its_digits():
    rig = Rig()
    target = rig.start("db", 2, labels={"v": "1.10"})
    assert rig.mems(rig.start("client", 2, wants={"affinity": '[{"matchLabels": {"v": 1.10}}]'})) == rig.mems(
        target
    )


@pytest.mark.parametrize(
    ("annotations", "named"),
    [
        ({"align.topology.nri.io/container.postgre": "numa"}, "postgres"),
        ({"katalyst.kubewharf.io/memory_enhancement": "{}"}, "memory_enhancement"),
    ],
)
def test_an_annotation_that_has_no_effect_is_a_warning(annotations, named):
    rig = Rig()
    id_ = rig.create(rig.pod("db", annotations=annotations, total=resources(2)), 2, "postgres")
    assert named in rig.warnings(id_)[Code.IGNORED]


def test_a_container_keeps_its_memory_through_a_restart_and_a_resize():
    rig = Rig(TWO_BY_32, TWO_CORES)
    db = rig.start("db", 4, memory=100 * GIB, wants=NUMA)
    pod, before = rig.pod_of(db), rig.cpus(db)
    assert rig.mems(rig.start("wide", 40, memory=60 * GIB, namespace="other")) == "0-1"
    rig.stop(db)
    db = rig.create(pod, 4, memory=100 * GIB)
    assert rig.cpus(db) == before
    rig.resize(db, 2, memory=100 * GIB)
    assert len(rig.cpus(db)) == 2


@pytest.mark.parametrize("size", [2, 0.5], ids=["pinned", "confined"])
def test_a_crashed_containers_memory_is_taken_last(size):
    rig = Rig(TWO_BY_32, TWO_CORES)
    db, other = (rig.start("db", 4, memory=gib * GIB, wants=NUMA) for gib in (100, 80))
    pod, before = rig.pod_of(db), rig.cpus(db)
    rig.stop(db)
    assert rig.mems(rig.start("new", size, memory=30 * GIB, wants=NUMA)) == rig.mems(other)
    assert rig.cpus(rig.create(pod, 4, memory=100 * GIB)) == before


def test_confined_containers_gather_only_while_their_limits_fit():
    rig = Rig(TWO_BY_32, f"{TWO_CORES}\nstrictMemory: true")
    ids = [rig.start("web", 0.1, BURSTABLE, 100 * GIB, wants=NUMA) for _ in range(3)]
    assert {rig.mems(ids[0]), rig.mems(ids[1])} == {"0", "1"}
    assert [Code.UNKNOWN in rig.warnings(id_) for id_ in ids] == [False, False, True]


def test_a_few_millicpu_that_only_prefer_a_cache_give_way():
    rig, apart = Rig(EIGHT_L3S, TWO_CORES), {"anti-affinity": terms("l3", "web", required=False)}
    small = [rig.start("web", 0.01, BURSTABLE, wants=apart, labels={"app": "web"}) for _ in range(8)]
    pinned = rig.cpus(rig.start("db", 16, namespace="other", wants=L3))
    assert len(pinned) == 16 and not any(rig.cpus(id_) & pinned for id_ in small)
    assert not any(Code.OVERFLOWED in rig.warnings(id_) for id_ in small)  # it moved to another cache


def test_the_rest_of_a_pod_fits_after_an_init_container_as_large():
    rig = Rig(Shape(2, 1, 4, 16, 2, 128).build(), TWO_CORES)
    ids = [rig.start("other", size) for size in (6, 6, 2, 4, 6, 6, 4, 6, 4, 3, 3, 4, 3, 2)]
    for index in 9, 12, 4, 8, 13, 2:
        rig.delete(ids[index])
    pod = rig.pod("db", wants=NUMA | {"scope": "pod"}, total=resources(12))
    rig.stop(rig.create(pod, 12, "init"))
    assert rig.mems(rig.create(pod, 6, "a")) == rig.mems(rig.create(pod, 6, "b"))


def test_a_refused_resize_is_forgotten_once_it_is_withdrawn():
    rig = Rig()
    db, _ = rig.start("db", 4, wants=NUMA), rig.start("other", 7, wants=NUMA)
    with pytest.raises(Refused):
        rig.resize(db, 8)
    assert Code.UNMET in rig.warnings(db)
    rig.resize(db, 4)
    assert not rig.warnings(db)


def test_a_quiet_container_waits_for_cpus_that_are_on_their_way_back():
    rig = Rig()
    rig.engine.withhold(cpus("8-15"))
    pod = rig.pod("poller", namespace="kube-system", wants={"quiet": "balancing"})
    with pytest.raises(Refused, match="cannot be given out yet"):
        rig.create(pod, 8)
    rig.engine.withhold(cpus(""))
    assert rig.cpus(rig.create(pod, 8)) == cpus("8-15")


def test_a_quiet_containers_idle_siblings_are_quiet_too():
    rig = Rig(SMALL)
    rig.start("poller", 4, namespace="kube-system", wants={"quiet": "all", "smt": "single-thread"})
    (quiet,) = rig.engine.view.desired_host().quiet
    assert (quiet.cpus, quiet.idle_siblings) == (cpus("2-3"), cpus("10-11"))


def test_widened_memory_is_still_counted_on_its_own_node_when_binding_is_switched_on():
    rig = Rig()
    id_ = rig.start_unseen("db", 2, on="2-3", mems="0-1")
    rig.restart_plugin()
    rig.reconfigure("strictMemory: true")
    assert (rig.mems(id_), rig.decision(id_).aligned, set(rig.warnings(id_))) == (
        "0",
        True,
        {Code.NEEDS_RESTART},
    )
