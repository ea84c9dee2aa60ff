import asyncio
import json
import re
import shutil

import pytest

from nri_plugin.host import linux
from tests.support.cgroups import reset

systemd_only = pytest.mark.parametrize("node", ["systemd"], indirect=True)


async def lifted(node, pod):
    await node.until(lambda: node.files.read(f"{pod}/cpu.max") == "max 100000")


async def test_a_quota_is_lifted_and_put_back_as_a_live_set_changes(node):
    pod, other = node.files.add_pod("a"), node.files.add_pod("b")
    pods = {pod}
    await node.enforce(unthrottled_pods=pods)
    await lifted(node, pod)
    pods.clear()
    await node.enforce(unthrottled_pods=pods)
    await node.until(lambda: not node.files.notes.exists())
    assert node.files.read(f"{pod}/cpu.max") == node.files.read(f"{other}/cpu.max") == "200000 100000"


@pytest.mark.parametrize("found_by", ["recheck", "drift"])
async def test_a_resized_pod_is_lifted_again_and_gets_its_new_quota_back(node, monkeypatch, found_by):
    if found_by == "recheck":
        monkeypatch.setattr(linux, "REPAIR_INTERVAL", 1000)
        await node.restart()
    pod = node.files.add_pod("a")
    await node.enforce(unthrottled_pods={pod})
    await lifted(node, pod)
    node.files.write(f"{pod}/cpu.max", "300000 100000")
    if found_by == "recheck":
        node.host.recheck(pod)
    await lifted(node, pod)
    await node.enforce()
    await node.until(lambda: node.files.read(f"{pod}/cpu.max") == "300000 100000")


async def test_a_quota_stays_lifted_while_the_first_fence_call_after_a_restart_is_slow(node, monkeypatch):
    pod = node.files.add_pod("a")
    await node.enforce(unthrottled_pods={pod})
    await lifted(node, pod)
    await node.restart()
    monkeypatch.setattr(linux.FenceController, "apply", lambda *_: node.idle())
    first_call = asyncio.create_task(node.enforce(unthrottled_pods={pod}))
    await asyncio.sleep(0)
    node.host.recheck(pod)
    await first_call
    assert node.files.read(f"{pod}/cpu.max") == "max 100000"


async def test_a_newer_quota_of_kubelets_is_not_replaced_by_the_old_one(node, monkeypatch):
    monkeypatch.setattr(linux, "REPAIR_INTERVAL", 1000)
    await node.restart()
    pod = node.files.add_pod("a")
    await node.enforce(unthrottled_pods={pod})
    await lifted(node, pod)
    node.files.write(f"{pod}/cpu.max", "150000 100000")
    await node.enforce()
    await node.until(lambda: not node.files.notes.exists())
    assert node.files.read(f"{pod}/cpu.max") == "150000 100000"


async def test_a_pod_that_is_going_or_gone_is_left_alone_and_forgotten(node):
    pod = node.files.add_pod("a")
    missing = pod.replace("poda", "podb")
    await node.enforce(unthrottled_pods={pod, missing}, sandboxed_pods={missing}, shared="0-3")
    await lifted(node, pod)
    node.systemd.calls.clear()
    node.files.write(f"{pod}/cgroup.events", "populated 0\nfrozen 0")
    await node.enforce()
    await node.idle()
    shutil.rmtree(node.files.path(pod))
    await node.until(lambda: not node.files.notes.exists())
    assert node.systemd.calls == []
    assert not node.files.path(pod).exists() and not node.files.path(missing).exists()


async def test_what_an_earlier_run_lifted_is_put_back(node):
    kept, dropped = node.files.add_pod("a"), node.files.add_pod("b")
    await node.enforce(unthrottled_pods={kept, dropped})
    await lifted(node, kept)
    await lifted(node, dropped)
    await node.restart()
    await node.enforce(unthrottled_pods={kept})
    await node.until(lambda: node.files.read(f"{dropped}/cpu.max") == "200000 100000")
    assert node.files.read(f"{kept}/cpu.max") == "max 100000"


async def test_a_sandboxed_pod_follows_the_shared_pool(node):
    pod = node.files.add_pod("a")
    for cpus in ("0-5", "0-3"):
        await node.enforce(sandboxed_pods={pod}, shared=cpus)
        await node.until(lambda cpus=cpus: node.files.read(f"{pod}/cpuset.cpus") == cpus)


