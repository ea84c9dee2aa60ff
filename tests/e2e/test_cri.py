"""CRI mode on the real containerd, with NRI switched off."""

import json
import time

import pytest

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_CPUS, ALL_NODES, L3S, burstable, eventually, guaranteed

CRI = "--cri unix:///run/containerd/containerd.sock"

# Prints the seconds from its first command until it has two CPUs.
WATCH_OWN_CPUS = r"""
read born _ </proc/uptime
pinned() { while read key value; do [ $key = Cpus_allowed_list: ] && break; done </proc/self/status
  [ $((${value#*-} - ${value%%-*})) = 1 ]; }
now=$born
until pinned; do sleep 0.02; read now _ </proc/uptime; done
echo $born $now
exec sleep inf
"""

pytestmark = pytest.mark.usefixtures("without_nri")


def pinned(node, name, cpus):
    def look():
        running = node.container(name)
        assert (len(running.cpus), running.quota) == (cpus, "max")
        return running

    return eventually(look)


def other_resources(node, running):
    spec = json.loads(node.run(f"ctr -n k8s.io containers info --spec {running.id}"))["linux"]["resources"]
    files = [
        node.cgroup_file(running.cgroup, name) for name in ("cpu.weight", "memory.max", "memory.swap.max")
    ]
    pages = {each["pageSize"]: each["limit"] for each in spec.get("hugepageLimits", ())}
    return files, spec["memory"], spec.get("unified"), pages, spec["cpu"]["shares"]


def window(cluster, name):
    """Starts a pod. Returns the seconds for which it ran unpinned, and those that its start took."""
    applied = time.monotonic()
    cluster.start(guaranteed(name, 2, WATCH_OWN_CPUS))
    start = time.monotonic() - applied
    born, then = map(float, eventually(lambda: cluster.kubectl("logs", name)).split())
    return round(then - born, 2), round(start, 1)


@pytest.mark.both_drivers
def test_running_and_new_pods_are_pinned_and_a_neighbour_makes_way(node, cluster, stopped_plugin, capsys):
    before = other_resources(node, cluster.start(guaranteed("old", 4), burstable("web")))
    stopped_plugin.start({}, args=CRI)
    old = pinned(node, "old", 4)
    assert old.cpus in L3S
    assert other_resources(node, old) == before

    windows, starts = zip(*(window(cluster, name) for name in "abc"), strict=True)
    with capsys.disabled():
        print(f"\ncontainerd {node.containerd}: unpinned for {windows} s, after starts of {starts} s")
    new = [pinned(node, name, 2) for name in "abc"]
    assert all(each.mems == ALL_NODES for each in new)
    taken = CpuSet.union(each.cpus for each in (old, *new))
    assert len(taken) == 10
    eventually(lambda: node.container("web").cpus == ALL_CPUS - taken)

    cluster.delete("old", *"abc")
    eventually(lambda: node.container("web").cpus == ALL_CPUS)


def test_restarts_a_resize_and_an_unmet_requirement_without_the_fence(node, cluster, stopped_plugin):
    stopped_plugin.start({"fence": "per-container"}, args=CRI)
    cluster.start(guaranteed("db", 2), guaranteed("wide", 6, wants={"align": "l3"}))
    before = pinned(node, "db", 2).cpus
    eventually(lambda: any(event["type"] == "Warning" for event in cluster.events("wide")))
    eventually(lambda: node.container("wide").cpus == ALL_CPUS - before)

    stopped_plugin.kill()
    node.restart("containerd")
    stopped_plugin.wait_ready()
    assert stopped_plugin.status()["db", "main"]["cpus"] == str(node.container("db").cpus) == str(before)

    cluster.wait_ready("db")
    cluster.resize("db", 3)
    after = pinned(node, "db", 3).cpus
    assert before <= after
    eventually(lambda: node.container("wide").cpus == ALL_CPUS - after)
