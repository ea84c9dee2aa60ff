"""Runs the engine on an empty machine or a published state, to say whether a pod would fit.

It does no I/O: `plan` and the extender read the files and the cluster.
"""
