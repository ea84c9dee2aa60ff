"""The Kubernetes API server: the kubeconfig, the client, watches, and what the node publishes.

It is the only package that speaks HTTP to the API server. It reads the engine only through its view, and
nothing waits for it to place a container. `client` and `transport` are heavy, so the daemon loads them
through `loader`.
"""
