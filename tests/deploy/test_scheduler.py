import re

import pytest
import yaml

from nri_plugin.model.config import parse_config
from tests.support.chart import helm_template, render

NAME = "nri-topology-scheduler"
ON = {"enabled": True}
PUBLISHING = {
    ("CustomResourceDefinition", "nodeplacements.topology.nri.io"),
    ("ValidatingAdmissionPolicy", "nri-topology-own-node"),
    ("ValidatingAdmissionPolicyBinding", "nri-topology-own-node"),
    ("ClusterRole", "nri-topology-publisher"),
    ("ClusterRoleBinding", "nri-topology-publisher"),
    ("ClusterRole", "nri-topology-viewer"),
}


def containers(objects):
    return objects["Deployment", NAME]["spec"]["template"]["spec"]["containers"]


@pytest.mark.parametrize(
    ("cluster", "tag"),
    [
        ("1.34.1", "v1.34.1"),
        ("v1.33.4-eks-e386d34", "v1.33.4"),
        ("v1.31.10+k3s1", "v1.31.10"),
        ("1.32", "v1.32.0"),
        ("1.30.101", "v1.30.0"),
    ],
)
def test_the_scheduler_is_upstreams_at_the_clusters_version(cluster, tag):
    scheduler, _ = containers(render(f"--kube-version={cluster}", scheduler=ON))
    assert scheduler["image"] == f"registry.k8s.io/kube-scheduler:{tag}"


def test_another_image_can_be_named():
    scheduler, _ = containers(render(scheduler=ON | {"image": {"repository": "mirror/ks", "tag": "v1"}}))
    assert scheduler["image"] == "mirror/ks:v1"


def test_two_replicas_elect_a_leader_in_the_releases_namespace():
    objects = render("--namespace=placement", scheduler=ON)
    election = yaml.safe_load(objects["ConfigMap", NAME]["data"]["config.yaml"])["leaderElection"]
    role = objects["Role", NAME]
    assert objects["Deployment", NAME]["spec"]["replicas"] == 2 and election["leaderElect"]
    assert election["resourceNamespace"] == role["metadata"]["namespace"] == "placement"
    assert role["rules"][1]["resourceNames"] == [election["resourceName"]]


def test_the_scheduler_has_nothing_of_the_node():
    pod = render(scheduler=ON)["Deployment", NAME]["spec"]["template"]["spec"]
    assert "hostNetwork" not in pod and not any("hostPath" in volume for volume in pod["volumes"])
    assert all(each["securityContext"]["runAsNonRoot"] for each in pod["containers"])


def test_the_scheduler_makes_every_pool_publish():
    objects = render(scheduler=ON, poolLabel="kind", pools={"edge": {"config": {"publishState": False}}})
    for name in "nri-topology", "nri-topology-pool-edge":
        assert parse_config(objects["ConfigMap", name]["data"]["config.yaml"]).publish_state
    assert objects.keys() >= PUBLISHING


def test_the_right_to_publish_comes_only_with_its_guard():
    assert render(config={"publishState": True}).keys() - render().keys() == PUBLISHING
    assert render(poolLabel="kind", pools={"edge": {"config": {"publishState": True}}}).keys() >= PUBLISHING


@pytest.mark.parametrize("after", ["", "5m"])
def test_it_may_evict_only_if_it_is_to(after):
    objects = render(scheduler=ON | {"evictAfter": after})
    may = any("pods/eviction" in rule["resources"] for rule in objects["ClusterRole", NAME]["rules"])
    assert may == ("--evict-after=5m" in containers(objects)[1]["args"]) == bool(after)


def config_of(objects):
    return yaml.safe_load(objects["ConfigMap", NAME]["data"]["config.yaml"])


def test_a_version_that_helm_made_up_is_an_error():
    assert "pass --kube-version" in helm_template({"scheduler": ON}, "--kube-version=").stderr
    assert render("--kube-version=", scheduler=ON | {"image": {"tag": "v1.34.3"}})


def test_the_error_says_how_to_ask_for_helms_own_default_version():
    flag, version = re.search(
        r"(--kube-version=(v[\d.]+))", helm_template({"scheduler": ON}, "--kube-version=").stderr
    ).groups()
    assert containers(render(flag, scheduler=ON))[0]["image"].endswith(f":{version}.0")


def test_the_operator_sets_packing_our_weight_and_the_rest_of_the_config():
    more = {"profile": {"percentageOfNodesToScore": 20}, "config": {"clientConnection": {"qps": 200}}}
    config = config_of(render(scheduler=ON | {"binPacking": True, "weight": 3} | more))
    [profile], [extender] = config["profiles"], config["extenders"]
    assert (profile["schedulerName"], profile["percentageOfNodesToScore"]) == ("nri-topology", 20)
    assert profile["pluginConfig"][0]["args"]["scoringStrategy"]["type"] == "MostAllocated"
    assert (extender["weight"], extender["bindVerb"], config["clientConnection"]) == (3, "bind", {"qps": 200})


@pytest.mark.parametrize(
    ("version", "gates", "flag"),
    [
        ("1.33.4", {}, "DynamicResourceAllocation=true"),
        ("1.33.4", {"DynamicResourceAllocation": False}, "DynamicResourceAllocation=false"),
        ("1.34.3", {"B": False, "A": True}, "A=true,B=false"),
    ],
)
def test_feature_gates_are_passed_and_dras_follows_the_cluster(version, gates, flag):
    flags = f"--kube-version={version}", "--api-versions=resource.k8s.io/v1beta1/ResourceClaim"
    scheduler, _ = containers(render(*flags, scheduler=ON | {"featureGates": gates}))
    assert scheduler["command"][-1] == f"--feature-gates={flag}"


@pytest.mark.parametrize(
    ("host", "kept"), [("localhost", False), ("127.0.0.1", False), ("api.example", True)]
)
def test_an_api_server_on_the_nodes_loopback_is_not_given_to_the_scheduler(host, kept):
    env = {"KUBERNETES_SERVICE_HOST": host, "KUBERNETES_SERVICE_PORT": 7445, "TZ": "UTC"}
    for container in containers(render(scheduler=ON, env=env)):
        assert {each["name"] for each in container["env"]} == {"NODE_NAME", *(env if kept else ["TZ"])}


def test_a_scheduler_whose_extender_has_died_is_stopped_in_time_for_the_standby():
    scheduler, extender = containers(render(scheduler=ON))
    probe = scheduler["livenessProbe"]
    assert (
        probe["httpGet"]["port"] == extender["ports"][0]["containerPort"] and "startupProbe" not in scheduler
    )
    assert probe["initialDelaySeconds"] + probe["periodSeconds"] * probe["failureThreshold"] < 25


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_drain_leaves_one_replica_unless_there_is_only_one(replicas):
    assert (("PodDisruptionBudget", NAME) in render(scheduler=ON | {"replicas": replicas})) == (replicas > 1)
