"""Profiles: which one wins, what a bad one is told, and what becomes of running containers."""

import json

import pytest

from nri_plugin.engine.environment import Probes
from nri_plugin.model.annotation_keys import PEERS
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.policy.allocator.read import KEYS, read_request
from nri_plugin.policy.allocator.settings import judge_value, read_config
from nri_plugin.policy.request.request import Isolation, Mode
from nri_plugin.policy.rules import RULES
from nri_plugin.policy.rules.l3 import OwnL3
from nri_plugin.policy.rules.quiet import Quiet
from nri_plugin.policy.rules.smt import IdleSiblings, SingleThread, WholeCores
from nri_plugin.support.text import BadInput
from nri_plugin.topology.domains import Level
from nri_plugin.whatif.restore import restore
from tests.support.rig import BURSTABLE, FLAT, SMALL, Rig

DB = {"app": "db"}
TERM = [{"level": "l3", "matchLabels": DB}]
KATALYST_TERM = json.dumps({"required": [{"matchLabels": DB}]})


def config(*profiles, **keys):
    named = [{"name": f"p{number}"} | each for number, each in enumerate(profiles)]
    return json.dumps({"profiles": named} | keys)


def read(text, own=None, *, name="main", namespace="team-a", labels=DB, around=None, qos=QoS.GUARANTEED):
    annotations = {}
    for key, value in (own or {}).items():
        short, slash, scope = key.partition("/")
        annotations[f"{short}.topology.nri.io{slash}{scope}" if short in KEYS else key] = value
    pod = Pod("id", "uid", namespace, "pod", qos, labels, annotations)
    return read_request(pod, name, Resources(2000), read_config(text), namespace_labels=around)


def said(request, code):
    return [each.text for each in request.warnings if each.code is code]


@pytest.mark.parametrize(
    ("conditions", "matches"),
    [
        ({}, True),
        ({"namespaces": ["other", "team-*"]}, True),
        ({"namespaces": ["team-b"]}, False),
        ({"namespaces": ["team-*"], "matchLabels": {"app": "web"}}, False),
        ({"namespaceLabels": {"tier": "gold"}, "matchLabels": DB}, True),
        ({"namespaceLabels": {"tier": "gold", "zone": "a"}}, False),
        ({"matchExpressions": [{"key": "app", "operator": "In", "values": ["db", "kv"]}]}, True),
        ({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["db"]}]}, False),
        ({"matchExpressions": [{"key": "app", "operator": "Exists"}]}, True),
        ({"matchLabels": DB, "matchExpressions": [{"key": "role", "operator": "Exists"}]}, False),
    ],
)
def test_all_of_a_profiles_conditions_must_hold(conditions, matches):
    request = read(config(conditions | {"defaults": {"align": "l3"}}), around={"tier": "gold"})
    assert (request.align is Level.L3) == matches
    assert said(request, Code.PROFILE) == ["the profile 'p0' sets align: l3"] * matches


def test_pods_share_an_answer_only_if_no_profile_tells_them_apart():
    absent = {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}
    index = read_config(config({"matchLabels": DB}, absent, {"namespaceLabels": {"a": "b"}})).profile_index
    cases = [(DB, {}), ({"app": "web"}, {}), ({"x": "y"}, {}), ({"app": "kv"}, {"a": "b"}), (DB, {"a": "c"})]
    assert [index.match("ns", *each).names for each in cases] == [("p0",), (), ("p1",), ("p2",), ("p0",)]


@pytest.mark.parametrize(
    ("profiles", "own", "level"),
    [
        ([{"defaults": {"align": "l3"}}, {"defaults": {"align": "numa"}}], {}, "l3"),
        ([{"defaults": {"align": "l3"}}, {"defaults": {"align/container.main": "numa"}}], {}, "l3"),
        ([{"defaults": {"align/container.other": "l3"}}, {"defaults": {"align": "numa"}}], {}, "numa"),
        ([{"defaults": {"align": "l3", "align/container.main": "numa"}}], {}, "numa"),
        ([{"defaults": {"align/container.main": "l3"}}], {"align": "auto"}, None),
        ([{"defaults": {"align": "l3"}}, {"forced": {"align": "socket"}}], {}, "socket"),
        ([{"forced": {"Align": " NUMA"}}], {"align/container.main": "l3"}, "numa"),
        ([{"forced": {"align": "numa"}}], {"align": "L4"}, "numa"),
        ([{"forced": {"align/container.other": "numa"}}], {"align": "l3"}, "l3"),
        ([{"defaults": {"align": "numa"}}, {"forbidden": ["align"]}], {"align/pod": "l3"}, "numa"),
        ([{"forbidden": ["align"]}], {"align": "L4"}, None),
    ],
)
def test_forced_beats_the_pod_which_beats_defaults(profiles, own, level):
    request = read(config(*profiles), own)
    assert (request.align, request.problems) == (level, ())


