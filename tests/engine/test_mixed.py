"""`cpus: mixed`: exclusive CPUs, and the shared ones of the same NUMA node."""

import math
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from nri_plugin.engine.environment import Abilities, Probes
from nri_plugin.model.pod import Container
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.shapes import Shape
from tests.support.rig import BURSTABLE, FLAT, GIB, SMALL, Rig, cpus, resources, without

MIXED = {"cpus": "mixed"}
TRUSTED = {"namespace": "kube-system"}
NODE_0, NODE_1 = (node.cpus for node in FLAT.nodes)
UNSHARED = {"prefer-shared-cpus.resource-policy.nri.io": "false"}
FORCED = "profiles: [{name: p, namespaces: [default], forced: {cpus: %s}}]"
FENCES = pytest.mark.parametrize("config", ["", "fence: per-container"])


def own(rig, id_):
    return rig.decision(id_).cpus - rig.decision(id_).shared_cpus


def on_node_1(rig, cpu=2.5, **options):
    """Start one there, away from the reserved CPU, which is always shared."""
    filler = rig.start("filler", 7)
    id_ = rig.start("db", cpu, wants=MIXED, **options)
    assert own(rig, id_) <= NODE_1
    return filler, id_


def pod_is_unthrottled(rig, id_):
    return rig.pod_of(id_).cgroup_parent in rig.engine.view.desired_host().unthrottled_pods


@FENCES
@pytest.mark.parametrize(("cpu", "exclusive"), [(2, "1-2"), (2.5, "1-2"), (1.001, "1")])
def test_it_has_its_whole_cpus_alone_and_follows_the_pool_of_its_node(config, cpu, exclusive):
    rig = Rig(config=config)
    others = rig.start("web", 0.1, BURSTABLE), rig.start("small", 0.5)
    db = rig.start("db", cpu, wants=MIXED)
    assert (rig.decision(db).class_, own(rig, db), rig.cpus(db)) == ("mixed", cpus(exclusive), NODE_0)
    assert {rig.cpus(id_) for id_ in others} == {FLAT.online - cpus(exclusive)} and not rig.warnings(db)
    rig.news()
    pinned = rig.start("pinned", 4)
    assert rig.cpus(db) == rig.decision(db).cpus == NODE_0 - rig.cpus(pinned) == cpus("0-3")
    rig.delete(pinned)
    assert rig.cpus(db) == NODE_0 and [each.pod.name for each in rig.news()] == ["pinned"]


def test_its_environment_tells_the_two_kinds_apart():
    pod = (rig := Rig()).pod("db", wants=MIXED)
    env = rig.engine.create(pod, Container("c", pod.id, "main", resources(2.5))).env
    assert (env["NRI_TOPOLOGY_CPUS"], env["NRI_TOPOLOGY_SHARED_CPUS"]) == ("1-2", "0,3-7")


def test_two_of_them_share_only_shared_cpus():
    rig = Rig()
    one, two = (rig.start(name, 1.5, wants=MIXED) for name in "ab")
    assert rig.cpus(one) & rig.cpus(two) == NODE_0 - own(rig, one) - own(rig, two)


@pytest.mark.parametrize(("cpu", "web", "spare"), [(2, 1, 13), (2.5, 0.5, 13), (2.5, 0.6, 12)])
def test_it_is_counted_once(cpu, web, spare):
    rig = Rig()
    rig.start("web", web, BURSTABLE), rig.start("db", cpu, wants=MIXED)
    assert rig.engine.view.spare_cpus == spare


def test_its_fraction_must_fit_the_pool_too():
    (rig := Rig()).start("web", 13.6, BURSTABLE)
    with pytest.raises(Refused, match=r"only 1 can leave the shared pool.* 14100m"):
        rig.start("db", 2.5, wants=MIXED)
    assert rig.decision(rig.start("db", 2.4, wants=MIXED)).class_ == "mixed"


@pytest.mark.parametrize("cpu", [2, 2.5])
def test_pinned_pods_leave_it_a_shared_cpu(cpu):
    _, db = on_node_1(rig := Rig(), cpu)
    with pytest.raises(Refused, match=r"only 5 can leave the shared pool, .* near each mixed container"):
        rig.start("large", 6, wants={"cpus": "exclusive"})
    classes = [rig.decision(rig.start("one", 1)).class_ for _ in range(6)]
    assert classes == ["exclusive"] * 5 + ["shared"]
    assert len(rig.cpus(db)) == 3 and rig.cpus(db) <= NODE_1 and not rig.warnings(db)


