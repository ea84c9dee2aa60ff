"""Reads a pod as the API server gives it."""

from dataclasses import replace

from nri_plugin.kube._resources import Object
from nri_plugin.kube.manifests_fields import Fields
from nri_plugin.kube.manifests_pods import read_pod_spec
from nri_plugin.policy._spec import PodManifest
from nri_plugin.policy.annotations import concerning_us
from nri_plugin.policy.workload import QoS

_MIRROR = "kubernetes.io/config.mirror"


def read_pod(api_object: Object) -> PodManifest:
    """Only what bears on placement is kept. Raises BadInput, naming the field."""
    pod = Fields(api_object)
    metadata, status = pod.section("metadata"), pod.section("status")
    annotations = metadata.texts("annotations")
    spec = read_pod_spec(pod.section("spec"), status, _resize_is_infeasible(metadata, status))
    # The server knows which feature gates are on.
    if (qos := status.text("qosClass")) != spec.qos and qos in tuple(QoS):
        spec = replace(spec, qos=QoS(qos))
    return PodManifest(
        metadata.text("namespace") or "default",
        metadata.text("name"),
        metadata.texts("labels"),
        concerning_us(annotations),
        spec,
        metadata.text("uid"),
        status.text("phase"),
        "deletionTimestamp" in metadata,
        pod.section("spec").text("nodeName"),
        _MIRROR in annotations,
        _claims(pod.section("spec"), status),
    )


def _claims(spec: Fields, status: Fields) -> dict[str, str]:
    """The status names those that were made from a template."""
    claims = (*spec.sections("resourceClaims"), *status.sections("resourceClaimStatuses"))
    return {claim.text("name"): claim.text("resourceClaimName") for claim in claims}


def _resize_is_infeasible(metadata: Fields, status: Fields) -> bool:
    for condition in status.sections("conditions"):
        if condition.text("type") == "PodResizePending":
            generation = metadata.count("generation", 0)
            of_this_spec = condition.count("observedGeneration", generation) >= generation
            return of_this_spec and condition.text("reason") == "Infeasible"
    return status.text("resize") == "Infeasible"  # before Kubernetes 1.33
