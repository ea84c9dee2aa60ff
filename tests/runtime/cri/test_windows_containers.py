"""CRI mode on Windows containers. The runtime and the job objects are stand-ins."""

from dataclasses import replace

import pytest

from nri_plugin.model.outputs import Class
from nri_plugin.topology.cpuset import EMPTY
from nri_plugin.topology.windows_buffer import parse_machine
from tests.support.cri import until, windows
from tests.support.windows import two_groups_of_48

MACHINE = parse_machine(two_groups_of_48())


class Jobs:
    def __init__(self, runtime):
        self.containers, self.sets, self.denied = runtime.containers, 0, False

    def affinity(self, container_id):
        if self.denied:
            raise PermissionError("Access is denied")
        return self.containers[container_id].cpus

    def set_affinity(self, container_id, cpus):
        self.affinity(container_id)
        self.containers[container_id].cpus = cpus
        self.sets += 1


@pytest.fixture
async def jobs(runtime):
    return Jobs(runtime)


async def test_94_of_96_cpus_take_one_mask_for_each_group(runtime, plugin, jobs):
    await plugin.start(MACHINE, on_windows=True, jobs=jobs)
    big = runtime.run("big", windows(94))
    web = runtime.run("web", windows(memory=0))
    await plugin.placed(big)
    await plugin.placed(web)
    assert big.masks == {0: (1 << 48) - 4, 1: (1 << 48) - 1}
    assert web.masks == {0: 0b11}
    assert (big.resources.windows.cpu_maximum, big.resources.windows.memory_limit_in_bytes) == (9791, 1 << 30)
    assert jobs.sets == 0


@pytest.mark.parametrize("version", ["v1.7.28", "v2.3.2"])
async def test_an_older_containerd_is_bypassed_and_adopted_from_its_job_objects(
    runtime, plugin, jobs, version
):
    runtime.version = version
    await plugin.start(MACHINE, on_windows=True, jobs=jobs)
    db = runtime.run("db", windows(16))
    assert (await plugin.placed(db)).cpus in MACHINE.l3
    await plugin.stop()
    await plugin.start(MACHINE, on_windows=True, jobs=jobs)
    assert (await plugin.placed(db)).class_ is Class.EXCLUSIVE
    assert (runtime.updates, jobs.sets) == ([], 1)


@pytest.mark.parametrize("fault", ["ignore", "fail"])
async def test_the_job_object_is_set_when_cri_does_not_do_it(runtime, plugin, jobs, fault):
    db = runtime.run("db", windows(4))
    runtime.faults["UpdateContainerResources", db.id] = fault
    await plugin.start(MACHINE, on_windows=True, jobs=jobs)
    assert len((await plugin.placed(db)).cpus) == 4
    assert jobs.sets == 1


async def test_with_no_way_in_the_pod_is_told(runtime, plugin, jobs):
    runtime.version, jobs.denied = "v2.1.4", True
    db = runtime.run("db", windows(4))
    await plugin.start(MACHINE, on_windows=True, jobs=jobs)
    await until(lambda: "Access is denied" in plugin.warnings(db))
    assert "containerd v2.1.4 cannot set affinity" in plugin.warnings(db)


@pytest.mark.parametrize(
    ("pod", "why"),
    [
        ({"info": {"config": {"windows": {"security_context": {"host_process": True}}}}}, "HostProcess"),
        ({"info": {"runtimeOptions": {"sandbox_isolation": 1}}, "handler": "secure"}, "Hyper-V"),
        ({"info": {"runtimeSpec": {"windows": {"hyperv": {}}}}}, "Hyper-V"),
        ({"handler": "runhcs-wcow-hypervisor"}, "Hyper-V"),
    ],
)
async def test_containers_out_of_reach_are_left_alone(runtime, plugin, jobs, pod, why):
    await plugin.start(MACHINE, on_windows=True, jobs=jobs)
    apart = runtime.run("apart", windows(4), **pod)
    await plugin.placed(runtime.run("db", windows(4)))
    await runtime.listed()
    decision = plugin.engine.view.decision(apart.id)
    assert (decision.class_, apart.cpus) == (Class.UNTOUCHED, EMPTY)
    assert why in " ".join(reason.text for reason in decision.reasons)


async def test_a_later_container_with_no_limits_shows_that_the_pod_is_burstable(runtime, plugin, jobs):
    await plugin.start(MACHINE, on_windows=True, jobs=jobs)
    app = runtime.run("app", windows(4))
    assert (await plugin.placed(app)).class_ is Class.EXCLUSIVE
    runtime.add_container("sandbox-app", windows(memory=0), "sidecar")
    await until(lambda: app.cpus == MACHINE.online)
    assert plugin.engine.view.decision(app.id).class_ is Class.SHARED


async def test_a_container_goes_to_a_node_with_room_for_its_memory(runtime, plugin, jobs):
    small, large = MACHINE.nodes
    nodes = (replace(small, memory_bytes=8 << 30), replace(large, memory_bytes=64 << 30))
    await plugin.start(replace(MACHINE, nodes=nodes), on_windows=True, jobs=jobs)
    assert (await plugin.placed(runtime.run("light", windows(2)))).cpus <= small.cpus
    assert (await plugin.placed(runtime.run("heavy", windows(2, memory=32 << 30)))).cpus <= large.cpus