def test_a_whole_request_costs_confined_containers_nothing():
    filler, _ = on_node_1(rig := Rig(), 2)
    rig.delete(filler)
    homes = {rig.cpus(rig.start("web", cpu, BURSTABLE, wants={"align": "numa"})) for cpu in (8, 6)}
    assert len(homes) == 2


def test_it_goes_where_a_shared_cpu_is_left_or_is_refused():
    rig = Rig()
    rig.start("first", 6, wants={"align": "numa"}), rig.start("second", 6, wants={"align": "numa"})
    with pytest.raises(Refused, match=r"mixed wants 2 exclusive CPUs and shared ones .* only 1 can"):
        rig.start("db", 2, wants=MIXED | {"align": "numa"})
    db = rig.start("db", 2, wants=MIXED)
    assert all(rig.decision(db).shared_cpus & node and own(rig, db) & node for node in (NODE_0, NODE_1))


@pytest.mark.parametrize("seed", range(40))
def test_it_gets_one_numa_node_whenever_any_has_the_room(seed):
    chance, rig = random.Random(seed), Rig(Shape(3, 1, 2, 4, 2, 64).build(), "strictReservation: true")
    immovable = {"align": "numa", "scope": "pod"}
    for _ in range(14):
        count, fraction = chance.randint(1, 6), chance.choice([0, 0.3, 0.9])
        whole_cores, told = chance.random() < 0.3, rig.engine.view.decisions()
        fits = False
        for node in rig.machine.nodes:
            shared = node.cpus & rig.engine.view.shared_pool
            here = [rig.containers[e.container_id] for e in told if e.cpus & node.cpus]
            load = sum(each.resources.millicpu % 1000 for each in here) + round(1000 * fraction)
            offer = rig.engine.view.domains.cores.inside(shared) if whole_cores else shared
            size = count + count % 2 * whole_cores
            fits |= len(offer) >= size and len(shared) - size >= max(1, math.ceil(load / 1000))
        wants = MIXED | {"align": "numa", "smt": "whole-cores" if whole_cores else "auto"}
        try:
            placed = bool(rig.start("db", count + fraction, wants=wants, **TRUSTED))
        except Refused:
            placed = False
        assert placed == fits
        with suppress(Refused):
            rig.start("web", 0.4, BURSTABLE, wants=immovable)
        if chance.random() < 0.6:
            rig.delete(chance.choice(list(rig.containers)))
        for pod in [pod for pod in rig.pods.values() if not rig.engine.view.members(pod.uid)]:
            rig.delete(pod)


@pytest.mark.parametrize("config", ["", "alignment: restricted"])
def test_one_as_large_as_a_node_is_neither_refused_nor_called_misaligned(config):
    db = (rig := Rig(config=config)).start("db", 8, wants=MIXED)
    assert len(own(rig, db)) == 8 and rig.decision(db).aligned and not rig.warnings(db)


@pytest.mark.parametrize(
    ("wants", "exclusive", "held"),
    [
        ({"align": "l3"}, 3, 3),
        ({"smt": "whole-cores"}, 3, 4),
        ({"smt": "single-thread"}, 2, 3),
        ({"l3": "exclusive"}, 3, 4),
    ],
)
def test_other_settings_are_for_its_exclusive_cpus(wants, exclusive, held):
    db = (rig := Rig(SMALL)).start("db", 3.5, wants=MIXED | wants, **TRUSTED)
    told, node = rig.decision(db), SMALL.nodes[0].cpus
    assert (len(own(rig, db)), len(told.held)) == (exclusive, held) and any(
        told.held <= l3 for l3 in SMALL.l3
    )
    assert rig.cpus(db) == own(rig, db) | (node - told.held)
    assert rig.restart_plugin() == [] and rig.decision(db).held == told.held


def test_a_pod_in_one_scope_picks_a_node_with_a_cpu_to_spare():
    rig = Rig(Shape(3, 1, 1, 8, 1, 16).build())
    rig.start("filler", 7), rig.start("some", 2)
    wants = {"cpus/container.main": "mixed", "align": "numa", "scope": "pod"}
    pod = rig.pod("db", wants=wants, total=resources(6, 2 * GIB))
    main, side = rig.create(pod, 2), rig.create(pod, 4, "side")
    assert rig.cpus(main) | rig.cpus(side) == cpus("16-23")


