"""Platform pods in a cgroup of their own."""

import json

import pytest

from tests.e2e.harness import (
    ALL_CPUS,
    RESERVED,
    SOAK,
    best_effort,
    burstable,
    container,
    eventually,
    lab,
    pod,
)

PLATFORM = {"platform": {"pods": [{"namespaces": ["kube-system"]}]}}


def platform_children(node):
    return node.run(f"find /sys/fs/cgroup{node.top_level('platform')} -mindepth 1 -type d").split()


@pytest.mark.short
def test_a_platform_container_is_moved_and_still_works(node, cluster, plugin):
    plugin.configure(PLATFORM)
    limited = container(cpu="500m", script="echo hello; exec sleep inf")
    dns = cluster.start(pod("dns", limited, namespace="kube-system"))
    assert (dns.pod_cgroup, dns.cpus, dns.quota) == (node.top_level("platform"), RESERVED, "50000")
    assert node.cgroup_file(dns.cgroup, "memory.max") == str(64 << 20)
    weight = node.cgroup_file(node.top_level("kubepods"), "cpu.weight")
    eventually(lambda: node.cgroup_file(dns.pod_cgroup, "cpu.weight") == weight)

    assert cluster.kubectl("logs", "-n", "kube-system", "dns") == "hello\n"
    said = cluster.kubectl("exec", "-n", "kube-system", "dns", "--", "cat", "/proc/self/status")
    assert f"Cpus_allowed_list:\t{RESERVED}\n" in said


@pytest.mark.both_drivers
def test_stats_and_oom_reports_still_work(node, cluster, plugin):
    plugin.configure(PLATFORM)
    greedy = container(cpu="900m", memory="32Mi", script="sleep 5; exec tail /dev/zero")
    cluster.apply(pod("greedy", greedy, namespace="kube-system", restartPolicy="Never"))
    assert cluster.start(best_effort("dns", namespace="kube-system")).pod_cgroup == node.top_level("platform")

    def ending():
        statuses = cluster.get("pod", "-n", "kube-system", "greedy")["status"].get("containerStatuses", [])
        return statuses and statuses[0]["state"].get("terminated")

    assert eventually(ending)["reason"] == "OOMKilled"

    def stats():
        pods = json.loads(lab("kubelet", "/stats/summary?only_cpu_and_memory=true"))["pods"]
        return [each for pod in pods if pod["podRef"]["name"] == "dns" for each in pod["containers"] or []]

    (main,) = eventually(stats, every=5)
    assert main["cpu"]["usageCoreNanoSeconds"] > 0
    assert main["memory"]["workingSetBytes"] > 0


def test_a_namespace_label_selects_and_a_pods_own_label_does_not(node, cluster, plugin):
    label = {"app.starlingx.io/component": "platform"}
    cluster.namespace("infra", label)
    plugin.configure({"platform": {"pods": [{"namespaceLabels": label}]}})
    cluster.start(best_effort("impostor", labels=label))
    assert cluster.start(best_effort("agent", namespace="infra")).pod_cgroup == node.top_level("platform")
    assert node.container("impostor").cgroup.startswith(node.top_level("kubepods"))


def test_one_that_was_running_before_us_is_pinned_and_reported(node, cluster, stopped_plugin):
    before = cluster.start(best_effort("dns", namespace="kube-system"), best_effort("batch"))
    stopped_plugin.start(PLATFORM | {"strictReservation": True})
    eventually(lambda: node.container("dns").cpus == RESERVED)
    assert node.container("dns").cgroup == before.cgroup
    assert node.container("batch").cpus == ALL_CPUS - RESERVED
    assert cluster.start(burstable("web")).cpus == ALL_CPUS - RESERVED
    assert "restart" in " ".join(stopped_plugin.status()["dns", "main"]["reasons"])

    node.run(f"kill -9 {before.pid}")
    eventually(lambda: node.container("dns").pod_cgroup == node.top_level("platform"))
    assert node.container("dns").cpus == RESERVED
    eventually(lambda: node.fence() == [ALL_CPUS - RESERVED] * 2)


@pytest.mark.long
def test_pods_that_come_and_go_leave_no_cgroup_behind(node, cluster, plugin):
    pods = 30 * SOAK
    plugin.configure(PLATFORM)
    placed_before = plugin.metric("placements_total", '"platform"')
    template = pod("", container(script="true"), restartPolicy="Never")["spec"]
    spec = {"completions": pods, "parallelism": 4, "template": {"spec": template}}
    metadata = {"name": "cycle", "namespace": "kube-system"}
    cluster.apply({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec})

    def succeeded():
        return cluster.get("job", "-n", "kube-system", "cycle")["status"].get("succeeded", 0)

    for count in range(10, pods + 1, 10):
        eventually(lambda count=count: succeeded() >= count, timeout=900, every=5)
        print(count, "pods done;", len(platform_children(node)), "cgroups in the platform cgroup", flush=True)
    assert plugin.metric("placements_total", '"platform"') - placed_before >= pods
    eventually(lambda: platform_children(node) == [])
    eventually(lambda: plugin.status() == {})


@pytest.mark.long
def test_a_static_pod_lands_there_on_a_cold_boot(node, cluster, plugin, static_pod):
    plugin.configure(PLATFORM)
    node.run("systemctl enable nri-topology; systemctl stop kubelet")
    static_pod(best_effort("etcd", namespace="kube-system"))
    try:
        with cluster.api_server_stopped():  # as on a control-plane node, where it is itself a static pod
            node.reboot()
            etcd = node.container("etcd-localhost")
        print(etcd.cgroup, "on CPUs", etcd.cpus)
        assert (etcd.pod_cgroup, etcd.cpus) == (node.top_level("platform"), RESERVED)
    finally:
        node.run("systemctl disable nri-topology")
