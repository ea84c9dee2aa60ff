import asyncio
import os
import shutil

import pytest

from nri_plugin.host import linux
from nri_plugin.host.cgroup import systemd
from nri_plugin.host.cgroup.tree import CgroupTree
from nri_plugin.model.outputs import DesiredHost, Topic

systemd_only = pytest.mark.parametrize("node", ["systemd"], indirect=True)
cgroupfs_only = pytest.mark.parametrize("node", ["cgroupfs"], indirect=True)


async def test_the_fence_is_in_place_when_enforce_returns(node):
    for cpus in ("0-7", "0-1,4-7", "0", "0-7"):
        assert await node.enforce(fence=cpus)
        assert node.files.fence == cpus
    assert [(notice.topic, notice.ok) for notice in node.notices] == [(Topic.FENCE, True)]
    assert node.told == []


async def test_an_unchanged_plan_touches_no_file(node, monkeypatch):
    pod = node.files.add_pod("a")
    await node.enforce(fence="0-3", unthrottled_pods={pod})
    monkeypatch.setattr(linux, "REPAIR_INTERVAL", 1000)
    await node.until(lambda: node.files.read(f"{pod}/cpu.max") == "max 100000")
    await asyncio.sleep(0.1)
    reads = []
    monkeypatch.setattr(CgroupTree, "read", lambda *arguments: reads.append(arguments))
    assert await node.enforce(fence="0-3", unthrottled_pods={pod})
    await asyncio.sleep(0.02)
    assert reads == []


async def test_drift_is_repaired(node):
    await node.enforce(fence="0-3")
    drifted = f"{node.files.hierarchy.qos_parents[1]}/cpuset.cpus"
    node.files.write(drifted, "0-7")
    await node.until(lambda: node.files.read(drifted) == "0-3")
    assert node.told == []


async def test_a_fence_that_was_right_before_we_came_is_still_put_back(node):
    for parent in node.files.hierarchy.qos_parents:
        node.files.write(f"{parent}/cpuset.cpus", "0-7")
    for cpus in ("0-7", "0-5", "0-3"):
        assert await node.enforce(fence=cpus)
    assert not await node.enforce(fence=None)
    await node.until(lambda: node.files.fence == "0-7")


async def test_modes_switch_both_ways(node):
    assert await node.enforce(fence="0-3")
    assert not await node.enforce(fence=None)
    await node.until(lambda: not node.files.notes.exists())
    assert node.files.fence == "0-7"
    assert await node.enforce(fence="0-5")
    assert node.files.fence == "0-5"


async def test_a_restart_keeps_the_fence_and_the_operators_value(node):
    for parent in node.files.hierarchy.qos_parents:
        node.files.write(f"{parent}/cpuset.cpus", "1-7")
    await node.enforce(fence="0-3")
    await node.restart()
    assert not await node.host.enforce(DesiredHost(), 1)
    await node.idle()
    assert node.files.fence == "0-3"

    await node.enforce(fence="0-2")
    await node.enforce(fence=None)
    await node.until(lambda: not node.files.notes.exists())
    assert node.files.fence == "1-7"


async def test_with_no_hierarchy_not_even_drift_is_repaired(node):
    await node.enforce(fence="0-3")
    await node.host.enforce(DesiredHost(), 1)
    for parent in node.files.hierarchy.qos_parents:
        node.files.write(f"{parent}/cpuset.cpus", "0-5")
    await node.idle()
    assert (node.files.fence, node.told) == ("0-5", [])
    assert await node.enforce(fence="0-3")
    assert node.files.fence == "0-3"


async def test_an_empty_plan_leaves_no_trace(node):
    before = sorted(node.files.root.rglob("*"))
    assert not await node.enforce()
    await node.idle()
    assert sorted(node.files.root.rglob("*")) == before
    assert node.notices == node.systemd.calls == []


async def test_cgroup_v1_does_not_hold(node):
    node.files.path("/cgroup.controllers").unlink()
    node.files.path("/cpuset").mkdir()
    assert not await node.enforce(fence="0-3")
    assert "cgroup v1" in node.notices[-1].text
    assert node.files.fence == "0-7"


async def test_a_parent_that_overrides_the_fence_is_noticed_and_so_is_its_end(node):
    await node.enforce(fence="0-3")
    effective = f"{node.files.hierarchy.qos_parents[0]}/cpuset.cpus.effective"
    node.files.write(effective, "4-7")
    await node.until(lambda: node.told == [False])
    assert not await node.enforce(fence="0-3")
    node.files.write(effective, "2-3")
    await node.until(lambda: node.told == [False, True])
    assert [notice.ok for notice in node.notices] == [True, False, True]


@pytest.mark.parametrize(
    "content", ["{", '{"version": 2, "earlier": {}}', '{"version": 1, "earlier": {"fence": {"/../x": ""}}}']
)
@cgroupfs_only
async def test_nothing_is_changed_without_a_note(node, content):
    node.files.notes.parent.mkdir(parents=True)
    node.files.notes.write_text(content)
    assert not await node.enforce(fence="0-3")
    assert "earlier-values.json" in node.notices[-1].text
    assert node.files.fence == "0-7"
    node.files.notes.unlink()
    await node.until(lambda: node.told == [True])


