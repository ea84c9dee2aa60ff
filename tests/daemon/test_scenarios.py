"""Faults that users have reported against kubelet and other plugins."""

import asyncio
from dataclasses import replace

import pytest

from nri_plugin.model.outputs import Class
from nri_plugin.model.pod import NO_QUOTA, QoS
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.service.placer import Placer
from nri_plugin.sim.hostroot import write_files, write_sysfs
from nri_plugin.sim.kubelet import GIB, Size
from nri_plugin.sim.runtime import Rejected
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Node
from tests.support.nri import eventually, grid

cpus = CpuSet.parse
STRICT = "strictMemory: true"
PLATFORM = "platform: {pods: [{namespaces: [kube-system]}]}"
both_fences = pytest.mark.parametrize("fence", ["fence: auto", "fence: per-container"])


def with_nodes(machine, **fields):
    return replace(machine, nodes=tuple(replace(node, **fields) for node in machine.nodes))


@both_fences
async def test_a_finished_init_container_strands_no_cpu(boot, fence):
    node = await boot(grid(1, 20, threads=2), f"reservedCPUs: 0\n{fence}")
    shared = await node.burstable("shared")
    pod = await node.kubelet.run_pod("a", Size(2))
    await (await pod.start("init", Size(1))).stop()
    app = await pod.start("app", Size(2))
    assert len(app.cpus) == 2
    assert shared.cpus == cpus("0-19") - app.cpus


async def test_a_sidecars_cpus_are_not_reused_by_the_app(boot):
    node = await boot(grid(1, 16))
    pod = await node.kubelet.run_pod("a", Size(8))
    await (await pod.start("init", Size(8))).stop()
    sidecar, app = await pod.start("sidecar", Size(4)), await pod.start("app", Size(4))
    assert (len(sidecar.cpus), len(app.cpus), sidecar.cpus & app.cpus) == (4, 4, EMPTY)


@pytest.mark.parametrize("started", [True, False], ids=["completed", "failed to start"])
async def test_a_finished_pod_returns_its_cpus_before_it_is_removed(boot, started):
    node = await boot(grid(1, 4), "reservedCPUs: 0")
    first = await node.start("first", 2)
    if not started:
        first.spec.state = api.CONTAINER_STOPPED  # so it gets no StopContainer
    await first.pod.stop()
    second = await node.start("second", 2)
    assert len(second.cpus) == 2
    assert (await node.view("second")).class_ is Class.EXCLUSIVE


async def test_a_restart_keeps_its_pinning_through_the_late_removal(boot):
    node = await boot(grid(2, 8))
    old = await node.start("a", 5)
    new = await old.restart()
    await old.remove()
    other = await node.start("b", 5)
    assert (len(new.cpus), new.cpus) == (5, old.cpus)
    assert await node.pinned() == new.cpus | other.cpus
    assert len(await node.pinned()) == 10


async def test_a_pinned_pod_has_no_quota_at_either_level(boot):
    node = await boot(grid(1, 4))
    shared, pinned = await node.start("shared", 0.5), await node.start("pinned", 1, memory=2 * GIB)
    await eventually(lambda: (pinned.pod.cgroup / "cpu.max").read_text().startswith("max"))
    assert (pinned.quota, shared.quota) == (NO_QUOTA, 50_000)
    assert (shared.pod.cgroup / "cpu.max").read_text().split() == ["50000", "100000"]


async def test_siblings_of_reserved_cpus_are_not_whole_cores(event, boot):
    node = await boot(grid(1, 12, threads=2), "reservedCPUs: 1,6")
    with pytest.raises(Rejected, match="whole cores, but only 8 of"):
        await node.start("strict", 10, wants={"smt": "whole-cores"})
    fitting = await node.start("fitting", 8, wants={"smt": "whole-cores"})
    assert fitting.cpus == cpus("2-5,8-11")
    await fitting.pod.delete()
    assert (await node.start("lax", 10)).cpus == cpus("0,2-5,7-11")
    note = (await event("lax", "Pinned"))["note"]
    assert ("6 cores" in note, "whole" in note, "aligned" in note) == (True, False, False)


async def test_memory_totals_may_drift_across_a_reboot(boot):
    machine = grid(2, 8, gib=126)
    node = await boot(machine, STRICT)
    before = await node.start("a", 2)
    await node.stop_daemon()
    await before.pod.stop()
    drifted = [
        replace(each, memory_bytes=each.memory_bytes + by)
        for each, by in zip(machine.nodes, (42 << 20, -42 << 20), strict=True)
    ]
    write_sysfs(node.sim.root, replace(machine, nodes=tuple(drifted)))
    await node.start_daemon()
    after = await node.start("a", 2)
    assert (len(after.cpus), len(after.mems), await node.pinned()) == (2, 1, after.cpus)
    assert not (await node.status()).warnings


