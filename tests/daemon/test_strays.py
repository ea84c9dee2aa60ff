"""A restarted containerd says nothing of the end of its earlier pods."""

import asyncio

import pytest

from nri_plugin.runtime.nri import strays
from nri_plugin.sim.kubelet import GIB, Size
from nri_plugin.sim.runtime import Rejected
from tests.support.rig import FLAT


async def test_a_found_pod_that_stays_without_containers_is_forgotten(boot, monkeypatch):
    async def refuse(name):
        size = Size(12, GIB, {})
        pod = await node.kubelet.run_pod(name, size, wants={"align": "numa"})
        with pytest.raises(Rejected):
            await pod.start("main", size)

    async def listed():
        return {each.pod for each in (await node.status()).containers}

    monkeypatch.setattr(strays, "PATIENCE", 0.05)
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
