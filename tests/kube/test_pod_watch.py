"""The watch on this node's pods, against a stand-in for the API server."""

import asyncio
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from nri_plugin.kube import informer
from nri_plugin.kube import pods as _pod_watch
from nri_plugin.kube.jobs import ApiJobs
from nri_plugin.model.config import Config
from tests.support.kube import api_pod, configured_api, eventually, running, write_kubeconfig

TWO = {"limits": {"cpu": "2", "memory": "1Gi"}}


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(_pod_watch, "FIRST_LIST_SECONDS", 1000)
    monkeypatch.setattr(informer, "PAUSE_SECONDS", 0.02)
    monkeypatch.setattr("nri_plugin.kube.client.WATCH_GAP_SECONDS", 0.01)
    with configured_api(tmp_path, monkeypatch) as server:
        yield server


@asynccontextmanager
async def watching():
    """The watch once it has answered, with the UIDs and the notices that it has passed on."""
    ours, changed, notices = ApiJobs("node-a"), [], []
    ours.pods.subscribe(changed.append, notices.append)
    async with running(ours.run(SimpleNamespace(config=Config()), lambda: None, [ours.pods.run])):
        async with asyncio.timeout(60):
            await ours.pods.wait(1000)
        yield ours.pods, changed, notices


async def caught_up(api, pods):
    marker = api_pod(f"marker-{len(api.changes)}", status={"phase": "Succeeded"})
    api.put(marker)
    await eventually(lambda: pods.manifest(marker["metadata"]["uid"]))


async def test_the_first_list_is_there_when_the_wait_ends(api):
    for each in (
        api_pod("db", TWO),
        api_pod("far", node="b"),
        api_pod("done", status={"phase": "Succeeded"}),
    ):
        api.put(each)
    async with watching() as (pods, changed, notices):
        assert pods.manifest("uid-db").spec.total.millicpu == 2000
        assert [each.name for each in pods.manifests()] == ["db"]
        assert (changed, [each.ok for each in notices]) == (["uid-db", "uid-done"], [True])


@pytest.mark.parametrize(
    ("later", "matters"),
    [
        (api_pod("db", TWO, status={"phase": "Running", "podIP": "10.0.0.1"}), False),
        (api_pod("db", TWO, metadata={"annotations": {"example.com/note": "a\x85b\u2028c"}}), False),
        (api_pod("db", TWO, ephemeralContainers=[{"name": "debugger"}]), False),
        (api_pod("db", TWO, status={"phase": "Failed"}), True),
        (api_pod("db", TWO, metadata={"deletionTimestamp": "2030-01-01T00:00:00Z"}), True),
        (api_pod("db", TWO, metadata={"labels": {"app": "db"}}), True),
        (api_pod("db", {"limits": {"cpu": "4", "memory": "1Gi"}}), True),
    ],
)
async def test_only_what_bears_on_placement_is_passed_on(api, later, matters):
    api.put(api_pod("db", TWO))
    async with watching() as (pods, changed, notices):
        api.put(later)
        await caught_up(api, pods)
        assert (changed.count("uid-db"), len(notices)) == (1 + matters, 1)
        assert pods.manifest("uid-db").phase == later["status"]["phase"]
        assert pods.deleting() == (
            {"uid-db": "default/db"} if "deletionTimestamp" in later["metadata"] else {}
        )


async def test_a_mirror_pod_speaks_for_no_pod(api):
    api.put(api_pod("db", TWO))
    api.put(api_pod("mirror", metadata={"annotations": {"kubernetes.io/config.mirror": "uid-db"}}))
    async with watching() as (pods, changed, _):
        assert [each.name for each in pods.manifests()] == [pods.manifest("uid-db").name] == ["db"]
        assert changed == ["uid-db"]


async def test_a_pod_that_cannot_be_read_costs_only_itself(api, caplog):
    api.put(api_pod("odd", {"limits": {"cpu": "lots"}}, status={"phase": "Running"}))
    api.put(api_pod("odder") | {"status": ["no", "mapping"]})
    api.put(api_pod("db", TWO))
    async with watching() as (pods, _, _):
        api.put(api_pod("odd", {"limits": {"cpu": "lots"}}, status={"phase": "Failed"}))
        await caught_up(api, pods)
        assert [each.name for each in pods.manifests()] == ["db"]
        assert ("default", "odd") in pods.past_pending()
    assert caplog.text.count("default/odd is inferred: spec.containers[0].resources.limits.cpu") == 1


async def test_a_watch_that_ends_goes_on_where_it_was(api):
    async with watching() as (pods, changed, notices):
        api.put(api_pod("db"))
        await caught_up(api, pods)
        api.end_watches()
        api.remove(api_pod("db"))
        await caught_up(api, pods)
        assert (changed.count("uid-db"), pods.manifest("uid-db"), len(notices)) == (2, None, 1)
        assert len(api.requests) == 3  # one list and two watches


async def test_a_missing_permission_is_said_once_and_tried_ever_more_slowly(api, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    async def note(seconds):
        pauses.append(seconds)
        await sleep(0.001)

    monkeypatch.setattr(informer, "asyncio", SimpleNamespace(sleep=note, Event=asyncio.Event))
    api.denied = {"pods"}
    async with watching() as (pods, _, notices):
        await eventually(lambda: len(pauses) > 16)
        [notice] = notices
        assert not notice.ok and "may not list and watch pods" in notice.text
        assert pauses[16] >= 90 and pods.past_pending() is None
        api.denied = set()
        await eventually(lambda: notices[-1].ok)


@pytest.mark.parametrize(("grace", "told"), [(1000, [True]), (0, [True, False, True])])
async def test_an_outage_keeps_the_pods_and_only_a_long_one_is_news(api, monkeypatch, grace, told):
    monkeypatch.setattr(_pod_watch, "GRACE_SECONDS", grace)
    api.put(api_pod("db", TWO))
    async with watching() as (pods, changed, notices):
        api.canned = {("GET", "watch"): (503, b""), ("GET", "pods"): (503, b"")}
        api.end_watches()
        await eventually(lambda: len(api.requests) > 5)
        assert pods.manifest("uid-db")
        api.remove(api_pod("db"))
        api.canned = {}
        await eventually(lambda: changed == ["uid-db"] * 2)
        await caught_up(api, pods)
        assert [each.ok for each in notices] == told


@pytest.mark.parametrize(
    ("kubeconfig", "cause"), [(None, "there is no Kubernetes API"), ("none", "no kubeconfig")]
)
async def test_with_no_api_nobody_waits(tmp_path, monkeypatch, kubeconfig, cause):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / kubeconfig) if kubeconfig else "")
    async with watching() as (pods, _, notices):
        [notice] = notices
        assert not notice.ok and cause in notice.text
        assert pods.manifests() == []


async def test_a_server_that_hangs_is_waited_for_only_briefly(tmp_path, monkeypatch):
    monkeypatch.setattr(_pod_watch, "FIRST_LIST_SECONDS", 0.01)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "kubeconfig", url)))
        async with watching() as (pods, _, notices):
            assert (pods.manifests(), notices) == ([], [])
