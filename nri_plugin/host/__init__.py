"""What the plugin sets on the host rather than through the runtime, and how that is undone.

This package may touch cgroup files, systemd, sysfs, /proc/irq, Windows job objects and the notes under
`run/nri-topology`. It never calls the runtime or the API server.
"""
