"""The real image and the chart, from `helm install` to `helm uninstall`."""

import json

import pytest
import yaml

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_CPUS, L3S, PROJECT, RESERVED, burstable, eventually, guaranteed
from tests.e2e.harness.process import CommandFailed
from tests.e2e.harness.release import Release, load_image

PLATFORM = {"platform": {"pods": [{"namespaces": ["edge"]}]}}


@pytest.fixture
def release(node, cluster, stopped_plugin):
    load_image(node)
    node.run("ctr -n k8s.io images tag --force localhost/nri-topology:test localhost/nri-topology:next")
    release = Release(node, cluster)
    yield release
    print(release.log())
    release.uninstall(check=False)
    cluster.kubectl("delete", "deployments", "--all")
    stopped_plugin.renew_access()


def apply_example(cluster, name):
    text = (PROJECT / f"deploy/examples/{name}.yaml").read_text()
    manifests = list(yaml.safe_load_all(text.replace("image: busybox", "image: lab.test/busybox:1")))
    for manifest in manifests:
        spec = manifest["spec"].get("template", manifest)["spec"]
        spec |= {"hostNetwork": True, "terminationGracePeriodSeconds": 0}  # CNI is slow under emulation
    cluster.apply(*manifests)


def replicas(release, name):
    found = [each for each in release.workloads().values() if each.pod.startswith(f"{name}-")]
    return found if len(found) == 2 else None


def test_from_install_to_uninstall(node, cluster, release):
    release.upgrade()
    release.wait_ready()
    (plugin,) = release.plugins()
    assert "CapEff:\t0000000000000000" in node.read(f"/proc/{plugin.pid}/status")
    print(release.cli("doctor"))

    # The examples run, and their Events get through with the chart's RBAC.
    apply_example(cluster, "pinned")
    pinned, _ = node.container("pinned"), node.container("neighbour")
    assert len(pinned.cpus) == 4 and len(pinned.l3s) == 1
    assert node.container("neighbour").cpus == ALL_CPUS - pinned.cpus
    assert node.cgroup_file(node.qos_parents[0], "cpuset.cpus") == str(ALL_CPUS - pinned.cpus)
    eventually(lambda: node.container("pinned").pod_quota == "max")
    eventually(lambda: "Pinned" in cluster.described_events("pinned"))
    apply_example(cluster, "anti-affinity")
    first, second = eventually(lambda: replicas(release, "apart"))
    assert not first.numa_nodes & second.numa_nodes
    shared = ALL_CPUS - pinned.cpus - first.cpus - second.cpus
    print(release.cli("status", "--verify"))

    # A new config reaches the plugin that is running.
    config = {"strictReservation": True}
    release.configure(**config)
    eventually(lambda: node.container("neighbour").cpus == shared - RESERVED)
    assert [each.id for each in release.plugins()] == [plugin.id]

    # A rolling upgrade moves nothing at any moment, and never runs two plugins.
    eventually(lambda: all(each.pod_quota == "max" for each in replicas(release, "apart")))
    before = release.workloads()
    release.upgrade(config=config | PLATFORM, image={"tag": "next"})
    seen = []

    def replaced():
        plugins = release.plugins()
        seen.append((len(plugins) <= 1, release.workloads()))
        return plugins and plugins[0].id != plugin.id

    eventually(replaced)
    release.wait_ready()
    assert all(moment == (True, before) for moment in seen)
    assert release.workloads() == before

    cluster.namespace("edge")
    agent = cluster.start(burstable("agent", namespace="edge"))
    platform = node.top_level("platform")
    assert (agent.pod_cgroup, agent.cpus) == (platform, RESERVED)
    assert node.cgroup_file(platform, "cpu.weight") == node.cgroup_file(
        node.top_level("kubepods"), "cpu.weight"
    )

    # Uninstalling puts the host back, kills nothing and leaves nothing in the cluster.
    before = release.workloads()
    release.uninstall()
    after = release.workloads()
    assert {key: each.pid for key, each in after.items()} == {key: each.pid for key, each in before.items()}
    assert after["neighbour", "main"].cpus == ALL_CPUS
    assert after["pinned", "main"].pod_quota == "400000"
    assert node.cgroup_file(platform, "cpu.weight") == "100"
    kinds = (
        "daemonsets,jobs,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,pods"
    )
    eventually(lambda: not cluster.get(kinds, "-A", "-l", "app.kubernetes.io/name=nri-topology")["items"])


