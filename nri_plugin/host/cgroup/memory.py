"""Reads on which NUMA nodes a container's memory really is."""

import os
import re
from collections import Counter
from contextlib import suppress

from nri_plugin.host.cgroup.tree import HOST_FAULTS, CgroupTree
from nri_plugin.model.cgroup_names import cgroup_of

_BY_NODE = re.compile(r"N([0-9]+)=([0-9]+)")


def memory_by_node(tree: CgroupTree, cgroups_path: str) -> Counter[int]:
    """Return its anonymous and file-backed bytes by node id, or nothing if they cannot be read."""
    used, cgroup = Counter[int](), cgroup_of(cgroups_path)
    with suppress(*HOST_FAULTS):
        v2 = cgroup and tree.read(cgroup, "memory.numa_stat")
        v1 = cgroup and not v2 and tree.read(f"/memory{cgroup}", "memory.numa_stat")
        unit, kinds = (os.sysconf("SC_PAGESIZE"), ("anon=", "file=")) if v1 else (1, ("anon ", "file "))
        for line in (v1 or v2).splitlines():
            if line.startswith(kinds):
                used.update({int(node): int(size) * unit for node, size in _BY_NODE.findall(line)})
    return used
