"""A Helm install with default values does no harm. Every result is read from the guest's kernel.

An install takes a minute under emulation, so each test leaves the release for the next.
"""

import json
import re
import time

import pytest

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import (
    ALL_CPUS,
    NUMA_NODES,
    PROJECT,
    CommandFailed,
    burstable,
    container,
    eventually,
    guaranteed,
    pod,
)
from tests.e2e.harness.process import execute
from tests.e2e.harness.release import Release, load_image

EARLIER = "cdce623"
ALL_NODES = CpuSet.parse("0-1")
MIB = 1 << 20
SELECTED = {"example.com/pinning": "on"}
# The quotas that kubelet gives to a container and to its pod.
QUOTAS = {"db": ("200000", "200000"), "half": ("50000", "50000"), "web": ("max", "max")}


@pytest.fixture(scope="module")
def _release(node, _cluster, _plugin):
    load_image(node)
    _cluster.clear()
    _plugin.uninstall()
    release = Release(node, _cluster)
    yield release
    release.uninstall(check=False)
    _plugin.renew_access()


@pytest.fixture
def release(_release):
    yield _release
    print(log := _release.log())
    assert "Traceback" not in log


@pytest.fixture
def installed(release):
    release.upgrade()
    release.wait_ready()
    return release


def start_trio(release):
    """Runs a pinned pod, a Guaranteed one on the shared pool and a Burstable one, unless they run already."""
    release.cluster.start(guaranteed("db", 2), guaranteed("half", "500m"), burstable("web"))

    def placed():
        running = release.workloads()
        db, half, web = (running[name, "main"] for name in QUOTAS)
        assert (len(db.cpus), db.quota, db.pod_quota) == (2, "max", "max")
        assert half.cpus == web.cpus == ALL_CPUS - db.cpus
        return running

    eventually(lambda: len(release.workloads()) == 3)
    return eventually(placed)


def assert_released(release, before):
    def released():
        running = release.node.show("released")
        for name, quotas in QUOTAS.items():
            each = running[name, "main"]
            assert (each.pid, each.cpus, each.mems) == (before[name, "main"].pid, ALL_CPUS, ALL_NODES)
            assert (each.quota, each.pod_quota) == quotas
        return release.node.fence() == [ALL_CPUS, ALL_CPUS]

    eventually(released, every=3)


def memory_by_node(node, running):
    stat = node.cgroup_file(running.cgroup, "memory.numa_stat")
    return [int(size) for size in re.search(r"^anon N0=(\d+) N1=(\d+)", stat, re.M).groups()]


def hold(megabytes):
    """A script that touches that much memory and keeps it, as dd blocks on the full pipe."""
    return f"dd if=/dev/zero bs={megabytes}M count=1 | sleep inf"


def test_an_upgrade_widens_bound_memory_and_moves_nothing(node, release, tmp_path):
    execute("git", "-C", PROJECT, "archive", EARLIER, "--output", tmp_path / "tree.tar")
    execute("tar", "-C", tmp_path, "-xf", tmp_path / "tree.tar")
    load_image(node, EARLIER, tmp_path)
    release.upgrade(tmp_path, image={"tag": EARLIER})
    release.wait_ready()
    before, [old] = start_trio(release), release.plugins()
    assert before["db", "main"].mems == before["db", "main"].numa_nodes

    def places(running):
        return {key: (each.pid, each.cpus, each.quota, each.pod_quota) for key, each in running.items()}

    moments = []

    def widened():
        moments.append(places(running := release.workloads()))
        return running["db", "main"].mems == ALL_NODES

    release.upgrade()
    eventually(widened)
    release.wait_ready()
    assert widened() and release.plugins()[0].id != old.id
    assert all(moment == places(before) for moment in moments)


def test_a_dry_run_releases_the_node(installed):
    before = start_trio(installed)
    installed.configure(dryRun=True)
    assert_released(installed, before)
    installed.configure()
    start_trio(installed)


def test_memory_is_bound_only_where_the_operator_chose_that(node, installed):
    cluster, strict = installed.cluster, {"memory": "strict"}
    trusted = guaranteed("trusted", 1, namespace="kube-system", wants=strict)
    trusted = cluster.start(trusted, guaranteed("tenant", 1, wants=strict | {"align": "numa"}))
    assert (trusted.mems, node.container("tenant").mems) == (trusted.numa_nodes, ALL_NODES)
    installed.configure(strictMemory=True)
    eventually(lambda: "changed: strictMemory" in installed.log())
    plain = cluster.start(guaranteed("plain", 1))
    installed.configure()
    assert plain.mems == plain.numa_nodes
    eventually(lambda: node.container("plain").mems == ALL_NODES)
    cluster.delete("tenant", "plain")
    cluster.delete("trusted", namespace="kube-system")


