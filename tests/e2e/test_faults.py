"""Pods come and go while everything around the plugin fails."""

import random
import time
from contextlib import contextmanager

import pytest

from tests.e2e.harness import ALL_CPUS, SOAK, best_effort, burstable, eventually, guaranteed

ROUNDS = 3 * SOAK  # of five faults each
LIVE_PODS = 3  # with one that is stopping, they still fit


@contextmanager
def killed(node, unit):
    """systemd starts it again."""
    pid = node.main_pid(unit)
    assert pid, f"{unit} was not running"
    node.run(f"kill -9 {pid}")
    yield
    eventually(lambda: node.main_pid(unit) not in (0, pid))


@pytest.mark.long
def test_churn_under_faults(node, cluster, plugin):
    faults = {
        "plugin killed": lambda: killed(node, "nri-topology"),
        "containerd killed": lambda: killed(node, "containerd"),
        "kubelet killed": lambda: killed(node, "kubelet"),
        "D-Bus stopped": node.without_dbus,
        "API server stopped": cluster.api_server_stopped,
    }
    choose = random.Random(1)
    schedule = [fault for _ in range(ROUNDS) for fault in choose.sample(list(faults), len(faults))]
    anchored = cluster.start(guaranteed("anchor", 2), burstable("web"), best_effort("batch"))
    wanted = {}  # each live pod's exclusive CPUs
    first_seen = {}

    for step, fault in enumerate(schedule):
        name, cpu = f"pod-{step}", choose.choice([1, 2, 2, 3, "500m"])
        if len(wanted) == LIVE_PODS:
            leaving = choose.choice(list(wanted))
            cluster.kubectl("delete", "pod", leaving, "--wait=false")
            del wanted[leaving]
        # These ignore SIGTERM, so each stop lasts for the whole grace period.
        cluster.apply(guaranteed(name, cpu, terminationGracePeriodSeconds=choose.choice([5, 30, 30])))
        wanted[name] = 0 if cpu == "500m" else cpu

        time.sleep(choose.uniform(0, 4))  # to strike at different points of the pod's start
        began = time.monotonic()
        with faults[fault]():
            time.sleep(6)

        eventually(lambda: {pod for pod, _ in node.containers()} == {"anchor", "web", "batch", *wanted})
        plugin.wait_ready()
        status = plugin.assert_agrees_with_kernel()
        for pod, count in wanted.items():
            assert (status[pod, "main"]["class"] == "exclusive") == bool(count), status[pod, "main"]
            cpus = node.container(pod).cpus
            assert not count or (len(cpus), cpus) == (count, first_seen.setdefault(pod, cpus))
        anchor = node.container("anchor")
        assert (anchor.pid, anchor.cpus) == (anchored.pid, anchored.cpus)
        print(
            f"{step + 1:>2} {fault}: kernel equals status after {time.monotonic() - began:.0f} s", flush=True
        )

    cluster.delete("anchor", *wanted)
    eventually(lambda: {each.cpus for each in node.containers().values()} == {ALL_CPUS})
