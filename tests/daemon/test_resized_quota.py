"""A resized pinned container keeps its quota in the runtime's record, and has none in the kernel."""

import pytest

from nri_plugin.daemon.reset import Sockets, reset
from nri_plugin.service import quota
from nri_plugin.sim.hostroot import write_files
from tests.support.nri import eventually, grid


@pytest.fixture
async def resized(boot, monkeypatch):
    """A container that has grown from 2 CPUs to 3, on a runtime that writes each update to its cgroup."""
    monkeypatch.setattr(quota, "POLL_SECONDS", 0.05)
    node = await boot(grid(1, 8))
    db = await node.start("db", 2)
    cgroup, write = node.kubelet.cgroup(db.spec.linux.cgroups_path), node.runtime._write

    def write_through(update):
        write(update)
        if update.container_id == db.spec.id and update.linux.resources.cpu.HasField("quota"):
            write_files(cgroup, {"cpu.max": f"{db.quota if db.quota > 0 else 'max'} 100000"})

    def in_kernel():
        return (cgroup / "cpu.max").read_text().partition(" ")[0]

    monkeypatch.setattr(node.runtime, "_write", write_through)
    write_files(cgroup, {"cpu.max": "300000 100000"})
    await db.resize(3)
    await eventually(lambda: in_kernel() == "max")
    return node, db, cgroup, in_kernel


async def test_the_record_shows_the_new_limit_and_a_later_update_throttles_nothing(resized):
    node, db, cgroup, in_kernel = resized
    write_files(cgroup, {"cpu.max": "300000 100000"})
    await eventually(lambda: in_kernel() == "max")
    assert (len(db.cpus), db.quota, (await node.view("db")).warnings) == (3, 300_000, ())


@pytest.mark.parametrize("config", ["liftQuota: false", "dryRun: true"])
@pytest.mark.parametrize("by", ["reload", "restart"])
async def test_the_kernel_gets_its_quota_back(resized, config, by):
    node, _, _, in_kernel = resized
    if by == "restart":
        await node.stop_daemon()
    node.sim.config.write_text(config)
    if by == "restart":
        await node.start_daemon()
    await eventually(lambda: in_kernel() == "300000")


async def test_reset_gives_the_kernel_its_quota_back(resized):
    node, _, _, in_kernel = resized
    await node.stop_daemon()
    assert not (await reset(node.sim.root, Sockets(node.runtime.socket))).failures
    assert in_kernel() == "300000"


async def test_the_runtime_lifts_a_quota_whose_cgroup_cannot_be_seen(boot, monkeypatch):
    monkeypatch.setattr(quota, "STATUS_SECONDS", 0.5)
    db = await (await boot(grid(1, 8))).start("db", 2)
    await db.resize(3)
    assert db.quota == 300_000
    await eventually(lambda: db.quota == -1)
