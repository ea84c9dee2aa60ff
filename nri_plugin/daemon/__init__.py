"""The node's process: its wiring, reloading, and resetting the node.

Start at `main.py`. This is the one package that joins the engine to the runtime, the host and the cluster.
"""
