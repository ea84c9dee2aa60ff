"""containerd may lose an update of a container that it is starting."""

from functools import partial

import pytest

from nri_plugin.runtime.nri import api_pb2 as api
from tests.support.nri import eventually
from tests.support.rig import FLAT


@pytest.fixture
async def node(boot, monkeypatch):
    """A node with one shared container, which is outside the fence and still starting."""
    node = await boot(FLAT)
    with monkeypatch.context() as patch:
        patch.setattr(node.runtime, "create", partial(node.runtime.create, start=False))
        await node.start("web", 0.5)
    [node.web] = node.runtime.containers.values()
    return node


async def test_one_that_was_updated_meanwhile_is_updated_again(node):
    db = await node.start("db", 2)
    narrowed = node.web.linux.resources.cpu.cpus
    assert node.runtime.updates == 1
    await node.runtime.start(node.web.id)
    await eventually(lambda: node.runtime.updates == 2)
    assert node.web.linux.resources.cpu.cpus == narrowed == str(FLAT.online - db.cpus)


async def test_also_if_it_started_while_the_runtime_was_out_of_reach(node):
    await node.start("db", 2)
    await node.runtime.close()
    node.web.state = api.CONTAINER_RUNNING
    await node.runtime.listen()
    await node.runtime.synchronized(2)
    assert node.runtime.updates == 2


async def test_also_if_the_plugin_was_restarted_in_between(node):
    await node.start("db", 2)
    await node.restart_daemon()
    await node.runtime.start(node.web.id)
    await eventually(lambda: node.runtime.updates == 2)


async def test_one_that_was_not_is_left_alone(node):
    await node.runtime.start(node.web.id)
    await node.burstable("next")
    assert node.runtime.updates == 0
