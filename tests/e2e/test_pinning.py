"""Exclusive CPUs through a container's whole life."""

import pytest

from tests.e2e.harness import (
    ALL_CPUS,
    ALL_NODES,
    L3S,
    RESERVED,
    best_effort,
    burstable,
    container,
    eventually,
    guaranteed,
    pod,
)


@pytest.mark.short
def test_a_pinned_pod_from_start_to_end(node, cluster, plugin):
    cluster.start(burstable("web"))
    assert node.show("a Burstable pod alone")["web", "main"].cpus == ALL_CPUS

    pinned = cluster.start(guaranteed("db", 4))
    placed = node.show("a 4-CPU Guaranteed pod is applied")
    assert pinned.cpus in L3S
    assert pinned.mems == ALL_NODES
    assert pinned.quota == "max"
    assert placed["web", "main"].cpus == ALL_CPUS - pinned.cpus
    placed = eventually(lambda: (now := node.containers())["db", "main"].pod_quota == "max" and now)

    plugin.kill()
    assert node.show("after kill -9 of the plugin") == placed
    plugin.assert_agrees_with_kernel()

    node.restart("containerd")
    plugin.wait_ready()
    assert node.show("after a restart of containerd") == placed
    plugin.assert_agrees_with_kernel()

    cluster.delete("db")
    eventually(lambda: node.container("web").cpus == ALL_CPUS)
    node.show("the Guaranteed pod is deleted")


def test_an_init_container_strands_nothing_and_a_sidecar_keeps_its_own(node, cluster, plugin):
    init = container("init", 8, script="grep Cpus_allowed_list /proc/self/status")
    sidecar = container("sidecar", 2, restartPolicy="Always")
    cluster.start(burstable("web"), pod("app", container(cpu=4), initContainers=[init, sidecar]))

    main, sidecar = node.container("app"), node.container("app", "sidecar")
    assert (len(main.cpus), len(sidecar.cpus)) == (4, 2)
    assert not main.cpus & sidecar.cpus
    assert node.container("web").cpus == ALL_CPUS - main.cpus - sidecar.cpus
    assert eventually(lambda: cluster.kubectl("logs", "app", "-c", "init")).split()[1] == "8-15"


def test_a_restart_lands_where_it_was(node, cluster, plugin):
    cluster.start(guaranteed("first", 4))
    before = cluster.start(guaranteed("db", 4))
    cluster.delete("first")  # the place that a newcomer would take is free again

    node.run(f"kill -9 {before.pid}")
    after = eventually(lambda: (now := node.container("db")).id != before.id and now)
    assert (after.cpus, after.mems, after.quota) == (before.cpus, before.mems, "max")
    plugin.assert_agrees_with_kernel()


def test_a_container_that_cannot_start_gives_its_cpus_back(node, cluster, plugin):
    cluster.start(burstable("web"))
    cluster.apply(pod("broken", container(cpu=4, command=["/missing"]), restartPolicy="Never"))
    eventually(lambda: cluster.get("pod", "broken")["status"]["phase"] == "Failed")
    eventually(lambda: node.container("web").cpus == ALL_CPUS)


@pytest.mark.both_drivers
def test_a_resize_keeps_its_cpus_and_stays_unthrottled(node, cluster, plugin):
    before = cluster.start(guaranteed("db", 2), burstable("web"))

    def resized_to(count):
        running = node.containers()
        db = running["db", "main"]
        assert (db.id, len(db.cpus), db.quota, db.pod_quota) == (before.id, count, "max", "max")
        assert running["web", "main"].cpus == ALL_CPUS - db.cpus
        limit = "jsonpath={.status.containerStatuses[0].resources.limits.cpu}"
        assert cluster.kubectl("get", "pod", "db", "-o", limit).strip() == str(count)
        return db.cpus

    cluster.resize("db", 3)
    grown = eventually(lambda: resized_to(3))
    assert before.cpus <= grown
    cluster.resize("db", 2)
    assert eventually(lambda: resized_to(2)) <= grown


