"""Adoption that is too slow for one reply."""

import asyncio
from dataclasses import replace

import pytest

from nri_plugin.runtime.placer import Placer
from tests.support.nri import eventually
from tests.support.rig import Rig, resources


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
