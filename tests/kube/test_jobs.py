"""Against a stand-in for the API server. tests/apiserver meets the real one."""

import asyncio
import subprocess
import sys
import time
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import pytest
from tenacity import wait_none

from nri_plugin.formats.kinds import NAMESPACES
from nri_plugin.kube import access, informer, jobs
from nri_plugin.kube.client import Api
from nri_plugin.kube.jobs import ApiJobs
from nri_plugin.kube.publish import event_queue
from nri_plugin.model.config import Config, parse_config
from nri_plugin.model.outputs import Notice, Topic
from tests.support.kube import (
    configured_api,
    decision,
    eventually,
    make_pod,
    namespace,
    refusal,
    running,
    write_kubeconfig,
)

BY_LABEL = parse_config("platform: {pods: [{namespaceLabels: {tier: platform}}]}")
ACCEPTED = Notice(Topic.CONFIG, True, "config accepted")


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "BACKOFF", wait_none())
    monkeypatch.setattr(jobs, "CONFIG_POLL_SECONDS", 0.01)
    monkeypatch.setattr(informer, "PAUSE_SECONDS", 0.01)
    with configured_api(tmp_path, monkeypatch) as server:
        yield server


@asynccontextmanager
async def plugin(api):
    """One run of the plugin, which ends once all that it had to say has been dealt with."""
    ours = ApiJobs("node-a")
    async with running(ours.run(SimpleNamespace(config=Config()), lambda: None)):
        yield ours
        last = make_pod(f"last-{len(api.requests)}")
        ours.decided(decision(pod=last))
        [name] = await eventually(lambda: [name for name in list(api.events) if name.startswith(last.name)])
        del api.events[name]


async def test_an_event_names_its_pod_and_container(api):
    async with plugin(api) as ours:
        ours.decided(decision())
    [event] = api.events.values()
    assert event["regarding"] == {
        "apiVersion": "v1",
        "kind": "Pod",
        "namespace": "default",
        "name": "db",
        "uid": "uid-db",
        "fieldPath": "spec.containers{main}",
    }
    assert (event["type"], event["reason"], event["reportingInstance"]) == ("Normal", "Pinned", "node-a")
    assert {method for method, _ in api.requests} == {"POST"}


async def test_a_restart_repeats_nothing(api):
    for free in (2, 3):
        async with plugin(api) as ours:
            ours.noticed(ACCEPTED)
            ours.decided(refusal(f"{free} free"))
            ours.decided(decision(pod=make_pod("crashing")))
    assert api.reasons() == ["ConfigAccepted", "Refused", "Pinned"]


async def test_going_back_is_news_across_restarts(api):
    for each in (decision(), refusal(), decision(), decision(), refusal()):
        async with plugin(api) as ours:
            ours.decided(each)
    assert api.reasons() == ["Pinned", "Refused", "Pinned", "Refused"]


async def test_a_restart_repeats_nothing_when_older_events_have_expired(api):
    async with plugin(api) as ours:
        ours.decided(decision())
        ours.decided(refusal())
    del api.events[next(iter(api.events))]
    async with plugin(api) as ours:
        ours.decided(refusal())
    assert api.reasons() == ["Refused"]


@pytest.mark.parametrize("mishap", [500, 503, 401, "answer lost"])
async def test_a_passing_failure_neither_loses_nor_doubles_an_event(api, mishap):
    api.mishaps = [mishap]
    async with plugin(api) as ours:
        ours.decided(decision())
        ours.decided(refusal())
    assert (api.reasons(), ours.dropped_events) == (["Pinned", "Refused"], 0)


async def test_a_server_that_is_just_back_may_forbid_for_a_moment(api):
    api.mishaps = ["hung up", 403, 403]
    async with plugin(api) as ours:
        ours.decided(decision())
    assert (api.reasons(), ours.dropped_events) == (["Pinned"], 0)


@pytest.mark.parametrize("status", [403, 404, 422])
async def test_an_event_that_is_turned_down_is_counted_and_holds_up_no_other(api, status):
    api.mishaps = [status]
    async with plugin(api) as ours:
        ours.decided(decision())
        ours.decided(refusal())
    assert (api.reasons(), ours.dropped_events) == (["Refused"], 1)


@pytest.mark.parametrize("answer", [b"", b"{}", b'{"items": null}', b'{"items": [{}]}', b"<html>"])
async def test_a_listing_that_makes_no_sense_holds_up_no_event(api, answer):
    api.canned["GET", "events"] = 200, answer
    async with plugin(api) as ours:
        ours.noticed(ACCEPTED)
        ours.decided(refusal())
    assert (api.reasons(), ours.dropped_events) == (["ConfigAccepted", "Refused"], 0)


async def test_an_event_is_posted_once_whatever_comes_with_the_yes(api):
    api.canned["POST", "events"] = 201, b""
    ours = ApiJobs("node-a")
    async with running(ours.run(SimpleNamespace(config=Config()), lambda: None)):
        for name in "ab":
            ours.decided(decision(pod=make_pod(namespace=name, uid=name)))
        await eventually(lambda: len(api.requests) >= 2)
    assert ([path.split("/")[-2] for _, path in api.requests], ours.dropped_events) == (["a", "b"], 0)


@pytest.fixture
def pauses(monkeypatch):
    """Long sleeps are noted instead of slept."""
    noted, sleep = [], asyncio.sleep

    async def note(seconds):
        if seconds > 0.01:
            noted.append(seconds)
        await sleep(min(seconds, 0.001))

    monkeypatch.setattr(asyncio, "sleep", note)
    return noted