def test_the_operator_can_force_whole_cores_on_a_tenant():
    forced = {"namespaces": ["team-*"], "forced": {"smt": "whole-cores"}}
    request = read(config(forced, wholeCores=True), {"smt": "auto"})
    assert WholeCores.of(request) is IdleSiblings.HELD
    assert said(request, Code.IGNORED) == ["ignored: 'smt.topology.nri.io': the profile 'p0' forces smt"]
    assert not said(read(config(forced), {"smt": "whole-cores"}), Code.IGNORED)
    assert not said(read(config(forced), qos=BURSTABLE), Code.IGNORED)
    assert not WholeCores.of(read(config({"defaults": {"smt": "auto"}}, wholeCores=True)))


def test_a_peers_spelling_beats_a_default_if_it_says_anything():
    text = config({"defaults": {"cpus": "exclusive", "smt": "whole-cores", "affinity": TERM}})
    hide = "hide-hyperthreads.resource-policy.nri.io"
    assert read(text, {"prefer-shared-cpus.resource-policy.nri.io": "true"}).mode is Mode.SHARED
    assert SingleThread.of(request := read(text, {hide: "true"})) and not WholeCores.of(request)
    assert WholeCores.of(read(text, {hide: "false"}))
    assert [term.level for term in read(text).terms] == [Level.L3]
    assert [term.level for term in read(text, {PEERS["affinity"][0]: KATALYST_TERM}).terms] == [Level.NUMA]


@pytest.mark.parametrize(("key", "spelling"), [(key, each) for key in PEERS for each in PEERS[key]])
def test_a_forbidden_key_is_ignored_in_a_peers_spelling(key, spelling):
    value = KATALYST_TERM if "affinity" in key else "disable" if key == "quiet" else "true"

    def effect(text, own):
        request = read(text, own, namespace="kube-system")
        return request.mode, request.isolation, request.local_memory, len(request.terms), request.settings

    assert effect(config(), {spelling: value}) != effect(config(), {})
    assert effect(config({"forbidden": [key]}), {spelling: value}) == effect(config(), {})
    (warning,) = said(read(config({"forbidden": [key]}), {spelling: value}), Code.IGNORED)
    assert f"the profile 'p0' forbids {key}" in warning


def test_a_profile_by_namespace_gives_privileges_but_no_trust():
    term = [TERM[0] | {"namespaces": ["other"]}]
    given = {"l3": "exclusive", "quiet": ["interrupts", "c-states"], "anti-affinity": term}
    request = read(config({"namespaces": ["team-a"], "defaults": given}), {"cpus": "isolated"})
    assert OwnL3.of(request) and Quiet.of(request) == {"interrupts", "c-states"}
    assert request.terms[0].namespaces == {"other"}
    assert request.isolation is Isolation.NEVER and "trustedNamespaces" in said(request, Code.IGNORED)[0]
    by_label = config({"matchLabels": DB, "defaults": {"smt": "whole-cores"}})
    assert WholeCores.of(read(by_label)) is IdleSiblings.LENT


def test_every_namespace_gives_privileges_only_with_no_label_to_copy():
    assert OwnL3.of(read(config({"namespaces": ["*"], "defaults": {"l3": "exclusive"}})))
    by_label = config({"namespaces": ["*"], "matchLabels": DB, "defaults": {"smt": "whole-cores"}})
    assert WholeCores.of(read(by_label)) is IdleSiblings.LENT


def test_until_namespace_labels_are_known_a_profile_forbids_but_gives_nothing():
    text = config({"namespaceLabels": {"a": "b"}, "forced": {"l3": "exclusive"}, "forbidden": ["align"]})
    request = read(text, {"align": "l3"})
    assert not (OwnL3.of(request) or request.align) and "'p0'" in said(request, Code.UNKNOWN)[0]
    known = read(text, {"align": "l3"}, around={})
    assert known.align and not known.warnings