@pytest.mark.parametrize("alignment", ["best-effort", "restricted"])
async def test_nodes_without_cpus_stay_out_of_the_search(boot, alignment):
    machine = with_nodes(grid(2, 8), distances={})
    memory_only = tuple(Node(id_, EMPTY, 16 * GIB) for id_ in range(2, 34))
    node = await boot(replace(machine, nodes=machine.nodes + memory_only), f"alignment: {alignment}")
    small, large = await node.start("small", 4), await node.start("large", 9)
    assert (len(small.cpus), len(large.cpus)) == (4, 9)
    assert any(small.cpus <= each.cpus for each in machine.nodes)
    assert cpus("2-33") <= small.mems
    assert [each.warnings for each in (await node.status()).containers] == [(), ()]
    await large.pod.delete()
    with pytest.raises(Rejected, match="the largest has 8 "):
        await node.start("aligned", 9, wants={"align": "numa"})


@pytest.mark.parametrize("gb", [15, 17])
async def test_memory_past_what_one_node_has_available_spans_two(boot, gb):
    node = await boot(with_nodes(grid(2, 8), memory_bytes=16 * 10**9), "memoryHeadroom: 12.5%")
    container = await node.start("a", 2, memory=gb * 10**9)
    assert (len(container.cpus), container.mems) == (2, cpus("0-1"))


@pytest.mark.parametrize("taken", [0, 1])
async def test_huge_pages_that_others_took_are_not_free(boot, taken):
    machine = with_nodes(grid(2, 8), hugepages={GIB: 2})
    node = await boot(machine, STRICT)
    await node.burstable("untracked", hugepages={"1GB": 2 * GIB})
    pages = node.sim.root / f"sys/devices/system/node/node{taken}/hugepages/hugepages-1048576kB"
    write_files(pages, {"free_hugepages": 0})
    container = await node.start("a", 2, hugepages={"1GB": 2 * GIB})
    assert container.mems == CpuSet.of([1 - taken])
    assert container.cpus <= machine.nodes[1 - taken].cpus


@both_fences
async def test_strict_reservation_keeps_ordinary_pods_off_reserved_cpus(boot, fence):
    node = await boot(grid(1, 32), f"reservedCPUs: 0-4\nstrictReservation: true\n{PLATFORM}\n{fence}")
    ordinary = [await node.burstable("a"), await node.start("b", qos=QoS.BEST_EFFORT)]
    platform = await node.burstable("dns", namespace="kube-system")
    assert [each.cpus for each in ordinary] == [cpus("5-31")] * 2
    assert platform.cpus == cpus("0-4")
    assert platform.spec.linux.cgroups_path == f"/platform/{platform.spec.id}"


@both_fences
async def test_a_resize_grows_around_its_cpus_and_shrinks_back(boot, fence):
    node = await boot(grid(1, 8), f"reservedCPUs: 0-1\n{fence}")
    shared, container = await node.burstable("shared"), await node.start("a", 2)
    original = container.cpus
    await container.resize(3)
    grown = container.cpus
    assert (len(grown), original <= grown, container.quota) == (3, True, 300_000)
    assert shared.cpus == cpus("0-7") - grown
    await container.resize(2)
    assert (len(container.cpus), container.cpus <= grown, container.quota) == (2, True, 200_000)
    assert shared.cpus == cpus("0-7") - container.cpus
    await eventually(lambda: (container.pod.cgroup / "cpu.max").read_text().startswith("max"))


@both_fences
async def test_a_resize_that_names_no_cpus_moves_nothing(boot, fence):
    node = await boot(grid(2, 4), fence)
    container = await node.start("a", 2, memory=100 * 10**6)
    placed = container.cpus, container.mems, NO_QUOTA
    for size in replace(container.size, cpus=0), container.size:
        await node.kubelet.runtime.update(container.spec.id, size.resources(QoS.GUARANTEED))
        assert (container.cpus, container.mems, container.quota) == placed


