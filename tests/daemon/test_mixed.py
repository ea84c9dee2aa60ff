"""A mixed container under the real daemon: through restarts, on CRI-O, and on the way back."""

import pytest

from nri_plugin.daemon.reset import Sockets, reset
from nri_plugin.runtime.nri import api_pb2 as api
from nri_plugin.sim.hostroot import write_files
from nri_plugin.sim.link import Release
from tests.support.nri import eventually, grid

MACHINE = grid(2, 8)
MIXED = {"cpus": "mixed"}


def pod_quota(container):
    return (container.pod.cgroup / "cpu.max").read_text().partition(" ")[0]


async def test_it_leaves_a_cpu_with_the_reply_that_pins_another_there(boot, event):
    node = await boot(MACHINE)
    db = await node.start("db", 2.5, wants=MIXED)
    home, pinned = db.cpus, await node.start("pinned", 2)
    assert pinned.cpus <= home == MACHINE.nodes[0].cpus and db.cpus == home - pinned.cpus
    assert (db.quota, pod_quota(db)) == (250_000, "250000")
    assert "also runs on the shared CPUs of NUMA node 0" in (await event("db", "Pinned"))["note"]


async def test_a_resized_one_keeps_its_cpus_through_a_restart(boot):
    node = await boot(MACHINE)
    db, hole = await node.start("db", 1.5, wants=MIXED), await node.start("hole", 2)
    await db.resize(4.5)
    await hole.pod.delete()
    await eventually(lambda: db.cpus == MACHINE.nodes[0].cpus)
    before, updates = await node.view("db"), node.runtime.updates
    await node.restart_daemon()
    assert (await node.view("db"), node.runtime.updates) == (before, updates)


@pytest.mark.parametrize("namespace", ["default", "kube-system"])
async def test_reset_gives_it_all_cpus_and_its_quota(boot, namespace):
    node = await boot(MACHINE)
    db = await node.start("db", 2.5, wants=MIXED, namespace=namespace)
    lifted = namespace == "kube-system"
    await eventually(lambda: (db.quota, pod_quota(db)) == ((-1, "max") if lifted else (250_000, "250000")))
    await node.stop_daemon()
    assert not (await reset(node.sim.root, Sockets(node.runtime.socket))).failures
    assert (db.cpus, db.quota, pod_quota(db)) == (MACHINE.online, 250_000, "250000")


async def test_after_a_restart_of_cri_o_its_shared_cpus_are_not_taken_for_its_size(boot):
    node = await boot(MACHINE, release=Release("cri-o", "1.33.0"))
    await node.start("filler", 7)
    db = await node.start("db", 2, wants=MIXED, namespace="kube-system")
    as_created = api.LinuxResources.FromString(db.spec.linux.resources.SerializeToString())
    await node.start("pinned", 2)
    before = await node.view("db")
    await node.stop_daemon()
    cgroup = node.kubelet.cgroup(db.spec.linux.cgroups_path)
    write_files(cgroup, {"cpuset.cpus": str(db.cpus), "cpu.max": "max 100000"})
    db.spec.linux.resources.CopyFrom(as_created)
    await node.start_daemon()
    assert (await node.view("db")).held == before.held and len(before.held) == 2


@pytest.mark.parametrize(("cpus", "wants"), [(2, {}), (2.5, MIXED)], ids=["exclusive", "mixed"])
@pytest.mark.parametrize("namespace", ["default", "kube-system"])
async def test_cri_o_is_believed_where_the_cgroup_cannot_be_seen(boot, cpus, wants, namespace):
    node = await boot(MACHINE, release=Release("cri-o", "1.33.0"))
    db = await node.start("db", cpus, wants=wants, namespace=namespace)
    before = db.cpus, db.quota, (await node.view("db")).held
    await node.restart_daemon()
    assert (db.cpus, db.quota, (await node.view("db")).held) == before and len(before[2]) == 2
