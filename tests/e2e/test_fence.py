"""The cpuset on kubelet's QoS parents, and the rest of what we set on the host."""

import time

import pytest

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_CPUS, BUSY, best_effort, burstable, eventually, guaranteed

KUBELET_SYNC_SECONDS = 60


def set_cpus(node, cgroup, cpus):
    """As an operator would."""
    if cgroup.endswith(".slice"):
        node.run(f"systemctl set-property --runtime {cgroup.rpartition('/')[2]} AllowedCPUs={cpus}")
    else:
        node.run(f"echo {cpus} >/sys/fs/cgroup{cgroup}/cpuset.cpus")


@pytest.mark.both_drivers
def test_a_pinned_pod_updates_only_guaranteed_neighbours(node, cluster, plugin, runtime_events):
    cluster.start(burstable("web"), best_effort("batch"), guaranteed("half", "500m"))
    pinned = cluster.start(guaranteed("db", 4))

    running = node.containers(pause=True)
    for key in [("web", "main"), ("web", "-"), ("batch", "main"), ("batch", "-"), ("half", "main")]:
        assert running[key].cpus == ALL_CPUS - pinned.cpus, key
    assert (running["half", "main"].quota, running["half", "main"].pod_quota) == ("50000", "50000")

    cluster.delete("db")
    eventually(lambda: {each.cpus for each in node.containers().values()} == {ALL_CPUS})
    if node.containerd.startswith("1."):
        return  # it hides its raised timeout, so the plugin may not wait long enough for an emulated fence
    updated = runtime_events.updates()
    assert updated[running["web", "main"].id] == updated[running["batch", "main"].id] == 0
    assert updated[running["half", "main"].id] == 2


@pytest.mark.both_drivers
def test_the_fence_holds_through_restarts(node, cluster, plugin):
    pinned = cluster.start(guaranteed("db", 4), burstable("web"), best_effort("batch"))
    placed = eventually(lambda: (now := node.containers())["db", "main"].pod_quota == "max" and now)
    assert node.fence() == [ALL_CPUS - pinned.cpus] * 2

    def holds(through):
        assert node.containers() == placed, through
        print(f"{through}: shared containers on {placed['web', 'main'].cpus}, pinned on {pinned.cpus}")

    plugin.stop()  # so that nothing can be put down to a quick repair
    holds("plugin stopped")
    node.run("systemctl daemon-reload")
    holds("daemon-reload")
    node.restart("containerd")
    holds("containerd restarted")
    node.restart("kubelet")
    cluster.start(best_effort("witness"))  # shows that kubelet is at work again
    sync_due = time.monotonic() + KUBELET_SYNC_SECONDS
    cluster.delete("witness")
    holds("kubelet restarted")
    time.sleep(max(0, sync_due - time.monotonic()))
    holds("kubelet's periodic sync")
    plugin.start()
    holds("plugin started")


@pytest.mark.both_drivers
def test_a_changed_fence_is_repaired(node, cluster, plugin):
    pinned = cluster.start(guaranteed("db", 4), burstable("web"))
    set_cpus(node, node.qos_parents[0], ALL_CPUS)
    eventually(lambda: node.container("web").cpus == ALL_CPUS - pinned.cpus)


@pytest.mark.both_drivers
def test_cpus_go_offline_and_come_back(node, cluster, plugin):
    before = cluster.start(guaranteed("db", 2), burstable("web"), guaranteed("half", "500m"))
    lost = CpuSet.of([max(before.cpus), max(ALL_CPUS - before.cpus)])

    def settled(online):
        running = node.containers()
        pinned = running["db", "main"].cpus
        assert len(pinned) == 2 and pinned <= online
        assert running["web", "main"].cpus == running["half", "main"].cpus == online - pinned
        return pinned

    node.run(f"chcpu --disable {lost}")
    try:
        moved = eventually(lambda: settled(ALL_CPUS - lost))
    finally:
        node.run(f"chcpu --enable {lost}")
    assert eventually(lambda: settled(ALL_CPUS)) == moved


