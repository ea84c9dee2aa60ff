"""A simulated node for the demo, tests and benchmarks: an NRI runtime, a kubelet and host files.

Start at `node.py`. This package runs no container, and writes only under the directory that it is given.
"""