@pytest.mark.parametrize(
    ("script", "megabytes"),
    [(hold(1400), 1400), ("dd if=/dev/zero of=/scratch/full bs=8M count=165; sleep inf", 1320)],
    ids=["its own memory", "an emptyDir"],
)
def test_nobody_is_killed_when_a_pod_crowds_a_pinned_pods_node(node, installed, script, megabytes):
    cluster, kills = installed.cluster, node.run("grep oom_kill /proc/vmstat")
    patient = f"until [ -e /dev/shm/go ]; do sleep 2; done; {hold(800)}"
    pinned = cluster.start(pod("pinned", container(cpu=2, memory="1Gi", script=patient)))
    home = pinned.numa_nodes.first
    assert len(pinned.cpus) == 2

    cpus = NUMA_NODES[home] & node.fence()[0]
    crowder = container(
        script=f"taskset -c {cpus.first} sh -c '{script}'",
        resources={"requests": {"memory": "1500Mi"}},
        volumeMounts=[{"name": "scratch", "mountPath": "/scratch"}],
    )
    crowder = cluster.start(
        pod("crowder", crowder, volumes=[{"name": "scratch", "emptyDir": {"medium": "Memory"}}])
    )
    eventually(lambda: int(node.cgroup_file(crowder.cgroup, "memory.current")) >= megabytes * MIB, every=3)
    node.run(f"touch /proc/{pinned.pid}/root/dev/shm/go")
    eventually(lambda: sum(memory_by_node(node, pinned)) >= 800 * MIB, every=3)

    print("the pinned pod's memory by node:", sizes := memory_by_node(node, pinned))
    assert sizes[1 - home] > 50 * MIB, "the node was not crowded"
    assert node.run("grep oom_kill /proc/vmstat") == kills
    assert [node.container(name).pid for name in ("pinned", "crowder")] == [pinned.pid, crowder.pid]
    cluster.delete("pinned", "crowder")


def test_kubelets_static_policy_is_seen_within_seconds(node, installed):
    [plugin] = installed.plugins()
    with node.static_policies():
        started = time.monotonic()
        eventually(lambda: "static CPU policy is on" in installed.log(), timeout=60)
        print(f"seen after {time.monotonic() - started:.0f} s")
        theirs = installed.cluster.start(guaranteed("theirs", 2))
        state = json.loads(node.read("/var/lib/kubelet/cpu_manager_state"))
        assert {"main": str(theirs.cpus)} in state["entries"].values()
        assert "NRI_TOPOLOGY" not in node.read(f"/proc/{theirs.pid}/environ")
        with pytest.raises(CommandFailed, match="static CPU policy"):
            installed.cli("doctor")
        installed.cluster.delete("theirs")
    start_trio(installed)
    assert installed.plugins()[0].id == plugin.id


def test_reserved_cpus_are_honoured_from_the_first_pod(node, installed):
    reserved = CpuSet.parse("0-3")
    with node.kubelet_with(reservedSystemCPUs=str(reserved)):
        eventually(lambda: "CPUs 4-15 can be made exclusive" in installed.log())
        # A new plugin that has no saved answer, as at the first install.
        node.run("rm /run/nri-topology/kubelet.json")
        installed.kubectl("rollout", "restart", "daemonset/nri-topology")
        installed.wait_ready()
        assert "reserved: 0-3" in installed.log().splitlines()[0]
        first = installed.cluster.start(guaranteed("first", 2))
        assert len(first.cpus) == 2 and not first.cpus & reserved
        installed.cluster.delete("first")


def test_without_configz_the_socket_and_a_mounted_file_stand_in(node, release):
    def log():  # `kubectl logs` is a debugging handler too
        return "".join(node.run(f"cat /var/log/containers/*{each.id}.log") for each in release.plugins())

    release.upgrade(kubelet={"configFile": "/etc/kubernetes/kubelet.yaml"})
    release.wait_ready()
    with node.kubelet_with(enableDebuggingHandlers=False, reservedSystemCPUs="0-3"):
        eventually(lambda: "reserved: 0-3" in log())
        release.upgrade()
        release.wait_ready()
        with node.static_policies():
            eventually(lambda: "static CPU policy is on" in log(), timeout=60)


def test_a_node_that_leaves_the_selector_is_released(installed):
    before = start_trio(installed)
    installed.upgrade(nodeSelector=SELECTED)
    assert_released(installed, before)
    eventually(lambda: not installed.plugins())


def test_rendered_hooks_do_nothing_and_reset_releases_the_node(node, installed):
    before = start_trio(installed)
    hooks = installed.template("--show-only=templates/reset*.yaml")
    installed.kubectl("apply", "-f", "-", input=hooks)
    try:
        installed.upgrade(image={"tag": "absent", "pullPolicy": "Never"})  # the plugin stops, and stays away
        eventually(lambda: not installed.plugins())
        installed.kubectl("wait", "--for=condition=Complete", "--timeout=200s", "job/nri-topology-reset-wait")
        eventually(
            lambda: "still installed" in installed.kubectl("logs", "ds/nri-topology-reset", "-c", "reset")
        )
        assert installed.workloads() == before
    finally:
        installed.kubectl("delete", "-f", "-", input=hooks)
    print(node.run("nri-topology reset"))
    assert_released(installed, before)


def test_an_uninstall_releases_the_node_and_a_resize_then_works(node, installed):
    before = start_trio(installed)
    installed.uninstall()
    assert_released(installed, before)
    installed.cluster.resize("db", 4)
    eventually(lambda: node.container("db").quota == "400000")
    db = node.container("db")
    assert (db.pid, db.cpus, db.pod_quota) == (before["db", "main"].pid, ALL_CPUS, "400000")