@pytest.mark.both_drivers
def test_the_mode_switches_both_ways(node, cluster, plugin):
    pinned = cluster.start(guaranteed("db", 4), burstable("web"))
    shared = ALL_CPUS - pinned.cpus

    plugin.configure({"fence": "per-container"})
    eventually(lambda: node.fence() == [ALL_CPUS] * 2)
    assert node.container("web").cpus == shared

    plugin.configure({})
    eventually(lambda: node.fence() == [shared] * 2)
    assert node.container("web").cpus == shared
    cluster.delete("db")
    eventually(lambda: node.container("web").cpus == ALL_CPUS)  # its own cpuset no longer holds it back


def test_isolation_survives_the_loss_of_dbus(node, cluster, plugin):
    if node.driver != "systemd":
        pytest.skip("only the systemd driver needs D-Bus")
    cluster.start(burstable("web"))
    with node.without_dbus():
        pinned = cluster.start(guaranteed("db", 4))
        assert node.container("web").cpus == ALL_CPUS - pinned.cpus
        eventually(lambda: any(event["type"] == "Warning" for event in cluster.events("localhost")))
    eventually(lambda: node.fence() == [ALL_CPUS - pinned.cpus] * 2)
    cluster.delete("db")
    eventually(lambda: node.container("web").cpus == ALL_CPUS)


def test_host_services_can_be_fenced_too(node, cluster, plugin):
    pinned = cluster.start(guaranteed("db", 4))
    assert node.service_cpus("kubelet") == ALL_CPUS
    plugin.configure({"fenceHostServices": True})
    eventually(lambda: node.service_cpus("kubelet") == ALL_CPUS - pinned.cpus)
    plugin.configure({})
    eventually(lambda: node.service_cpus("kubelet") == ALL_CPUS)


@pytest.mark.both_drivers
def test_a_busy_pinned_container_is_never_throttled(node, cluster, plugin):
    pinned = cluster.start(guaranteed("db", 1, BUSY), guaranteed("fraction", "100m", BUSY))
    control = node.container("fraction")
    eventually(lambda: node.container("db").pod_quota == "max")

    cgroups = {"container": pinned.cgroup, "pod": pinned.pod_cgroup, "shared control": control.cgroup}
    before = {name: node.cpu_stat(cgroup) for name, cgroup in cgroups.items()}
    eventually(lambda: node.cpu_stat(pinned.cgroup)["usage_usec"] > before["container"]["usage_usec"] + 10e6)
    throttled = {}
    for name, cgroup in cgroups.items():
        after = node.cpu_stat(cgroup)
        throttled[name] = after["nr_throttled"] - before[name]["nr_throttled"]
        used = (after["usage_usec"] - before[name]["usage_usec"]) / 1e6
        limit = node.cgroup_file(cgroup, "cpu.max")
        print(f"{name}: cpu.max {limit}; {throttled[name]} throttled periods in {used:.1f} s of CPU")
    assert throttled["container"] == throttled["pod"] == 0 < throttled["shared control"]


@pytest.mark.both_drivers
def test_reset_restores_an_operators_values_and_kills_nothing(node, cluster, stopped_plugin):
    cluster.start(burstable("web"))
    earlier = {node.qos_parents[0]: "0-13", "/system.slice": "0-14"}
    for cgroup, cpus in earlier.items():
        set_cpus(node, cgroup, cpus)
    try:
        config = {"fenceHostServices": True, "platform": {"pods": [{"namespaces": ["kube-system"]}]}}
        stopped_plugin.start(config)
        pinned = cluster.start(guaranteed("db", 4), best_effort("dns", namespace="kube-system"))
        eventually(lambda: node.container("db").pod_quota == "max")
        assert not (node.container("web").cpus | node.service_cpus("kubelet")) & pinned.cpus
        pids = {key: each.pid for key, each in node.containers().items()}

        stopped_plugin.stop()
        print(stopped_plugin.reset())
        assert {cgroup: node.cgroup_file(cgroup, "cpuset.cpus") for cgroup in earlier} == earlier
        assert node.fence() == [CpuSet.parse("0-13"), ALL_CPUS]
        assert node.container("db").pod_quota == "400000"
        assert {key: each.pid for key, each in node.containers().items()} == pids
    finally:
        stopped_plugin.uninstall()
        cluster.clear()  # the kernel will not empty the cpuset of a cgroup that has processes
        for cgroup in earlier:
            set_cpus(node, cgroup, ALL_CPUS)
            set_cpus(node, cgroup, "")