@pytest.mark.parametrize(
    ("profile", "words"),
    [
        ({"defaults": {"algin": "l3"}}, "did you mean 'align'"),
        ({"forced": {"align.topology.nri.io": "l3"}}, "did you mean 'align'"),
        ({"defaults": {"align": "L4"}}, "'L4' is not one of auto, "),
        ({"defaults": {"align": {"a": "b"}}}, "is not one of"),
        ({"defaults": {"align": None}}, "is not one of"),
        ({"defaults": {"align/main": "l3"}}, "container.NAME"),
        ({"defaults": {"affinity": [{"matchLabel": DB}]}}, "did you mean 'matchLabels'"),
        ({"forbidden": ["antiaffinity"]}, "did you mean 'anti-affinity'"),
        ({"matchLabel": DB}, "did you mean 'matchLabels'"),
        ({"matchLabels": {"io.kubernetes.pod.name": "a"}}, "label of the runtime's"),
        ({"matchExpressions": [{"key": "a", "operator": "In"}]}, "In needs values"),
        ({"defaults": ["align"]}, "Expected `object`"),
        ({"matchLabels": DB, "defaults": {"l3": "exclusive"}}, "needs namespaces or namespaceLabels"),
        ({"namespaces": [], "forced": {"cpus/container.a": "untouched"}}, "needs namespaces"),
        ({"namespaces": ["a", "*"], "matchLabels": DB, "defaults": {"l3": "exclusive"}}, "narrower than '*'"),
        ({"defaults": {"quiet": "all"}}, "needs namespaces"),
        ({"defaults": {"memory": "strict"}}, "needs namespaces"),
        ({"defaults": {"affinity": [TERM[0] | {"namespaces": ["a"]}]}}, "needs namespaces"),
    ],
)
def test_a_bad_profile_is_named_with_the_nearest_key(profile, words):
    with pytest.raises(BadInput) as error:
        read_config(config({}, profile))
    assert all(each in str(error.value) for each in ("profiles[1]", "'p1'", words))


def test_profiles_need_names_of_their_own():
    for text in (
        "profiles: [{name: a}, {name: a}]",
        "profiles: [{forbidden: [smt]}]",
        "profiles: [{name: ''}]",
    ):
        with pytest.raises(BadInput, match="name"):
            read_config(text)


@pytest.mark.parametrize("rule", [each for each in RULES if each.key], ids=lambda each: type(each).__name__)
def test_a_rule_lists_the_words_that_it_takes(rule):
    assert rule.values or "affinity" in rule.key
    assert not any(judge_value(rule.key, value)[0] for value in rule.values)
    assert all(value in judge_value(rule.key, "no-such-word")[0] for value in rule.values)


def test_tenants_cannot_take_a_cpu_of_every_cache():
    rig = Rig(FLAT, config({"namespaces": ["team-*"], "forbidden": ["anti-affinity"]}, reservedCores=0))
    for number in range(4):
        rig.start(f"t{number}", 1, namespace="team-a", labels=DB, wants={"anti-affinity": json.dumps(TERM)})
    assert len(rig.cpus(rig.start("whole", 4, wants={"align": "l3"}))) == 4


def test_a_refusal_names_the_profile():
    with pytest.raises(Refused, match="the profile 'p0' forces align: l3"):
        Rig(FLAT, config({"forced": {"align": "l3"}})).start("wide", 6)


@pytest.mark.parametrize(
    "given", [{"align": "l3"}, {"cpus": "isolated"}, {"anti-affinity": [{"matchLabels": {}}]}]
)
def test_a_change_of_profile_stops_nothing_and_says_what_is_unmet(given):
    rig = Rig(FLAT, "reservedCores: 0")
    ids = [rig.start("wide", 6), rig.start("a", 2), rig.start("b", 2), rig.start("web", 5, BURSTABLE)]
    rig.reconfigure(config({"namespaces": ["default"], "forced": given}, reservedCores=0))
    assert not rig.engine.view.refusals() and all(map(rig.cpus, ids))
    assert {Code.UNMET, Code.NEEDS_RESTART} & {code for id_ in ids[:3] for code in rig.warnings(id_)}
    rig.reconfigure("reservedCores: 0")
    assert not any(Code.UNMET in rig.warnings(id_) for id_ in ids)


@pytest.mark.parametrize("while_down", [False, True])
def test_a_pinned_container_that_becomes_untouched_is_released_once(while_down):
    rig = Rig(FLAT, "reservedCores: 0")
    id_ = rig.start("db", 2)
    text = config({"namespaces": ["default"], "defaults": {"cpus": "untouched"}}, reservedCores=0)
    if while_down:
        rig.config = read_config(text)
        rig.restart_plugin()
    else:
        rig.reconfigure(text)
    assert (rig.cpus(id_), rig.quota(id_)) == (FLAT.online, 200_000)
    assert not rig.reconfigure(text) and not rig.restart_plugin()


def test_a_published_state_has_the_same_profiles_with_no_api():
    given = {"align": "l3", "anti-affinity": TERM}
    text = config({"namespaceLabels": {"a": "b"}, "matchLabels": DB, "defaults": given})
    rig = Rig(SMALL, text, probes=Probes(namespace_labels=lambda name: {"a": "b", "secret": "x"}))
    for name, qos in ("pinned", QoS.GUARANTEED), ("confined", BURSTABLE):
        rig.start(name, 2, qos, labels=DB)
    state = rig.engine.view.export()
    assert [pod.namespace_labels for pod in state.pods] == [{"a": "b"}] * 2
    there, here = restore(state).engine.view.decisions(), rig.engine.view.decisions()
    assert [(each.cpus, set(each.reasons)) for each in there] == [(e.cpus, set(e.reasons)) for e in here]
