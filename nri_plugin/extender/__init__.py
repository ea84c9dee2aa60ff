"""The kube-scheduler extender process: its HTTP protocol, its watches, and waking and evicting pods.

It reaches the API server through `kube`, and judges pods through `whatif`. It never touches a node.
"""
