import itertools
import re

import pytest

from nri_plugin.model.config import parse_config
from tests.support.chart import host_paths, pod_of, render

AWKWARD = ["m5.large", "m5_large", "M5-large", "m5-large", "windows", "64", "true", "x" * 63, "x" * 62]
EITHER_ZONE = {
    "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [
                {"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"
            ]
        }
    }
}


def runs_on(pod, labels):
    def holds(rule):
        return (labels.get(rule["key"]) in rule["values"]) == {"In": True, "NotIn": False}[rule["operator"]]

    required = pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    return pod["nodeSelector"].items() <= labels.items() and any(
        all(map(holds, term["matchExpressions"])) for term in required["nodeSelectorTerms"]
    )


def daemonsets(objects, prefix=""):
    return {name: each for (kind, name), each in objects.items() if kind == "DaemonSet" and prefix in name}


def config_of(objects, name):
    [volume] = (each for each in pod_of(objects, name)["volumes"] if "configMap" in each)
    return parse_config(objects["ConfigMap", volume["configMap"]["name"]]["data"]["config.yaml"])


@pytest.mark.parametrize("affinity", [{}, EITHER_ZONE])
def test_every_node_has_one_plugin_and_one_reset(affinity):
    pools = {value: {"config": {"reservedCores": cores}} for cores, value in enumerate(AWKWARD, 2)}
    objects = render(poolLabel="kind", pools=pools, affinity=affinity, config={"reservedCores": 1})
    for kind, zone in itertools.product([*AWKWARD, "other", None], "abc"):
        labels = {"kubernetes.io/os": "linux", "kind": kind, "zone": zone}
        here = [name for name in daemonsets(objects) if runs_on(pod_of(objects, name), labels)]
        if affinity and zone == "c":
            assert not here
            continue
        plugin, reset = sorted(here, key=len)
        assert reset == plugin.replace("nri-topology", "nri-topology-reset")
        cores = pools[kind]["config"]["reservedCores"] if kind in pools else 1
        assert config_of(objects, plugin).reserved_cores == cores


def test_names_are_valid_and_no_daemonset_selects_anothers_pods():
    found = daemonsets(
        render(poolLabel="kind", pools={each: {} for each in AWKWARD}, windows={"enabled": True})
    )
    assert all(re.fullmatch("[a-z][-a-z0-9]{0,61}[a-z0-9]", name) for name in found)
    for one, other in itertools.product(found.values(), repeat=2):
        selector, labels = (
            one["spec"]["selector"]["matchLabels"],
            other["spec"]["template"]["metadata"]["labels"],
        )
        assert (selector.items() <= labels.items()) == (one is other)


def test_a_pools_values_lie_over_the_top_levels_and_reach_no_other_pool():
    top = {"reservedCPUs": "0-7", "wholeCores": True, "dryRun": True, "trustedNamespaces": ["a", "b"]}
    edge = {
        "config": {"reservedCores": 0, "wholeCores": False, "trustedNamespaces": []},
        "kubelet": {"rootDir": "/data/kubelet", "configFile": "", "cgroupDriver": "cgroupfs"},
        "runtime": {"updateSocket": ""},
    }
    shared = {"config": top, "kubelet": {"configFile": "/etc/kubelet.yaml"}}
    objects, before = render(poolLabel="kind", pools={"edge": edge, "gpu": {}}, **shared), render(**shared)
    assert config_of(objects, "nri-topology-pool-edge") == parse_config(
        "{reservedCores: 0, dryRun: true, trustedNamespaces: []}"
    )
    paths = host_paths(pod_of(objects, "nri-topology-pool-edge")).keys()
    assert "/data/kubelet/pod-resources" in paths
    assert not paths & {"/etc/kubelet.yaml", "/run/containerd", "/run/dbus"}
    assert "/run/dbus" not in host_paths(pod_of(objects, "nri-topology-reset-pool-edge"))
    for name in "nri-topology", "nri-topology-pool-gpu":
        assert config_of(objects, name) == config_of(before, "nri-topology")
        assert host_paths(pod_of(objects, name)) == host_paths(pod_of(before))


def test_pools_can_be_added_to_a_release_and_never_share_a_node():
    objects, key = render(poolLabel="kind", pools={"edge": {}}), ("DaemonSet", "nri-topology")
    assert objects[key]["spec"]["selector"] == render()[key]["spec"]["selector"]  # it is immutable
    for name in "nri-topology", "nri-topology-pool-edge":
        assert pod_of(objects, name)["containers"][0]["ports"][0]["hostPort"] == 9847


def test_an_uninstall_waits_for_every_pool():
    objects = render(poolLabel="kind", pools={"edge": {}, "gpu": {}})
    resets = sorted(daemonsets(objects, "reset"))
    job = objects["Job", "nri-topology-reset-wait"]["spec"]["template"]["spec"]
    assert len(resets) == 3 and job["containers"][0]["command"][4:] == resets
    assert objects["Role", "nri-topology-reset"]["rules"][0]["resourceNames"] == resets


def test_a_label_with_no_pools_changes_nothing():
    assert render(poolLabel="kind") == render()
