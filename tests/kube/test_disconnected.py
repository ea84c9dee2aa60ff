"""A node that has no runtime says so, and is sent no pod with a requirement."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from bench.cluster.objects import pod
from nri_plugin.engine.engine import Engine
from nri_plugin.formats.kinds import NODES
from nri_plugin.formats.node_placement import read_placement
from nri_plugin.kube import jobs
from nri_plugin.kube.publish import node_placement, resource_topology, runtime_status
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import parse_config
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.whatif.remote_node import RemoteNode
from nri_plugin.whatif.verdict import Candidate
from tests.support.command import command
from tests.support.kube import TWO_NODES, configured_api, eventually, place, running


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(node_placement, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(resource_topology, "DEBOUNCE_SECONDS", 0.01)
    with configured_api(tmp_path, monkeypatch) as server:
        server.put(NODES.typed({"metadata": {"name": "a", "uid": "a"}}))
        yield server


@asynccontextmanager
async def daemon():
    """Yields a function that reports the runtime as connected or not."""
    engine = Engine(TWO_NODES, parse_config("{publishState: true, nodeResourceTopology: true}"))
    place(engine, "db", 2)
    api_jobs, publisher = jobs.ApiJobs("a"), node_placement.Publisher("a", engine.view)
    async with running(api_jobs.run(engine.view, lambda: None, [publisher.run])):
        yield lambda ok: [each.noticed(Notice(Topic.RUNTIME, ok, "")) for each in (api_jobs, publisher)]


async def published(server, mode):
    """Waits until both objects agree with `mode`."""

    def found():
        if (stored := server.objects["nodeplacements"].get("a")) and server.topology:
            offers = any(zone["resources"][0]["available"] != "0" for zone in server.topology["zones"])
            return stored["status"]["mode"] == mode and offers == (mode == "active") and stored
        return None

    return read_placement(await eventually(found))


async def test_a_lost_runtime_closes_the_node_until_it_is_back(server):
    strict, easy = Candidate(read_pod(pod("x", 2, {"cpus": "exclusive"}))), Candidate(read_pod(pod("y", 2)))
    async with daemon() as connected:
        connected(True)
        node = RemoteNode(await published(server, "active"))
        connected(False)
        node.update(await published(server, "disconnected"))
        assert "disconnected" in node.verdict(strict).refusal and not node.verdict(easy).refusal
        assert "0 of 1 nodes are current and placing" in (await asyncio.to_thread(command, "nodes")).out
        status = (await asyncio.to_thread(command, "status", "--node", "a", "-o", "json")).json
        assert "disconnected" in status["warnings"][0] and status["containers"][0]["pod"] == "db"
        connected(True)
        node.update(await published(server, "active"))
        assert not node.verdict(strict).refusal


@pytest.mark.parametrize("silent", [False, True])
async def test_a_daemon_that_never_connects_says_so_and_claims_no_state(server, monkeypatch, silent):
    monkeypatch.setattr(runtime_status, "START_SECONDS", 0 if silent else 1000)
    async with daemon() as connected:
        if not silent:
            connected(False)
        placement = await published(server, "disconnected")
    assert (placement.free_cpus, placement.largest_aligned_cpus, placement.text) == (0, 0, "")
    assert "disconnected" in (await asyncio.to_thread(command, "status", "--node", "a")).err


def test_a_starting_daemon_is_not_yet_lost():
    status = runtime_status.RuntimeStatus()
    status.noticed(Notice(Topic.CONFIG, False, ""))
    assert not status.lost and not status.connected
