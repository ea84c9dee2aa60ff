"""Runtimes that restart, fail, hang or differ."""

import pytest

from nri_plugin.model.config import Config
from nri_plugin.model.outputs import Topic
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.runtime.cri import serve
from tests.support.cri import cgroup_info, linux, until


def connected(plugin):
    return [notice.ok for notice in plugin.notices if notice.topic is Topic.RUNTIME][-1:]


@pytest.mark.parametrize(
    ("name", "version", "follows"),
    [
        ("containerd", "1.7.24~ds1", False),
        ("containerd", "v2.0.0", True),
        ("cri-o", "1.27.8", False),
        ("cri-o", "1.28.0", True),
        ("docker", "28.2.2", False),
        ("containerd", "", False),
    ],
)
async def test_events_are_followed_only_where_kubelet_loses_none(runtime, plugin, name, version, follows):
    runtime.name, runtime.version = name, version
    await plugin.start()
    await plugin.placed(runtime.run("db", linux(2)))
    assert runtime.calls["GetContainerEvents"] == follows


async def test_an_event_is_acted_on_without_waiting_for_a_poll(runtime, plugin, monkeypatch):
    monkeypatch.setattr(serve, "SWEEP_INTERVAL", 3600)
    await plugin.start(wait=False)
    await until(lambda: runtime.calls["GetContainerEvents"] and runtime.calls["ListContainers"] >= 2)
    await plugin.placed(runtime.run("db", linux(2)))


async def test_a_new_config_is_acted_on_without_waiting_for_a_poll(runtime, plugin, monkeypatch):
    monkeypatch.setattr(serve, "SWEEP_INTERVAL", 3600)
    web = runtime.run("web", linux(0.5), "burstable")
    await plugin.start(wait=False)
    await until(lambda: runtime.calls["ListContainers"] >= 2)
    plugin.placer.reconfigure(Config(strict_reservation=True))
    await until(lambda: len(web.cpus) == 14)


async def test_a_runtime_that_withholds_events_is_polled(runtime, plugin, monkeypatch):
    monkeypatch.setattr(serve, "SWEEP_INTERVAL", 3600)
    runtime.faults["GetContainerEvents", ""] = "fail"
    await plugin.start()
    await plugin.placed(runtime.run("db", linux(2)))
    assert runtime.calls["Version"] == 1


async def test_tcp(runtime, plugin):
    await runtime.stop()
    await runtime.start(tcp=True)
    await plugin.start()
    assert len((await plugin.placed(runtime.run("db", linux(2)))).cpus) == 2


async def test_a_runtime_that_comes_late_or_restarts_is_caught_up_with(runtime, plugin):
    await runtime.stop()
    await plugin.start(wait=False)
    await until(lambda: connected(plugin) == [False])
    await runtime.start()
    old = runtime.run("old", linux(2))
    await plugin.placed(old)
    await runtime.listed()  # an update that is cut off before it is read back is sent again

    await runtime.stop()
    await until(lambda: connected(plugin) == [False])
    new = runtime.run("new", linux(2))
    await runtime.start()
    await plugin.placed(new)
    assert not old.cpus & new.cpus
    assert len(runtime.updates_of(old)) == 1
    await until(lambda: connected(plugin) == [True])


async def test_a_silent_runtime_is_reported_and_outlasted(runtime, plugin, impatient):
    await plugin.start()
    runtime.faults["ListContainers", ""] = "hang"
    await until(lambda: connected(plugin) == [False])
    runtime.faults.clear()
    await plugin.placed(runtime.run("db", linux(2)))


@pytest.mark.parametrize(
    ("fault", "why"), [("fail", "the shim is sulking"), ("ignore", "read back as unset")]
)
async def test_a_failed_update_is_reported_and_retried(runtime, plugin, fault, why):
    await plugin.start()
    db = runtime.run("db", linux(2))
    runtime.faults["UpdateContainerResources", db.id] = fault
    await until(lambda: why in plugin.warnings(db))
    assert why in plugin.engine.view.decision(db.id).reasons[-1].text
    runtime.faults.clear()
    await plugin.placed(db)
    await until(lambda: not plugin.warnings(db))


@pytest.mark.parametrize("method", ["UpdateContainerResources", "ContainerStatus"])
@pytest.mark.parametrize("fault", ["fail", "hang"])
async def test_one_containers_trouble_holds_up_no_other(runtime, plugin, impatient, method, fault):
    stuck = runtime.run("stuck", linux(0.5), "burstable")
    runtime.faults[method, stuck.id] = fault
    web = runtime.run("web", linux(0.5), "burstable")
    await plugin.start()
    for name in ("one", "two"):
        await plugin.placed(runtime.run(name, linux(2)))
    await plugin.placed(web)
    runtime.faults.clear()
    await until(lambda: stuck.cpus == web.cpus)


async def test_a_pinned_container_that_is_read_late_keeps_its_cpus(runtime, plugin):
    db = runtime.run("db", linux(2, cpuset_cpus="6-7"))
    runtime.faults["ContainerStatus", db.id] = "fail"
    await plugin.start()
    runtime.faults.clear()
    await until(lambda: plugin.engine.view.decision(db.id))
    assert str(plugin.engine.view.decision(db.id).cpus) == "6-7"


async def test_retries_end_with_the_container(runtime, plugin):
    db = runtime.run("db", linux(2))
    runtime.faults["UpdateContainerResources", db.id] = "fail"
    await plugin.start()
    runtime.set_state(db, cri.CONTAINER_EXITED)
    await until(lambda: not plugin.engine.view.decision(db.id))
    await runtime.listed()
    runtime.calls.clear()
    await runtime.listed(10)
    assert not runtime.calls["ContainerStatus"]


async def test_an_answer_that_makes_no_sense_is_logged_and_skipped(runtime, plugin, caplog):
    runtime.run("odd", linux(2, cpuset_cpus="7-3"))
    await plugin.start()
    await plugin.placed(runtime.run("db", linux(2)))
    await until(lambda: "runs backwards" in caplog.text)


@pytest.mark.parametrize(
    "info", ["pid=7", "[" * 100_000, '{"config": {"linux": {"resources": {"cpu_shares": "many"}}}}'], ids=len
)
async def test_a_pod_whose_verbose_status_makes_no_sense_is_classed_by_its_containers(runtime, plugin, info):
    db = runtime.run("db", linux(2, oom_score_adj=-997))
    runtime.pods["sandbox-db"].info["info"] = info
    await plugin.start()
    assert plugin.engine.view.decision(db.id)
    assert len((await plugin.placed(db)).cpus) == 2


@pytest.mark.parametrize("found", ["running", "later"])
async def test_a_container_with_no_resources_shown_says_so_and_keeps_off_pinned_cpus(runtime, plugin, found):
    if found == "later":
        await plugin.start()
    blank = runtime.add_container(runtime.add_pod("blank", cgroup_info("guaranteed")), None)
    if found == "running":
        await plugin.start()
    await until(lambda: plugin.engine.view.decision(blank.id))
    await runtime.listed()
    assert "does not report its resources" in plugin.warnings(blank)
    db = await plugin.placed(runtime.run("db", linux(2)))
    await until(lambda: blank.cpus == plugin.engine.view.machine.online - db.cpus)
    runtime.set_state(blank, cri.CONTAINER_EXITED)
    await until(lambda: not plugin.engine.view.pending_updates())
