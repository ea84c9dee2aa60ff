import json

import pytest

from tests.e2e.harness import Cluster, Node, Plugin, RuntimeEvents, eventually, lab


def pytest_addoption(parser):
    parser.addoption("--containerd", default="2.1", choices=["1.7", "2.1"])
    parser.addoption("--driver", default="systemd", choices=["systemd", "cgroupfs"])
    parser.addoption("--running", action="store_true", help="use the lab that is up, and leave it up")


def pytest_configure(config):
    config.addinivalue_line("markers", "short: part of the one short pass that CI runs")
    config.addinivalue_line("markers", "long: takes many minutes")
    config.addinivalue_line("markers", "both_drivers: depends on the cgroup driver or containerd's version")


@pytest.fixture(scope="session")
def node(request):
    option = request.config.option
    if option.running:
        lab("install")
    else:
        request.addfinalizer(lambda: lab("down"))
        lab("up", option.containerd, option.driver, timeout=900)
    return Node()


@pytest.fixture(scope="session")
def _cluster(node):
    cluster = Cluster(node)
    eventually(lambda: cluster.get("serviceaccount", "default"))
    return cluster


@pytest.fixture
def cluster(_cluster):
    """The cluster, with no pods."""
    _cluster.clear()
    return _cluster


@pytest.fixture(scope="session")
def _plugin(node, _cluster, tmp_path_factory):
    return Plugin(node, _cluster, tmp_path_factory.mktemp("plugin"))


def check_log(plugin):
    log = plugin.log()
    print(log)
    assert "Traceback" not in log


@pytest.fixture
def plugin(_plugin, cluster):
    """The daemon, connected to NRI, with the default config."""
    _plugin.ensure_running()
    yield _plugin
    check_log(_plugin)


@pytest.fixture
def stopped_plugin(_plugin, cluster):
    """No daemon, and nothing left on the host by an earlier one."""
    _plugin.uninstall()
    yield _plugin
    _plugin.stop()
    check_log(_plugin)


@pytest.fixture
def without_nri(node, stopped_plugin):
    node.switch_nri(on=False)
    yield
    node.switch_nri(on=True)


@pytest.fixture
def runtime_events(node):
    with RuntimeEvents(node) as events:
        yield events


@pytest.fixture
def static_pod(node):
    """Call it with a manifest. kubelet appends `-localhost` to the pod's name."""
    path = "/etc/kubernetes/manifests/pod.json"
    yield lambda manifest: node.write(path, json.dumps(manifest))
    node.run(f"rm -f {path}")