@pytest.mark.parametrize("quotas", [True, False])
async def test_a_resize_to_the_least_request_gives_up_its_cpus(boot, quotas):
    node = await boot(grid(1, 8))
    container = await node.start("a", 2)
    least = replace(container.size, cpus=0.001).resources(QoS.GUARANTEED)
    if not quotas:
        least.cpu.period.value = least.cpu.quota.value = 0
    await node.kubelet.runtime.update(container.spec.id, least)
    assert container.cpus == cpus("0-7")


@pytest.mark.parametrize("room", [True, False])
async def test_withdrawing_a_containers_cpus_does_not_stop_synchronization(event, boot, room):
    machine = grid(2, 4)
    node = await boot(machine, STRICT)
    container = await node.start("a", 3, memory=100 * 10**6)
    [home] = [each.cpus for each in machine.nodes if container.cpus <= each.cpus]
    withdrawn = home if room else machine.online - CpuSet.of([(machine.online - home).first])
    await node.stop_daemon()
    node.sim.config.write_text(f"reservedCPUs: {withdrawn}\n{STRICT}")
    await node.start_daemon()
    view = await node.view("a")
    if room:
        assert (len(container.cpus), container.cpus & withdrawn) == (3, EMPTY)
        # Its pages stay on the old node, so the move is told as a Warning.
        assert f"pinned to CPUs {container.cpus}" in (await event("a", "Misaligned"))["note"]
    else:
        assert (view.class_, bool(view.warnings)) == (Class.SHARED, True)
        assert (await event("a", "FellBackToShared"))["type"] == "Warning"
    assert view.cpus == container.cpus


@both_fences
@pytest.mark.parametrize("order", [("pinned", "shared"), ("shared", "pinned")])
async def test_the_shared_pool_is_never_emptied(event, boot, fence, order):
    node = await boot(grid(1, 4), f"reservedCPUs: 0\nstrictReservation: true\n{fence}")
    started = []
    for name in order:
        started.append(await (node.start(name, 3) if name == "pinned" else node.burstable(name)))
        # An empty cpuset would show here as every CPU, the reserved one included.
        assert {each.cpus for each in started} == {cpus("1-3")}
    assert "shared" in (await event("pinned", "FellBackToShared"))["note"]
    view = await node.view("pinned")
    assert (view.class_, bool(view.warnings)) == (Class.SHARED, True)
    with pytest.raises(Rejected, match="shared"):
        await node.start("insistent", 3, wants={"cpus": "exclusive"})
    assert "shared" in (await event("insistent", "Refused"))["note"]


@both_fences
async def test_containers_started_while_the_plugin_was_down_are_adopted(boot, fence):
    node = await boot(grid(2, 8), fence)
    a = await node.start("a", 4)
    was = a.cpus, a.mems
    await node.stop_daemon()
    b, c = await node.start("b", 2), await node.burstable("c")
    await node.start_daemon()
    assert (a.cpus, a.mems) == was
    assert (len(b.cpus), a.cpus & b.cpus, b.quota) == (2, EMPTY, NO_QUOTA)
    assert c.cpus == cpus("0-15") - a.cpus - b.cpus


async def test_a_pod_list_past_four_megabytes_is_collected_whole(boot):
    node = await boot(grid(2, 8), "fence: per-container")
    pinned = [await node.start(f"pinned-{index}", 1) for index in range(6)]
    were = [each.cpus for each in pinned]
    await node.stop_daemon()
    big = {"big": "x" * (64 << 10)}
    shared = [await node.start(f"p{index}", qos=QoS.BEST_EFFORT, annotations=big) for index in range(150)]
    # To decide on a part of the list would give these the CPUs of pinned containers in a later part.
    adopted = [await node.start(f"adopted-{index}", 1) for index in range(6)]
    await node.start_daemon()

    def taken():
        return CpuSet.union(each.cpus for each in pinned + adopted)

    # On a busy machine the reply goes first, and the updates follow.
    await eventually(
        lambda: len(taken()) == 12 and {each.cpus for each in shared} == {cpus("0-15") - taken()}
    )
    assert len((await node.status()).containers) == 162
    assert [each.cpus for each in pinned] == were


async def test_an_oversized_message_is_named_and_loses_nothing(boot, notices):
    node = await boot(grid(2, 8))
    pinned = await node.start("a", 2)
    was = pinned.cpus
    with pytest.raises(ConnectionError):
        await node.runtime.plugin.connection.call("CreateContainer", bytes(4 << 20))
    await node.runtime.synchronized(2)
    await eventually(lambda: any("limit of 4 MiB" in each.text for each in notices))
    assert pinned.cpus == await node.pinned() == was


