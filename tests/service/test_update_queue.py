"""An update that may have raced with another operation on its container is sent again."""

import pytest

from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import NO_QUOTA
from nri_plugin.topology.cpuset import CpuSet
from tests.support.nri import service_of
from tests.support.rig import Rig

cpus = CpuSet.parse


@pytest.fixture
async def node():
    """The queue, a pinned container's id, and the ids that have been confirmed."""
    rig, confirmed = Rig(), []
    id_, service = rig.start("db", 2), service_of(rig.engine)
    service.updates.subscribe(confirmed.append)
    yield service.updates, id_, confirmed
    await service.close()


async def test_a_failed_call_is_wanted_again_under_what_came_meanwhile(node):
    updates, id_, confirmed = node
    updates.want(Update(id_, cpus("2-3"), quota=NO_QUOTA))
    updates.begin_call(id_)
    updates.want(Update(id_, cpus("4-5")))
    assert updates.end_call(id_, "no") == 1
    assert (updates.begin_call(id_), confirmed) == (Update(id_, cpus("4-5"), quota=NO_QUOTA), [])
    assert (updates.end_call(id_, ""), confirmed) == (0, [id_])


async def test_a_reply_that_overtakes_a_call_is_repeated_after_it(node):
    updates, id_, _ = node
    updates.want(Update(id_, cpus("2-3")))
    updates.begin_call(id_)
    updates.want(newer := Update(id_, cpus("4-5")))
    updates.put_in_reply(newer)
    updates.end_call(id_, "")
    assert updates.wanted() == [newer]


@pytest.mark.parametrize("updated", [False, True])
async def test_only_a_start_that_met_an_update_is_followed_by_another(node, updated):
    updates, id_, _ = node
    updates.start(id_)
    if updated:
        updates.put_in_reply(Update(id_, cpus("2-3")))
    updates.started(id_)
    assert [each.container_id for each in updates.take()] == [id_] * updated


async def test_containers_that_are_not_read_yet_keep_it_busy(node):
    updates, _, _ = node
    updates.collect()
    assert not updates.busy
    updates.set_unread({"other"})
    assert updates.busy
