"""Nobody is deleted for want of time, or on a view of the cluster that is behind."""

import asyncio
import time
from functools import partial

import pytest

from nri_plugin.extender import requeue, verbs
from nri_plugin.extender.preemption import Preemption
from nri_plugin.formats.kinds import PODS
from nri_plugin.kube.access import ApiFailure
from tests.extender.world import hasten, world


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    hasten(monkeypatch)


async def guard(found, app):
    spec = {"selector": {"matchLabels": {"app": app}}}
    found.api.put("poddisruptionbudgets", {"metadata": {"name": app, "namespace": "default"}, "spec": spec})
    await found.until(lambda: found.fleet.budgets.items)


@pytest.mark.parametrize("cpus", [5, 8], ids=["fits by totals", "does not"])
async def test_a_search_that_has_had_its_time_goes_on_while_it_would_break_a_budget(monkeypatch, cpus):
    monkeypatch.setattr(requeue, "VICTIM_SECONDS", (0, 15))
    monkeypatch.setattr(verbs, "VICTIM_SECONDS", 0)
    async with world(2) as found:
        await found.fill("node-0", *((name, cpus) for name in "abc"), labels={"app": "db"})
        await found.fill("node-1", *((name, cpus) for name in "xyz"), priority=1)
        await guard(found, "db")
        await found.heard()
        found.add("urgent", 6, priority=9)
        await found.running("urgent")
        assert found.api.deleted in (["x"], ["y"], ["z"])


async def test_a_budget_is_broken_if_there_is_no_other_way():
    async with world(1) as found:
        await found.fill("node-0", *((name, 5) for name in "abc"), labels={"app": "db"})
        await guard(found, "db")
        found.add("urgent", 6, priority=9)
        await found.running("urgent")
        assert len(found.api.deleted) == 1


async def test_slow_advice_does_not_cost_kube_scheduler_its_say(monkeypatch):
    delays = [0.15]  # for the filter's advice, and not the background's
    monkeypatch.setattr(Preemption, "advice", lambda *_: partial(time.sleep, delays.pop() if delays else 0))
    async with world(2) as found:
        await found.fill("node-0", *((name, 5) for name in "abc"), priority=2)
        await found.fill("node-1", *((name, 8) for name in "xyz"))
        await found.heard()
        found.add("urgent", 6, priority=9)
        await found.running("urgent")
        assert found.api.deleted in (["x"], ["y"], ["z"])


async def test_nobody_is_preempted_for_a_pod_that_another_replica_has_just_nominated():
    async with world(1) as found:
        found.scheduling = False
        await found.fill("node-0", *((name, 5) for name in "abc"))
        await found.heard()
        found.api.lag["pods"] = 0.8
        pod = found.add("urgent", 6, priority=9)
        found.api.put("pods", pod | {"status": {"nominatedNodeName": "elsewhere"}})
        await found.extender.filter(pod, ["node-0"])
        await asyncio.sleep(1)
        assert not found.api.deleted


@pytest.mark.parametrize("cpus", [5, 8], ids=["fits by totals", "does not"])
async def test_a_new_extender_preempts_nobody_until_it_has_the_budgets(cpus):
    async with world(1) as found:
        for priority, name in enumerate("abc"):
            await found.fill("node-0", (name, cpus), priority=priority, labels={"app": name})
        await guard(found, "a")
        pages = found.api.pages

        def overloaded(resource, **options):
            if resource.plural == "poddisruptionbudgets":
                raise ApiFailure("too many requests", 429)
            return pages(resource, **options)

        found.api.pages = overloaded
        await found.start_extender()
        found.add("urgent", 6, priority=9)
        await asyncio.sleep(0.5)
        found.api.pages = pages
        await found.running("urgent")
        assert found.api.deleted == ["b"]


@pytest.mark.parametrize("grace", [0, 30])
async def test_a_proposed_victim_that_has_gone_costs_nothing(grace):
    async with world(2) as found:
        found.scheduling = False
        for node, names in ("node-0", "abc"), ("node-1", "xyz"):
            await found.fill(
                node, *((name, 8) for name in names), priority=-1, terminationGracePeriodSeconds=grace
            )
        await found.api.delete(PODS, "a")
        await found.until(lambda: "a" not in found.pods)
        await found.heard()
        proposals = {"node-0": frozenset(["uid-a"]), "node-1": frozenset(["uid-x"])}
        chosen = await found.extender.preempt(found.add("urgent", 8, priority=9), proposals)
        assert chosen == {"node-0": {"uid-a"}}
        found.scheduling = True
        await found.running("urgent")
        assert found.api.deleted == ["a"]
