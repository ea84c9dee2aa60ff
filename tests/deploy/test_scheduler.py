import pytest
import yaml

from nri_plugin.model.config import parse_config
from tests.support.chart import render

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
