"""Figures, printed. The CPU is emulated, so each is compared only with another from the same run."""

from statistics import median

import pytest

from tests.e2e.harness import (
    ALL_CPUS,
    BUSY,
    best_effort,
    burstable,
    container,
    eventually,
    guaranteed,
    pod,
)

pytestmark = pytest.mark.long


def neighbours(count):
    """Burstable containers, five to a pod."""
    five = [container(f"c{n}", request="10m") for n in range(5)]
    return [pod(f"neighbour-{n}", *five) for n in range(count // 5)]


def test_start_time_against_shared_neighbours(node, cluster, plugin, runtime_events):
    starts = 3

    def measure(mode, count):
        plugin.configure({"fence": mode})
        # Only the neighbours': kubelet itself sometimes updates a pod that is being deleted.
        others = [each.id for each in node.containers().values()]
        before = runtime_events.updates()
        seconds = []
        for n in range(starts):
            name = f"{mode}-{count}-{n}"
            pinned = cluster.start(guaranteed(name, 2))
            seconds.append(runtime_events.start_seconds(name))
            assert [each.id for each in node.containers().values() if each.cpus & pinned.cpus] == [pinned.id]
            cluster.delete(name)
            eventually(lambda: all(each.cpus == ALL_CPUS for each in node.containers().values()))
        made = runtime_events.updates() - before
        updates = sum(made[each] for each in others) / starts
        each = " ".join(f"{value:.1f}" for value in seconds)
        print(f"{mode:<13} {count:>2} neighbours: median {median(seconds):.1f} s ({each}), {updates} updates")
        return median(seconds), updates

    cluster.start(guaranteed("warm-up", 2))
    cluster.delete("warm-up")
    measure("per-container", 0)
    measure("auto", 0)
    cluster.start(*neighbours(20))
    fenced_seconds, fenced_updates = measure("auto", 20)
    updating_seconds, updates = measure("per-container", 20)
    assert fenced_updates == 0
    assert updates >= 20
    assert fenced_seconds < updating_seconds


PROBE = """
import socket, time
for _ in range(5):
    start = time.monotonic()
    with socket.create_connection(("127.0.0.1", %d), timeout=60) as connection:
        connection.sendall(b"GET /ok HTTP/1.0\\r\\n\\r\\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
    print(time.monotonic() - start)
    time.sleep(1)
"""


def test_a_platform_containers_share_of_a_contended_cpu(node, cluster, plugin):
    plugin.configure({"platform": {"pods": [{"namespaces": ["kube-system"]}]}})
    on_one_cpu = "taskset -p 0x1 1"  # the container's first process, on reserved CPU 0
    applications = [f"app-{n}" for n in range(4)]
    cluster.start(*(burstable(name, "1", f"{on_one_cpu}; {BUSY}") for name in applications))

    def measure(name, namespace, port):
        script = f"touch /tmp/ok; {on_one_cpu}; httpd -p 127.0.0.1:{port} -h /tmp; {BUSY}"
        cluster.start(best_effort(name, script, namespace=namespace))
        eventually(lambda: node.run(f"busybox wget -q -S -O - http://127.0.0.1:{port}/ok 2>&1"))
        running = node.containers()
        assert {str(each.cpus) for each in running.values()} == {"0"}
        cgroups = [running[each, "main"].cgroup for each in (name, *applications)]
        files = " ".join(f"/sys/fs/cgroup{cgroup}/cpu.stat" for cgroup in cgroups)
        read = f"grep -h usage_usec {files}"
        usage = [int(word) for word in node.run(f"{read}; sleep 15; {read}").split()[1::2]]
        used = [after - before for before, after in zip(usage[:5], usage[5:], strict=True)]
        latencies = [float(line) for line in node.run("python3 -", input=PROBE % port).split()]
        share = used[0] / sum(used)
        probe = f"median {median(latencies):.3f} s, worst {max(latencies):.3f} s"
        print(f"{name}: {share:.1%} of the CPU; a probe takes {probe}")
        cluster.delete(name, namespace=namespace)
        return share, median(latencies)

    moved_share, moved_latency = measure("moved", "kube-system", 8081)
    unmoved_share, unmoved_latency = measure("unmoved", "default", 8082)
    assert moved_share >= 0.45 > unmoved_share
    assert moved_latency < unmoved_latency
