"""Locality in the real daemon, on plain files and a simulated clock."""

import asyncio
import json
import shutil
import sys

import pytest

from nri_plugin.daemon import main as daemon
from nri_plugin.daemon.reset import Sockets, reset
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Abilities
from nri_plugin.locality import policy
from nri_plugin.locality.keeper import LocalityKeeper
from nri_plugin.model.config import parse_config
from nri_plugin.model.outputs import Topic
from nri_plugin.model.pod import DeviceReport, QoS
from nri_plugin.report.admin_client import ask_explain
from nri_plugin.service.ports import DeviceLookup, Host
from nri_plugin.sim.hostroot import CGROUPS, write_files
from nri_plugin.sim.kubelet import Size
from nri_plugin.sim.load import SimLoad
from nri_plugin.support.tasks import Clock
from nri_plugin.topology.shapes import Shape
from tests.support.command import command
from tests.support.nri import eventually, running, service_of

MACHINE = Shape(2, 1, 4, 16, 2, 64).build()  # two NUMA nodes, each with four caches of eight CPUs
ON = "locality: {enabled: true}\n"
SETTLE = 8  # seconds


@pytest.fixture
def start(boot, monkeypatch):
    """Makes a node whose `clock` is a SimLoad, and on which pods narrow sooner."""
    monkeypatch.setattr(policy, "START", 5)

    async def start(config=ON, machine=MACHINE, psi=True):
        node = await boot(machine, config, daemon=False)
        node.clock = SimLoad(node.kubelet, psi=psi)
        await node.start_daemon()
        return node

    return start


async def narrowed(node, name="web", use=0.1, cpus=0.1, **details):
    container = await node.start(name, cpus, **{"qos": QoS.BURSTABLE} | details)
    node.clock.use(container, use)
    await node.clock.run(SETTLE)
    return container


async def reconfigure(node, config, notices):
    before = sum(each.topic is Topic.CONFIG for each in notices)
    node.sim.config.write_text(config)
    await eventually(lambda: sum(each.topic is Topic.CONFIG for each in notices) > before)
    await node.clock.run(1)


async def reasons(node, pod):
    explanations = await ask_explain(node.sim.admin_socket, "default", pod)
    return "\n".join(explanations[0].placement.reasons)


@pytest.mark.parametrize("psi", [True, False])
async def test_a_pod_starts_wide_narrows_and_widens_when_it_waits(start, psi):
    node = await start(psi=psi)
    web = await node.burstable("web")
    node.clock.use(web, 0.5)
    await node.clock.run(3)
    assert web.cpus == MACHINE.online and "just started" in await reasons(node, "web")
    await node.clock.run(SETTLE)
    assert web.cpus in MACHINE.l3 and (await node.view("web")).cpus == web.cpus

    node.clock.use(web, 12)
    await node.clock.run(1)
    assert len(web.cpus) >= 24 and "had to wait" in await reasons(node, "web")
    assert (node.runtime.updates, web.spec.linux.resources.cpu.cpus, len(web.mems)) == (0, "", 2)


@pytest.mark.parametrize("counted_by", ["pod", "container"])
async def test_throttling_is_not_waiting(start, counted_by):
    node = await start()
    half = await narrowed(node, cpus=0.5, qos=QoS.GUARANTEED)
    home, advance = half.cpus, node.clock.advance

    def count_in_container(seconds):
        advance(seconds)
        usage, throttling = (half.pod.cgroup / "cpu.stat").read_text().splitlines()
        write_files(half.pod.cgroup, {"cpu.stat": f"{usage}\nthrottled_usec 0"})
        write_files(half.pod.cgroup / half.spec.id, {"cpu.stat": f"{usage}\n{throttling}"})

    if counted_by == "container":
        node.clock.advance = count_in_container
        await node.clock.run(1)
    node.clock.use(half, 4)
    await node.clock.run(3)
    assert half.cpus == home and home in MACHINE.l3


@pytest.mark.parametrize("qos", [QoS.BURSTABLE, QoS.GUARANTEED])
async def test_pinned_pods_take_any_cache_and_its_pods_move_at_once(start, qos):
    node = await start(ON + "reservedCPUs: ''")
    web = await narrowed(node, qos=qos)
    home, db = web.cpus, None
    while not (db and db.cpus == home):
        db = await node.start("db", 8, wants={"align": "l3"})
    await eventually(lambda: web.cpus in MACHINE.l3 and web.cpus != home)


async def test_a_resize_or_a_new_container_widens_at_once(start):
    node = await start()
    web = await narrowed(node, cpus=1.5, qos=QoS.GUARANTEED)
    await web.resize(12.5)
    await eventually(lambda: len(web.cpus) == 16)
    await web.resize(4)
    await eventually(lambda: not (web.pod.cgroup / "cpuset.cpus").read_text().strip())
    assert web.cpus == (await node.view("web")).cpus and len(web.cpus) == 4

    app = await narrowed(node, "app")
    sidecar = await app.pod.start("sidecar", Size(0.1))
    await eventually(lambda: len(sidecar.cpus) == 60)
    await node.clock.run(SETTLE)
    assert app.cpus == sidecar.cpus and len(app.cpus) <= 8