@systemd_only
async def test_services_stay_inside_the_operators_cpus(node):
    def services():
        return node.files.read("/system.slice/cpuset.cpus"), node.files.read("/user.slice/cpuset.cpus")

    node.files.write("/system.slice/cpuset.cpus", "0-3")
    await node.enforce(services="0-1,4-7")
    await node.until(lambda: services() == ("0-1", None))
    node.files.path("/user.slice").mkdir()  # the first login
    await node.until(lambda: services() == ("0-1", "0-1,4-7"))
    await node.enforce(services="4-7")
    await node.until(lambda: services() == ("4-7", "4-7"))
    await node.enforce()
    await node.until(lambda: services() == ("0-3", "0-7"))


@systemd_only
async def test_no_reply_waits_for_upkeep_and_a_failure_is_logged_once(node, caplog):
    pod = node.files.add_pod("a")
    await node.enforce(fence="0-3")
    node.systemd.awake.clear()
    assert await node.enforce(fence="0-3", unthrottled_pods={pod}, timeout=1000)
    node.systemd.error = "Access denied"
    node.systemd.awake.set()
    await node.until(lambda: len(node.systemd.calls) > 5)
    assert caplog.text.count("Access denied") == 1
    node.systemd.error = None
    await lifted(node, pod)


@pytest.mark.parametrize("node", ["cgroupfs"], indirect=True)
async def test_what_cgroup_v1_leaves_undone_is_a_warning_on_the_node(node, caplog):
    node.files.path("/cgroup.controllers").unlink()
    node.files.path("/cpuset").mkdir()
    await node.enforce(unthrottled_pods={"/kubepods/poda"}, services="0-3")
    await node.until(lambda: caplog.text.count("cgroup v1") == 3)
    await node.until(lambda: "quota" in node.warning and "host services" in node.warning)
    assert node.warning.count("cgroup v1") == 2
    await node.enforce()
    await node.until(lambda: not node.warning)


@systemd_only
@pytest.mark.parametrize(
    ("fault", "cause"), [("error", "Access denied"), ("kernel_refuses", "cpu.max still shows one")]
)
async def test_a_quota_that_stays_is_a_warning_on_its_pod(node, fault, cause):
    pod, other = node.files.add_pod("a"), node.files.add_pod("b")
    node.engine.running = {"first": pod, "neighbour": other}
    setattr(node.systemd, fault, cause)
    await node.enforce(unthrottled_pods={pod})
    await node.until(lambda: cause in node.engine.warning("first"))
    node.engine.running["second"] = pod
    await node.until(lambda: "may be throttled" in node.engine.warning("second"))
    assert not node.engine.warning("neighbour") and not node.warning

    setattr(node.systemd, fault, None)
    await node.until(lambda: not any(node.engine.notes.values()))
    assert node.files.read(f"{pod}/cpu.max") == "max 100000"


@systemd_only
async def test_a_quota_that_cannot_be_put_back_is_a_warning_on_the_node(node):
    pod = node.files.add_pod("a")
    await node.enforce(unthrottled_pods={pod})
    await lifted(node, pod)
    node.systemd.error = "Access denied"
    await node.enforce()
    await node.until(lambda: "quota" in node.warning and "Access denied" in node.warning)


async def test_cgroups_that_cannot_be_seen_are_a_warning_on_the_node(node):
    pod = node.files.add_pod("a")
    shutil.rmtree(node.files.path(""))
    await node.enforce(unthrottled_pods={pod})
    await node.until(lambda: "kubelet's cgroups are not under" in node.warning)


@systemd_only
async def test_a_new_pods_quota_goes_ahead_of_a_repair_pass(node):
    old, new = {node.files.add_pod(uid) for uid in "abcdef"}, node.files.add_pod("new")
    node.systemd.awake.clear()
    await node.enforce(unthrottled_pods=old)
    await node.until(node.files.notes.exists)
    await node.enforce(unthrottled_pods=old | {new})
    node.systemd.awake.set()
    await lifted(node, new)
    assert node.systemd.calls[1] == ("SetUnitProperties", "kubepods-podnew.slice")


@pytest.mark.parametrize("node", ["cgroupfs"], indirect=True)
@pytest.mark.parametrize("root", ["/k8s.io.slice", r"/a\x2db", "/tenant@1:a+b c", "/.hidden"])
async def test_any_cgroup_name_can_be_noted_and_put_back(node, root):
    pod, plain = f"{root}/kubepods/poda", node.files.add_pod("b")
    node.files.write(f"{pod}/cpu.max", "200000 100000")
    await node.enforce(unthrottled_pods={pod, plain})
    await lifted(node, pod)
    await lifted(node, plain)
    await node.stop()
    # All that older releases read, and the only names that they take.
    earlier = json.loads(node.files.notes.read_text())["earlier"]["quota"]
    assert plain in earlier and all(re.fullmatch(r"(/\w[\w.-]*)+", name) for name in earlier)
    await reset(node.files.root)
    assert node.files.read(f"{pod}/cpu.max") == "200000 100000" and not node.files.notes.exists()
