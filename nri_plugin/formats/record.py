"""The note that we leave on a container at its creation, for what its cpuset cannot tell later.

It is a hint and no more: a pod could forge one, so nothing in it can widen what a container may have.
"""

from functools import lru_cache

import msgspec

from nri_plugin.topology.cpuset import EMPTY, CpuSet

RECORD_KEY = "topology.nri.io/record"
VERSION = 1

_MAX_BYTES = 32 << 10


class Record(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """The note's content. Running containers outlive releases, so new fields need defaults."""

    version: int
    exclusive: int = 0  # how many CPUs it was pinned to
    fell_back: bool = False  # it wanted a place of its own and got none
    domain: str = ""  # the CPUs of the domain that it is confined to
    devices: str = ""  # the NUMA nodes of its devices
    devices_on: dict[int, int] = {}  # how many on each of those, where that is not one
    devices_unlocated: bool = False  # the node of one of them could not be found
    preset: str = ""  # the cpuset that the runtime gave it of its own accord
    mems: str = ""  # the memory nodes that were chosen for it
    memory_bound: bool = False
    mixed: str = ""  # its exclusive CPUs, if it was given shared ones too

    @property
    def mixed_cpus(self) -> CpuSet:
        return CpuSet.parse(self.mixed) if self.mixed else EMPTY

    @property
    def domain_cpus(self) -> CpuSet:
        return CpuSet.parse(self.domain) if self.domain else EMPTY

    @property
    def device_nodes(self) -> CpuSet:
        return CpuSet.parse(self.devices) if self.devices else EMPTY

    @property
    def device_counts(self) -> dict[int, int]:
        return {node: max(1, self.devices_on.get(node, 1)) for node in self.device_nodes}

    @property
    def memory_nodes(self) -> CpuSet:
        return CpuSet.parse(self.mems)

    @property
    def preset_cpus(self) -> CpuSet:
        return CpuSet.parse(self.preset)


NO_RECORD = Record(VERSION)
_decoder = msgspec.json.Decoder(Record)


@lru_cache(maxsize=64)  # few records differ
def read_record(text: str) -> Record:
    try:
        record = _decoder.decode(text) if 0 < len(text) <= _MAX_BYTES else NO_RECORD
        for cpulist in filter(
            None, (record.domain, record.devices, record.preset, record.mems, record.mixed)
        ):
            CpuSet.parse(cpulist)
    except (msgspec.DecodeError, RecursionError, ValueError):
        return NO_RECORD
    return record
