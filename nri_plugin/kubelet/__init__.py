"""What kubelet knows: its settings, and the devices that it has given to containers.

This package reads the node's files, kubelet's sockets and the node's own Node object. It changes no setting.
"""
