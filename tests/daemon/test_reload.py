"""Changes to the config and to the machine while the daemon runs."""

from dataclasses import replace

from nri_plugin.daemon import reload
from nri_plugin.engine.engine import Engine
from nri_plugin.model.outputs import Topic
from nri_plugin.model.pod import NO_QUOTA
from nri_plugin.sim.hostroot import write_files, write_sysfs
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from tests.support.nri import eventually, grid

cpus = CpuSet.parse


def latest(notices, topic):
    return next((each for each in reversed(notices) if each.topic is topic), None)


async def test_a_change_with_no_reply_to_ride_on_still_arrives(boot):
    node = await boot(grid(1, 8), "fence: per-container")
    shared = await node.burstable("shared")
    node.sim.config.write_text("fence: per-container\nreservedCPUs: 0-2\nstrictReservation: true")
    await eventually(lambda: shared.cpus == cpus("3-7"))


async def test_a_configmaps_symlink_swap_is_seen(boot):
    node = await boot(grid(1, 8), daemon=False)
    volume = node.sim.config.parent

    def publish(version, text):
        write_files(volume / version, {"config.yaml": text})
        (volume / "..data_tmp").symlink_to(version)
        (volume / "..data_tmp").replace(volume / "..data")

    publish("..1", "{reservedCPUs: 0-1, strictReservation: true}")
    node.sim.config.unlink()
    node.sim.config.symlink_to("..data/config.yaml")
    await node.start_daemon()
    shared = await node.burstable("shared")
    assert shared.cpus == cpus("2-7")
    publish("..2", "{reservedCPUs: 0-3, strictReservation: true}")
    await eventually(lambda: shared.cpus == cpus("4-7"))


async def test_a_bad_config_leaves_the_old_one_in_force(boot, notices):
    node = await boot(grid(1, 8), "reservedCPUs: 0-3")
    node.sim.config.write_text("reservedCPU: 0")
    await eventually(lambda: (notice := latest(notices, Topic.CONFIG)) and not notice.ok)
    assert "reservedCPUs" in latest(notices, Topic.CONFIG).text
    assert (await node.start("a", 4)).cpus == cpus("4-7")
    node.sim.config.write_text("reservedCPUs: 0")
    await eventually(lambda: latest(notices, Topic.CONFIG).ok)
    assert (await node.status()).reserved == cpus("0")


async def test_the_fence_can_be_switched_off_and_on(boot):
    node = await boot(grid(1, 8))
    shared, first = await node.burstable("shared"), await node.start("first", 2)
    assert node.runtime.updates == 0
    node.sim.config.write_text("fence: per-container")
    await eventually(lambda: cpus(shared.spec.linux.resources.cpu.cpus) == cpus("0-7") - first.cpus)
    await first.pod.delete()
    await eventually(lambda: shared.cpus == cpus("0-7"))  # the fence lingers for a moment

    second = await node.start("second", 3)
    node.sim.config.write_text("fence: auto")
    fence = node.kubelet.cgroup("/kubepods/burstable") / "cpuset.cpus"
    await eventually(lambda: cpus(fence.read_text()) == cpus("0-7") - second.cpus)
    await node.burstable("carrier")  # widening a cpuset can wait for a reply to ride on
    assert shared.cpus == cpus("0-7") - second.cpus
    await node.runtime.synchronized()
    updates = node.runtime.updates
    await second.pod.delete()
    assert (shared.cpus, node.runtime.updates) == (cpus("0-7"), updates)


async def test_ending_a_dry_run_pins_what_is_running(boot):
    node = await boot(grid(1, 8), "dryRun: true")
    shared, pinned = await node.burstable("shared"), await node.start("a", 2)
    node.sim.config.write_text("dryRun: false")
    await eventually(lambda: len(pinned.cpus) == 2)
    assert (shared.cpus, pinned.quota) == (cpus("0-7") - pinned.cpus, NO_QUOTA)


async def test_kubelets_settings_are_read_as_it_restarts(boot, monkeypatch):
    monkeypatch.setattr(reload, "_NODE_SECONDS", 3600)
    node = await boot(grid(1, 8))
    container = await node.start("a", 2)
    reserved = container.cpus
    kubelet = node.sim.root / "var/lib/kubelet"
    write_files(kubelet, {"config.yaml": f"reservedSystemCPUs: '{reserved}'"})
    write_files(kubelet / "pod-resources", {"kubelet.sock": ""})
    await eventually(lambda: container.cpus & reserved == EMPTY)


async def test_a_container_leaves_a_cpu_that_goes_offline(boot):
    machine = grid(1, 8)
    node = await boot(machine)
    container = await node.start("a", 2)
    gone = CpuSet.of([container.cpus.first])
    write_sysfs(node.sim.root, replace(machine, online=machine.online - gone, offline=gone))
    await eventually(lambda: container.cpus & gone == EMPTY)
    assert len(container.cpus) == 2


async def test_a_config_on_which_the_engine_fails_is_rejected(boot, notices, monkeypatch, caplog):
    node = await boot(grid(1, 8), "reservedCPUs: 0-3")
    monkeypatch.setattr(Engine, "reconfigure", lambda *_, **__: 1 / 0)
    node.sim.config.write_text("reservedCPUs: 0")
    notice = await eventually(lambda: latest(notices, Topic.CONFIG))
    assert not notice.ok and "rejected" in notice.text
    assert (await node.status()).reserved == cpus("0-3")
    caplog.clear()
