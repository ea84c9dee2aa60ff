"""Finds the NUMA nodes of a container's GPUs, NICs and disks.

Start at `locator.py`. This package reads kubelet's PodResources API and checkpoint, the API server's DRA
objects and sysfs, and changes none of them.
"""
