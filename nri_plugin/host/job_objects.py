"""The CPU affinity of process-isolated Windows containers, through their job objects. Needs SYSTEM."""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, wintypes

from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.windows_groups import GROUP_AFFINITY, from_masks, to_masks

assert sys.platform == "win32"

_JOB_OBJECT_SET_ATTRIBUTES = 0x2
_JOB_OBJECT_QUERY = 0x4
_GROUP_INFORMATION_EX = 14  # JobObjectGroupInformationEx: an array of GROUP_AFFINITY

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.GetMaximumProcessorGroupCount.restype = wintypes.WORD
_ntdll = ctypes.WinDLL("ntdll")


class _UnicodeString(ctypes.Structure):
    """Windows' UNICODE_STRING."""

    _fields_ = (("Length", wintypes.USHORT), ("MaximumLength", wintypes.USHORT), ("Buffer", wintypes.LPCWSTR))


class _ObjectAttributes(ctypes.Structure):
    """Windows' OBJECT_ATTRIBUTES."""

    _fields_ = (
        ("Length", wintypes.ULONG),
        ("RootDirectory", wintypes.HANDLE),
        ("ObjectName", ctypes.POINTER(_UnicodeString)),
        ("Attributes", wintypes.ULONG),
        ("SecurityDescriptor", wintypes.LPVOID),
        ("SecurityQualityOfService", wintypes.LPVOID),
    )


class JobObjects:
    """Reads and sets the CPUs of Windows containers' job objects. Both methods raise OSError."""

    def affinity(self, container_id: str) -> CpuSet:
        buffer = ctypes.create_string_buffer(GROUP_AFFINITY.size * _kernel32.GetMaximumProcessorGroupCount())
        size = wintypes.DWORD()
        with _open(container_id, _JOB_OBJECT_QUERY) as job:
            if not _kernel32.QueryInformationJobObject(
                job, _GROUP_INFORMATION_EX, buffer, len(buffer), byref(size)
            ):
                raise ctypes.WinError(ctypes.get_last_error())
        return from_masks(GROUP_AFFINITY.iter_unpack(buffer.raw[: size.value]))

    def set_affinity(self, container_id: str, cpus: CpuSet) -> None:
        """Set the CPUs of the container's present and future processes."""
        masks = b"".join(GROUP_AFFINITY.pack(mask, group) for mask, group in to_masks(cpus))
        buffer = ctypes.create_string_buffer(masks, len(masks))
        with _open(container_id, _JOB_OBJECT_SET_ATTRIBUTES) as job:
            if not _kernel32.SetInformationJobObject(job, _GROUP_INFORMATION_EX, buffer, len(buffer)):
                raise ctypes.WinError(ctypes.get_last_error())


@contextmanager
def _open(container_id: str, access: int) -> Iterator[wintypes.HANDLE]:
    """Open a container's job. It is at the root of the object namespace, where only the native API looks."""
    name = _UnicodeString()
    path = ctypes.create_unicode_buffer(rf"\Container_{container_id}")
    _ntdll.RtlInitUnicodeString(byref(name), path)
    attributes = _ObjectAttributes(Length=ctypes.sizeof(_ObjectAttributes), ObjectName=ctypes.pointer(name))
    job = wintypes.HANDLE()
    if status := _ntdll.NtOpenJobObject(byref(job), access, byref(attributes)):
        raise ctypes.WinError(_ntdll.RtlNtStatusToDosError(status))
    try:
        yield job
    finally:
        _kernel32.CloseHandle(job)
