"""The bytes that GetLogicalProcessorInformationEx gives a 64-bit process, as a Machine. Runs on any OS."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator

from nri_plugin.topology.cpuset import EMPTY, MAX_ID, CpuSet
from nri_plugin.topology.machine import Machine, Node
from nri_plugin.topology.sysfs_files import BadTopology
from nri_plugin.topology.windows_groups import GROUP_AFFINITY, from_masks

# LOGICAL_PROCESSOR_RELATIONSHIP
_CORE, _NUMA_NODE, _CACHE, _PACKAGE, _NUMA_NODE_EX = 0, 1, 2, 3, 6

_HEADER = struct.Struct("<II")  # Relationship, Size
# What we need of each kind of record. Each ends with GroupCount, and that many GROUP_AFFINITYs follow.
_BODIES = {
    _CORE: struct.Struct("<xB20xH"),  # PROCESSOR_RELATIONSHIP: EfficiencyClass
    _PACKAGE: struct.Struct("<xB20xH"),
    _NUMA_NODE: struct.Struct("<I18xH"),  # NUMA_NODE_RELATIONSHIP: NodeNumber
    _CACHE: struct.Struct("<B29xH"),  # CACHE_RELATIONSHIP: Level
}


def parse_machine(buffer: bytes) -> Machine:
    """Parse Windows' processor information, which has no memory sizes. Raises BadTopology."""
    found: dict[tuple[int, int], list[CpuSet]] = defaultdict(list)
    try:
        for relationship, detail, cpus in _records(buffer):
            found[relationship, detail].append(cpus)
    except (struct.error, ValueError) as error:
        raise BadTopology(f"Windows' description of the processors is damaged: {error}") from error

    def by_detail(wanted: int) -> dict[int, list[CpuSet]]:
        return {detail: sets for (kind, detail), sets in sorted(found.items()) if kind == wanted}

    cores = [core for of_a_class in by_detail(_CORE).values() for core in of_a_class]
    online = CpuSet.union(cores)
    if not online:
        raise BadTopology("Windows describes no processor cores")
    if sum(map(len, cores)) != len(online):
        raise BadTopology("Windows describes cores that overlap")
    if max(by_detail(_NUMA_NODE), default=0) > MAX_ID:
        raise BadTopology(f"Windows describes a NUMA node past the highest, {MAX_ID}")

    def in_order(sets: Iterable[CpuSet]) -> tuple[CpuSet, ...]:
        return tuple(
            sorted({each & online for each in sets} - {EMPTY}, key=lambda each: (each.first, each.mask))
        )

    # A higher efficiency class is a faster core.
    kinds = tuple(CpuSet.union(of_a_class) for of_a_class in reversed(by_detail(_CORE).values()))
    return Machine(
        online=online,
        cores=in_order(cores),
        l3=in_order(found[_CACHE, 3]),
        sockets=in_order(found[_PACKAGE, 0]) or (online,),
        nodes=tuple(Node(id_, CpuSet.union(sets) & online) for id_, sets in by_detail(_NUMA_NODE).items()),
        kinds=kinds if len(kinds) > 1 else (),
    )


def _records(buffer: bytes) -> Iterator[tuple[int, int, CpuSet]]:
    offset = 0
    while offset < len(buffer):
        relationship, size = _HEADER.unpack_from(buffer, offset)
        if not _HEADER.size <= size <= len(buffer) - offset:
            raise ValueError(f"the record at byte {offset} claims {size} bytes")
        record = buffer[offset + _HEADER.size : offset + size]
        offset += size
        if relationship == _NUMA_NODE_EX:
            relationship = _NUMA_NODE
        if body := _BODIES.get(relationship):
            detail, groups = body.unpack_from(record)
            # Before Server 2022, nodes and caches had one mask, and zero in the place of GroupCount.
            starts = (body.size + index * GROUP_AFFINITY.size for index in range(groups or 1))
            yield relationship, detail, from_masks(GROUP_AFFINITY.unpack_from(record, at) for at in starts)
