"""Nodes that are not as usual, and settings that others have changed."""

import pytest

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_CPUS, eventually, guaranteed

NARROW = CpuSet.parse("4-7,12-15")


@pytest.fixture
def narrowed_kubepods(node, plugin):
    def allow(cpus):
        if node.driver == "systemd":
            node.run(f"systemctl set-property --runtime kubepods.slice AllowedCPUs={cpus}")
        else:
            node.run(f"echo {cpus} >/sys/fs/cgroup/kubepods/cpuset.cpus")

    allow(NARROW)
    eventually(lambda: f"kubepods has only CPUs {NARROW}" in plugin.log())
    yield
    allow(ALL_CPUS)
    eventually(lambda: "CPUs 2-15 can be made exclusive" in plugin.log())


@pytest.mark.both_drivers
def test_only_kubepods_cpus_are_handed_out(node, cluster, plugin, narrowed_kubepods):
    db = cluster.start(guaranteed("db", 2))
    assert len(db.cpus) == 2
    assert db.cpus <= NARROW
    plugin.assert_agrees_with_kernel()


def test_a_pin_that_another_tool_undoes_is_mended(node, cluster, plugin):
    db = cluster.start(guaranteed("db", 2))
    node.run(f"echo {ALL_CPUS} >/sys/fs/cgroup{db.cgroup}/cpuset.cpus")
    eventually(lambda: node.container("db").cpus == db.cpus)
    eventually(lambda: plugin.metric("drifts_total", "true"))


@pytest.mark.both_drivers
def test_under_crun(node, cluster, plugin):
    def unthrottled(name, count):
        running = node.container(name)
        assert len(running.cpus) == count
        lineage = [running.cgroup.rsplit("/", depth)[0] for depth in range(running.cgroup.count("/") - 1)]
        return {node.cgroup_file(each, "cpu.max").split()[0] for each in lineage} == {"max"}

    crun = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "crun"}}
    cluster.apply(crun | {"handler": "crun"})
    cluster.start(guaranteed("db", 2, runtimeClassName="crun"))
    eventually(lambda: unthrottled("db", 2))
    cluster.resize("db", 3)
    eventually(lambda: unthrottled("db", 3))

    plugin.stop()
    assert cluster.start(guaranteed("late", 2, runtimeClassName="crun")).cpus == ALL_CPUS
    plugin.start()
    eventually(lambda: unthrottled("late", 2))
    plugin.assert_agrees_with_kernel()
