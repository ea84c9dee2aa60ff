"""CRI mode on Linux containers, against a server that stands in for the runtime."""

import pytest

from nri_plugin.model.outputs import Class
from nri_plugin.runtime.cri import cri_pb2 as cri
from nri_plugin.topology.cpuset import CpuSet
from tests.support.cri import cgroup_info, linux, until


async def test_a_pinned_container_takes_its_cpus_from_the_shared_ones_and_gives_them_back(runtime, plugin):
    await plugin.start(strict_memory=True)
    machine = plugin.engine.view.machine
    web = runtime.run("web", linux(0.5), "burstable")
    db = runtime.run("db", linux(4))

    assert (await plugin.placed(db)).class_ is Class.EXCLUSIVE
    [node] = [node for node in machine.nodes if db.cpus <= node.cpus]
    assert db.cpus in machine.l3
    assert (db.resources.linux.cpuset_mems, db.resources.linux.cpu_quota) == (str(node.id), -1)
    await until(lambda: web.cpus == machine.online - db.cpus)
    assert web.resources.linux.cpu_quota == 50_000

    runtime.set_state(db, cri.CONTAINER_EXITED)
    await until(lambda: web.cpus == machine.online)
    runtime.ready.remove("sandbox-db")
    await until(lambda: [pod.name for pod in plugin.engine.view.pods()] == ["web"])


async def test_an_update_keeps_every_other_resource(runtime, plugin):
    runtime.name = "other"
    resources = linux(2, oom_score_adj=-997, hugepage_limits=[{"page_size": "2MB", "limit": 0}])
    resources.linux.MergeFromString(b"\x50\x07" + b"\xf8\x07\x01")  # the swap limit, and a field yet to come
    before = resources.linux.SerializeToString()
    db = runtime.run("db", resources)
    await plugin.start()
    await plugin.placed(db)

    after = db.resources.linux
    after.cpuset_cpus, after.cpuset_mems, after.cpu_quota = "", "", 200_000
    assert after.SerializeToString() == before


@pytest.mark.parametrize(
    ("name", "hugepages", "memory"), [("containerd", False, True), ("cri-o", True, False)]
)
async def test_what_a_runtime_would_spoil_is_not_sent_back(runtime, plugin, name, hugepages, memory):
    runtime.name = name
    limits = [{"page_size": "2MB", "limit": 0}] * (1 if hugepages else 2)
    db = runtime.run("db", linux(2, hugepage_limits=limits))
    await plugin.start()
    await until(lambda: db.cpus)
    sent = runtime.updates[0].linux
    assert (bool(sent.hugepage_limits), bool(sent.memory_limit_in_bytes)) == (hugepages, memory)


async def test_a_restart_moves_nothing(runtime, plugin):
    await plugin.start()
    containers = [runtime.run(f"pod{cpu}", linux(cpu)) for cpu in (3, 0.5, 2)]
    for container in reversed(containers):
        await plugin.placed(container)
    await plugin.stop()
    runtime.updates.clear()

    await plugin.start()
    classes = [(await plugin.placed(container)).class_ for container in containers]
    assert classes == [Class.EXCLUSIVE, Class.SHARED, Class.EXCLUSIVE]
    assert runtime.updates == []


async def test_a_container_that_was_pinned_through_nri_stays_where_it_is(runtime, plugin):
    db = runtime.run("db", linux(2))
    db.spec = {"linux": {"resources": {"cpu": {"cpus": "6,14", "mems": "1", "quota": -1}}}}
    await plugin.start(strict_memory=True)
    await until(lambda: runtime.calls["ContainerStatus"] > 3)
    assert (str(plugin.engine.view.decision(db.id).cpus), runtime.updates) == ("6,14", [])


@pytest.mark.parametrize("restart", [False, True])
async def test_an_update_lost_to_the_containers_start_is_sent_again(runtime, plugin, restart):
    await plugin.start()
    db = runtime.add_container(
        runtime.add_pod("db", cgroup_info("guaranteed")), linux(2), state=cri.CONTAINER_CREATED
    )
    await until(lambda: db.resources.linux.cpuset_cpus)
    recorded = CpuSet.parse(db.resources.linux.cpuset_cpus)
    if restart:
        await plugin.stop()
    runtime.set_state(db, cri.CONTAINER_RUNNING)
    if restart:
        await plugin.start()
    await until(lambda: db.cpus == recorded)


async def test_a_resize_grows_in_place_and_leaves_its_new_quota_in_the_record(runtime, plugin):
    db = runtime.run("db", linux(2))
    await plugin.start()
    before = (await plugin.placed(db)).cpus
    db.resources.linux.MergeFrom(linux(3).linux)
    await until(lambda: len(db.cpus) == 3)
    assert before <= db.cpus
    assert db.resources.linux.cpu_quota == 300_000


async def test_cpus_changed_by_someone_else_are_put_back(runtime, plugin):
    db = runtime.run("db", linux(2))
    await plugin.start()
    before = (await plugin.placed(db)).cpus
    db.cpus, db.resources.linux.cpuset_cpus = CpuSet.parse("0-15"), "0-15"
    await until(lambda: db.cpus == before)


async def test_an_unmet_requirement_is_a_warning(runtime, plugin):
    await plugin.start()
    db = runtime.run("db", linux(6), annotations={"align.topology.nri.io": "l3"})
    await until(lambda: "L3" in plugin.warnings(db))
    assert plugin.engine.view.decision(db.id).class_ is Class.SHARED


async def test_a_dry_run_updates_nothing(runtime, plugin):
    runtime.run("old", linux(2))
    await plugin.start(dry_run=True)
    new = runtime.run("new", linux(2))
    await until(lambda: plugin.engine.view.decision(new.id))
    await runtime.listed()
    assert runtime.updates == []


async def test_with_no_cgroup_shown_a_pod_is_classed_by_its_containers(runtime, plugin):
    await plugin.start()
    fixed = runtime.run("fixed", linux(2, oom_score_adj=-997), info=None)
    bursting = runtime.run("bursting", linux(2, oom_score_adj=990), info=None)
    await until(lambda: plugin.engine.view.decision(bursting.id))
    assert plugin.engine.view.decision(bursting.id).class_ is Class.SHARED
    assert (await plugin.placed(fixed)).class_ is Class.EXCLUSIVE


async def test_an_idle_node_costs_a_bounded_number_of_calls(runtime, plugin):
    containers = [runtime.run(f"pod{number}", linux(0.01), "burstable") for number in range(60)]
    db = runtime.run("db", linux(2))
    await plugin.start()
    await until(lambda: db.cpus and all(each.cpus for each in containers))
    await runtime.listed()
    runtime.calls.clear()
    await runtime.listed(5)
    assert runtime.calls.keys() == {"ListContainers", "ContainerStatus"}
    assert runtime.calls["ContainerStatus"] <= 20 * runtime.calls["ListContainers"] + 20


async def test_a_mixed_container_follows_the_pool_and_keeps_its_quota(runtime, plugin):
    await plugin.start()
    db = runtime.run("db", linux(2.5), annotations={"cpus.topology.nri.io": "mixed"})
    told = await plugin.placed(db)
    pinned = await plugin.placed(runtime.run("pinned", linux(2)))
    await until(lambda: db.cpus == told.cpus - pinned.cpus != told.cpus)
    assert (told.class_, len(told.held), db.resources.linux.cpu_quota) == (Class.MIXED, 2, 250_000)
