"""The Node Resource Interface of containerd and CRI-O.

Start at `plugin.py`, which connects, and `session.py`, which answers each call. This package uses `cri/` for
updates that no reply carries, and to place containers while it waits to register.
"""
