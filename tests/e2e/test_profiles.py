"""An unedited StatefulSet's way through routing, our scheduler and a profile, to the kernel."""

import json

import yaml

from bench.cluster.scheduler import scheduler
from tests.e2e.harness import L3S, LAB_DIR, PROJECT, burstable, eventually
from tests.support.chart import render

DB = {"app": "db"}
PROFILE = {"name": "databases", "matchLabels": DB, "defaults": {"align": "l3"}}
MUTATING = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy"


def test_a_stateful_set_is_routed_and_confined_by_a_profile(node, cluster, plugin, tmp_path):
    shipped = yaml.safe_load_all((PROJECT / "deploy/publish.yaml").read_text())
    # The lab's daemon has a token that is bound to no node, which the policy in that file would turn away.
    cluster.apply(*(each for each in shipped if each and "Admission" not in each["kind"]))
    config = {"publishState": True, "profiles": [PROFILE]}
    plugin.configure(config)
    objects = render("--kube-version=1.34.3", MUTATING, config=config, scheduler={"enabled": True})
    cluster.apply(*(each for (_, name), each in objects.items() if name == "nri-topology-route"))

    # Without the profile, a Burstable pod would run on every cache.
    pod = burstable("db", labels=DB, nodeName="")
    template = {"metadata": {"labels": DB}, "spec": pod["spec"]}
    spec = {"selector": {"matchLabels": DB}, "template": template}
    dry_run = "create", "--dry-run=server", "--validate=false", "-f-", "-ojsonpath={.spec.schedulerName}"
    try:
        eventually(lambda: cluster.kubectl(*dry_run, input=json.dumps(pod)).strip() == "nri-topology")
        with scheduler(LAB_DIR / "run/admin.conf", tmp_path):
            cluster.apply(
                {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec}
            )
            eventually(lambda: cluster.get("pod", "db-0"))
            cluster.wait_ready("db-0")
        assert cluster.get("pod", "db-0")["spec"]["schedulerName"] == "nri-topology"
        assert any(node.container("db-0").cpus <= cache for cache in L3S)
        eventually(lambda: "the profile 'databases' sets align: l3" in cluster.described_events("db-0"))
        assert "Refused" not in {each["reason"] for each in cluster.events("db-0")}

        plugin.configure({"publishState": True})
        eventually(lambda: not any(node.container("db-0").cpus <= cache for cache in L3S))
        assert cluster.get("pod", "db-0")["status"]["containerStatuses"][0]["restartCount"] == 0
    finally:
        cluster.kubectl("delete", "--ignore-not-found", "statefulset", "db")
        cluster.kubectl(
            "delete", "mutatingadmissionpolicy,mutatingadmissionpolicybinding", "nri-topology-route"
        )
