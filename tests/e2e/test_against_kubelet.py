"""The same pods under kubelet's static policies and under the plugin. Start times are printed."""

import random
from collections import Counter, defaultdict
from statistics import median

import pytest

from tests.e2e.harness import STATIC_MEMORY, burstable, guaranteed

# Binding memory makes the kernel move runc's pages, whoever asks for it. So each job is compared apart.
CPUS, CPUS_AND_MEMORY = "CPUs", "CPUs and memory"
KUBELET_SETTINGS = {CPUS: {}, CPUS_AND_MEMORY: STATIC_MEMORY | {"topologyManagerPolicy": "best-effort"}}
OUR_CONFIG = {CPUS: {}, CPUS_AND_MEMORY: {"strictMemory": True}}


def churn(starts):
    """Yields each pod's name and CPUs, and the pods to delete first to keep to 12 of the 14 CPUs."""
    choose, live = random.Random(1), {}
    for n in range(starts):
        size, leaving = choose.choice([1, 2, 2, 3, 4, 4, 6]), []
        while sum(live.values()) + size > 12:
            leaving.append(choose.choice(list(live)))
            del live[leaving[-1]]
        live[f"pod-{n}"] = size
        yield f"pod-{n}", size, leaving


def is_aligned(running):
    """As few NUMA nodes, L3 caches and cores as an empty machine would allow."""
    size = len(running.cpus)
    cores = {cpu // 2 for cpu in running.cpus}
    return (len(running.numa_nodes), len(running.l3s), len(cores)) == (1, -(-size // 4), -(-size // 2))


@pytest.mark.long
@pytest.mark.parametrize("job", [CPUS, CPUS_AND_MEMORY], ids=["default", "bound"])
def test_side_by_side(node, cluster, stopped_plugin, runtime_events, job):
    aligned, bound, phases = Counter(), Counter(), defaultdict(list)

    def turn(who):
        cluster.start(burstable("web"), guaranteed("warm-up", 2))
        cluster.delete("warm-up")
        for name, size, leaving in churn(10):
            if leaving:
                cluster.delete(*leaving)
            running = cluster.start(guaranteed(name, size))
            assert len(running.cpus) == size
            bound[who] += len(running.mems) == 1
            aligned[who] += is_aligned(running)
            phases[who].append(runtime_events.start_phases(name))
        print(f"{who}: {' '.join(f'{sum(each):.1f}' for each in phases[who][-10:])} s")
        cluster.clear()

    # Start times drift with the host's load, so the second half mirrors the first.
    with node.static_policies(**KUBELET_SETTINGS[job]):
        turn("kubelet")
    node.restart("kubelet")  # as for the other side
    stopped_plugin.start(OUR_CONFIG[job])
    turn("nri-topology")
    turn("nri-topology")
    stopped_plugin.uninstall()
    with node.static_policies(**KUBELET_SETTINGS[job]):
        turn("kubelet")

    whole = {who: median(map(sum, starts)) for who, starts in phases.items()}
    for who, starts in phases.items():
        parts = " + ".join(f"{median(each):.1f}" for each in zip(*starts, strict=True))
        print(f"{who}: {aligned[who]} of {len(starts)} aligned, {bound[who]} on one node")
        print(f"  median start {whole[who]:.2f} s ({parts})")
    print(f"{job}: {whole['nri-topology'] / whole['kubelet']:.2f} times kubelet's")
    assert aligned["nri-topology"] >= aligned["kubelet"]
    assert all(bool(bound[who]) == (job == CPUS_AND_MEMORY) for who in phases)
