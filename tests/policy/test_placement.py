"""The placement rules and the annotations, one case at a time."""

import json
from dataclasses import replace

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod import DeviceReport
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.topology.machine import Node
from nri_plugin.topology.shapes import Shape
from tests.support.rig import BEST_EFFORT, BURSTABLE, FLAT, GIB, SMALL, Rig, cpus, resources

TRUSTED = {"namespace": "kube-system"}
PEER = ".resource-policy.nri.io"


def refusal(rig, *args, **options):
    before = rig.engine.view.shared_pool
    with pytest.raises(Refused) as caught:
        rig.start(*args, **options)
    assert rig.engine.view.shared_pool == before
    return caught.value


def codes(refused):
    return {reason.code for reason in refused.reasons}


def terms(*apps, **fields):
    return json.dumps([{"matchLabels": {"app": app}, **fields} for app in apps])


def on_devices(*nodes):
    return Probes(
        devices=lambda pod, container: DeviceReport(dict.fromkeys(nodes if pod.name == "gpu" else (), 1))
    )


def test_a_small_container_fills_the_tightest_cache_and_leaves_whole_ones():
    rig = Rig()
    assert [str(rig.cpus(rig.start("pod", count))) for count in (2, 4, 1, 8)] == ["1-2", "4-7", "3", "8-15"]


def test_an_odd_thread_goes_to_a_core_that_is_in_use_already():
    rig = Rig(SMALL)
    assert [str(rig.cpus(rig.start("pod", 1))) for _ in range(2)] == ["1", "9"]


def test_a_pods_containers_stay_together():
    rig = Rig()
    pod = rig.pod("pod", wants={})
    rig.create(pod, 4, "a")
    rig.start("filler", 3)
    assert rig.cpus(rig.create(pod, 4, "b")) == cpus("8-11")
    assert rig.cpus(rig.create(pod, 1, "c")) == cpus("12")


