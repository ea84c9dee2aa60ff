"""NodeResourceTopology, as the service account that we ship."""

import asyncio
from pathlib import Path

from nri_plugin.cli.doctor.api import check_api
from nri_plugin.engine.engine import Engine
from nri_plugin.kube.jobs import ApiJobs
from nri_plugin.kube.publish import resource_topology
from nri_plugin.model.config import Config, parse_config
from nri_plugin.model.outputs import Notice, Topic
from tests.support.kube import TWO_NODES, eventually, place, running

ON = parse_config("nodeResourceTopology: true")


async def test_it_waits_for_its_crd_then_follows_the_node_and_leaves_when_switched_off(server, caplog):
    async def until_stored(expected):
        async with asyncio.timeout(90):
            while True:
                stored = await asyncio.to_thread(server.get, "noderesourcetopologies", "node-a")
                if all(stored.get(key) == expected.get(key) for key in ("zones", "attributes")):
                    return
                await asyncio.sleep(0.3)

    assert [finding.status for finding in await check_api(ON)] == ["ok", "fault"]
    engine, ours = Engine(TWO_NODES, ON), ApiJobs("node-a")
    ours.noticed(Notice(Topic.RUNTIME, True, "connected"))
    async with running(ours.run(engine.view, lambda: None)):
        await eventually(lambda: "is its CRD installed?" in caplog.text)
        crd = Path(__file__).with_name("crd.yaml")
        server.kubectl("apply", "-f", crd)
        server.kubectl("wait", "--for=condition=Established", "-f", crd)
        await until_stored(resource_topology.describe("node-a", engine.view))
        place(engine, "db", 4)
        await until_stored(resource_topology.describe("node-a", engine.view))

        assert [finding.status for finding in await check_api(ON)] == ["ok", "ok"]
        engine.reconfigure(config=Config())
        await until_stored({})
    assert not server.get("noderesourcetopologies").get("items")
