"""Reads the machine from Windows."""

import ctypes
import sys
from ctypes import byref, wintypes
from dataclasses import replace
from functools import cache

from nri_plugin.topology.machine import Machine
from nri_plugin.topology.sysfs_files import BadTopology
from nri_plugin.topology.windows_buffer import parse_machine

assert sys.platform == "win32"

_RELATION_ALL = 0xFFFF  # with this, a node that spans groups comes with all its masks
_ERROR_INSUFFICIENT_BUFFER = 122
_PDH_FMT_LARGE = 0x400


class _CounterValue(ctypes.Structure):
    """PDH_FMT_COUNTERVALUE"""

    _fields_ = (("CStatus", wintypes.DWORD), ("largeValue", ctypes.c_int64))


def read_machine() -> Machine:
    """Read the machine from Windows. Raises BadTopology."""
    return with_memory(parse_machine(_processor_information()))


def _processor_information() -> bytes:
    if ctypes.sizeof(ctypes.c_void_p) != 8:
        raise BadTopology("a 32-bit process cannot see all of Windows' processors: use a 64-bit Python")
    kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    size = wintypes.DWORD(0)
    while True:
        buffer = ctypes.create_string_buffer(size.value)
        if kernel32.GetLogicalProcessorInformationEx(_RELATION_ALL, buffer, byref(size)):
            return buffer.raw[: size.value]
        if (error := ctypes.get_last_error()) != _ERROR_INSUFFICIENT_BUFFER or size.value <= len(buffer):
            raise BadTopology(f"GetLogicalProcessorInformationEx failed: {ctypes.WinError(error)}")


def with_memory(machine: Machine) -> Machine:
    """Share the machine's memory out as the CPUs are, where Windows does not give each node's size."""
    sizes = [_node_memory(node.id) for node in machine.nodes]
    if None in sizes:
        import psutil

        total = psutil.virtual_memory().total
        sizes = [total * len(node.cpus) // len(machine.online) for node in machine.nodes]
    nodes = (replace(node, memory_bytes=size) for node, size in zip(machine.nodes, sizes, strict=True))
    return replace(machine, nodes=tuple(nodes))


@cache
def _node_memory(node: int) -> int | None:
    """Read each node's memory from a performance counter.

    GetNumaAvailableMemoryNodeEx counts unused pages.
    """
    pdh = ctypes.WinDLL("pdh")
    query, counter, value = wintypes.HANDLE(), wintypes.HANDLE(), _CounterValue()
    if pdh.PdhOpenQueryW(None, None, byref(query)):
        return None
    failed = (
        pdh.PdhAddEnglishCounterW(query, rf"\NUMA Node Memory({node})\Total MBytes", None, byref(counter))
        or pdh.PdhCollectQueryData(query)
        or pdh.PdhGetFormattedCounterValue(counter, _PDH_FMT_LARGE, None, byref(value))
    )
    pdh.PdhCloseQuery(query)
    return None if failed else int(value.largeValue) << 20