async def test_retry_after_is_honoured(api, pauses):
    api.mishaps = [429, 429]
    async with plugin(api) as ours:
        ours.decided(decision())
    assert (api.reasons(), pauses) == (["Pinned"], [7, 7])


async def test_a_watch_that_ends_at_once_is_not_reopened_at_once(api, pauses, monkeypatch):
    monkeypatch.setattr("nri_plugin.kube.client.time", SimpleNamespace(monotonic=lambda: 0))
    api.canned["GET", "watch"] = 200, b""
    async with running(ApiJobs("node-a").run(SimpleNamespace(config=BY_LABEL), lambda: None)):
        await eventually(lambda: len(api.requests) >= 4)
    assert pauses[:2] == [1, 1]


async def test_past_a_burst_events_are_spaced_out(pauses, monkeypatch):
    monkeypatch.setattr(event_queue, "time", SimpleNamespace(monotonic=lambda: sum(pauses)))
    box = event_queue.EventQueue("node-a")
    for _ in range(event_queue.BURST + 20):
        await box._take_token()
    assert pauses == pytest.approx([1 / event_queue.PER_SECOND] * 20)


async def test_a_full_queue_drops_the_oldest_and_counts_them(api, monkeypatch):
    monkeypatch.setattr(event_queue, "MAX_WAITING", 3)
    async with plugin(api) as ours:
        for number in range(10):
            ours.decided(decision(pod=make_pod(f"pod-{number}")))
    assert [event["regarding"]["name"] for event in api.events.values()] == ["pod-8", "pod-9"]
    assert ours.dropped_events == 8


async def test_a_kubeconfig_that_comes_late_is_waited_for(api, tmp_path, caplog):
    (tmp_path / "kubeconfig").write_text("not: [a kubeconfig")
    async with plugin(api) as ours:
        ours.decided(decision())
        await eventually(lambda: "cannot set up" in caplog.text)
        write_kubeconfig(tmp_path / "kubeconfig", api.url)
    assert api.reasons() == ["Pinned"]
    assert caplog.text.count("cannot set up") == 1


async def test_namespaces_are_watched_only_while_the_config_needs_them(api):
    api.namespaces = {"infra": {"tier": "platform"}, "gone": None}
    view, changes, ours = SimpleNamespace(config=Config()), [], ApiJobs("node-a")
    async with running(ours.run(view, lambda: changes.append(ours.namespace_labels("infra")))):
        ours.decided(decision())
        await eventually(api.reasons)
        assert ours.namespace_labels("infra") is None
        assert not any(path.endswith("namespaces") for _, path in api.requests)

        view.config = BY_LABEL
        await eventually(lambda: changes)
        assert ours.namespace_labels("gone") == {}
        api.watch.put(("MODIFIED", namespace("infra", {"tier": "platform"})))
        api.watch.put(("DELETED", namespace("gone", {})))
        api.watch.put(("MODIFIED", namespace("infra", {"tier": "apps"})))
        await eventually(lambda: len(changes) == 2)
        assert ours.namespace_labels("gone") is None

        api.namespaces = {"infra": {"tier": "missed"}}
        api.watch.put(("ERROR", {"code": 410, "message": "too old"}))
        await eventually(lambda: len(changes) == 3)
        assert [labels["tier"] for labels in changes] == ["platform", "apps", "missed"]

        view.config = Config()
        await eventually(lambda: ours.namespace_labels("infra") is None)


WATCH_IMPORTS = """
import asyncio, sys, threading, types
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.kube.jobs import ApiJobs
from nri_plugin.model.config import parse_config

def note(event, arguments):
    if event == "import" and (threading.current_thread() is threading.main_thread() or sys.argv[1] == "all"):
        asked.add(arguments[0])

async def main():
    ours, listed = ApiJobs("node-a"), asyncio.Event()
    config = parse_config("platform: {pods: [{namespaceLabels: {a: b}}]}")
    await asyncio.to_thread(int)
    sys.addaudithook(note)
    task = asyncio.create_task(ours.run(types.SimpleNamespace(config=config), listed.set))
    ours.noticed(Notice(Topic.CONFIG, True, "accepted"))
    await (asyncio.sleep(0.05) if sys.argv[1] == "all" else listed.wait())
    assert not task.done() and not ours.dropped_events
    print(*sorted(asked & sys.modules.keys()))

asked = set()
asyncio.run(main())
"""


def imported(which):
    command = [sys.executable, "-c", WATCH_IMPORTS, which]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def test_nothing_is_imported_on_the_loop(api):
    api.namespaces = {"default": {}}
    assert imported("on the loop") == []


def test_with_no_api_no_client_is_loaded_and_no_home_kubeconfig_is_used(api, tmp_path, monkeypatch):
    (tmp_path / ".kube").mkdir()
    write_kubeconfig(tmp_path / ".kube/config", api.url)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("KUBECONFIG")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert (imported("all"), api.requests) == ([], [])


async def test_calls_that_are_half_a_minute_apart_share_a_connection(api, monkeypatch):
    api.keep_alive = True
    async with aclosing(Api()) as client:
        await client.list_all(NAMESPACES)
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 30)
        await client.list_all(NAMESPACES)
    assert (len(api.requests), len(api.clients)) == (2, 1)
