"""Changes happen whole or not at all, and what was said of a container outlasts a reload."""

import json
from dataclasses import replace

import pytest

from nri_plugin.engine import admission, requests
from nri_plugin.engine.environment import NO_PROBES
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod import Container
from nri_plugin.model.reasons import Code, Reason, Refused
from tests.support.rig import BURSTABLE, Rig, cpus, resources

APART = {"anti-affinity": json.dumps([{"matchLabels": {"app": "db"}}])}


def view(engine):
    by_id = {each.container_id: each for each in engine.view.decisions()}
    return (
        by_id,
        engine.view.cpu_room(),
        engine.view.memory_room(),
        engine.view.pods(),
        engine.view.desired_host().fence,
    )


def broken(*arguments, **keywords):
    raise RuntimeError("a bug")


@pytest.fixture
def rig():
    rig = Rig()
    rig.db = rig.start("db", 2, wants={"align": "numa", "scope": "pod"}, total=resources(2))
    rig.start("web", 1, BURSTABLE, wants={"align": "l3"})
    return rig


@pytest.mark.parametrize("step", [(requests, "place"), (admission, "never_narrow"), (admission, "rules_of")])
def test_a_bug_in_a_resize_changes_nothing(rig, monkeypatch, step):
    before = view(rig.engine)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(*step, broken)
        rig.resize(rig.db, 3)
    assert view(rig.engine) == before and rig.settle() == []
    assert not rig.cpus(rig.start("next", 2)) & rig.cpus(rig.db)


def test_a_bug_in_a_reload_leaves_the_old_config_and_ledger(rig, monkeypatch):
    before = view(rig.engine)
    monkeypatch.setattr(requests, "read_request", broken)
    with pytest.raises(RuntimeError):
        rig.reconfigure("reservedCores: 2")
    assert view(rig.engine) == before and rig.engine.view.pools.reserved == cpus("0")
    assert rig.engine.view.config.reserved_cores is None


def test_a_trial_leaves_no_trace(rig):
    rig.start("lender", 1, wants={"smt": "whole-cores"} | APART)
    rig.news()
    before, trial = (view(rig.engine), rig.engine.view.export()), rig.engine.copy(NO_PROBES)
    assert view(trial) == before[0]
    trial.stop_pod(rig.pod_of(rig.db).id)
    pod = replace(rig.pod_of(rig.db), id="trial", uid="trial", annotations={"align.topology.nri.io": "numa"})
    trial.create(pod, Container("init", pod.id, "init", resources(4)))
    trial.stop("init")
    with pytest.raises(Refused):
        trial.create(pod, Container("main", pod.id, "main", resources(12)))
    assert (view(rig.engine), rig.engine.view.export()) == before and not rig.engine.view.has_unreported


def test_refused_resizes_are_told_as_refusals_and_outlast_a_reload(rig):
    rig.news()
    for _ in range(3):
        with pytest.raises(Refused):
            rig.resize(rig.db, 9)
    assert [Code.ALIGNMENT in each.refused_resize for each in rig.news()] == [True] * 3
    before = rig.warnings(rig.db), rig.engine.view.explain("default", "db")
    assert "a resize was refused" in before[0][Code.UNMET]
    rig.reconfigure("memoryHeadroom: 6%")
    assert (rig.warnings(rig.db), rig.engine.view.explain("default", "db")) == before and rig.news() == []
    rig.resize(rig.db, 3)
    assert not rig.warnings(rig.db)


def test_an_edges_note_is_news_once_and_ends_with_its_container(rig):
    rig.news()
    note = Reason(Code.NOT_IN_FORCE, "the kernel differs")
    for _ in range(2):
        rig.engine.note(rig.db, "kernel", note)
    rig.reconfigure()
    assert [note in each.reasons for each in rig.news()] == [True]
    rig.engine.note(rig.db, "kernel", None)
    assert [note in each.reasons for each in rig.news()] == [False]


def test_the_end_of_a_dry_run_is_news():
    rig = Rig(config="dryRun: true")
    rig.start("db", 2, wants={"memory": "any"})
    rig.news()
    rig.reconfigure("")
    assert [each.class_ for each in rig.news()] == [Class.EXCLUSIVE]


def test_unread_terms_refuse_nobody_and_have_their_say_afterwards():
    rig = Rig()
    owner = rig.start("owner", 2, wants=APART)
    rig.engine = rig.fresh_engine(slowly=True)
    pod = rig.pod("db", labels={"app": "db"})
    db = rig.create(pod, 1, out_of_time=lambda: True)
    assert rig.cpus(owner) == cpus("1-2") and rig.cpus(db) <= cpus("8-15") and len(rig.cpus(db)) == 1


def test_a_reply_reads_no_other_tenants_terms():
    rig = Rig()
    db = rig.start("db", 1)
    for _ in range(5):
        rig.start("other", 0.1, BURSTABLE, namespace="other", wants=APART)
    rig.engine = rig.fresh_engine(slowly=True)
    asked = []
    rig.engine.resize(Container(db, "", "main", resources(2), rig.cpus(db)), lambda: asked.append(1))
    assert len(asked) == 1 and rig.engine.view.catching_up
