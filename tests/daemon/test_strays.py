"""A restarted containerd says nothing of the end of its earlier pods."""

import asyncio

import pytest

from nri_plugin.runtime.nri import synchronize
from nri_plugin.sim.kubelet import GIB, Size
from nri_plugin.sim.runtime import Rejected
from tests.support.nri import eventually, running, service_of
from tests.support.rig import FLAT, Rig


async def test_a_found_pod_that_stays_without_containers_is_forgotten(boot, monkeypatch):
    async def refuse(name):
        size = Size(12, GIB, {})
        pod = await node.kubelet.run_pod(name, size, wants={"align": "numa"})
        with pytest.raises(Rejected):
            await pod.start("main", size)

    async def listed():
        return {each.pod for each in (await node.status()).containers}

    monkeypatch.setattr(synchronize, "PATIENCE", 0.05)
    node = await boot(FLAT)
    await node.start("running", 2)
    await refuse("found")
    assert await listed() == {"running", "found"}
    await node.runtime.close()
    await node.runtime.listen()
    await node.runtime.synchronized(2)
    await refuse("announced")

    async with asyncio.timeout(30):
        while "found" in await listed():
            await asyncio.sleep(0.05)
    assert await listed() == {"running", "announced"}


async def test_one_that_got_a_container_after_the_last_look_is_kept(monkeypatch):
    monkeypatch.setattr(synchronize, "PATIENCE", 0)
    rig = Rig()
    gone, db = rig.pod("gone"), rig.start("db", 2)
    service = service_of(rig.engine)
    sweep = synchronize.Strays(service)
    sweep.idle = {gone.id, rig.pod_of(db).id}
    async with running(sweep.run()):
        await eventually(lambda: not sweep.idle)
    await service.close()
    assert rig.engine.view.pods() == [rig.pod_of(db)] and rig.engine.view.container_ids() == [db]
