"""Nodes that are too large to be taken in within one reply."""

import asyncio
import random
from dataclasses import replace

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.model.config import parse_config
from nri_plugin.model.pod import Container, QoS
from nri_plugin.service.ports import Host
from tests.support.nri import eventually, service_of
from tests.support.rig import BURSTABLE, Rig, resources

SLOW = 60  # seconds that reading the list took


def listing(rig):
    return list(rig.pods.values()), list(rig.containers.values())


@pytest.fixture
async def late():
    """A placer that found a container running, and has pinned it only after the reply."""
    rig = Rig(fence=False)
    rig.start_unseen("db", 2)
    service = service_of(rig.engine)
    assert await service.placer.synchronize(*listing(rig), SLOW) == []
    async with asyncio.timeout(30):
        await service.updates.overdue(0)
    yield service, list(rig.pods.values()), *rig.containers.values()
    await service.close()


async def test_the_next_synchronize_delivers_what_was_decided_meanwhile(late):
    service, pods, container = late
    [change] = await service.placer.synchronize(pods, [container], SLOW)
    assert (len(change.cpus), change.quota) == (2, -1)
    await eventually(lambda: not service.view.catching_up)
    assert service.updates.take() == []
    assert service.view.decision(container.id).cpus == change.cpus


async def test_but_not_to_a_container_that_has_been_resized_since(late):
    service, pods, container = late
    assert await service.placer.synchronize(pods, [replace(container, resources=resources(0.5))], SLOW) == []


async def test_the_first_call_after_the_reply_knows_who_is_pinned():
    rig = Rig(fence=False)
    db, pod = rig.start("db", 4), rig.pod("next")
    service = service_of(Engine(rig.machine, rig.config))
    await service.placer.synchronize(*listing(rig), SLOW)
    assert service.view.container_ids() == []
    await asyncio.sleep(0)  # the least that the runtime's next call can take
    own, _ = await service.placer.create(pod, Container("new", pod.id, "main", resources(8)))
    assert len(own.cpus - rig.cpus(db)) == 8
    await service.close()


@pytest.mark.parametrize("seed", range(20))
async def test_reconnecting_comes_to_an_end_with_everyone_in_place(seed):
    chance, rig = random.Random(seed), Rig(fence=False)
    for index in range(6):
        start = chance.choice([rig.start, rig.start_unseen])
        start(f"pod-{index}", chance.choice([0.5, 1, 2]), chance.choice([QoS.GUARANTEED, BURSTABLE]))
    service = service_of(Engine(rig.machine, rig.config))

    async def reconnect():
        for change in await service.placer.synchronize(*listing(rig), SLOW):
            rig.containers[change.container_id] = change.applied_to(rig.containers[change.container_id])
        await asyncio.sleep(0)
        await eventually(lambda: not service.view.catching_up)

    await reconnect()
    service.background.call(lambda engine: engine.resend(chance.choice(list(rig.containers))))
    await reconnect()
    assert service.updates.take() == []
    assert rig.restart_plugin() == []
    await service.close()


async def test_an_earlier_runs_fence_stands_until_cpusets_have_replaced_it():
    class Fenced(Host):
        stands = True

        async def enforce(self, plan, timeout):
            self.stands = plan.fence is not None
            return self.stands

    rig, host = Rig(), Fenced()
    db, web = rig.start("db", 4), rig.start("web", 0.1, BURSTABLE)
    service = service_of(Engine(rig.machine, parse_config("fence: per-container")), host)
    assert await service.placer.synchronize(*listing(rig), SLOW) == []
    await service.updates.overdue(0)
    assert host.stands
    [change] = service.updates.take()
    assert (change.container_id, change.cpus) == (web, rig.machine.online - rig.cpus(db))
    await eventually(lambda: not host.stands)
    await service.close()


class NotingHost(Host):
    plan = fence = None

    async def enforce(self, plan, timeout):
        self.plan, self.fence = replace(plan, unthrottled_pods={*plan.unthrottled_pods}), plan.fence
        return plan.fence is not None


@pytest.fixture
async def fenced():
    """A rig for making pods, a placer whose fence holds, and its host."""
    rig, host = Rig(), NotingHost()
    service = service_of(Engine(rig.machine, rig.config), host)
    service.placer.run_pod(rig.pod("first"))
    await eventually(lambda: service.view.fenced)
    yield rig, service, host
    await service.close()


async def create(service, pod):
    return await service.placer.create(pod, Container(pod.name, pod.id, "main", resources(2)))


async def test_the_host_has_the_fence_and_the_pods_quota_before_a_reply(fenced):
    rig, service, host = fenced
    reply = await create(service, db := rig.pod("db"))
    assert len(reply.own.cpus) == 2 and host.fence == rig.machine.online - reply.own.cpus
    assert host.plan.unthrottled_pods == {db.cgroup_parent}


async def test_after_a_reload_the_whole_plan_comes_before_the_next_reply(fenced):
    rig, service, host = fenced
    service.placer.reconfigure(parse_config("platform: {pods: [{namespaces: [kube-system]}]}"))
    await create(service, rig.pod("db"))
    assert host.plan.platform


async def test_a_dry_run_never_moves_the_fence_that_it_found(fenced):
    rig, service, host = fenced
    service.placer.reconfigure(parse_config("dryRun: true"))
    await create(service, rig.pod("db"))
    assert host.fence == rig.machine.online


async def test_a_new_cgroup_tree_is_fenced_before_the_reply(fenced):
    rig, service, host = fenced
    await create(service, replace(rig.pod("db"), cgroup_parent="/other/kubepods/poddb"))
    assert host.plan.hierarchy.kubepods == "/other/kubepods"


async def test_with_no_way_to_reconnect_the_reply_itself_clears_pinned_cpus():
    rig = Rig()
    db, late = rig.start("db", 4), rig.start_unseen("late", 0.5)
    service = service_of(Engine(rig.machine, rig.config))
    changes = await service.placer.synchronize(*listing(rig), SLOW, can_reconnect=False)
    assert [(each.container_id, each.cpus) for each in changes] == [(late, rig.machine.online - rig.cpus(db))]
    await service.close()


async def test_a_resent_cpuset_is_sent_again_though_the_container_changed_meanwhile():
    rig = Rig()
    id_ = rig.start("a", 2)
    service = service_of(rig.engine)
    service.background.call(lambda engine: engine.resend(id_))
    grown = replace(rig.containers[id_], resources=replace(rig.containers[id_].resources, memory=1 << 31))
    assert await service.placer.synchronize(list(rig.pods.values()), [grown], SLOW) == []
    await asyncio.sleep(0)
    assert [change.cpus for change in service.updates.take()] == [rig.cpus(id_)]
    await service.close()


async def test_reconfigure_says_whether_it_succeeded(monkeypatch):
    service, dry = service_of(Rig().engine), parse_config("dryRun: true")
    with monkeypatch.context() as patch:
        patch.setattr("nri_plugin.engine.engine.rebuild", None)
        assert not service.placer.reconfigure(dry) and not service.view.config.dry_run
    assert service.placer.reconfigure(dry) and service.view.config.dry_run
    await service.close()
