"""Can we reach the Kubernetes API, and may we do what the config asks?"""

import os
from contextlib import aclosing
from typing import TYPE_CHECKING

from nri_plugin.cli.doctor.finding import Finding, Status
from nri_plugin.formats.kinds import REVIEWS, TOPOLOGIES
from nri_plugin.kube.access import UNREADABLE, ApiFailure, api_is_configured
from nri_plugin.kube.jobs import needs_namespaces
from nri_plugin.kube.loader import open_api
from nri_plugin.model.config import Config

if TYPE_CHECKING:
    from nri_plugin.kube.client import Api

_GIVE_ACCESS = "Set KUBECONFIG for the daemon, or run it as a pod with the shipped service account."
_NO_REVIEWS = (UNREADABLE, 404, 405, 501)


async def check_api(config: Config) -> list[Finding]:
    if not api_is_configured():
        text = "this is not a pod and KUBECONFIG is not set, so"
        if needs_namespaces(config) or config.node_resource_topology:
            text += " namespaceLabels and nodeResourceTopology cannot work"
            return [Finding("api", Status.FAULT, text, _GIVE_ACCESS)]
        if config.publish_state:
            return [Finding("api", Status.FAULT, f"{text} publishState cannot work", _GIVE_ACCESS)]
        return [
            Finding(
                "api",
                Status.WARNING,
                f"{text} no Events are posted, and pods' sizes are inferred",
                _GIVE_ACCESS,
            )
        ]
    try:
        async with aclosing(open_api()) as api:
            findings = [await _check_permissions(api, config)]
            if findings[0].status is Status.OK and not await _allows(api, "watch", "", "pods"):
                text = "we may not watch pods, so their sizes are inferred and their stops are not foreseen"
                findings.append(Finding("api", Status.WARNING, text, "Set the chart's readPods to true."))
            if config.node_resource_topology and findings[0].status is Status.OK:
                findings.append(await _check_crd(api))
    except ApiFailure as failure:
        fix = "Check the server's address and the credentials. Containers are placed meanwhile."
        findings = [Finding("api", Status.FAULT, f"the Kubernetes API cannot be used: {failure}", fix)]
    if not os.environ.get("NODE_NAME"):
        text = "NODE_NAME is not set, so the host's name is taken for the node's"
        findings.append(Finding("api", Status.WARNING, text, "Set NODE_NAME for the daemon."))
    return findings


async def _check_permissions(api: "Api", config: Config) -> Finding:
    needed = {("events.k8s.io", "events"): ["create", "list"]}
    if needs_namespaces(config):
        needed["", "namespaces"] = ["list", "watch"]
    if config.node_resource_topology:
        needed["topology.node.k8s.io", "noderesourcetopologies"] = ["create", "patch", "delete"]
    if config.publish_state:
        needed["topology.nri.io", "nodeplacements"] = ["create", "patch", "delete"]
    try:
        denied = [
            f"{verb} {resource}"
            for (group, resource), verbs in needed.items()
            for verb in verbs
            if not await _allows(api, verb, group, resource)
        ]
    except ApiFailure as failure:
        if failure.status not in _NO_REVIEWS:
            raise
        text = f"{api.server} answers, but does not say what we may do: {failure}"
        fix = "Check that this is the Kubernetes API, and look in the daemon's log for dropped Events."
        return Finding("api", Status.UNCHECKED, text, fix)
    if denied:
        text = f"the Kubernetes API at {api.server} does not let us {', '.join(denied)}"
        return Finding("api", Status.FAULT, text, "Bind the ClusterRole that ships in deploy/ to this user.")
    return Finding("api", Status.OK, f"the Kubernetes API at {api.server} allows all that we need")


async def _allows(api: "Api", verb: str, group: str, resource: str) -> bool:
    asked = {"verb": verb, "group": group, "resource": resource}
    match await api.create(REVIEWS, {"spec": {"resourceAttributes": asked}}):
        case {"status": {"allowed": allowed}}:
            return bool(allowed)
    raise ApiFailure("its answer has no status", UNREADABLE)


async def _check_crd(api: "Api") -> Finding:
    try:
        await api.apply(TOPOLOGIES, {"metadata": {"name": "nri-topology-doctor"}, "zones": []}, dry_run=True)
    except ApiFailure as failure:
        fix = "Install its CRD, with version v1alpha2, from kubernetes-sigs/scheduler-plugins."
        return Finding("api", Status.FAULT, f"a NodeResourceTopology cannot be published: {failure}", fix)
    return Finding("api", Status.OK, "the NodeResourceTopology CRD is installed")
