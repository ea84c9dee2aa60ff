"""Turns Kubernetes objects, from files or from the API server, into the pod specs of `model`.

It does no I/O, and knows nothing of placement.
"""
