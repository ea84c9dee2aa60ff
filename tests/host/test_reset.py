import asyncio
import os

import pytest

from nri_plugin.host.reset import ResetFailed, reset
from nri_plugin.model.outputs import DesiredPlatform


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


async def test_reset_waits_for_the_daemon(node):
    await set_everything(node)
    resetting = asyncio.create_task(reset(node.files.root, wait=60))
    await node.idle()
    assert not resetting.done() and node.files.fence == "0-3"
    await node.stop()
    await resetting
    assert node.files.fence == "1-6"


async def test_a_live_daemon_keeps_its_fence_and_its_notes(node):
    await set_everything(node)
    with pytest.raises(ResetFailed, match="still running"):
        await reset(node.files.root)
    assert node.files.fence == "0-3"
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
    with pytest.raises(ResetFailed, match="no system bus"):
        await reset(node.files.root)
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
    with pytest.raises(ResetFailed, match="no cgroups"):
        await reset(node.files.root)
    elsewhere.rename(node.files.path(""))
    await reset(node.files.root)
    assert node.files.fence == "1-6"


async def test_notes_that_cannot_be_looked_for_are_a_failure(tmp_path):
    (tmp_path / "run").symlink_to("run")  # stops root too, as the folder's mode stops other users
    with pytest.raises(ResetFailed, match="earlier-values"):
        await reset(tmp_path)


async def test_a_host_that_we_never_touched_needs_nothing(tmp_path):
    assert await reset(tmp_path) == []
    assert list(tmp_path.iterdir()) == []
