"""Drives the lab: `Node` is the guest, `Cluster` the API server and `Plugin` our daemon."""

from bench.cluster.control_plane import LAB_DIR
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.node import (
    ALL_CPUS,
    ALL_NODES,
    L3S,
    NUMA_NODES,
    RESERVED,
    STATIC_MEMORY,
    Node,
    Running,
)
from tests.e2e.harness.plugin import Plugin
from tests.e2e.harness.pods import BUSY, best_effort, burstable, container, guaranteed, pod
from tests.e2e.harness.process import PROJECT, SOAK, CommandFailed, eventually, lab
from tests.e2e.harness.runtime_events import RuntimeEvents

__all__ = [
    "ALL_CPUS",
    "ALL_NODES",
    "BUSY",
    "L3S",
    "LAB_DIR",
    "NUMA_NODES",
    "PROJECT",
    "RESERVED",
    "SOAK",
    "STATIC_MEMORY",
    "Cluster",
    "CommandFailed",
    "Node",
    "Plugin",
    "Running",
    "RuntimeEvents",
    "best_effort",
    "burstable",
    "container",
    "eventually",
    "guaranteed",
    "lab",
    "pod",
]