def test_memory_spills_to_the_nearest_node_and_is_counted_there():
    rig = Rig(Shape(2, 2, 2, 8, 1, 10).build(), "memoryHeadroom: 0%")
    first = rig.start("first", 1, memory=15 * GIB)
    assert rig.mems(first) == "0-1"
    assert [room.free // GIB for room in rig.engine.view.memory_room()] == [0, 5, 10, 10]
    assert rig.mems(rig.start("second", 1, memory=8 * GIB)) == "2"


def test_memory_that_fits_nowhere_is_not_bound():
    rig = Rig()
    id_ = rig.start("pod", 2, memory=40 * GIB)
    assert (rig.mems(id_), len(rig.cpus(id_))) == ("0-1", 2)
    assert "any node" in rig.warnings(id_)[Code.MISALIGNED]


def test_nodes_without_cpus_stay_allowed_and_one_without_memory_borrows():
    first, second = FLAT.nodes
    machine = replace(FLAT, nodes=(replace(first, memory_bytes=0), second, Node(7, cpus(""), GIB)))
    rig = Rig(machine)
    rig.start("big", 8)
    id_ = rig.start("pod", 2, wants={"align": "numa"})
    assert (rig.cpus(id_), rig.mems(id_)) == (cpus("1-2"), "1,7")


def test_huge_pages_are_counted_for_each_node():
    machine = replace(FLAT, nodes=tuple(replace(node, hugepages={GIB: 2}) for node in FLAT.nodes))
    rig = Rig(machine)
    assert [rig.mems(rig.start("pod", 1, hugepages={GIB: 2 * GIB})) for _ in range(2)] == ["0", "1"]


def test_hybrid_processors_give_cores_of_one_kind_fastest_first():
    machine = replace(Shape(1, 1, 1, 12, 1, 16).build(), kinds=(cpus("0-3"), cpus("4-11")))
    rig = Rig(machine)
    assert [str(rig.cpus(rig.start("pod", count))) for count in (2, 2, 7)] == ["1-2", "4-5", "3,6-11"]


def test_it_lies_beside_its_device_or_else_whole_elsewhere():
    rig = Rig(probes=on_devices(1))
    assert rig.cpus(rig.start("gpu", 6)) <= cpus("8-15")
    remote = rig.start("gpu", 4)
    assert rig.cpus(remote) <= cpus("0-7")
    assert "remote: 2 of the 4 that it needs were free there" in rig.warnings(remote)[Code.MISALIGNED]


@pytest.mark.parametrize(("config", "wants"), [("", {"align": "numa"}), ("alignment: restricted", {})])
def test_devices_are_required_when_alignment_is(config, wants):
    rig = Rig(config=config, probes=on_devices(1))
    rig.start("gpu", 6)
    assert Code.DEVICES in codes(refusal(rig, "gpu", 4, wants=wants))


def test_no_one_node_is_beside_devices_on_two():
    assert Code.DEVICES in codes(refusal(Rig(probes=on_devices(0, 1)), "gpu", 2, wants={"align": "numa"}))


def test_restricted_allows_two_nodes_only_to_what_needs_two():
    assert len((rig := Rig(config="alignment: restricted")).cpus(rig.start("big", 10))) == 10
    rig = Rig(config="alignment: restricted")
    rig.start("a", 5), rig.start("b", 5)
    assert codes(refusal(rig, "c", 4)) == {Code.ALIGNMENT}
    assert Code.ALIGNMENT in codes(refusal(Rig(config="alignment: single-numa-node"), "big", 10))


@pytest.mark.parametrize(
    ("smt", "count", "runs", "holds"),
    [
        ("whole-cores", 3, "2-3,10", "2-3,10-11"),
        ("single-thread", 4, "2-3", "2-3,10-11"),
        ("single-thread", 3, "2-3", "2-3,10"),
    ],
)
def test_smt(smt, count, runs, holds):
    rig = Rig(SMALL)
    id_ = rig.start("pod", count, wants={"smt": smt})
    assert rig.restart_plugin() == []
    assert (rig.cpus(id_), SMALL.online - rig.engine.view.shared_pool) == (cpus(runs), cpus(holds))


def test_an_exclusive_l3_has_nobody_else_and_needs_trust():
    rig = Rig()
    alone = rig.start("alone", 1, wants={"l3": "exclusive"}, **TRUSTED)
    assert (rig.cpus(alone), rig.decision(alone).held) == (cpus("4"), cpus("4-7"))
    untrusted = rig.start("untrusted", 1, wants={"l3": "exclusive"})
    assert len(rig.decision(untrusted).held) == 1 and Code.IGNORED in rig.warnings(untrusted)


def test_isolated_cpus_go_only_to_those_that_ask():
    rig = Rig(replace(FLAT, isolated=cpus("14-15")))
    assert rig.cpus(rig.start("shared", 0, BEST_EFFORT)) == cpus("0-13")
    assert not rig.cpus(rig.start("untrusted", 2, wants={"cpus": "isolated"})) & cpus("14-15")
    assert rig.cpus(rig.start("asks", 2, wants={"cpus": "isolated"}, **TRUSTED)) == cpus("14-15")
    assert codes(refusal(rig, "late", 1, wants={"cpus": "isolated"}, **TRUSTED)) == {Code.NO_CPUS}
    prefers = rig.start("prefers", 1, annotations={f"prefer-isolated-cpus{PEER}": "true"}, **TRUSTED)
    assert rig.decision(prefers).class_ is Class.EXCLUSIVE
    assert rig.restart_plugin() == []


def test_scope_pod_picks_a_domain_for_the_whole_pod_even_when_pods_start_together():
    rig = Rig()
    pods = [rig.pod(name, wants={"align": "numa", "scope": "pod"}, total=resources(6)) for name in "abc"]
    firsts = [rig.create(pod, 1, "first") for pod in pods[:2]]
    with pytest.raises(Refused, match="6000m"):
        rig.create(pods[2], 1, "first")
    seconds = [rig.create(pod, 5, "second") for pod in pods[:2]]
    assert [rig.mems(id_) for id_ in firsts] == [rig.mems(id_) for id_ in seconds] == ["0", "1"]


@pytest.mark.parametrize(("sizes", "smt"), [((0.1, 3), "auto"), ((1, 1), "whole-cores")])
def test_scope_pod_allows_for_reserved_cpus_and_spares_whichever_container_is_first(sizes, smt):
    rig = Rig(SMALL)
    pod = rig.pod("pod", wants={"align": "l3", "scope": "pod", "smt": smt}, total=resources(sum(sizes)))
    ids = [rig.create(pod, size, f"c{index}") for index, size in enumerate(sizes)]
    assert all(rig.cpus(id_) <= SMALL.l3[1] for id_ in ids)


def test_a_preference_at_a_finer_level_never_refuses_a_shared_container():
    rig = Rig(fence=False)
    wants = {"align": "numa", "anti-affinity": terms("db", level="l3", required=False)}
    assert rig.cpus(rig.start("web", 6, BURSTABLE, wants=wants)) == cpus("0-7")
    assert rig.restart_plugin() == []


def test_restricted_gives_only_the_reasons_that_bind():
    rig = Rig(config="alignment: restricted")
    rig.start("a", 1, memory=10 * GIB), rig.start("b", 1, memory=10 * GIB)
    assert "8 GiB" in str(refused := refusal(rig, "c", 1, memory=8 * GIB))
    assert codes(refused) == {Code.NO_MEMORY}
    assert codes(refusal(rig, "d", 1, wants={"affinity": terms("absent")})) == {Code.AFFINITY}


def test_restricted_does_not_count_reserved_cpus_as_room():
    rig = Rig(config="{alignment: restricted, reservedCPUs: '0,8'}")
    assert not rig.warnings(rig.start("wider-than-seven", 8))


def test_an_ignored_value_leaves_the_less_specific_one_in_force():
    rig = Rig()
    id_ = rig.start("pod", 1, wants={"cpus/container.main": "isolated", "cpus": "shared"})
    assert rig.decision(id_).class_ is Class.SHARED and Code.IGNORED in rig.warnings(id_)


def test_confined_containers_gather_and_keep_their_requests():
    rig = Rig()
    ids = [rig.start("web", cpu, BURSTABLE, wants={"align": "numa"}) for cpu in (7, 2, 1)]
    assert [rig.mems(id_) for id_ in ids] == ["0", "1", "0"]
    assert Code.ALIGNMENT in codes(refusal(rig, "db", 7, wants={"align": "numa"}))
    assert rig.cpus(rig.start("db", 6)) <= cpus("8-15")
    assert len(rig.cpus(ids[1])) == 2


@pytest.mark.parametrize("fence", [True, False])
def test_a_confined_container_with_no_request_overflows_and_returns(fence):
    rig = Rig(fence=fence)
    rig.start("first", 0, BEST_EFFORT, wants={"align": "numa"})
    idle = rig.start("idle", 0, BEST_EFFORT, wants={"align": "numa"})
    rig.news()
    db = rig.start("db", 8)
    assert rig.cpus(idle) == cpus("0-7") and Code.OVERFLOWED in rig.warnings(idle)
    assert [each.pod.name for each in rig.news()] == ["db", "idle"]
    rig.restart_plugin()
    rig.delete(db)
    assert rig.cpus(idle) == cpus("8-15") and not rig.warnings(idle)


def test_the_shared_pool_keeps_what_its_containers_requested():
    rig = Rig()
    rig.start("web", 2.5, BURSTABLE)
    id_ = rig.start("db", 14)
    assert rig.decision(id_).class_ is Class.SHARED and "2500m" in rig.warnings(id_)[Code.FELL_BACK]


def test_a_refusal_gives_every_reason_and_names_only_its_own_namespace():
    rig = Rig()
    rig.start("mine", 6, labels={"app": "db"})
    rig.start("secret", 6, namespace="other")
    refused = refusal(rig, "new", 4, wants={"anti-affinity": terms("db"), "align": "l3", "smt": "no"})
    assert codes(refused) == {Code.BAD_ANNOTATION, Code.NO_CPUS, Code.ANTI_AFFINITY, Code.ALIGNMENT}
    assert (
        "mine" in str(refused)
        and "1 pod in other namespaces" in str(refused)
        and "secret" not in str(refused)
    )


def test_terms_reach_other_namespaces_only_from_a_trusted_one():
    rig = Rig()
    rig.start("db", 1, labels={"app": "db"}, namespace="other")
    wants = {"anti-affinity": terms("db", namespaces=["other"])}
    untrusted = rig.start("untrusted", 1, wants=wants)
    assert rig.mems(untrusted) == "0" and Code.IGNORED in rig.warnings(untrusted)
    assert rig.mems(rig.start("trusted", 1, wants=wants, **TRUSTED)) == "1"


@pytest.mark.parametrize(
    ("operator", "values", "matches"),
    [
        ("In", ["db"], True),
        ("in", ["web"], False),
        ("NotIn", ["db"], False),
        ("Exists", [], True),
        ("DoesNotExist", [], False),
    ],
)
def test_match_expressions(operator, values, matches):
    rig = Rig()
    rig.start("db", 1, labels={"app": "db"})
    term = json.dumps([{"matchExpressions": [{"key": "app", "operator": operator, "values": values}]}])
    assert rig.mems(rig.start("new", 1, wants={"anti-affinity": term})) == ("1" if matches else "0")


def test_a_running_pods_preference_breaks_ties():
    rig = Rig(config="reservedCores: 0")
    rig.start("db", 1, wants={"anti-affinity": terms("noisy", required=False)})
    assert rig.mems(rig.start("noisy", 1, labels={"app": "noisy"})) == "1"


@pytest.mark.parametrize(
    "text",
    [
        '{"required": [{"matchLabels": {"app": "db"}, "zone": "socket"}]}',
        '{"Preferred": [{"MatchLabels": {"app": "db"}, "Zone": ""}]}',
    ],
)
def test_katalyst_terms(text):
    rig, annotations = Rig(), {"katalyst.kubewharf.io/microtopology_antiaffinity": text}
    rig.start("db", 1, labels={"app": "db"})
    assert rig.mems(rig.start("theirs", 1, annotations=annotations)) == "1"
    assert rig.mems(rig.start("ours-wins", 1, annotations=annotations, wants={"anti-affinity": "[]"})) == "0"


@pytest.mark.parametrize(
    ("key", "class_", "own_cpus", "mems"),
    [
        ("prefer-shared-cpus", Class.SHARED, "0-15", ""),
        ("prefer-reserved-cpus", Class.SHARED, "0,8", ""),
        ("hide-hyperthreads", Class.EXCLUSIVE, "1", "0"),
        ("cpu.preserve", Class.UNTOUCHED, "", ""),
        ("memory.preserve", Class.EXCLUSIVE, "1,9", ""),
    ],
)
def test_nri_plugins_annotations(key, class_, own_cpus, mems):
    rig = Rig(SMALL, "strictMemory: true")
    id_ = rig.start("pod", 2, annotations={f"{key}{PEER}/container.main": "True"}, **TRUSTED)
    assert (rig.decision(id_).class_, rig.containers[id_].cpus, rig.bound_mems(id_)) == (
        class_,
        cpus(own_cpus),
        mems,
    )


def test_the_most_specific_key_wins_whatever_its_case_and_spacing():
    rig = Rig()
    pod = rig.pod(
        "pod", wants={"cpus": "nonsense", "cpus/pod": " Shared\r\n", "CPUs/container.db": "EXCLUSIVE"}
    )
    assert [rig.decision(rig.create(pod, 1, name)).class_ for name in ("db", "web")] == [
        Class.EXCLUSIVE,
        Class.SHARED,
    ]


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("algin.topology.nri.io", "align.topology.nri.io"),
        ("topology.nri.io/align", "align.topology.nri.io"),
        ("align.topology.nri.io/main", "container.NAME"),
    ],
)
def test_an_unknown_key_is_ignored_with_advice(key, advice):
    rig = Rig()
    assert advice in rig.warnings(rig.start("pod", 8, annotations={key: "l3"}))[Code.IGNORED]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("matchLabels: {a: b}", "list of terms"),
        ("- level: numa", "matchLabels or matchExpressions"),
        ("- {matchLabel: {a: b}}", "matchLabels"),
        ("- {matchLabels: {a: b}, level: rack}", "l3, numa, socket"),
        ("- {matchLabels: {a: b}, required: false, weight: 101}", "weight"),
        ("- {matchLabels: {a: [b]}}", "matchLabels"),
        ("- {matchExpressions: [{key: a, operator: In}]}", "needs values"),
        (terms(*"a" * 65), "limit is 64"),
        ("#" * 16385, "16 KiB"),
        ("[" * 8000, "32 levels"),
        (
            "- &a [x, x, x, x, x, x, x, x]\n"
            + "".join(f"- &{b} [{f'*{a}, ' * 8}]\n" for a, b in zip("abcde", "bcdef", strict=True)),
            "aliases",
        ),
        ("&a [*a]", "alias"),
        ("!%C0%80 a", "not valid YAML"),
        ("\x00", "not valid YAML"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_terms_are_refused_with_their_cause(text, cause):
    refused = refusal(Rig(), "pod", 1, wants={"affinity": text})
    assert codes(refused) == {Code.BAD_ANNOTATION} and cause in str(refused)


def test_labels_in_terms_stay_text():
    rig = Rig()
    rig.start("db", 1, labels={"version": "1.10", "live": "yes"})
    lines = [
        "---",
        "- matchLabels: {version: 1.10, live: yes}",
        "  level: ' NUMA '",
        "  required: True",
        "---",
    ]
    term = "\ufeff" + "\r\n".join(lines)
    assert rig.mems(rig.start("new", 1, wants={"anti-affinity": term})) == "1"


@pytest.mark.parametrize(("cpu", "qos"), [(2, BURSTABLE), (1.5, None)])
def test_only_guaranteed_whole_cpus_can_be_exclusive(cpu, qos):
    assert codes(refusal(Rig(), "pod", cpu, *filter(None, [qos]), wants={"cpus": "exclusive"})) == {
        Code.NOT_ELIGIBLE
    }


def test_annotated_pins_only_those_that_ask():
    rig = Rig(config="exclusive: annotated")
    classes = [rig.decision(rig.start("pod", 1, wants=wants)).class_ for wants in ({}, {"cpus": "exclusive"})]
    assert classes == [Class.SHARED, Class.EXCLUSIVE]


def test_explain_says_why_each_other_cache_lost():
    rig = Rig()
    rig.start("db", 4, labels={"app": "db"})
    rig.start("new", 2, wants={"anti-affinity": terms("db")})
    ((_, lost),) = rig.engine.view.explain("default", "new")
    assert [line.split(": ")[0] for line in lost] == ["L3 cache 0", "L3 cache 1", "L3 cache 3"]
    assert "anti-affinity" in lost[0] and "0 free CPUs" in lost[1] and "no tighter" in lost[2]


def test_many_nodes_are_searched_in_bounded_steps_and_still_give_the_fewest():
    machine = Shape(16, 4, 8, 32, 2, 64).build()
    rig = Rig(machine)
    for _ in range(40):
        rig.start("small", 13)
    chosen = rig.cpus(rig.start("huge", 300))
    assert sum(bool(node.cpus & chosen) for node in machine.nodes) == 19
    assert sum(bool(socket & chosen) for socket in machine.sockets) == 5


def test_isolation_is_named_where_it_leaves_no_cpu_to_pin():
    rig = Rig(replace(Shape(1, 1, 1, 8, 1, 16).build(), isolated=cpus("1-7")), 'reservedCPUs: "0"')
    assert "the kernel has isolated CPUs 1-7" in rig.warnings(rig.start("plain", 2))[Code.FELL_BACK]
