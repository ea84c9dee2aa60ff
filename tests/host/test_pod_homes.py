"""Locality's cpusets on pods' cgroups, under both drivers."""

import asyncio
import shutil

import pytest

from nri_plugin.host.cgroup.writer import CgroupWriter
from nri_plugin.host.controllers.pod_homes import PodHomesController
from nri_plugin.model.outputs import DesiredHost
from nri_plugin.topology.cpuset import CpuSet
from tests.support.cgroups import failures_of_reset, reset


class Homes:
    def __init__(self, node):
        self.files, self.writer = node.files, CgroupWriter(node.files.root)
        self.controller = PodHomesController(node.files.root, self.writer)
        self.a, self.b = node.files.add_pod("a"), node.files.add_pod("b")
        self.notes = node.files.root / "run/nri-topology/pod-homes.json"

    async def want(self, **homes):
        wanted = {getattr(self, name): CpuSet.parse(cpus) for name, cpus in homes.items()}
        await self.controller.apply(DesiredHost(shared=CpuSet.parse("0-7"), pod_homes=wanted), 0)

    @property
    def cpus(self):
        return [self.files.read(f"{pod}/cpuset.cpus") or "0-7" for pod in (self.a, self.b)]


@pytest.fixture
async def homes(node):
    homes = Homes(node)
    yield homes
    homes.controller.close()
    homes.writer.bus.close()


async def test_pods_are_narrowed_moved_repaired_and_released(node, homes):
    await homes.want(a="0-3", b="4-7")
    await node.until(lambda: homes.cpus == ["0-3", "4-7"])
    await homes.want(a="4-7")
    await node.until(lambda: homes.cpus == ["4-7", "0-7"])
    node.files.write(f"{homes.a}/cpuset.cpus", "1")
    homes.controller.repair()
    await node.until(lambda: homes.cpus == ["4-7", "0-7"])
    await homes.want()
    await node.until(lambda: homes.cpus == ["0-7", "0-7"] and not homes.notes.exists())
    assert not any(node.systemd.properties.values())


async def test_reset_frees_them_and_revives_no_pod_that_has_gone(node, homes):
    await homes.want(a="0-3", b="4-7")
    await node.until(lambda: len(homes.controller.in_force) == 2)
    shutil.rmtree(node.files.path(homes.b))
    assert await reset(node.files.root) == [f"{homes.a} has all shared CPUs again"]
    assert homes.cpus == ["0-7", "0-7"] and not node.files.path(homes.b).exists() and not homes.notes.exists()


async def test_a_deserted_pod_is_not_written_to_until_it_runs_again(node, homes):
    await homes.want(a="0-3", b="0-3")
    await node.until(lambda: len(homes.controller.in_force) == 2)
    node.files.write(f"{homes.a}/cgroup.events", "populated 0")
    await homes.want()
    await node.until(lambda: homes.cpus == ["0-3", "0-7"])
    await node.idle()
    assert homes.cpus == ["0-3", "0-7"]
    node.files.write(f"{homes.a}/cgroup.events", "populated 1")
    homes.controller.retry()
    await node.until(lambda: homes.cpus == ["0-7", "0-7"])


async def test_nothing_is_narrowed_without_a_note(node, homes):
    homes.notes.parent.mkdir(parents=True, exist_ok=True)
    homes.notes.write_text("{")
    await homes.want(a="0-3")
    await node.until(lambda: homes.a in homes.controller.failures)
    assert homes.cpus == ["0-7", "0-7"] and "is damaged" in await failures_of_reset(node.files.root)


@pytest.mark.parametrize("node", ["systemd"], indirect=True)
async def test_a_widening_that_is_denied_is_tried_again(node, homes):
    await homes.want(a="0-3")
    await node.until(lambda: homes.controller.in_force)
    node.systemd.error = "no"
    await homes.want()
    await node.until(lambda: homes.controller.failures)
    node.systemd.error = None
    homes.controller.retry()
    await node.until(lambda: homes.cpus == ["0-7", "0-7"] and not homes.controller.failures)


@pytest.mark.parametrize("node", ["systemd"], indirect=True)
async def test_a_narrowing_that_is_on_its_way_cannot_outlast_the_release(node, homes):
    node.systemd.awake.clear()
    await homes.want(a="0-3")
    await node.until(homes.notes.exists)
    await node.idle()
    releasing = asyncio.create_task(homes.controller.reset())
    await node.idle()
    node.systemd.awake.set()
    assert not (await releasing).failures
    assert len(node.systemd.calls) == 3 and homes.cpus == ["0-7", "0-7"]
