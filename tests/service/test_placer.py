"""Nodes that are too large to be taken in within one reply."""

import asyncio
import random
from dataclasses import replace

import pytest

from nri_plugin.engine.engine import Engine
from nri_plugin.model.config import parse_config
from nri_plugin.model.pod import Container, QoS
from nri_plugin.service.placer import Placer
from nri_plugin.service.ports import Host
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
    await eventually(lambda: not placer.engine.view.catching_up)
    assert placer.take_updates() == []
    assert placer.engine.view.decision(container.id).cpus == change.cpus


async def test_but_not_to_a_container_that_has_been_resized_since(late):
    placer, pods, container = late
    assert await placer.synchronize(pods, [replace(container, resources=resources(0.5))]) == []


async def test_the_first_call_after_the_reply_knows_who_is_pinned():
    rig = Rig(fence=False)
    db, pod = rig.start("db", 4), rig.pod("next")
    placer = Placer(Engine(rig.machine, rig.config))
    placer.reading_took = 60
    await placer.synchronize(list(rig.pods.values()), list(rig.containers.values()))
    assert placer.engine.view.container_ids() == []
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
        await eventually(lambda: not placer.engine.view.catching_up)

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


class OwnHost:
    """With only the released methods, and no base class."""

    plan = fence = None

    async def enforce(self, plan, timeout):
        self.plan, self.fence = replace(plan, unthrottled_pods={*plan.unthrottled_pods}), plan.fence
        return plan.fence is not None


class QuickHost(OwnHost, Host):
    def _narrow_fence(self, cpus):
        self.fence = cpus
        return True


@pytest.fixture
async def fenced(request):
    """A rig for making pods, a placer whose fence holds, and its host."""
    rig, host = Rig(), getattr(request, "param", QuickHost)()
    placer = Placer(Engine(rig.machine, rig.config), host)
    placer.run_pod(rig.pod("first"))
    await eventually(lambda: placer.engine.view.fenced)
    yield rig, placer, host
    await placer.close()


async def create(placer, pod):
    return await placer.create(pod, Container(pod.name, pod.id, "main", resources(2)))


@pytest.mark.parametrize("fenced", [QuickHost, OwnHost], indirect=True)
async def test_the_host_has_the_fence_before_a_reply_and_the_rest_of_the_plan_soon(fenced, monkeypatch):
    rig, placer, host = fenced
    monkeypatch.setattr(placer.engine.journal, "_decide", None)  # even if the other chores fail
    reply = await create(placer, db := rig.pod("db"))
    assert len(reply.own.cpus) == 2 and host.fence == rig.machine.online - reply.own.cpus
    assert bool(host.plan.unthrottled_pods) != isinstance(host, QuickHost)
    await eventually(lambda: host.plan.unthrottled_pods == {db.cgroup_parent})


async def test_after_a_reload_the_whole_plan_comes_before_the_next_reply(fenced):
    rig, placer, host = fenced
    placer.engine.reconfigure(parse_config("platform: {pods: [{namespaces: [kube-system]}]}"))
    await create(placer, rig.pod("db"))
    assert host.plan.platform


async def test_a_dry_run_never_moves_the_fence_that_it_found(fenced):
    rig, placer, host = fenced
    placer.engine.reconfigure(parse_config("dryRun: true"))
    await create(placer, rig.pod("db"))
    assert host.fence == rig.machine.online


async def test_a_new_cgroup_tree_is_fenced_before_the_reply(fenced):
    rig, placer, host = fenced
    await create(placer, replace(rig.pod("db"), cgroup_parent="/other/kubepods/poddb"))
    assert host.plan.hierarchy.kubepods == "/other/kubepods"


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
