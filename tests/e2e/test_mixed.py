"""Mixed containers and housekeeping, as the kernel sees them."""

import time

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_CPUS, BUSY, NUMA_NODES, burstable, eventually, guaranteed
from tests.e2e.test_quiet import network_interrupts

TRUSTED = {"namespace": "kube-system"}
MIXED = {"cpus": "mixed"}
TWO_PROCESSES = "sleep inf & exec sleep inf"


def variable(node, running, name):
    environment = node.read(f"/proc/{running.pid}/environ").split("\0")
    return next(CpuSet.parse(each.partition("=")[2]) for each in environment if each.startswith(f"{name}="))


def allowed(node, pid):
    return CpuSet.parse(node.run(f"grep Cpus_allowed_list /proc/{pid}/status").split()[1])


def default_for_interrupts(node):
    return CpuSet(int(node.read("/proc/irq/default_smp_affinity").replace(",", ""), 16))


def test_a_mixed_container_follows_the_pool_and_keeps_its_own_cpus(node, cluster, plugin):
    db = cluster.start(
        guaranteed("db", "2500m", TWO_PROCESSES, wants=MIXED, labels={"app": "db"}), burstable("web")
    )
    own, shared = (variable(node, db, f"NRI_TOPOLOGY_{name}") for name in ("CPUS", "SHARED_CPUS"))
    [home] = [cpus for cpus in NUMA_NODES if own <= cpus]
    assert (len(own), shared, db.cpus) == (2, home - own, home)
    assert (db.quota, db.pod_quota) == ("250000", "250000")
    assert node.container("web").cpus == ALL_CPUS - own
    [poller] = set(node.cgroup_file(db.cgroup, "cgroup.procs").split()) - {str(db.pid)}
    node.run(f"python3 -c 'import os; os.sched_setaffinity({poller}, [{own.first}])'")

    beside = cluster.start(
        guaranteed("beside", 2, wants={"affinity": "[{level: numa, matchLabels: {app: db}}]"})
    )
    node.show("a pinned pod has come")
    assert beside.cpus <= shared and node.container("db").cpus == home - beside.cpus
    assert list(allowed(node, poller)) == [own.first]

    cluster.resize("db", "3500m")
    eventually(lambda: node.container("db").quota == "350000")
    grown = eventually(lambda: len(gone := ALL_CPUS - node.container("web").cpus - beside.cpus) == 3 and gone)
    assert own <= grown <= node.container("db").cpus
    before = node.show("resized")
    plugin.kill()
    said = plugin.assert_agrees_with_kernel()["db", "main"]
    assert (said["class"], CpuSet.parse(said["cpus"]) - CpuSet.parse(said["sharedCpus"])) == ("mixed", grown)
    assert node.containers() == before

    cluster.delete("beside")
    eventually(lambda: node.container("db").cpus == home)
    assert list(allowed(node, poller)) == [own.first]

    plugin.configure({"dryRun": True})
    eventually(lambda: {each.cpus for each in node.containers().values()} == {ALL_CPUS})
    assert node.container("db").quota == "350000"


def test_an_untrusted_mixed_container_gets_no_more_time_than_its_limit(node, cluster, plugin):
    greedy = cluster.start(guaranteed("greedy", "1100m", f"({BUSY}) & ({BUSY}) & {BUSY}", wants=MIXED))
    assert len(greedy.cpus) == 8
    started, before = time.monotonic(), node.cpu_stat(greedy.cgroup)
    time.sleep(10)
    after = node.cpu_stat(greedy.cgroup)
    used = (after["usage_usec"] - before["usage_usec"]) / 1e6 / (time.monotonic() - started)
    throttled = after["nr_throttled"] - before["nr_throttled"]
    print(f"three busy loops used {used:.2f} CPUs, and were throttled in {throttled} periods")
    cluster.delete("greedy")
    assert throttled and used < 1.1 * 1.1


def test_only_the_exclusive_cpus_are_quiet_and_the_shared_ones_stay(node, cluster, plugin):
    dpdk = cluster.start(guaranteed("dpdk", 2, wants=MIXED | {"quiet": "all"}, **TRUSTED))
    own, home = variable(node, dpdk, "NRI_TOPOLOGY_CPUS"), dpdk.cpus
    eventually(lambda: default_for_interrupts(node) == ALL_CPUS - own)
    workqueues = "/sys/devices/virtual/workqueue/cpumask"
    eventually(lambda: CpuSet(int(node.read(workqueues), 16)) == ALL_CPUS - own)
    latency = "grep -l n/a /sys/devices/system/cpu/cpu*/power/pm_qos_resume_latency_us | tr -dc '0-9\n'"
    eventually(lambda: CpuSet.of(map(int, node.run(latency).split())) == own)
    dpdk = eventually(lambda: (now := node.container("dpdk")).pod_quota == "max" and now)
    assert (len(dpdk.cpus), dpdk.quota) == (8, "max")

    # Another container's partition takes its CPUs out of every other cpuset.
    rt = cluster.start(guaranteed("rt", 4, wants={"quiet": "balancing"}, **TRUSTED))
    eventually(lambda: node.cgroup_file(rt.cgroup, "cpuset.cpus.partition") == "isolated")
    assert rt.cpus <= home and node.show("beside a partition")["dpdk", "main"].cpus == home - rt.cpus
    cluster.delete("rt", **TRUSTED)
    eventually(lambda: node.container("dpdk").cpus == home)

    cluster.delete("dpdk", **TRUSTED)
    eventually(lambda: default_for_interrupts(node) == CpuSet(int(node.read(workqueues), 16)) == ALL_CPUS)


def test_housekeeping_leaves_interrupts_on_the_first_core(node, cluster, plugin):
    files = " ".join(f"/proc/irq/{irq}/smp_affinity_list" for irq in network_interrupts(node))
    node.run(f"echo {ALL_CPUS} | tee {files}")
    crios = {"irq-load-balancing.crio.io": "housekeeping"}
    running = cluster.start(guaranteed("ran", 4, annotations=crios, **TRUSTED))
    first = running.cpus.first
    core = CpuSet.parse(node.read(f"/sys/devices/system/cpu/cpu{first}/topology/thread_siblings_list"))
    assert variable(node, running, "OPENSHIFT_HOUSEKEEPING_CPUS") == core and len(core) == 2
    rest = ALL_CPUS - (running.cpus - core)
    eventually(lambda: set(node.run(f"cat {files}").split()) == {str(rest)})
    assert default_for_interrupts(node) == rest

    cluster.delete("ran", **TRUSTED)
    eventually(lambda: set(node.run(f"cat {files}").split()) == {str(ALL_CPUS)})
