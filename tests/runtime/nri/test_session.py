"""What the plugin tells the placer and answers the runtime."""

from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from nri_plugin.formats.record import RECORD_KEY
from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import NO_QUOTA
from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.runtime.nri import plugin
from nri_plugin.sim.kubelet import GIB, Kubelet
from nri_plugin.sim.link import CONTAINERD_1_7, CONTAINERD_2_1, CONTAINERD_2_3
from nri_plugin.sim.runtime import Rejected, Runtime
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from tests.support.nri import NotingPlacer, running, socket_path

cpus = CpuSet.parse


@pytest.fixture
def placer():
    return NotingPlacer()


@pytest.fixture
async def kubelet(request, tmp_path):
    async with socket_path() as path, Runtime(path, getattr(request, "param", CONTAINERD_2_1), 30) as runtime:
        yield Kubelet(runtime, Shape(1, 1, 1, 8, 1, 16).build(), tmp_path, pod_cgroups=False)
        assert not runtime.faults


@asynccontextmanager
async def connected(kubelet, placer):
    runtime = kubelet.runtime
    times = runtime.synchronizations + 1
    async with running(placer.serve(runtime.socket)):
        await runtime.synchronized(times)
        yield runtime


@pytest.mark.parametrize("kubelet", [CONTAINERD_1_7, CONTAINERD_2_1, CONTAINERD_2_3], indirect=True)
async def test_a_pods_life_in_both_styles_of_event(kubelet, placer):
    async with connected(kubelet, placer) as runtime:
        container = await kubelet.start("a", 2)
        await container.resize(3)
        await container.pod.delete()
    resized = ["resized"] * (2 if runtime.release == CONTAINERD_2_3 else 1)
    expected = [
        "synchronize",
        "run_pod",
        "create",
        "resize",
        *resized,
        "stop",
        "stop_pod",
        "stop",
        "stop_pod",
    ]
    assert [call[0] for call in placer.calls] == expected
    assert placer.timeout == (2 if runtime.release == CONTAINERD_1_7 else 30)


async def test_what_was_set_at_creation_comes_back_in_synchronize(kubelet, placer):
    placer.own = lambda container: Update(
        container.id, cpus("2-3"), cpus("0"), NO_QUOTA, "/platform/x", "note"
    )
    async with connected(kubelet, placer):
        await kubelet.start("a", 2, hugepages={"2MB": GIB}, wants={"align": "l3"}, annotations={"other": "x"})
    async with connected(kubelet, placer):
        [pod], [container] = placer.called("synchronize")[-1]
    assert (container.cpus, container.mems, container.resources.quota) == (cpus("2-3"), cpus("0"), NO_QUOTA)
    assert (container.cgroup_path, container.record) == ("/platform/x", "note")
    assert container.resources.hugepages == {2 << 20: GIB}
    assert pod.annotations["align.topology.nri.io"] == "l3"
    assert "other" not in pod.annotations


async def test_a_record_that_the_pod_wrote_itself_is_not_believed(kubelet, placer):
    container = await kubelet.start("a", 2, annotations={RECORD_KEY: "mine"})
    container.spec.annotations[RECORD_KEY] = "mine"
    async with connected(kubelet, placer):
        assert placer.called("synchronize")[0][1][0].record == ""


@pytest.mark.parametrize("kubelet", [CONTAINERD_2_3], indirect=True)
async def test_a_split_synchronize_is_joined_oldest_first(kubelet, placer):
    started = [await kubelet.start(f"p{n}", annotations={"big": "x" * 65536}) for n in range(150)]
    placer.others = [Update(started[0].spec.id, cpus("1"))]
    async with connected(kubelet, placer):
        [(pods, containers)] = placer.called("synchronize")
    assert placer.methods.count("Synchronize") > 2
    assert len(pods) == 150
    assert [each.id for each in containers] == [each.spec.id for each in started]
    assert started[0].cpus == cpus("1")


