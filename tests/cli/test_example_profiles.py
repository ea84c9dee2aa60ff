"""The example profiles, on pods with the labels and the containers that their operators give them."""

import json
from pathlib import Path

import pytest

from bench.cluster.objects import container, pod
from tests.support.command import command

PROFILES = Path(__file__).parents[2] / "deploy/profiles"
PG = {"cnpg.io/cluster": "pg", "cnpg.io/instanceName": "pg-1", "cnpg.io/podRole": "instance"}
KAFKA = {"strimzi.io/cluster": "bus", "strimzi.io/kind": "Kafka", "strimzi.io/component-type": "kafka"}
TENANT = {"kind": "Namespace", "metadata": {"name": "default", "labels": {"example.com/tenant": "true"}}}


def planned(example, *objects):
    options = "--machine=epyc-7742-2p-nps4", f"--config={PROFILES / example}.yaml", "-o", "json"
    done = command("plan", *options, stdin=json.dumps(objects))
    assert done.status == 0, done
    return done.json["containers"]


@pytest.mark.parametrize(
    ("example", "labels", "name", "matches"),
    [
        ("cloudnative-pg", PG, "postgres", True),
        ("cloudnative-pg", {"cnpg.io/cluster": "pg", "cnpg.io/podRole": "pooler"}, "pgbouncer", False),
        ("strimzi", KAFKA | {"strimzi.io/broker-role": "true"}, "kafka", True),
        ("strimzi", KAFKA | {"strimzi.io/broker-role": "false"}, "kafka", False),
        ("kuberay", {"ray.io/node-type": "worker", "ray.io/group": "small"}, "ray-worker", True),
        ("kuberay", {"ray.io/node-type": "worker", "ray.io/group": "whole-node"}, "ray-worker", False),
        ("kuberay", {"ray.io/node-type": "head", "ray.io/group": "headgroup"}, "ray-head", False),
    ],
)
@pytest.mark.parametrize("guaranteed", [True, False])
def test_an_operators_pod_is_kept_on_one_numa_node(example, labels, name, matches, guaranteed):
    containers = {"containers": [container(name, 4, guaranteed)], "initContainers": [container("init", 0.2)]}
    _, main = planned(example, pod("one", 4, labels=labels, **containers))
    assert (f"the profile '{example}' sets align: numa" in main["reasons"]) == matches
    assert (main["class"] == "exclusive", main["confined"]) == (guaranteed, matches and not guaranteed)
    assert not main["warnings"]


def test_a_ray_cluster_is_planned_by_the_labels_that_its_pods_will_have():
    template = {"spec": {"containers": [container("ray", 4, guaranteed=False)]}}
    groups = [{"groupName": "small", "replicas": 1, "template": template}]
    spec = {"headGroupSpec": {"template": template}, "workerGroupSpecs": groups}
    cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": "ray"}, "spec": spec}
    assert [each["confined"] for each in planned("kuberay", cluster)] == [False, True]


def test_a_tenant_gets_whole_cores_and_cannot_scatter_its_pods():
    wants = {"smt": "auto", "anti-affinity": "[{level: l3, matchLabels: {}}]"}
    pods = pod("a", 1, wants), pod("b", 1, wants), pod("web", 0.5)
    a, b, web = planned("tenants", TENANT, *pods)
    assert a["held"] != a["cpus"] and len(a["warnings"]) == 2 and not web["warnings"]
    assert a["reasons"][0].partition(" in ")[2] == b["reasons"][0].partition(" in ")[2]


@pytest.mark.parametrize("namespaces", [[], [TENANT]])
def test_plan_says_when_a_profile_needs_a_namespace_that_it_was_not_given(namespaces):
    options = "--machine=epyc-7742-2p-nps4", f"--config={PROFILES}/tenants.yaml"
    done = command("plan", *options, stdin=json.dumps([*namespaces, pod("a", 1)]))
    assert ("the profile 'tenants' is left out" in done.out) == (not namespaces)
