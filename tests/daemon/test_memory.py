"""Memory nodes are chosen and counted for all, and bound only where the operator says so."""

import asyncio

import pytest

from nri_plugin.report.admin_client import ask_explain
from nri_plugin.service import memory
from nri_plugin.sim.hostroot import write_files
from tests.support.nri import grid
from tests.support.rig import GIB, cpus

MACHINE = grid(2, 8)
BOTH = cpus("0-1")


def set_available(node, id_, free, cached=0):
    lines = {"MemTotal": 16 * GIB, "MemFree": free, "Inactive(file)": cached, "Shmem": 8 * GIB}
    text = "\n".join(f"Node {id_} {name}: {size >> 10:>12} kB" for name, size in lines.items())
    write_files(node.sim.root / f"sys/devices/system/node/node{id_}", {"meminfo": text})


@pytest.mark.parametrize(
    ("config", "namespace", "wants", "bound", "warned"),
    [
        ("", "default", {}, False, False),
        ("", "default", {"align": "numa"}, False, False),
        ("", "kube-system", {"align": "numa"}, False, False),
        ("alignment: single-numa-node", "default", {}, False, False),
        ("", "default", {"memory": "strict"}, False, True),
        ("", "kube-system", {"memory": " Strict"}, True, False),
        ("strictMemory: true", "default", {}, True, False),
        ("strictMemory: true", "default", {"memory": "strict"}, True, False),
        ("strictMemory: true", "default", {"memory": "local"}, False, False),
    ],
)
async def test_only_the_operator_binds_memory(boot, config, namespace, wants, bound, warned):
    node = await boot(MACHINE, config)
    db = await node.start("db", 2, namespace=namespace, wants=wants)
    for _ in range(2):
        view = await node.view("db")
        assert db.mems == (cpus("0") if bound else BOTH) and db.env["NRI_TOPOLOGY_MEMS"] == "0"
        assert (view.mems, view.memory_bound, bool(view.warnings)) == (cpus("0"), bound, warned)
        await node.restart_daemon()
    assert node.runtime.updates == 0


async def test_spilt_memory_is_counted_alike_after_a_restart(boot):
    node = await boot(grid(4, 4))
    await node.start("first", 1, memory=10 * GIB)
    await node.start("second", 8, memory=40 * GIB)
    before = (await node.status()).containers
    await node.restart_daemon()
    assert set((await node.status()).containers) == set(before)


async def test_memory_is_widened_once_it_is_no_longer_to_be_bound(boot):
    node = await boot(MACHINE, "strictMemory: true")
    db, web = await node.start("db", 2), await node.burstable("web", wants={"align": "numa"})
    assert len(db.mems) == len(web.mems) == 1
    node.sim.config.write_text("")
    await node.restart_daemon()
    assert (db.mems, web.mems, (await node.view("db")).mems) == (BOTH, BOTH, cpus("0"))


@pytest.mark.parametrize(
    ("reserved", "free", "cached", "chosen"),
    [(0, 4 * GIB, 0, 1), (0, GIB, 12 * GIB, 0), (1, GIB // 2, 0, 1), (1, 4 * GIB, 0, 0)],
    ids=["a tie", "page cache counts", "too little", "enough, on the node that is in use anyway"],
)
async def test_a_node_whose_memory_is_really_available_is_preferred(boot, reserved, free, cached, chosen):
    node = await boot(MACHINE, f"reservedCores: {reserved}")
    set_available(node, 0, free, cached)
    set_available(node, 1, 8 * GIB)
    assert (await node.start("db", 2)).cpus <= MACHINE.nodes[chosen].cpus


@pytest.mark.parametrize(
    ("folder", "text"),
    [
        ("", "anon N0=6000 N1=1000\nfile N0=0 N1=1000\nkernel_stack N0=0 N1=9999\nanon_thp N0=9999 N1=0"),
        ("/memory", "total=8 N0=6 N1=2\nfile=1 N0=0 N1=1\nanon=7 N0=6 N1=1"),
    ],
    ids=["v2", "v1"],
)
async def test_status_and_explain_give_the_share_that_is_local(boot, folder, text):
    node = await boot(MACHINE)
    db = await node.start("db", 2)
    assert (await node.view("db")).local_memory is None
    write_files(node.kubelet.cgroup(folder + db.spec.linux.cgroups_path), {"memory.numa_stat": text})
    assert (await node.view("db")).local_memory == 0.75
    [explained] = await ask_explain(node.sim.admin_socket, "default", "db")
    assert "75% of its memory is local to its CPUs" in explained.placement.reasons


async def test_a_bound_container_is_warned_while_its_node_is_short(event, boot, monkeypatch):
    monkeypatch.setattr(memory, "CHECK_SECONDS", 0.02)
    node = await boot(MACHINE, "strictMemory: true")
    for id_ in BOTH:
        set_available(node, id_, GIB // 2)
    db = await node.start("db", 2)
    await node.start("unbound", 2, wants={"memory": "local"})
    assert "bound to node 0" in (await event("db", "MemoryShort"))["note"]
    assert not (await node.view("unbound")).warnings
    # What it has already, it need not find again.
    write_files(
        node.kubelet.cgroup(db.spec.linux.cgroups_path), {"memory.numa_stat": f"anon N0={GIB * 3 // 4}"}
    )
    async with asyncio.timeout(20):
        while (await node.view("db")).warnings:
            await asyncio.sleep(0.02)
