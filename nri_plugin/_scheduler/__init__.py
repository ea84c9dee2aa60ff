"""The extender for kube-scheduler. It asks each node's own engine, restored from its NodePlacement."""