@pytest.mark.parametrize("back_off", [0, 2])
async def test_a_container_restarts_wide_in_a_pod_that_has_no_pause_process(start, back_off):
    node = await start()
    web = await narrowed(node)
    await web.stop()
    write_files(web.pod.cgroup, {"cgroup.events": "populated 0"})
    await node.clock.run(back_off)
    again = await web.pod.start("main", web.size)
    await eventually(lambda: again.cpus == MACHINE.online)


async def test_pods_that_are_not_ordinary_are_left_alone(start):
    node = await start(ON + "platform: {pods: [{namespaces: [kube-system]}]}")
    others = [
        await node.burstable("none", wants={"locality": " None"}),
        await node.burstable("kata", handler="kata-qemu"),
        await node.burstable("confined", wants={"align": "numa"}),
        await node.burstable("dns", namespace="kube-system"),
        await node.start("pinned", 2),
        await node.burstable("theirs"),
    ]
    write_files(others[-1].pod.cgroup, {"cpuset.cpus": "8-23"})
    for each in others:
        node.clock.use(each, 0.1)
    before = [each.cpus for each in others]
    web = await narrowed(node)
    await node.clock.run(11)
    assert len(web.cpus) <= 8 and [each.cpus for each in others] == before
    assert "locality.topology.nri.io: none" in await reasons(node, "none")
    assert "something else has set" in await reasons(node, "theirs")


async def test_a_pod_keeps_beside_its_devices_and_away_from_anti_affinity(start, monkeypatch):
    reports = {"gpu": DeviceReport({1: 1}), "lost": DeviceReport(unlocated=("its NIC",))}
    monkeypatch.setattr(
        daemon.DeviceLocator, "report", lambda _, pod, c: reports.get(pod.name, DeviceReport())
    )
    node = await start()
    gpu, lost = await narrowed(node, "gpu"), await narrowed(node, "lost")
    assert gpu.cpus <= MACHINE.nodes[1].cpus and gpu.cpus in MACHINE.l3 and lost.cpus == MACHINE.online
    assert "beside its devices" in await reasons(node, "gpu")

    noisy = [await narrowed(node, f"noisy-{n}", labels={"app": "noisy"}) for n in range(4)]
    db = await node.start("db", 2, wants={"anti-affinity": "[{level: numa, matchLabels: {app: noisy}}]"})
    await node.clock.run(1)
    [own] = [each.cpus for each in MACHINE.nodes if each.cpus & db.cpus]
    assert all(len(each.cpus) == 8 and not each.cpus & own for each in noisy)


@pytest.mark.parametrize("file", ["cpu.stat", "cpu.pressure", "stat"])
@pytest.mark.parametrize("damage", ["garbage", "folder", "missing"])
async def test_counters_that_cannot_be_read_mean_wide(start, file, damage):
    node = await start()
    web = await narrowed(node)
    path = (node.sim.root / "proc" if file == "stat" else web.pod.cgroup) / file
    node.clock.advance = lambda seconds: setattr(node.clock, "_now", node.clock.now() + seconds)
    path.unlink()
    if damage != "missing":
        path.mkdir() if damage == "folder" else path.write_bytes(b"cpu0 \xff usage_usec some total=")
    await node.clock.run(2)
    assert (web.cpus == MACHINE.online) != ((file, damage) == ("cpu.pressure", "missing"))
    assert ("proc/stat cannot be read" in (await node.status()).locality.trouble) == (file == "stat")


@pytest.mark.parametrize("config", ["", ON + "dryRun: true", "locality: {enabled: true, holdout: 100%}"])
async def test_switching_it_off_lets_go(start, notices, config):
    node = await start()
    web = await narrowed(node)
    await reconfigure(node, config, notices)
    assert web.cpus == MACHINE.online
    assert not (node.sim.root / "run/nri-topology/pod-homes.json").exists()
    assert ((await node.status()).locality is None) == (config == "")


async def test_a_dry_run_shows_what_it_would_do(start):
    node = await start(ON + "dryRun: true")
    web = await narrowed(node)
    assert (await node.view("web")).cpus in MACHINE.l3
    assert not (web.pod.cgroup / "cpuset.cpus").exists()
    assert not (node.sim.root / "run/nri-topology/pod-homes.json").exists()


@pytest.mark.parametrize("then", ["stop", "back", "back with it off", "reset"])
async def test_a_plugin_that_stops_or_was_killed_lets_go(start, monkeypatch, then):
    node = await start()
    web = await narrowed(node)
    with monkeypatch.context() as patch:
        if then != "stop":
            patch.setattr(LocalityKeeper, "_let_go", lambda self: asyncio.sleep(0))
        await node.stop_daemon()
    assert (web.cpus == MACHINE.online) == (then == "stop")
    if then == "reset":
        assert not (await reset(node.sim.root, Sockets(node.runtime.socket))).failures
    elif then != "stop":
        node.sim.config.write_text(ON if then == "back" else "")
        await node.start_daemon()
    await eventually(lambda: web.cpus == MACHINE.online)
    await eventually(lambda: not (node.sim.root / "run/nri-topology/pod-homes.json").exists())