def test_a_pod_stays_in_place_when_kubelet_forgets_its_size(node, cluster, plugin):
    def resizes():
        return plugin.metric("reply_seconds_count", '"UpdateContainer"')

    before = cluster.start(guaranteed("db", 2))
    earlier = resizes()
    node.run("systemctl stop kubelet; rm /var/lib/kubelet/actuated_pods_state; systemctl start kubelet")

    def resized_in_place():
        assert resizes() >= earlier + 2  # memory, then CPU
        db = node.container("db")
        assert (db.id, db.quota, db.pod_quota) == (before.id, "max", "max")
        return db

    after = eventually(resized_in_place)
    assert (after.cpus, after.mems) == (before.cpus, before.mems)


@pytest.mark.both_drivers
def test_containers_that_started_without_us_are_adopted(node, cluster, plugin):
    early = cluster.start(guaranteed("early", 4))
    plugin.stop()
    late = cluster.start(guaranteed("late", 2), burstable("web"))
    assert late.cpus == ALL_CPUS
    assert node.container("web").cpus == ALL_CPUS - early.cpus  # the fence outlives us

    plugin.start()
    adopted = eventually(lambda: len((now := node.container("late")).cpus) == 2 and now)
    assert not adopted.cpus & (early.cpus | RESERVED)
    assert (adopted.pid, adopted.mems, adopted.quota) == (late.pid, late.mems, "max")
    assert node.container("early").cpus == early.cpus
    assert node.container("web").cpus == ALL_CPUS - early.cpus - adopted.cpus


def test_per_container_updates_isolate_without_the_fence(node, cluster, plugin):
    plugin.configure({"fence": "per-container"})
    cluster.start(burstable("web"), best_effort("batch"))
    pinned = cluster.start(guaranteed("db", 4))
    for name in ("web", "batch"):
        assert node.container(name).cpus == ALL_CPUS - pinned.cpus
    assert node.fence() == [ALL_CPUS, ALL_CPUS]

    cluster.delete("db")
    eventually(lambda: node.container("web").cpus == node.container("batch").cpus == ALL_CPUS)


def test_a_dry_run_changes_nothing(node, cluster, plugin):
    plugin.configure({"dryRun": True})
    db = cluster.start(guaranteed("db", 4), burstable("web"))
    assert (db.cpus, db.quota, db.pod_quota) == (ALL_CPUS, "400000", "400000")
    assert node.container("web").cpus == ALL_CPUS
    assert plugin.status()["db", "main"]["class"] == "exclusive"


@pytest.fixture
def in_plugin_folder(node, stopped_plugin):
    node.write("/etc/nri/conf.d/10-nri-topology.conf", "reservedCPUs: 0-7\n")
    node.run("mkdir -p /opt/nri/plugins && cp /usr/local/bin/nri-topology /opt/nri/plugins/10-nri-topology")
    node.restart("containerd")
    yield
    node.run("rm -r /opt/nri/plugins /etc/nri/conf.d")
    node.restart("containerd")


@pytest.mark.both_drivers
def test_containerd_can_start_us_from_its_plugin_folder(node, cluster, stopped_plugin, in_plugin_folder):
    pinned = cluster.start(guaranteed("db", 4), burstable("web"))
    assert pinned.cpus in L3S[2:]  # the config came through containerd
    placed = eventually(lambda: (now := node.containers())["db", "main"].pod_quota == "max" and now)
    assert placed["web", "main"].cpus == ALL_CPUS - pinned.cpus

    if node.containerd.startswith("1.7.24"):
        return  # below the supported versions: it lists no containers for a plugin that it starts
    node.restart("containerd")
    stopped_plugin.assert_agrees_with_kernel()
    assert node.containers() == placed
    eventually(lambda: node.run("pgrep -cf '[1]0-nri-topology'").strip() == "1")


@pytest.mark.both_drivers
def test_containers_that_start_together_end_up_apart(cluster, plugin):
    """containerd loses an update of a container that it is starting."""
    plugin.configure({"fence": "per-container"})
    cluster.start(*(burstable(f"web-{n}") if n % 2 else guaranteed(f"db-{n}", 2) for n in range(1, 9)))
    plugin.assert_agrees_with_kernel(timeout=60)
