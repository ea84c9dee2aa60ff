"""Nodes that are too large to be taken in within one reply."""

import asyncio
import random
from dataclasses import replace

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.policy.workload import Container, QoS
from nri_plugin.runtime.placer import Placer
from tests.support.nri import eventually
from tests.support.rig import BURSTABLE, Rig, resources


@pytest.fixture
async def late():
    """A placer that found a container running, and has pinned it only after the reply."""
    rig = Rig(fence=False)
    rig.start_unseen("db", 2)
    placer = Placer(rig.engine)
    placer.reading_took, placer.patience = 60, 0
    assert await placer.synchronize(list(rig.pods.values()), list(rig.containers.values())) == []
    async with asyncio.timeout(30):
        await placer.changes_stranded()
    yield placer, list(rig.pods.values()), *rig.containers.values()
    await placer.close()


async def test_the_next_synchronize_delivers_what_was_decided_meanwhile(late):
    placer, pods, container = late
    [change] = await placer.synchronize(pods, [container])
    assert (len(change.cpus), change.quota) == (2, -1)
    await eventually(lambda: not placer.engine.catching_up)
    assert placer.take_updates() == []
    assert placer.engine.decision(container.id).cpus == change.cpus


async def test_but_not_to_a_container_that_has_been_resized_since(late):
    placer, pods, container = late
    assert await placer.synchronize(pods, [replace(container, resources=resources(0.5))]) == []


async def test_the_first_call_after_the_reply_knows_who_is_pinned():
    rig = Rig(fence=False)
    db, pod = rig.start("db", 4), rig.pod("next")
    placer = Placer(Engine(rig.machine, rig.config))
    placer.reading_took = 60
    await placer.synchronize(list(rig.pods.values()), list(rig.containers.values()))
    assert placer.engine.container_ids() == []
    await asyncio.sleep(0)  # the least that the runtime's next call can take
    own, _ = await placer.create(pod, Container("new", pod.id, "main", resources(8)))
    assert len(own.cpus - rig.cpus(db)) == 8
    await placer.close()


@pytest.mark.parametrize("seed", range(20))
async def test_reconnecting_comes_to_an_end_with_everyone_in_place(seed):
    chance, rig = random.Random(seed), Rig(fence=False)
    for index in range(6):
        start = chance.choice([rig.start, rig.start_unseen])
        start(f"pod-{index}", chance.choice([0.5, 1, 2]), chance.choice([QoS.GUARANTEED, BURSTABLE]))
    placer = Placer(Engine(rig.machine, rig.config))
    placer.reading_took = 60

    async def reconnect():
        for change in await placer.synchronize(list(rig.pods.values()), list(rig.containers.values())):
            rig.containers[change.container_id] = change.applied_to(rig.containers[change.container_id])
        await asyncio.sleep(0)
        await eventually(lambda: not placer.engine.catching_up)

    await reconnect()
    placer.doubt(chance.choice(list(rig.containers)))
    await reconnect()
    assert placer.take_updates() == []
    assert rig.restart_plugin() == []
    await placer.close()
