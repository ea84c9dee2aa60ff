"""Pods whose cgroup values mislead: pod-level resources, debug containers and sidecars."""

from tests.e2e.harness import ALL_CPUS, BUSY, burstable, container, eventually, pod


def debug(cluster, name):
    image = "--image=lab.test/busybox:1"
    cluster.kubectl("debug", name, image, "--container=debug", "--profile=general", "--", "sleep", "inf")
    return cluster.node.container(name, "debug")


def test_a_pod_holds_no_more_than_its_pod_level_resources(node, cluster, plugin):
    whole = {"cpu": "4", "memory": "256Mi"}
    sidecar = container("sidecar", 2, restartPolicy="Always")
    resources = {"requests": whole, "limits": whole}
    app = pod("app", container("a"), container("b"), initContainers=[sidecar], resources=resources)
    cluster.start(burstable("web"), app)
    debug(cluster, "app")

    running = node.show("pod-level resources of 4 CPUs, with a debug container")
    pinned = running["app", "sidecar"].cpus
    assert len(pinned) == 2
    assert {each.cpus for key, each in running.items() if key[1] != "sidecar"} == {ALL_CPUS - pinned}
    assert {running["app", name].quota for name in "ab"} == {"400000"}

    with cluster.api_server_stopped():
        plugin.kill()
        plugin.assert_agrees_with_kernel()
        assert {key: each.cpus for key, each in node.containers().items()} == {
            key: each.cpus for key, each in running.items()
        }


def test_a_sidecar_and_a_debug_container_never_throttle_a_pinned_one(node, cluster, plugin):
    sidecar = container("sidecar", "100m", restartPolicy="Always")
    main = cluster.start(pod("app", container(cpu=1, script=BUSY), initContainers=[sidecar]))
    assert not debug(cluster, "app").cpus & main.cpus
    eventually(lambda: node.container("app").pod_quota == "max")

    before = node.cpu_stat(main.pod_cgroup)
    node.run("sleep 5")
    after = node.cpu_stat(main.pod_cgroup)
    assert after["usage_usec"] > before["usage_usec"]
    assert after["nr_throttled"] == before["nr_throttled"]
    assert (node.container("app").quota, node.container("app", "sidecar").quota) == ("max", "10000")
