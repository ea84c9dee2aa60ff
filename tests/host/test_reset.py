import os

import pytest

from nri_plugin.model.outputs import DesiredPlatform
from tests.support.cgroups import failures_of_reset, reset


async def set_everything(node):
    pod, cgroup = node.files.add_pod("a"), node.files.hierarchy.top_level("platform")
    for parent in node.files.hierarchy.qos_parents:
        node.files.write(f"{parent}/cpuset.cpus", "1-6")
    await node.enforce(fence="0-3", unthrottled_pods={pod}, platform=DesiredPlatform(cgroup, None))
    await node.until(lambda: node.files.read(f"{pod}/cpu.max") == "max 100000")
    return pod, cgroup


async def test_reset_puts_everything_back_once(node):
    pod, cgroup = await set_everything(node)
    await node.stop()
    assert node.files.fence == "0-3"
    assert f"removed {cgroup}" in await reset(node.files.root)
    assert node.files.fence == "1-6"
    assert node.files.read(f"{pod}/cpu.max") == "200000 100000"
    assert not node.files.path(cgroup).exists()
    assert await reset(node.files.root) == []


@pytest.mark.parametrize(
    "sign", [("cgroup.events", "populated 1"), ("cgroup.procs", "7"), ("a/cpu.max", "max")]
)
async def test_a_cgroup_that_holds_containers_is_never_stopped(node, sign):
    _, cgroup = await set_everything(node)
    await node.stop()
    node.files.write(f"{cgroup}/{sign[0]}", sign[1])
    assert f"{cgroup} stays, because it holds containers" in await reset(node.files.root)
    assert node.files.read(f"{cgroup}/cpu.weight") == "100"
    assert not [call for call in node.systemd.calls if call[0] == "StopUnit"]


async def test_lost_notes_are_written_again(node):
    await set_everything(node)
    node.files.notes.unlink()
    await node.until(node.files.notes.exists)
    await node.stop()
    await reset(node.files.root)
    assert node.files.fence == "1-6"


@pytest.mark.parametrize("node", ["systemd"], indirect=True)
async def test_a_failed_reset_can_be_run_again(node):
    await set_everything(node)
    await node.stop()
    await node.stop_bus()
    assert "no system bus" in await failures_of_reset(node.files.root)
    await node.start_bus()
    await reset(node.files.root)
    assert node.files.fence == "1-6"


@pytest.mark.parametrize("node", ["systemd"], indirect=True)
async def test_a_host_that_never_had_a_bus_needs_nothing(node):
    await node.stop_bus()
    platform = DesiredPlatform("/platform.slice", 50)
    assert not await node.enforce(fence="0-3", unthrottled_pods={node.files.add_pod("a")}, platform=platform)
    await node.idle()
    await node.stop()
    assert await reset(node.files.root) == []


async def test_a_host_that_turned_everything_down_needs_nothing(node):
    pod, cgroup = node.files.add_pod("a"), node.files.hierarchy.top_level("platform")
    if node.files.hierarchy.systemd:
        node.systemd.error = "Access denied"
    else:  # a pipe can be read and not written, like a file in a read-only mount
        node.files.path(f"{pod}/cpu.max").unlink()
        for file in (f"{pod}/cpu.max", "/kubepods/burstable/cpuset.cpus", cgroup):
            os.mkfifo(node.files.path(file))
    assert not await node.enforce(fence="0-3", unthrottled_pods={pod}, platform=DesiredPlatform(cgroup, 50))
    await node.enforce()
    await node.until(lambda: not node.files.notes.exists())
    await node.stop()
    assert await reset(node.files.root) == []


@pytest.mark.parametrize("node", ["systemd"], indirect=True)
async def test_a_refusal_does_not_cost_the_note_of_an_earlier_change(node):
    await set_everything(node)
    await node.restart()
    node.systemd.error = "Access denied"
    assert not await node.enforce(fence="0-2")
    await node.stop()
    node.systemd.error = None
    await reset(node.files.root)
    assert node.files.fence == "1-6"


async def test_cgroups_that_are_not_mounted_are_not_taken_to_have_gone(node):
    await set_everything(node)
    await node.stop()
    elsewhere = node.files.path("").rename(node.files.root / "elsewhere")
    assert "no cgroups" in await failures_of_reset(node.files.root)
    elsewhere.rename(node.files.path(""))
    await reset(node.files.root)
    assert node.files.fence == "1-6"


async def test_a_host_that_we_never_touched_needs_nothing(tmp_path):
    assert await reset(tmp_path) == []
    assert list(tmp_path.iterdir()) == []