def test_what_cannot_be_mixed_is_told_why():
    rig = Rig()
    with pytest.raises(Refused, match=r"mixed cannot be met: the pod is Burstable.*one CPU or more"):
        rig.start("loose", 2, BURSTABLE, wants=MIXED)
    small = rig.start("small", 0.5, wants=MIXED)
    assert rig.cpus(small) == FLAT.online and "no whole CPU" in rig.warnings(small)[Code.IGNORED]


@pytest.mark.parametrize(
    ("cpu", "class_"), [(0.5, "shared"), (1.5, "mixed"), (2, "exclusive"), (2.5, "mixed")]
)
def test_nri_plugins_annotation_means_mixed_on_a_fractional_request(cpu, class_):
    id_ = (rig := Rig()).start("db", cpu, annotations=UNSHARED)
    assert rig.decision(id_).class_ == class_ and not rig.warnings(id_)


def test_that_annotation_is_only_a_preference_and_goes_with_isolated_cpus():
    rig = Rig(replace(FLAT, isolated=cpus("14-15")))
    large = rig.start("large", 14.5, annotations=UNSHARED)
    assert Code.FELL_BACK in rig.warnings(large)
    rig.delete(large)
    both = UNSHARED | {"prefer-isolated-cpus.resource-policy.nri.io": "true"}
    db = rig.start("db", 2.5, annotations=both, **TRUSTED)
    assert (own(rig, db), rig.cpus(db)) == (cpus("14-15"), NODE_1) and rig.restart_plugin() == []


@pytest.mark.parametrize("cpu", [2, 2.5])
def test_only_a_trusted_namespace_has_its_quota_lifted(cpu):
    rig = Rig(config=FORCED % "mixed")
    tenant, system = rig.start("tenant", cpu), rig.start("system", cpu, wants=MIXED, **TRUSTED)
    for _ in "before a restart", "after it":
        assert (rig.quota(tenant), pod_is_unthrottled(rig, tenant)) == (cpu * 100_000, False)
        assert (rig.quota(system), pod_is_unthrottled(rig, system)) == (-1, True)
        assert not rig.engine.view.keeps_quota(tenant) and rig.restart_plugin() == []
    rig.resize(tenant, cpu + 1)
    assert rig.quota(tenant) == (cpu + 1) * 100_000 and not rig.engine.view.keeps_quota(tenant)
    rig.reconfigure("trustedNamespaces: []")
    assert (rig.quota(system), pod_is_unthrottled(rig, system)) == (cpu * 100_000, False)


def test_a_profile_makes_a_pinned_container_mixed_and_back_on_the_same_cpus():
    db = (rig := Rig()).start("db", 4)
    rig.reconfigure(FORCED % "mixed")
    assert (own(rig, db), rig.cpus(db), rig.quota(db)) == (cpus("4-7"), NODE_0, 400_000)
    assert not pod_is_unthrottled(rig, db)
    rig.reconfigure("")
    assert rig.cpus(db) == cpus("4-7") and pod_is_unthrottled(rig, db)


@FENCES
@pytest.mark.parametrize("slowly", [False, True])
def test_restarts_and_reloads_move_nothing(config, slowly):
    filler, db = on_node_1(rig := Rig(config=config))
    rig.start("web", 0.1, BURSTABLE), rig.delete(filler)
    pod, before = rig.pod_of(db), own(rig, db)
    assert rig.restart_plugin(slowly) == [] == rig.reconfigure() and own(rig, db) == before
    rig.stop(db)
    assert own(rig, rig.create(pod, 2.5)) == before


def test_a_resize_keeps_its_cpus_and_may_cross_one_cpu():
    rig = Rig()
    db = rig.start("db", 2.5, wants=MIXED)
    for cpu in 2.9, 3.5, 1:
        rig.resize(db, cpu)
        assert (len(own(rig, db)), rig.cpus(db)) == (int(cpu), NODE_0)
        assert own(rig, db) <= cpus("1-3") and rig.quota(db) == round(cpu * 100_000)
    rig.resize(db, 0.5)
    assert rig.cpus(db) == FLAT.online
    rig.resize(db, 2)
    assert rig.decision(db).class_ == "mixed"