async def test_a_pod_goes_to_the_node_that_has_its_memory(start):
    node = await start()
    web = await node.burstable("web")
    write_files(web.pod.cgroup, {"memory.numa_stat": f"anon N0={1 << 20} N1={1 << 30}"})
    node.clock.use(web, 1)
    await node.clock.run(SETTLE)
    assert web.cpus <= MACHINE.nodes[1].cpus


async def test_on_cgroup_v1_it_says_that_it_is_off(boot, notices):
    node = await boot(MACHINE, ON, daemon=False)
    shutil.rmtree(node.sim.root / CGROUPS)
    (node.sim.root / CGROUPS / "cpuset").mkdir(parents=True)
    await node.start_daemon()
    assert (await node.status()).locality.trouble == "it is off: this node uses cgroup v1"
    assert [each.ok for each in notices if each.topic is Topic.LOCALITY] == [False]


async def test_status_draws_the_caches_and_moves_post_no_event(start, notices, monkeypatch):
    decisions = []
    monkeypatch.setattr(daemon.ApiJobs, "decided", lambda _, decision: decisions.append(decision))
    node = await start()
    web = await node.burstable("web")
    node.clock.use(web, 2)
    await node.clock.run(1)
    said = len(decisions), len(notices)
    await node.clock.run(SETTLE)
    assert web.cpus in MACHINE.l3 and (len(decisions), len(notices)) == said

    def status(*more):
        return asyncio.to_thread(command, "status", "--admin-socket", node.sim.admin_socket, *more)

    assert "[##        ]      2.0/8  default/web" in (await status()).out
    [cache] = [
        each for each in json.loads((await status("-o", "json")).out)["locality"]["caches"] if each["pods"]
    ]
    assert (cache["cpus"], cache["load"], cache["pods"]) == (str(web.cpus), 2, ["default/web"])


async def test_metrics_compare_a_workloads_placed_and_held_out_replicas(start, monkeypatch):
    switches = []
    monkeypatch.setattr(
        daemon, "LocalitySwitch", lambda cls=daemon.LocalitySwitch: switches.append(cls()) or switches[0]
    )
    node = await start("locality: {enabled: true, holdout: 50%}")
    replicas = [
        await node.burstable(f"web-5d9c7-x{n}", labels={"pod-template-hash": "5d9c7"}) for n in range(12)
    ]
    for each in replicas:
        node.clock.use(each, 0.5)
    await node.clock.run(SETTLE)
    values = {family.name: family.values for family in switches[0].families()}
    held_out = sum(each.cpus == MACHINE.online for each in replicas)
    assert 0 < held_out < 12
    assert values["locality_pods"] == {("narrow",): 12 - held_out, ("wide",): 0, ("held-out",): held_out}
    for group in "placed", "held-out":
        key = "default", "web", group
        assert values["locality_cpu_seconds_total"][key] == values["locality_pod_seconds_total"][key] / 2 > 0
    for each in replicas:
        await each.pod.delete()
    await node.clock.run(1)
    assert not switches[0].families()[-1].values


async def test_while_it_is_off_none_of_it_is_loaded(boot):
    node = await boot(MACHINE, daemon=False)
    command = node.sim.command()
    async with node.sim.process(sys.executable, "-X", "importtime", *command[1:]) as process:
        await node.burstable("web")
        assert "locality" not in str((await node.view("web")).reasons)
        process.terminate()
        await process.wait()
    imported = node.sim.log.read_text()
    assert "nri_plugin.daemon.main" in imported and "locality" not in imported and "pod_homes" not in imported


async def test_a_profile_can_leave_pods_on_the_whole_pool(start):
    node = await start(ON + "profiles: [{name: jvm, matchLabels: {app: jvm}, defaults: {locality: none}}]")
    jvm, web = await narrowed(node, "jvm", labels={"app": "jvm"}), await narrowed(node)
    assert jvm.cpus == MACHINE.online and web.cpus in MACHINE.l3


async def test_without_cgroups_it_says_that_it_is_off(tmp_path):
    engine = Engine(MACHINE, parse_config(ON), abilities=Abilities(intercept=False, cgroups=False))
    keeper = LocalityKeeper(service_of(engine, Host(), []), tmp_path, DeviceLookup(), Clock())
    async with running(keeper.run()):
        await eventually(lambda: "Windows" in keeper.overview().trouble)
    assert not [*tmp_path.iterdir()]


async def test_a_mixed_container_is_left_its_whole_numa_node(start):
    node = await start()
    web = await narrowed(node)
    db = await narrowed(node, "db", use=2, cpus=2.5, qos=QoS.GUARANTEED, wants={"cpus": "mixed"})
    assert db.cpus in [each.cpus for each in MACHINE.nodes]
    assert len(web.cpus) <= 8 and not web.cpus & (await node.view("db")).held
