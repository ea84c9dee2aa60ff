"""Topology-aware CPU and memory placement for Kubernetes nodes."""

__version__ = "0.2.0"
