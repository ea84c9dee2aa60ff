"""Finds the NUMA nodes of a container's GPUs, NICs and disks, and counts the node's free devices.

Start at `locator.py` for the one, and `inventory.py` for the other. This package reads kubelet's PodResources
API and checkpoint, the API server's DRA objects and sysfs, and changes none of them.
"""