@cgroupfs_only
async def test_the_controller_is_enabled_on_the_way_down(node):
    node.files.write("/cgroup.subtree_control", "cpuset cpu")
    node.files.write("/kubepods/cgroup.subtree_control", "cpu")
    assert await node.enforce(fence="0-3")
    assert node.files.read("/cgroup.subtree_control") == "cpuset cpu"
    assert "+cpuset" in node.files.read("/kubepods/cgroup.subtree_control")


@cgroupfs_only
async def test_a_tree_that_is_not_kubelets_does_not_hold(node):
    shutil.rmtree(node.files.path("/kubepods"))
    node.files.write("/cgroup.procs", "1")
    assert not await node.enforce(fence="0-3")
    assert not node.files.path("/kubepods").exists()


@pytest.mark.parametrize("oddity", ["directory", "pipe", "link"])
@cgroupfs_only
async def test_a_file_that_cannot_be_set_does_not_hold(node, oddity, tmp_path):
    file, outside = node.files.path("/kubepods/besteffort/cpuset.cpus"), tmp_path / "outside"
    {"directory": file.mkdir, "pipe": lambda: os.mkfifo(file), "link": lambda: file.symlink_to(outside)}[
        oddity
    ]()
    assert not await node.enforce(fence="0-3")
    assert "cpuset.cpus" in node.notices[-1].text
    assert not outside.exists()


@systemd_only
async def test_success_without_effect_does_not_hold(node):
    node.systemd.kernel_refuses = True
    assert not await node.enforce(fence="0-3")
    assert "does not show it" in node.notices[-1].text


@systemd_only
async def test_systemds_refusal_is_passed_on_once(node):
    node.systemd.error = "Access denied"
    assert not await node.enforce(fence="0-3")
    assert not await node.enforce(fence="0-2")
    await node.idle()
    (notice,) = node.notices
    assert not notice.ok and "Access denied" in notice.text


@systemd_only
async def test_the_fence_comes_back_with_the_bus(node):
    await node.enforce(fence="0-5")
    await node.stop_bus()
    assert not await node.enforce(fence="0-3")
    assert "system bus" in node.notices[-1].text
    await node.start_bus()
    await node.until(lambda: node.told == [True])
    assert node.files.fence == "0-3"


@pytest.mark.parametrize("call_timeout", [0.01, 30])
@systemd_only
async def test_a_late_write_never_outlives_a_newer_plan(node, monkeypatch, call_timeout):
    await node.enforce(fence="0-7")
    monkeypatch.setattr(systemd, "CALL_TIMEOUT", call_timeout)
    node.systemd.awake.clear()
    assert not await node.enforce(fence="0-3", timeout=0.02)
    # The files match this plan, but the earlier call is still on its way. Waiting would outlast the test.
    assert not await node.enforce(fence="0-7", timeout=1000)
    await node.idle()
    assert node.told == []

    monkeypatch.setattr(systemd, "CALL_TIMEOUT", 30)
    node.systemd.awake.set()
    await node.until(lambda: node.told == [True])
    assert node.files.fence == "0-7"
    await node.idle()
    assert node.files.fence == "0-7"


@systemd_only
async def test_taking_the_fence_down_widens_it_before_emptying_the_property(node):
    await node.enforce(fence="0-3")
    await node.enforce(fence=None)
    await node.until(lambda: not node.files.notes.exists())
    assert node.files.fence == "0-7"
    assert set(node.systemd.properties.values()) == {b""}


@systemd_only
async def test_a_fence_that_cannot_be_taken_down_is_not_said_to_be_gone(node):
    await node.enforce(fence="0-3")
    await node.stop_bus()
    await node.enforce(fence=None)
    await node.until(lambda: len(node.notices) > 1)
    assert not node.notices[-1].ok and "system bus" in node.notices[-1].text
    await node.start_bus()
    await node.until(lambda: node.notices[-1].ok)
    assert node.files.fence == "0-7"


@cgroupfs_only
async def test_a_repair_pass_that_starts_just_after_the_move_is_not_slowness(node, monkeypatch):
    monkeypatch.setattr(linux, "REPAIR_INTERVAL", 0)
    await node.restart()
    for cpus in ("0-3", "0-5", "0-3", "0-3"):
        assert await node.enforce(fence=cpus)
    assert [notice.ok for notice in node.notices] == [True]


@cgroupfs_only
async def test_the_fence_narrows_in_parents_that_were_made_anew(node):
    for cpus in ("0-1,3,5-7", "0-1,3,5", "0-1"):
        assert await node.enforce(fence=cpus)
        assert node.files.fence == cpus
    for parent in node.files.hierarchy.qos_parents:
        shutil.rmtree(node.files.path(parent))
        node.files.write(f"{parent}/cpuset.cpus", "")
    await node.until(lambda: all(map(node.files.read, fence_files(node))))
    assert await node.enforce(fence="0")
    assert node.files.fence == "0"


def fence_files(node):
    return [f"{parent}/cpuset.cpus" for parent in node.files.hierarchy.qos_parents]
