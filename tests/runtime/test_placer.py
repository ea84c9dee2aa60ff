"""Nodes that are too large to be taken in within one reply."""

import asyncio
import random
from dataclasses import replace

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.engine.ports import Host
from nri_plugin.policy.config import parse_config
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


async def test_an_earlier_runs_fence_stands_until_cpusets_have_replaced_it():
    class Fenced(Host):
        stands = True

        async def enforce(self, plan, timeout):
            self.stands = plan.fence is not None
            return self.stands

    rig, host = Rig(), Fenced()
    db, web = rig.start("db", 4), rig.start("web", 0.1, BURSTABLE)
    placer = Placer(Engine(rig.machine, parse_config("fence: per-container")), host)
    placer.reading_took, placer.patience = 60, 0.01
    assert await placer.synchronize(list(rig.pods.values()), list(rig.containers.values())) == []
    await placer.changes_stranded()
    assert host.stands
    [change] = placer.take_updates()
    assert (change.container_id, change.cpus) == (web, rig.machine.online - rig.cpus(db))
    await eventually(lambda: not host.stands)
    await placer.close()


async def test_the_host_has_the_fence_before_a_reply_and_the_rest_of_the_plan_after_it():
    class Quick(Host):
        plan = fence = None

        async def enforce(self, plan, timeout):
            self.plan, self.fence = replace(plan, unthrottled_pods={*plan.unthrottled_pods}), plan.fence
            return plan.fence is not None

        def _narrow_fence(self, cpus):
            self.fence = cpus
            return True

    rig, host = Rig(), Quick()
    placer, db, cache = Placer(Engine(rig.machine, rig.config), host), rig.pod("db"), rig.pod("cache")
    placer.run_pod(db)
    await eventually(lambda: host.plan)
    reply = await placer.create(db, Container("db", db.id, "main", resources(2)))
    assert (host.fence, host.plan.unthrottled_pods) == (rig.machine.online - reply.own.cpus, set())
    await eventually(lambda: host.plan.unthrottled_pods == {db.cgroup_parent})

    # A platform cgroup must be there before its first container is.
    placer.reconfigure(parse_config("platform: {pods: [{namespaces: [kube-system]}]}"))
    await placer.create(cache, Container("cache", cache.id, "main", resources(2)))
    assert host.plan.platform
    await placer.close()


async def test_with_no_way_to_reconnect_the_reply_itself_clears_pinned_cpus():
    rig = Rig()
    db, late = rig.start("db", 4), rig.start_unseen("late", 0.5)
    placer = Placer(Engine(rig.machine, rig.config))
    placer.reading_took, placer.can_reconnect = 60, False
    changes = await placer.synchronize(list(rig.pods.values()), list(rig.containers.values()))
    assert [(each.container_id, each.cpus) for each in changes] == [(late, rig.machine.online - rig.cpus(db))]
    await placer.close()


async def test_a_doubted_cpuset_is_sent_again_though_the_container_changed_meanwhile():
    rig = Rig()
    id_ = rig.start("a", 2)
    placer = Placer(rig.engine)
    placer.reading_took = 60
    placer.doubt(id_)
    grown = replace(rig.containers[id_], resources=replace(rig.containers[id_].resources, memory=1 << 31))
    assert await placer.synchronize(list(rig.pods.values()), [grown]) == []
    await asyncio.sleep(0)
    assert [change.cpus for change in placer.take_updates()] == [rig.cpus(id_)]
    await placer.close()
