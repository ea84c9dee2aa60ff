"""The extender and `plan --cluster` judge a pod by each node's own profiles."""

import json

import aiohttp
import pytest

from bench.cluster.control_plane import free_port
from bench.cluster.objects import pod
from nri_plugin.extender.main import serve
from nri_plugin.kube.client import Api
from tests.extender.test_extender import placement
from tests.support.command import command
from tests.support.kube import configured_api, running
from tests.support.nri import eventually

DB = {"app": "db"}
# No cache has the 5 CPUs that the pods ask for.
POOLS = {
    "by-label": "profiles: [{name: db, matchLabels: {app: db}, defaults: {align: l3}}]",
    "by-namespace": "profiles: [{name: gold, namespaceLabels: {tier: gold}, forced: {align: l3}}]",
    "forbids": "profiles: [{name: free, forbidden: [align]}]",
    "none": "",
}
CASES = [
    ("default", {}, {}, set()),
    ("default", DB, {}, {"by-label"}),
    ("default", DB, {"align": "auto"}, set()),
    ("default", {}, {"align": "l3"}, {"by-label", "by-namespace", "none"}),
    ("gold", {}, {"align": "auto"}, {"by-namespace"}),
]


@pytest.fixture
def server(tmp_path, monkeypatch):
    with configured_api(tmp_path, monkeypatch) as server:
        server.namespaces = {"default": {}, "gold": {"tier": "gold"}}
        yield server


def pods():
    for number, (namespace, labels, wants, refusing) in enumerate(CASES):
        for guaranteed in True, False:
            found = pod(f"p{number}-{guaranteed:d}", 5, wants, labels, guaranteed)
            found["metadata"] |= {"namespace": namespace, "uid": found["metadata"]["name"]}
            yield found, refusing


async def test_the_filter_follows_each_pools_profiles(server):
    for name, config in POOLS.items():
        server.put(placement(name, config=config))
    port = free_port()
    async with running(serve(Api(), ("127.0.0.1", port))), aiohttp.ClientSession() as session:
        await eventually(lambda: any("pods" in str(each) for each in server.requests))
        for each, refusing in pods():
            body = {"Pod": each, "NodeNames": list(POOLS)}
            async with session.post(f"http://127.0.0.1:{port}/filter", json=body) as answer:
                assert set((await answer.json())["NodeNames"]) == POOLS.keys() - refusing, each["metadata"]


@pytest.mark.parametrize("pool", POOLS)
def test_a_plan_on_the_cluster_agrees(server, pool):
    server.put(placement(pool, config=POOLS[pool]))
    for each, refusing in pods():
        assert command("plan", "--cluster", stdin=json.dumps(each)).status == (pool in refusing), each[
            "metadata"
        ]
