"""The chart's values for a gradual rollout, its checks of a config, and its admission policies."""

import pytest
import yaml

from deploy.generate import CHART, DEPLOY
from nri_plugin.policy.allocator.settings import read_config
from tests.support.chart import helm_template, pod_of, render

DIGEST, OTHER = "sha256:" + "a" * 64, "sha256:" + "b" * 64
ON = {"enabled": True}
VERSION = "--kube-version=1.34.3"


def serving(*versions):
    return [
        f"--api-versions=admissionregistration.k8s.io/{each}/MutatingAdmissionPolicy" for each in versions
    ]


def test_a_version_can_be_tried_on_one_pool():
    pools = {
        "tag": {"image": {"tag": "0.3.0"}, "maxUnavailable": "50%"},
        "digest": {"image": {"digest": OTHER}},
        "same": {},
    }
    objects = render(image={"repository": "r/p", "digest": DIGEST}, poolLabel="kind", pools=pools)
    wanted = {
        "": (f"@{DIGEST}", 1),
        "tag": (":0.3.0", "50%"),
        "digest": (f"@{OTHER}", 1),
        "same": (f"@{DIGEST}", 1),
    }
    for pool, (ending, most) in wanted.items():
        name = f"nri-topology-pool-{pool}" if pool else "nri-topology"
        assert pod_of(objects, name)["containers"][0]["image"] == f"r/p{ending}"
        assert objects["DaemonSet", name]["spec"]["updateStrategy"]["rollingUpdate"]["maxUnavailable"] == most


def test_every_pod_has_the_users_labels_and_no_selector_does():
    objects = render(VERSION, podLabels={"team": "1"}, scheduler=ON, windows=ON)
    specs = [each["spec"] for each in objects.values() if "template" in each.get("spec", {})]
    assert len(specs) == 5
    assert all(each["template"]["metadata"]["labels"]["team"] == "1" for each in specs)
    assert not any("team" in str(each.get("selector")) for each in specs)


def profile(**fields):
    return {"config": {"profiles": [{"name": "a", **fields}]}}


@pytest.mark.parametrize(
    ("values", "word"),
    [
        ({"config": {"reservedCPUs": "0-3,x"}}, "reservedCPUs"),
        ({"config": {"reservedCPUs": ["0", "1-"]}}, "reservedCPUs"),
        ({"config": {"reservedCPUs": "7-3"}}, "reservedCPUs"),
        ({"poolLabel": "k", "pools": {"a": {"config": {"reservedCPUs": "0-70000"}}}}, "reservedCPUs"),
        ({"config": {"memoryHeadroom": "lots"}}, "memoryHeadroom"),
        ({"config": {"profiles": [{"name": "a"}, {"name": "a"}]}}, "two profiles"),
        (profile(defaults={"algin": "l3"}), "algin"),
        (profile(forced={"align/container.a": "l4"}), "align"),
        (profile(forbidden=["antiaffinity"]), "forbidden"),
        (profile(matchLabels={"a": "b"}, defaults={"l3": "exclusive"}), "l3"),
        (profile(namespaces=["*"], matchLabels={"a": "b"}, defaults={"l3": "exclusive"}), "l3"),
        (profile(defaults={"affinity": [{"matchLabel": {}}]}), "matchLabel"),
        (profile(defaults={"affinity": [{"matchLabels": {}, "namespaces": ["a"]}]}), "namespaces"),
        ({"image": {"digest": "latest"}}, "digest"),
        ({"podLabels": {"app.kubernetes.io/name": "mine"}}, "podLabels"),
        ({"scheduler": {"route": "all"}}, "route"),
    ],
)
def test_helm_refuses_what_would_not_work(values, word):
    done = helm_template(values)
    assert done.returncode and word in done.stderr


@pytest.mark.parametrize("cpus", ["0-3, 8", 2, [0, "4-5"], ""])
def test_helm_takes_the_cpulists_and_the_profiles_that_the_daemon_does(cpus):
    examples = [yaml.safe_load(each.read_text())["profiles"][0] for each in DEPLOY.glob("profiles/*.yaml")]
    quiet = {"name": "ran", "namespaces": ["ran"], "forced": {"quiet": ["interrupts"], "l3": "exclusive"}}
    objects = render(config={"reservedCPUs": cpus, "profiles": [*examples, quiet]})
    assert len(read_config(objects["ConfigMap", "nri-topology"]["data"]["config.yaml"]).profiles) == 5


@pytest.mark.parametrize(
    "conditions", [{"namespaces": ["*"]}, {"namespaces": ["team-*"], "matchLabels": {"a": "b"}}]
)
def test_helm_takes_a_privilege_that_labels_alone_cannot_win(conditions):
    assert not helm_template(profile(**conditions, defaults={"l3": "exclusive"})).returncode


@pytest.mark.parametrize(
    ("flags", "scheduler", "wanted"),
    [
        (serving("v1beta1"), ON, "v1beta1 Mutating"),
        (serving("v1", "v1beta1"), ON, "v1 Mutating"),
        ([], ON, "v1 Validating"),
        (serving("v1"), ON | {"route": "none"}, ""),
        (serving("v1"), {}, ""),
    ],
)
def test_routing_takes_the_api_that_the_cluster_has(flags, scheduler, wanted):
    objects = render(VERSION, *flags, scheduler=scheduler)
    found = [each for (_, name), each in objects.items() if name == "nri-topology-route"]
    kinds = [f"{each['apiVersion'].rpartition('/')[2]} {each['kind']}" for each in found]
    assert kinds == ([f"{wanted}AdmissionPolicy", f"{wanted}AdmissionPolicyBinding"] if wanted else [])
    assert not found or found[0]["spec"]["failurePolicy"] == "Ignore"


def test_the_warnings_can_be_left_out():
    assert not any("Admission" in kind for kind, _ in render(admissionWarnings=False))


def test_a_render_ahead_of_time_depends_only_on_its_values():
    values = {"scheduler": ON, "poolLabel": "k", "pools": {"a": profile(defaults={"align": "l3"}), "b": {}}}
    assert (
        helm_template(values, VERSION).stdout == helm_template(values, VERSION, "--is-upgrade").stdout != ""
    )
    assert not any("lookup " in each.read_text() for each in (CHART / "templates").iterdir())