async def test_background_changes_travel_only_in_replies(boot):
    node = await boot(grid(2, 8), "fence: per-container")
    shared = [await node.burstable(f"shared-{index}") for index in range(10)]

    async def reconfigure():
        for last in 3, 1, 2:
            node.sim.config.write_text(
                f"fence: per-container\nstrictReservation: true\nreservedCPUs: 0-{last}"
            )
            while (await node.status()).reserved != cpus(f"0-{last}"):
                await asyncio.sleep(0.02)

    reconfiguring = asyncio.create_task(reconfigure())
    while not reconfiguring.done():
        container = await node.start("a", 2)
        await container.resize(3)
        await container.pod.delete()
        await asyncio.sleep(0.01)
    await reconfiguring
    await eventually(lambda: all(each.cpus == cpus("3-15") for each in shared))


async def test_a_creation_that_timed_out_holds_nothing(boot, monkeypatch):
    node = await boot(grid(1, 8), "reservedCPUs: 0")
    pod = await node.kubelet.run_pod("a", Size(4))
    create, link = Placer.create, node.runtime.plugin

    async def too_late(*args):
        reply = await create(*args)
        await eventually(lambda: node.runtime.plugin is not link)  # it has timed out, and dropped us
        return reply

    with monkeypatch.context() as patch:
        patch.setattr(Placer, "create", too_late)
        patch.setattr(link, "_timeout", 0.1)
        failed = await pod.start("main", Size(4))
    del node.runtime.containers[failed.spec.id]
    await node.runtime.synchronized(2)
    assert await node.pinned() == EMPTY
    retry = await pod.start("main", Size(4))
    assert (len(retry.cpus), await node.pinned()) == (4, retry.cpus)


async def test_an_update_cannot_take_a_platform_container_off_its_cpus(boot):
    node = await boot(grid(1, 8), f"reservedCPUs: 0-1\n{PLATFORM}")
    container = await node.burstable("dns", namespace="kube-system")
    [update] = await node.runtime.update(container.spec.id, api.LinuxResources(cpu={"cpus": "0-7"}))
    assert (update.container_id, container.cpus) == (container.spec.id, cpus("0-1"))
    assert await node.runtime.update(container.spec.id, api.LinuxResources(cpu={"cpus": "0-1"})) == []


AVOID_WORKERS = {"anti-affinity": "[{matchLabels: {role: worker}}]"}


@pytest.mark.parametrize("order", [("server", "w1", "w2"), ("w1", "w2", "server")])
async def test_a_server_and_its_workers_never_share_a_node(boot, order):
    node = await boot(grid(2, 8), STRICT)
    started = {}
    for name in order:
        details = {"wants": AVOID_WORKERS} if name == "server" else {"labels": {"role": "worker"}}
        started[name] = await node.start(name, 2, **details)
    server, *workers = started["server"], started["w1"], started["w2"]
    [home] = [each for each in node.kubelet.machine.nodes if server.cpus <= each.cpus]
    assert [(len(each.cpus), each.cpus & home.cpus, each.mems & server.mems) for each in workers] == [
        (2, EMPTY, EMPTY)
    ] * 2


async def test_a_worker_is_refused_when_every_node_has_a_server(event, boot):
    node = await boot(grid(2, 8))
    for name in "s1", "s2":
        await node.start(name, 5, wants=AVOID_WORKERS)
    with pytest.raises(Rejected, match="anti-affinity"):
        await node.start("worker", 2, labels={"role": "worker"})
    refusal = await event("worker", "Refused")
    assert (refusal["type"], "s1" in refusal["note"], "s2" in refusal["note"]) == ("Warning", True, True)


async def test_a_server_is_refused_until_a_node_is_clear_of_workers(event, boot):
    node = await boot(grid(2, 8))
    workers = [await node.start(name, 5, labels={"role": "worker"}) for name in ("w1", "w2")]
    pod = await node.kubelet.run_pod("server", Size(2), wants=AVOID_WORKERS)
    with pytest.raises(Rejected, match=r"w1.*w2|w2.*w1"):
        await pod.start("main", Size(2))
    assert (await node.view("server")).class_ is Class.REFUSED
    refusal = await event("server", "Refused")
    assert (refusal["type"], "w1" in refusal["note"], "w2" in refusal["note"]) == ("Warning", True, True)
    await workers[0].pod.delete()
    assert (await pod.start("main", Size(2))).mems == workers[0].mems
    assert (await event("server", "Pinned"))["type"] == "Normal"
