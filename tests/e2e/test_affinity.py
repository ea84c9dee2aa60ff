"""What pods ask for in annotations, and where their devices are."""

import json

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_NODES, L3S, NUMA_NODES, burstable, eventually, guaranteed


def terms(level, **labels):
    return json.dumps([{"level": level, "matchLabels": labels}])


def test_anti_affinity_spreads_refuses_and_lets_in(node, cluster, plugin):
    def replica(name):
        return guaranteed(name, 2, labels={"app": "db"}, wants={"anti-affinity": terms("numa", app="db")})

    first, second = cluster.start(replica("db-1")), cluster.start(replica("db-2"))
    node.show("two pods with required NUMA anti-affinity")
    assert {first.numa_nodes, second.numa_nodes} == {CpuSet.of([0]), CpuSet.of([1])}

    plugin.kill()  # the terms of running pods must outlive the plugin
    cluster.apply(replica("db-3"))
    described = eventually(lambda: "db-2" in (text := cluster.described_events("db-3")) and text)
    print(f"kubectl describe pod db-3\nEvents:{described}")
    assert "db-1" in described
    assert ("db-3", "main") not in node.containers()

    cluster.delete("db-1")
    assert node.container("db-3").numa_nodes == first.numa_nodes
    node.show("db-1 is deleted")


def test_l3_affinity_shares_one_cache(node, cluster, plugin):
    cluster.start(guaranteed("filler", 2))
    cache = cluster.start(guaranteed("cache", 2, labels={"app": "cache"}))
    cluster.delete("filler")  # left alone, the client would take this place
    client = cluster.start(guaranteed("client", 2, wants={"affinity": terms("l3", app="cache")}))
    node.show("two pods with L3 affinity")
    assert len(client.l3s) == 1
    assert client.l3s == cache.l3s


def test_a_shared_container_can_be_confined(node, cluster, plugin):
    web = cluster.start(burstable("web", "500m", wants={"align": "numa"}))
    assert web.cpus in NUMA_NODES
    assert web.mems == ALL_NODES
    pinned = [cluster.start(guaranteed(f"db-{n}", 4)).cpus for n in range(3)]
    assert node.container("web").cpus == web.cpus - CpuSet.union(pinned)


def test_confined_pods_spread_and_gather_for_a_pinned_one(node, cluster, plugin):
    # Earlier tests' pods keep their CPUs reserved while containerd lists them, if it reported no end.
    eventually(lambda: not node.run("ctr -n k8s.io containers ls -q").strip())
    plugin.start()
    names = [f"web-{n}" for n in range(4)]
    cluster.start(*(burstable(name, "250m", wants={"align": "l3"}) for name in names))
    before = {name: node.container(name) for name in names}
    assert {each.cpus for each in before.values()} == set(L3S)

    db = cluster.start(guaranteed("db", 4, wants={"align": "l3"}))
    after = {name: node.container(name) for name in names}
    assert {each.cpus for each in after.values()} == set(L3S) - {db.cpus}
    assert all(after[name].pid == before[name].pid for name in names)

    cluster.delete("db")
    eventually(lambda: db.cpus in {node.container(name).cpus for name in names})
    plugin.assert_agrees_with_kernel()
