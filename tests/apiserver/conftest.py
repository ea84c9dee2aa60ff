"""A real kube-apiserver and etcd on loopback, with the RBAC that we ship."""

from contextlib import ExitStack

import pytest

from bench.cluster import control_plane as planes


def started(stack, folder, *files):
    try:
        return stack.enter_context(planes.control_plane(folder, *files))
    except planes.Missing as missing:
        pytest.skip(str(missing))


@pytest.fixture(scope="session")
def control_plane(tmp_path_factory):
    with ExitStack() as stack:
        plane = started(stack, tmp_path_factory.mktemp("control-plane"))
        plane.ours = plane.kubeconfig_of("kube-system", "nri-topology")
        yield plane


@pytest.fixture(scope="module")
def cluster_plane(tmp_path_factory):
    """Another, with all that `scheduler.enabled` installs, and controllers."""
    with ExitStack() as stack:
        plane = started(stack, tmp_path_factory.mktemp("cluster"), "publish.yaml", "scheduler.yaml")
        plane.start_controllers()
        yield plane


@pytest.fixture
def server(control_plane, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(control_plane.ours))
    monkeypatch.setenv("NODE_NAME", "node-a")
    return control_plane