async def test_an_unreadable_container_does_not_spoil_synchronize(kubelet, placer):
    odd, plain = await kubelet.start("odd"), await kubelet.start("plain")
    odd.spec.linux.resources.cpu.cpus = "some"
    async with connected(kubelet, placer):
        assert [each.id for each in placer.called("synchronize")[0][1]] == [plain.spec.id]
    assert placer.failures == ["Synchronize"]


async def test_a_partial_update_is_merged_and_the_own_update_comes_last(kubelet, placer):
    async with connected(kubelet, placer) as runtime:
        a, b = await kubelet.start("a", 2, hugepages={"1GB": GIB}), await kubelet.start("b")
        placer.own, placer.others = lambda each: Update(each.id, cpus("1")), [Update(b.spec.id, cpus("2"))]
        partial = api.LinuxResources(
            cpu={"cpus": "0-7", "shares": {}, "quota": {}}, memory={"limit": {"value": 5}}
        )
        updates = await runtime.update(a.spec.id, partial)
    before, after = placer.called("create")[0][1], placer.called("resize")[0][0]
    assert after == replace(before, cpus=cpus("0-7"), resources=replace(before.resources, memory=5))
    assert [(each.container_id, each.ignore_failure) for each in updates] == [
        (b.spec.id, True),
        (a.spec.id, False),
    ]


async def test_no_update_is_blank(kubelet, placer):
    async with connected(kubelet, placer) as runtime:
        a, b = await kubelet.start("a"), await kubelet.start("b")
        placer.own, placer.others = (
            lambda each: Update(each.id),
            [Update(b.spec.id, record="only at creation")],
        )
        assert await runtime.update(a.spec.id, api.LinuxResources()) == []


async def test_a_refusal_fails_the_creation_with_every_reason(kubelet, placer):
    def refuse(container):
        raise Refused([Reason(Code.NO_CPUS, "no CPUs"), Reason(Code.NO_MEMORY, "no memory")])

    placer.own = refuse
    async with connected(kubelet, placer):
        with pytest.raises(Rejected, match="nri-topology: no CPUs; no memory"):
            await kubelet.start("a", 2)
    assert [call[0] for call in placer.calls[2:5]] == ["create", "stop", "stop"]


async def test_a_bug_fails_nothing(kubelet, placer):
    placer.error = ZeroDivisionError()
    async with connected(kubelet, placer) as runtime:
        container = await kubelet.start("a", 2)
        await container.resize(1)
        assert container.cpus == kubelet.machine.online
        await container.pod.delete()
        assert runtime.synchronizations == 1
    assert placer.failures == placer.methods[1:]
    assert "CreateContainer" in placer.failures


async def test_updates_past_the_size_of_a_reply_ride_on_the_next(kubelet, placer):
    long, short = CpuSet.of(range(0, 8192, 2)), cpus("1")
    async with connected(kubelet, placer) as runtime:
        shared = [await kubelet.start(f"p{n}") for n in range(230)]
        placer.others = [Update(each.spec.id, long, quota=7) for each in shared]
        await kubelet.start("first")
        assert 150 < runtime.updates < 228
        placer.others = [Update(shared[-2].spec.id, short)]
        await shared[-1].stop()
    assert [each.spec.linux.resources.cpu.cpus for each in shared] == [str(long)] * 228 + ["1", ""]
    assert shared[-2].quota == 7


async def test_stranded_changes_ride_on_a_new_synchronize(kubelet, placer, monkeypatch):
    monkeypatch.setattr(plugin, "QUIET", 0.01)
    async with connected(kubelet, placer) as runtime:
        container = await kubelet.start("a")
        placer.others = [Update(container.spec.id, cpus("3"))]
        placer.overdue.set()
        await runtime.synchronized(2)
        assert container.cpus == cpus("3")
        assert all(notice.ok for notice in placer.notices)
