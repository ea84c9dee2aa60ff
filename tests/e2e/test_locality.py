"""Ordinary pods follow their use, as the kernel sees them."""

from contextlib import contextmanager

import pytest

from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import ALL_CPUS, BUSY, L3S, best_effort, burstable, eventually, guaranteed

# It sleeps until it is signalled, and then keeps three CPUs busy for a while.
BURSTS = (
    f"""trap 'for i in 1 2 3; do timeout 40 sh -c "{BUSY}" & done' USR1; """
    "while :; do sleep inf & wait $!; done"
)
IDLE_PODS = ("web", "batch", "half")


@contextmanager
def first_cache_busy(node):
    """Steers pods off the cache that has the reserved CPUs, which no pinned pod could take whole."""
    node.run(f"systemd-run -q --collect --unit locality-noise -p CPUAffinity=0 sh -c '{BUSY}'")
    try:
        yield
    finally:
        node.run("systemctl stop locality-noise", check=False)


def when(node, moment, holds):
    """Waits until `holds` is true of the pods' main containers, and returns those."""

    def probe():
        running = {pod: each for (pod, _), each in node.containers().items()}
        assert holds(running), f"not yet {moment}: { {pod: str(each.cpus) for pod, each in running.items()} }"
        return running

    running = eventually(probe, every=2)
    print(f"{moment}:", *(f"{pod} on {each.cpus};" for pod, each in sorted(running.items())))
    return running


@pytest.mark.both_drivers
def test_pods_narrow_widen_make_way_and_are_let_go(node, cluster, plugin, runtime_events):
    cluster.start(
        burstable("web"),
        best_effort("batch"),
        guaranteed("half", "500m"),
        burstable("spiky", script=BURSTS),
        burstable("free", wants={"locality": "none"}),
    )
    with first_cache_busy(node):
        plugin.configure({"locality": {"enabled": True}})
        idle = when(node, "narrowed", lambda now: all(now[pod].cpus in L3S for pod in (*IDLE_PODS, "spiky")))
    assert idle["free"].cpus == ALL_CPUS
    assert {str(each.mems) for each in idle.values()} == {"0-1"}
    assert plugin.status()["web", "main"]["cpus"] == str(idle["web"].cpus)

    node.run(f"kill -USR1 {idle['spiky'].pid}")
    when(node, "widened", lambda now: len(now["spiky"].l3s) > 1)
    cluster.delete("spiky")

    # The second NUMA node is the only one with eight CPUs to give, and then the second cache with four.
    on_second_node = any(idle[pod].cpus.first >= 8 for pod in IDLE_PODS)
    pinned = cluster.start(guaranteed("db", 8 if on_second_node else 4, wants={"align": "numa"})).cpus
    assert any(idle[pod].cpus <= pinned for pod in IDLE_PODS)

    def moved(now):
        own = [CpuSet.parse(node.cgroup_file(now[pod].pod_cgroup, "cpuset.cpus")) for pod in IDLE_PODS]
        return all(now[pod].cpus in L3S for pod in IDLE_PODS) and not CpuSet.union(own) & pinned

    assert when(node, "moved", moved)["db"].cpus == pinned
    updated = runtime_events.updates()
    if not node.containerd.startswith("1."):  # see test_fence.py
        assert updated[idle["web"].id] == updated[idle["batch"].id] == 0

    plugin.stop()
    running = node.containers()
    assert {running[pod, "main"].cpus for pod in IDLE_PODS} == {ALL_CPUS - pinned}


@pytest.mark.both_drivers
def test_reset_frees_the_pods_of_a_plugin_that_was_killed(node, cluster, plugin):
    cluster.start(guaranteed("half", "500m"))
    plugin.configure({"locality": {"enabled": True}})
    when(node, "narrowed", lambda now: now["half"].cpus in L3S)
    node.run(f"kill -9 {node.main_pid('nri-topology')}; systemctl stop nri-topology")
    plugin.stop()
    assert node.container("half").cpus in L3S
    plugin.reset()
    assert node.container("half").cpus == ALL_CPUS
