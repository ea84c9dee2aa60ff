from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nri_plugin.kube.publish.events import EventFilter, fit_note
from nri_plugin.model.outputs import Class, Notice, Topic, Trigger
from nri_plugin.model.reasons import Code, Reason
from tests.support.kube import PINNED, decision, make_pod, refusal

SHARED = decision(Class.SHARED, Reason(Code.SHARED, "runs in the shared pool"))
MISALIGNED = decision(Class.EXCLUSIVE, PINNED, Reason(Code.MISALIGNED, "spans 2 L3s where 1 would do"))
FELL_BACK = decision(Class.SHARED, Reason(Code.FELL_BACK, "no exclusive CPUs are left"))
CONFINED = decision(Class.SHARED, Reason(Code.CONFINED, "confined to NUMA node 0"), confined=True)


def told(*decisions):
    news = EventFilter("node-a")
    return [event for each in decisions if (event := news.of_container(each, False))]


def reasons(*decisions):
    return [event.reason for event in told(*decisions)]


@pytest.mark.parametrize(
    ("given_", "reason", "warning"),
    [
        (decision(), "Pinned", False),
        (CONFINED, "Confined", False),
        (decision(Class.PLATFORM, Reason(Code.PLATFORM, "in platform.slice")), "Platform", False),
        (MISALIGNED, "Misaligned", True),
        (FELL_BACK, "FellBackToShared", True),
        (refusal(), "Refused", True),
        (decision(Class.SHARED, Reason(Code.IGNORED, "unknown key")), "SettingIgnored", True),
        (decision(Class.SHARED, Reason(Code.AFFINITY, "no pod matches")), "RequirementUnmet", True),
    ],
)
def test_each_outcome_has_its_event(given_, reason, warning):
    [event] = told(given_)
    assert (event.reason, event.warning) == (reason, warning)
    assert all(each.text in event.note for each in given_.reasons)


def test_a_note_puts_warnings_first():
    [event] = told(MISALIGNED)
    assert event.note == ("Container main: spans 2 L3s where 1 would do; pinned inside one L3")


def test_ordinary_containers_are_neither_told_nor_remembered():
    news = EventFilter("node-a")
    assert news.of_container(SHARED, False) is None
    assert news.of_container(decision(Class.UNTOUCHED, Reason(Code.UNTOUCHED, "left")), False) is None
    assert not news._pods


def test_a_retry_is_no_news_even_with_other_figures():
    assert reasons(refusal(), refusal(), refusal("4 CPUs asked, 3 free")) == ["Refused"]


def test_a_node_that_fills_up_around_a_refused_pod_is_no_news():
    no_cache, no_cpus = Reason(Code.ALIGNMENT, "no L3 has room"), Reason(Code.NO_CPUS, "1 CPU is free")
    assert reasons(decision(Class.REFUSED, no_cache), decision(Class.REFUSED, no_cpus, no_cache)) == [
        "Refused"
    ]


def test_a_refusal_for_another_cause_is_news():
    assert reasons(refusal(), refusal("db is in the way", Code.ANTI_AFFINITY)) == ["Refused", "Refused"]


def test_a_restart_in_place_is_no_news_but_a_move_is():
    again = replace(decision(), container_id="second attempt")
    assert reasons(decision(), again, decision(cpus="6-9")) == ["Pinned", "Pinned"]


def test_the_shared_pool_changing_is_no_news():
    assert reasons(CONFINED, replace(CONFINED, cpus=decision(cpus="1").cpus)) == ["Confined"]


def test_going_back_is_news():
    assert reasons(decision(), MISALIGNED, decision()) == ["Pinned", "Misaligned", "Pinned"]


def test_a_warning_that_clears_is_a_normal_event_even_for_a_shared_container():
    _, cleared = told(refusal(), SHARED, SHARED)
    assert (cleared.reason, cleared.warning) == ("Shared", False)
    assert "no longer applies" in cleared.note


def test_what_is_restored_is_only_remembered():
    restored = replace(FELL_BACK, trigger=Trigger.RESTORED)
    assert reasons(restored, FELL_BACK) == []
    assert "no longer applies" in told(restored, decision())[0].note


def test_a_dry_run_is_marked_and_the_real_thing_is_news():
    news = EventFilter("node-a")
    assert news.of_container(decision(), True).note.startswith("Dry run")
    assert news.of_container(decision(), False).note.startswith("Container main")


def test_an_ended_pod_is_forgotten():
    news = EventFilter("node-a")
    news.of_container(decision(), False)
    news.forget(make_pod())
    assert not news._pods


def test_the_node_tells_its_changes_but_not_its_connections():
    news = EventFilter("node-a")
    down, up = Notice(Topic.FENCE, False, "no bus"), Notice(Topic.FENCE, True, "holding")
    events = [news.of_node(each) for each in (down, down, up, Notice(Topic.RUNTIME, True, "connected"), down)]
    assert [event and event.reason for event in events] == [
        "FenceDegraded",
        None,
        "FenceHolding",
        None,
        "FenceDegraded",
    ]


def test_one_long_reason_does_not_crowd_out_the_others():
    note = fit_note("lead: ", ["é" * 5000, "short one", "x" * 5000, "last"])
    assert 1000 < len(note.encode()) <= 1024
    assert "; short one; xxx" in note
    assert note.endswith("...; last")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.text(st.characters(), max_size=8), st.integers(0, 400)), max_size=70))
def test_a_note_always_fits_and_prints(pieces):
    note = fit_note("lead: ", [text * times for text, times in pieces])
    assert len(note.encode()) <= 1024
    assert note.isprintable()


def test_the_end_of_a_dry_run_is_news_even_of_a_container_that_stays_where_it_is():
    news = EventFilter("node-a")
    news.of_container(decision(), True)
    assert news.of_container(decision(trigger=Trigger.RESTORED), False).note.startswith("Container main")


def test_another_thing_that_is_not_known_is_news():
    capped, unseen = (
        decision(Class.EXCLUSIVE, PINNED, Reason(Code.UNKNOWN, text)) for text in ("cap", "file")
    )
    assert reasons(capped, capped, unseen) == ["NotKnown", "NotKnown"]


def test_every_topic_but_the_runtime_has_events():
    news = EventFilter("node-a")
    assert [topic for topic in Topic if not news.of_node(Notice(topic, False, "no"))] == [Topic.RUNTIME]
