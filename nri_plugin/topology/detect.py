"""Reads the machine that we run on."""

import sys
from pathlib import Path

from nri_plugin.topology import sysfs
from nri_plugin.topology.machine import Machine


def detect_machine(host_root: Path) -> Machine:
    """Read the machine, or raise BadTopology.

    On Windows, a root with a copy of Linux's `sys/` is read as that.
    """
    if sys.platform == "win32" and not (host_root / "sys/devices").is_dir():
        from nri_plugin.topology import windows

        return windows.read_machine()
    return sysfs.read_machine(host_root)
