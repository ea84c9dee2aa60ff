"""Events, namespaces and doctor, as the service account that we ship."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from nri_plugin.cli.doctor.api import check_api
from nri_plugin.kube.jobs import ApiJobs
from nri_plugin.model.config import Config, parse_config
from nri_plugin.model.outputs import Class, Notice, Topic
from nri_plugin.model.reasons import Code, Reason
from tests.support.kube import PINNED, decision, eventually, make_pod, refusal, running

BY_LABEL = parse_config("platform: {pods: [{namespaceLabels: {tier: platform}}]}")
PATIENCE = 90


@asynccontextmanager
async def plugin(node="node-a", config=BY_LABEL):
    ours = ApiJobs(node)
    async with running(ours.run(SimpleNamespace(config=config), lambda: None)):
        yield ours


def create_pod(server, name, **annotations):
    spec = {"nodeName": "node-a", "containers": [{"name": "main", "image": "none"}]}
    server.apply(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "annotations": annotations},
            "spec": spec,
        }
    )
    return make_pod(name, uid=server.get("pod", name)["metadata"]["uid"])


async def settled(server, ours, marker):
    """Events go in order, so once this one has arrived all before it have been dealt with."""
    ours.decided(decision(pod=make_pod(marker)))
    await eventually(lambda: not ours._events._waiting, PATIENCE)
    async with asyncio.timeout(PATIENCE):
        while not await asyncio.to_thread(server.reasons, marker):
            await asyncio.sleep(0.1)


async def test_kubectl_describe_shows_each_outcome(server):
    pod = create_pod(server, "db")
    async with plugin() as ours:
        ours.decided(refusal(pod=pod))
        ours.decided(decision(Class.EXCLUSIVE, PINNED, Reason(Code.MISALIGNED, "spans 2 L3s"), pod=pod))
        ours.decided(decision(pod=pod))
        await settled(server, ours, "described")
    lines = [
        line.split() for line in server.kubectl("describe", "pod", "db").split("Events:")[1].splitlines()[3:]
    ]
    assert sorted(words[:2] for words in lines) == [
        ["Normal", "Pinned"],
        ["Warning", "Misaligned"],
        ["Warning", "Refused"],
    ]
    assert any(" ".join(words).endswith("cannot start: 4 CPUs asked, 2 free") for words in lines)


async def test_a_static_pods_event_shows_on_a_mirror_pod_that_comes_later(server):
    config_hash = "0123456789abcdef0123456789abcdef"
    async with plugin() as ours:
        ours.decided(decision(pod=make_pod("etcd-node-a", uid=config_hash)))
        await settled(server, ours, "mirrored")
    create_pod(server, "etcd-node-a", **{"kubernetes.io/config.mirror": config_hash})
    assert "pinned inside one L3" in server.kubectl("describe", "pod", "etcd-node-a")


async def test_the_longest_name_and_an_endless_note_are_accepted(server):
    name = "a" * 199 + "." + "b" * 53
    async with plugin("n" * 253) as ours:
        ours.decided(refusal("é\x1b\n" * 3000, pod=make_pod(name, uid="long")))
        await settled(server, ours, "longest")
    assert (server.reasons(name), ours.dropped_events) == (["Refused"], 0)


async def test_restarts_repeat_nothing_yet_going_back_is_news(server):
    server.apply({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-b"}})
    pod = make_pod("retried")
    runs = [
        (True, refusal("2 free", pod=pod)),
        (True, refusal("3 free", pod=pod)),
        (False, decision(pod=pod)),
        (True, refusal(pod=pod)),
    ]
    for number, (holding, each) in enumerate(runs):
        async with plugin("node-b") as ours:
            ours.noticed(Notice(Topic.FENCE, holding, "the fence"))
            ours.decided(each)
            await settled(server, ours, f"run-{number}")
    assert server.reasons("retried") == ["Refused", "Pinned", "Refused"]
    assert server.reasons("node-b") == ["FenceHolding", "FenceDegraded", "FenceHolding"]
    assert "FenceDegraded" in server.kubectl("describe", "node", "node-b")


async def test_events_and_the_watch_outlast_the_servers_death(server):
    server.kubectl("label", "namespace", "kube-public", "tier=platform")
    async with plugin() as ours:
        assert ours.namespace_labels("kube-public") is None
        await eventually(lambda: ours.namespace_labels("kube-public"), PATIENCE)
        server.kubectl("create", "namespace", "late")
        await eventually(lambda: ours.namespace_labels("late"), PATIENCE)

        server.kill()
        try:
            ours.decided(refusal(pod=make_pod("meanwhile")))
            ours.decided(decision(pod=make_pod("meanwhile")))
            await asyncio.sleep(1.5)
            assert ours.namespace_labels("kube-public")["tier"] == "platform"
        finally:
            await asyncio.to_thread(server.start)

        server.kubectl("label", "namespace", "kube-public", "tier=apps", "--overwrite")
        await eventually(lambda: ours.namespace_labels("kube-public")["tier"] == "apps", PATIENCE)
        await settled(server, ours, "revived")
    assert (server.reasons("meanwhile"), ours.dropped_events) == (["Refused", "Pinned"], 0)


async def test_doctor_is_content_with_the_shipped_role(server):
    assert [finding.status for finding in await check_api(BY_LABEL)] == ["ok"]


async def test_without_the_role_doctor_names_what_is_missing_and_drops_are_counted(server, monkeypatch):
    server.kubectl("create", "serviceaccount", "unbound")
    monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig_of("default", "unbound")))
    [finding] = await check_api(BY_LABEL)
    assert finding.status == "fault"
    assert "create events, list events, list namespaces, watch namespaces" in finding.text
    async with plugin(config=Config()) as ours:
        ours.decided(refusal())
        await eventually(lambda: ours.dropped_events == 1, PATIENCE)