@pytest.mark.parametrize("evidence", ["saved place", "neighbour", "none"])
@pytest.mark.parametrize("intercept", [True, False])
def test_it_is_found_again_when_no_record_names_its_cpus(evidence, intercept):
    """After a resize, and in CRI mode."""
    saved = {}
    rig = Rig(abilities=Abilities(intercept=intercept), probes=Probes(last_places=lambda uids: saved))
    filler, db = on_node_1(rig)
    hole = rig.start("hole", 2)
    rig.resize(db, 4.5), rig.delete(hole), rig.delete(filler)
    before = own(rig, db)
    if evidence == "saved place":
        saved[rig.pod_of(db).uid] = {"main": rig.decision(db).last_place}
    elif evidence == "neighbour":
        rig.start("small", 0.5)
    assert rig.restart_plugin() == [] and len(own(rig, db)) == 4 and rig.cpus(db) == NODE_1
    assert own(rig, db) == before or evidence == "none"


def test_one_that_started_unseen_is_adopted_and_a_forged_record_gains_nothing():
    pinned = (rig := Rig()).start("pinned", 4)
    db = rig.start_unseen("db", 2.5, on="0-15", wants=MIXED)
    for named in "4-5", "0-1", "8-15", "x":
        record = f'{{"version":1,"exclusive":2,"mixed":"{named}"}}'
        rig.containers[db] = replace(rig.containers[db], record=record, cpus=FLAT.online)
        rig.restart_plugin()
        assert len(own(rig, db)) == 2 and 0 not in own(rig, db) and rig.quota(db) == 250_000
        assert rig.cpus(pinned) == cpus("4-7") and not rig.cpus(db) & rig.cpus(pinned)


def test_with_no_shared_cpu_near_it_runs_on_the_others_and_says_so():
    _, db = on_node_1(rig := Rig(), 2)
    pinned = rig.start("pinned", 5)
    before, last = own(rig, db), rig.decision(db).shared_cpus
    rig.reconfigure(machine=without(FLAT, last))
    assert rig.cpus(db) == before | cpus("0") and Code.OVERFLOWED in rig.warnings(db)
    assert rig.restart_plugin() == []
    rig.news(), rig.delete(pinned)
    assert rig.cpus(db) == NODE_1 - last and [each.warned for each in rig.news()] == [False]


def test_a_dry_run_gives_everything_back_and_changes_nothing():
    db = (rig := Rig()).start("db", 2.5, wants=MIXED, **TRUSTED)
    rig.reconfigure("dryRun: true")
    assert (rig.cpus(db), rig.quota(db)) == (FLAT.online, 250_000)
    new = rig.start("new", 2.5, wants=MIXED)
    assert rig.decision(new).class_ == "mixed" and not rig.containers[new].cpus
    rig.reconfigure("")
    assert (own(rig, db), rig.quota(db)) == (cpus("1-2"), -1) and not rig.cpus(new) & own(rig, db)


def test_only_its_exclusive_cpus_are_quiet():
    db = (rig := Rig()).start("dpdk", 2.5, wants=MIXED | {"quiet": "interrupts, c-states"}, **TRUSTED)
    [quiet] = rig.engine.view.desired_host().quiet
    assert (quiet.cpus, quiet.mixed) == (own(rig, db), True) and not rig.warnings(db)
    every = rig.start("every", 2, wants=MIXED | {"quiet": "all"}, **TRUSTED)
    assert "still load-balanced" in rig.warnings(every)[Code.NOT_QUIET]


def test_cri_o_is_not_left_to_quieten_shared_cpus():
    (rig := Rig()).engine.introduce("cri-o")
    with pytest.raises(Refused, match="CRI-O would quieten"):
        rig.start("dpdk", 2, wants=MIXED, annotations={"cpu-load-balancing.crio.io": "disable"})
    rig.start("dpdk", 2, wants=MIXED, annotations={"cpu-load-balancing.crio.io": "enable"})


@pytest.mark.parametrize(
    ("cpu", "wants", "kept", "core"),
    [(4, {}, "2,10", "2,10"), (4, {"smt": "single-thread"}, "2", "2,10"), (4.5, MIXED, "2,10", "2,10")],
)
def test_housekeeping_is_the_first_core_of_the_exclusive_cpus(cpu, wants, kept, core):
    crios = {"irq-load-balancing.crio.io": "housekeeping"}
    pod = (rig := Rig(SMALL)).pod("ran", wants=wants, annotations=crios, **TRUSTED)
    env = rig.engine.create(pod, Container("c", pod.id, "main", resources(cpu))).env
    [quiet] = rig.engine.view.desired_host().quiet
    assert (env["OPENSHIFT_HOUSEKEEPING_CPUS"], quiet.housekeeping) == (kept, cpus(core))
