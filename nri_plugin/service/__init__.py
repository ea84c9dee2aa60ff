"""The asynchronous shell around the engine: deadlines, containment of our own bugs, and the update queue.

Start at `service.py`. This package does no I/O of its own: it reaches the host, the kernel, devices and
reporters only through `ports.py`, and knows nothing of NRI or CRI messages.
"""