@pytest.mark.long
def test_a_dry_run_reports_and_changes_nothing(node, cluster, release):
    release.upgrade(config={"dryRun": True}, kubelet={"cgroupDriver": node.driver})
    release.wait_ready()
    pinned = cluster.start(guaranteed("pinned", 4), burstable("neighbour"))
    entries = json.loads(release.cli("status", "-o", "json"))["containers"]
    assert [entry["class"] for entry in entries if entry["pod"] == "pinned"] == ["exclusive"]
    assert (pinned.cpus, pinned.quota, pinned.pod_quota) == (ALL_CPUS, "400000", "400000")
    assert node.container("neighbour").cpus == ALL_CPUS

    # Switching it off pins what is running, with only the mounts that this driver needs.
    release.upgrade(kubelet={"cgroupDriver": node.driver})
    release.kubectl("annotate", "pod", release.plugins()[0].pod, "touched=true")
    eventually(lambda: len(node.container("pinned").cpus) == 4)
    shared = ALL_CPUS - node.container("pinned").cpus
    eventually(lambda: node.cgroup_file(node.qos_parents[0], "cpuset.cpus") == str(shared))


@pytest.mark.long
def test_quiet_cpus_and_publishing_need_no_privileged_pod(node, cluster, release):
    def settings():
        files = "/proc/irq/default_smp_affinity /sys/fs/cgroup/cpuset.cpus.isolated"
        return node.run(f"cat {files} /sys/devices/system/cpu/cpu2/power/pm_qos_resume_latency_us").split(
            "\n"
        )[:3]

    before = settings()
    cluster.kubectl("delete", "crd", "nodeplacements.topology.nri.io", "--ignore-not-found")
    release.upgrade(quiet={"enabled": True}, config={"publishState": True})
    release.wait_ready()
    rt = cluster.start(guaranteed("rt", 2, namespace="kube-system", wants={"quiet": "all"}))
    assert rt.cpus == CpuSet.parse("2-3")
    eventually(lambda: settings() == ["fff3", "2-3", "n/a"])
    eventually(lambda: cluster.get("nodeplacement", "localhost")["status"]["exclusive"] == 1)
    release.uninstall()
    assert settings() == before


@pytest.mark.long
def test_locality_narrows_a_pod_until_the_uninstall(node, cluster, release):
    release.upgrade(config={"locality": {"enabled": True}})
    release.wait_ready()
    cluster.start(burstable("web"))
    eventually(lambda: node.container("web").cpus in L3S, every=2)
    release.uninstall()
    assert node.container("web").cpus == ALL_CPUS


@pytest.mark.long
def test_an_uninstall_gives_up_on_a_node_that_never_answers(cluster, release):
    labels = {"kubernetes.io/os": "linux"}
    taints = [{"key": "example.com/down", "effect": "NoExecute"}]
    metadata = {"name": "absent", "labels": labels}
    cluster.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "spec": {"taints": taints}})
    try:
        release.upgrade(reset={"timeoutSeconds": 90})
        with pytest.raises(CommandFailed):
            release.uninstall()
        assert "absent" in release.kubectl("logs", "job/nri-topology-reset-wait")
        assert not cluster.get("daemonsets", "-n", "kube-system")["items"]
    finally:
        cluster.kubectl("delete", "node", "absent")
        release.kubectl("delete", "daemonsets,jobs,pods", "--all", "--force")


def test_the_api_server_accepts_the_windows_daemonset(cluster):
    manifest = Release(None, cluster).template(
        "--set=windows.enabled=true", "--show-only=templates/windows.yaml"
    )
    assert "nri-topology-windows" in cluster.kubectl("create", "--dry-run=server", "-f", "-", input=manifest)
