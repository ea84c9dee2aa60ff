"""Pods as the API server gives them."""

import pytest

from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.pod import QoS, Resources
from nri_plugin.support.text import BadInput
from tests.support.kube import api_pod

GIB = 1 << 30


def fixed(cpu, memory="1Gi"):
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"cpu": cpu, "memory": memory}}


def own(spec):
    return {each.name: (each.requested_millicpu, each.fixed_cpu) for each in spec.containers}


def test_pod_level_resources_are_the_pods_and_not_its_containers():
    sidecar = {"name": "sidecar", "restartPolicy": "Always", "resources": fixed("2")}
    bursting = {"name": "bursting", "resources": {"requests": {"cpu": "1"}}}
    pod = api_pod("p", {"name": "bare"}, bursting, initContainers=[sidecar], resources=fixed("4", "2Gi"))
    spec = read_pod(pod).spec
    assert (spec.qos, spec.pod_level, spec.total.millicpu, spec.requested_memory) == (
        QoS.GUARANTEED,
        True,
        4000,
        2 * GIB,
    )
    assert own(spec) == {"sidecar": (2000, True), "bare": (0, False), "bursting": (1000, False)}
    assert spec.container("bare").resources == Resources(4000, 400_000, memory=2 * GIB)
    assert spec.container("bursting").resources == Resources(1000, 400_000, memory=2 * GIB)


def test_a_bare_container_gets_shares_for_the_pods_limit_though_the_scheduler_counts_its_request():
    spec = read_pod(api_pod(resources={"requests": {"cpu": "2"}, "limits": {"cpu": "8"}})).spec
    assert (spec.qos, spec.total.millicpu, spec.containers[0].resources.millicpu) == (
        QoS.BURSTABLE,
        2000,
        8000,
    )


def test_a_debug_container_and_the_overhead_are_no_part_of_the_total():
    pod = api_pod(
        "p", fixed("2"), ephemeralContainers=[{"name": "debug"}], overhead={"cpu": "250m", "memory": "1Gi"}
    )
    spec = read_pod(pod).spec
    assert (spec.total.millicpu, spec.requested_memory, spec.container("debug")) == (2000, GIB, None)
    assert spec.overhead == Resources(250, memory=GIB)


def test_a_request_past_the_cap_on_shares_is_exact():
    spec = read_pod(api_pod("p", {"requests": {"cpu": 300}})).spec
    assert (spec.total.millicpu, own(spec)) == (300_000, {"main": (300_000, False)})


@pytest.mark.parametrize(
    ("wanted", "condition", "counted"),
    [
        (2, None, 4),
        (6, None, 6),
        (6, {"reason": "Deferred"}, 6),
        (900, {"reason": "Infeasible", "observedGeneration": 3}, 4),
        (6, {"reason": "Infeasible", "observedGeneration": 2}, 6),
    ],
)
def test_a_resize_counts_as_the_scheduler_counts_it(wanted, condition, counted):
    status = {
        "containerStatuses": [{"name": "main", "allocatedResources": {"cpu": "4", "memory": "1Gi"}}],
        "conditions": [{"type": "PodResizePending", **condition}] if condition else [],
    }
    spec = read_pod(api_pod("p", fixed(wanted), metadata={"generation": 3}, status=status)).spec
    assert (spec.qos, spec.total.millicpu) == (QoS.GUARANTEED, counted * 1000)
    assert own(spec) == {"main": (counted * 1000, True)}


def test_what_a_newer_server_adds_is_skipped_and_its_word_on_the_class_is_taken():
    pod = api_pod("p", fixed("2") | {"future": {}}, {"name": "b", "resources": {"limits": {"novel": "1"}}})
    assert read_pod(pod).spec.qos is QoS.BURSTABLE
    pod["status"]["qosClass"] = "Guaranteed"
    assert read_pod(pod).spec.qos is QoS.GUARANTEED


def test_devices_and_claims():
    resources = {"limits": {"example.com/gpu": "2"}, "claims": [{"name": "nic", "request": "fast"}]}
    claims = [{"name": "nic"}, {"name": "disk", "resourceClaimName": "shared"}, {"name": "later"}]
    status = {"resourceClaimStatuses": [{"name": "nic", "resourceClaimName": "p-nic-x7"}]}
    pod = read_pod(api_pod("p", resources, resourceClaims=claims, status=status))
    assert pod.claims == {"nic": "p-nic-x7", "disk": "shared", "later": ""}
    [main] = pod.spec.containers
    assert (main.device_counts, main.claims) == ({"example.com/gpu": 2}, (("nic", "fast"),))


@pytest.mark.parametrize(
    "pod", [{}, {"spec": 1}, {"spec": {"containers": [1.5]}}, {"metadata": {"name": []}}]
)
def test_anything_else_is_bad_input(pod):
    with pytest.raises(BadInput):
        read_pod(pod)
