"""Seeded histories of a cluster, judged by an oracle that knows only cpusets, requests and priorities.

No bound pod is refused, no pod waits while a node fits it, and no victim is needless.
"""

import asyncio
import os
from itertools import combinations, count

import pytest

from nri_plugin.formats.kinds import PODS
from nri_plugin.topology.cpuset import CpuSet
from tests.extender.world import L3, MACHINE, NUMA, RESERVED, STEP, hasten, millicpu, priority, world

DOMAINS = {"l3": MACHINE.l3, "numa": [node.cpus for node in MACHINE.nodes]}


def align_of(pod):
    return pod["metadata"]["annotations"].get("align.topology.nri.io")


def fits(found, pod, node, without=()):
    others = [each for each in found.on(node) if each not in without]
    if sum(map(millicpu, [pod, *others])) > 1000 * len(MACHINE.online - RESERVED):
        return False
    taken = CpuSet.union(
        [RESERVED, *(found.cpus(each["metadata"]["name"]) for each in others if align_of(each))]
    )
    return not align_of(pod) or any(
        1000 * len(each - taken) >= millicpu(pod) for each in DOMAINS[align_of(pod)]
    )


def least_cost(found, pod):
    """The lowest top priority and then the fewest victims that let it in, by trying every set."""
    costs = [
        (max(map(priority, victims)), size)
        for node in found.nodes
        for lower in [[each for each in found.on(node) if priority(each) < priority(pod)]]
        for size in range(1, len(lower) + 1)
        for victims in combinations(lower, size)
        if fits(found, pod, node, victims)
    ]
    return min(costs, default=None)


def settled(found):
    waiting = [name for name in found.pods if not found.node_of(name)]
    if not all(found.cpus(name) for name in found.pods if name not in waiting) or found.binding:
        return False
    if any("deletionTimestamp" in pod["metadata"] for pod in found.pods.values()):
        return False
    return not any(
        fits(found, found.pods[name], node) for name in waiting for node in found.allowed_nodes(name)
    )


class History:
    def __init__(self, found):
        self.found, self.chance, self._names = found, found.chance, (f"pod-{n}" for n in count())

    def size(self):
        return self.chance.choice([(3, L3), (4, L3), (6, L3), (8, L3), (5, NUMA), (10, NUMA), (1.5, {})])

    def arrive(self, size=None):
        details = {
            "priority": self.chance.randrange(3),
            "preemptionPolicy": "Never",
            "terminationGracePeriodSeconds": self.chance.choice([0, 30]),
        }
        self.found.add(
            next(self._names), *(size or self.size()), volume=self.chance.random() < 0.3, **details
        )

    async def burst(self):
        for _ in range(self.chance.randint(1, 4) if len(self.found.pods) < 18 else 0):
            self.arrive()

    async def leave(self):
        if self.found.pods:
            await self.found.api.delete(PODS, self.chance.choice(sorted(self.found.pods)))

    async def crash(self):
        if running := [name for name in sorted(self.found.pods) if self.found.cpus(name)]:
            name = self.chance.choice(running)
            self.found.nodes[self.found.node_of(name)].crash(name)

    async def reboot(self):
        node = self.chance.choice(list(self.found.nodes.values()))
        node.paused = True
        node.boot()

    async def lag(self):
        plural = self.chance.choice(["pods", "nodeplacements", "persistentvolumeclaims"])
        self.found.api.lag[plural] = self.chance.choice([0, 0.02, 0.1])

    async def restart(self):
        await self.settle()
        await self.found.start_extender()

    async def settle(self):
        for node in self.found.nodes.values():
            node.paused = False
            node.crashed.clear()
        await self.found.until(lambda: settled(self.found))

    async def urgent(self):
        found = self.found
        await self.settle()
        await found.heard()
        before, already = dict(found.pods), len(found.api.deleted)
        pod = found.add(
            name := next(self._names), *self.chance.choice([(8, L3), (12, NUMA), (6, L3)]), priority=9
        )
        cost = (
            None if any(fits(found, pod, node) for node in found.nodes) else least_cost(found, pod) or "never"
        )
        if cost == "never":
            await found.until(lambda: name in found.said)
        else:
            await found.until(lambda: found.api.deleted[already:] or found.node_of(name))
            self.arrive((4, L3))  # as a victim's controller would
            await found.running(name)
        victims = [before[each] for each in found.api.deleted[already:]]
        assert ((max(map(priority, victims)), len(victims)) if victims else None) == (
            None if cost == "never" else cost
        )
        if cost == "never":
            await found.api.delete(PODS, name)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", "3"))))
async def test_a_cluster_keeps_its_promises(monkeypatch, seed):
    hasten(monkeypatch)
    async with world(3, seed) as found:
        history = History(found)
        weights = {
            "burst": 8,
            "leave": 4,
            "crash": 3,
            "reboot": 1,
            "lag": 2,
            "settle": 1,
            "urgent": 2,
            "restart": 0.5,
        }
        for step in found.chance.choices(list(weights), list(weights.values()), k=40):
            await getattr(history, step)()
            await asyncio.sleep(found.chance.uniform(0, 10 * STEP))
        await history.settle()
