"""The same pods under kubelet's static policies and under the plugin. Start times are printed."""

import random
from collections import Counter, defaultdict
from contextlib import contextmanager
from statistics import median

import pytest

from tests.e2e.harness import STATIC_MEMORY, burstable, guaranteed

# Binding memory makes the kernel move runc's pages, whoever asks for it. So each job is compared apart.
CPUS, CPUS_AND_MEMORY = "CPUs", "CPUs and memory"
KUBELET_SETTINGS = {CPUS: {}, CPUS_AND_MEMORY: STATIC_MEMORY | {"topologyManagerPolicy": "best-effort"}}
OUR_ANNOTATIONS = {CPUS: {"memory": "any"}, CPUS_AND_MEMORY: {}}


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
def test_side_by_side(node, cluster, stopped_plugin, runtime_events):
    aligned, bound, phases = Counter(), Counter(), defaultdict(list)

    def turn(who, job):
        wants = OUR_ANNOTATIONS[job] if who == "nri-topology" else {}
        cluster.start(burstable("web"), guaranteed("warm-up", 2, wants=wants))
        cluster.delete("warm-up")
        for name, size, leaving in churn(10):
            if leaving:
                cluster.delete(*leaving)
            running = cluster.start(guaranteed(name, size, wants=wants))
            assert len(running.cpus) == size
            bound[who, job] += len(running.mems) == 1
            aligned[who, job] += is_aligned(running)
            phases[who, job].append(runtime_events.start_phases(name))
        print(f"{who}, {job}: {' '.join(f'{sum(each):.1f}' for each in phases[who, job][-10:])} s")
        cluster.clear()

    @contextmanager
    def plugin():
        node.restart("kubelet")  # as for the other side
        stopped_plugin.start()
        yield
        stopped_plugin.uninstall()

    # Start times drift with the host's load, so the second half mirrors the first.
    with node.static_policies(**KUBELET_SETTINGS[CPUS]):
        turn("kubelet", CPUS)
    with plugin():
        turn("nri-topology", CPUS)
        turn("nri-topology", CPUS_AND_MEMORY)
    with node.static_policies(**KUBELET_SETTINGS[CPUS_AND_MEMORY]):
        turn("kubelet", CPUS_AND_MEMORY)
        turn("kubelet", CPUS_AND_MEMORY)
    with plugin():
        turn("nri-topology", CPUS_AND_MEMORY)
        turn("nri-topology", CPUS)
    with node.static_policies(**KUBELET_SETTINGS[CPUS]):
        turn("kubelet", CPUS)

    whole = {side: median(map(sum, starts)) for side, starts in phases.items()}
    for side, starts in phases.items():
        parts = " + ".join(f"{median(each):.1f}" for each in zip(*starts, strict=True))
        print(f"{', '.join(side)}: {aligned[side]} of {len(starts)} aligned, {bound[side]} on one node")
        print(f"  median start {whole[side]:.2f} s ({parts})")
    for job in CPUS, CPUS_AND_MEMORY:
        print(f"{job}: {whole['nri-topology', job] / whole['kubelet', job]:.2f} times kubelet's")
        assert aligned["nri-topology", job] >= aligned["kubelet", job]
        assert all(bool(bound[who, job]) == (job == CPUS_AND_MEMORY) for who in ("kubelet", "nri-topology"))
