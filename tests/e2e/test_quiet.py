"""Quiet CPUs: what the kernel keeps off them, and that all of it is undone."""

import pytest

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_CPUS, burstable, eventually, guaranteed

TRUSTED = {"namespace": "kube-system"}
SETTINGS = (
    "/proc/irq/*/smp_affinity_list /proc/irq/default_smp_affinity /sys/devices/virtual/workqueue/cpumask* "
    "/sys/devices/system/cpu/cpu*/power/pm_qos_resume_latency_us /sys/fs/cgroup/cpuset.cpus.isolated "
    "/sys/fs/cgroup/kubepods*/cpuset.cpus.{exclusive,effective,partition}"
)
# Each task that may run anywhere but on a single CPU of its own: its pid, whether it is ours, and its CPUs.
TASKS = """
import glob, os
for task in glob.glob("/proc/[0-9]*/task/*"):
    try:
        name, user = open(task + "/comm").read().strip(), bool(open(task + "/cmdline").read())
        if user or name.startswith("kworker/u"):
            print(task.split("/")[2], name.replace(" ", "_"), *os.sched_getaffinity(int(task.split("/")[4])))
    except OSError:
        pass
"""


def quiet(name, kinds="all", cpu=2):
    return guaranteed(name, cpu, wants={"quiet": kinds}, **TRUSTED)


def settings(node):
    return node.run(f"grep -H '' {SETTINGS}")


def is_isolated(node, running):
    return node.cgroup_file(running.cgroup, "cpuset.cpus.partition") == "isolated"


def network_interrupts(node):
    """By interrupt, its count on each CPU."""
    rows = [line.split() for line in node.read("/proc/interrupts").splitlines()]
    device = node.run("basename $(readlink -f /sys/class/net/en*/device)").strip()
    return {row[0][:-1]: [int(n) for n in row[1:17]] for row in rows if row[-1].startswith(device)}


def interrupts_under_traffic(node, cpus):
    before = network_interrupts(node)
    node.run("cat >/dev/null", input="x" * (4 << 20))
    return sum(
        counts[cpu] - before[irq][cpu] for irq, counts in network_interrupts(node).items() for cpu in cpus
    )


@pytest.mark.both_drivers
def test_interrupts_leave_a_quiet_container_and_not_a_pinned_one(node, cluster, plugin):
    control = cluster.start(guaranteed("control", 2, **TRUSTED))
    files = " ".join(f"/proc/irq/{irq}/smp_affinity_list" for irq in network_interrupts(node))
    node.run(f"echo {control.cpus} | tee {files}")
    try:
        noisy = interrupts_under_traffic(node, control.cpus)
        cluster.delete("control", **TRUSTED)

        dpdk = cluster.start(quiet("dpdk", "interrupts"))
        assert dpdk.cpus == control.cpus
        eventually(lambda: not CpuSet.parse(",".join(node.run(f"cat {files}").split())) & dpdk.cpus)
        interrupts_under_traffic(node, dpdk.cpus)  # an interrupt moves when it next fires
        silent = interrupts_under_traffic(node, dpdk.cpus)
        print(f"network interrupts on its CPUs: {noisy} if only pinned, {silent} if quiet")
        assert noisy > silent == 0

        cluster.delete("dpdk", **TRUSTED)
        eventually(lambda: set(node.run(f"cat {files}").split()) == {str(control.cpus)})
    finally:
        node.run(f"echo {ALL_CPUS} | tee {files}")


@pytest.mark.both_drivers
def test_nothing_else_may_run_on_an_isolated_partition(node, cluster, plugin):
    def intruders():
        rows = [line.split() for line in node.run("python3 -", input=TASKS).splitlines()]
        return [row[1] for row in rows if int(row[0]) != rt.pid and CpuSet.of(map(int, row[2:])) & rt.cpus]

    def is_quiet():
        assert is_isolated(node, rt)
        assert intruders() == []
        return {node.read(latency.format(cpu)) for cpu in rt.cpus} == {"n/a"}

    latency = "/sys/devices/system/cpu/cpu{}/power/pm_qos_resume_latency_us"
    rt = cluster.start(quiet("rt"), burstable("web"))
    eventually(is_quiet)
    assert f"NRI_TOPOLOGY_CPUS={rt.cpus}" in node.read(f"/proc/{rt.pid}/environ").split("\0")

    node.run(f"echo 0 >{latency.format(rt.cpus.first)}")
    plugin.kill()
    eventually(is_quiet)

    cluster.resize("rt", 4, **TRUSTED)
    rt = eventually(lambda: len((now := node.container("rt")).cpus) == 4 and now)
    eventually(is_quiet)

    cluster.delete("rt", **TRUSTED)
    assert len(cluster.start(guaranteed("next", 4)).cpus) == 4
    plugin.assert_agrees_with_kernel()


@pytest.mark.both_drivers
@pytest.mark.long
def test_twenty_quiet_pods_and_a_reset_leave_no_trace(node, cluster, stopped_plugin):
    before = settings(node)
    stopped_plugin.start()
    for first in range(0, 20, 4):
        names = [f"rt-{n}" for n in range(first, first + 4)]
        cluster.start(*(quiet(name) for name in names))
        eventually(lambda names=names: all(is_isolated(node, node.container(name)) for name in names))
        if first < 16:
            cluster.delete(*names, **TRUSTED)
    assert settings(node) != before

    stopped_plugin.uninstall()
    eventually(lambda: settings(node) == before)


@pytest.mark.both_drivers
def test_a_quiet_container_that_restarts_gets_its_partition_back(node, cluster, plugin):
    before = cluster.start(quiet("large", "balancing", cpu=8))
    eventually(lambda: is_isolated(node, before))
    node.run(f"kill -9 {before.pid}")
    after = eventually(lambda: (now := node.container("large")).pid != before.pid and now)
    assert len(after.cpus) == 8
    assert f"NRI_TOPOLOGY_CPUS={after.cpus}" in node.read(f"/proc/{after.pid}/environ").split("\0")
    eventually(lambda: is_isolated(node, after))
