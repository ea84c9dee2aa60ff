"""One pod's way through our scheduler to the kernel. The scheduler and the extender run on the host."""

import json

import yaml

from bench.cluster.scheduler import scheduler
from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import LAB_DIR, PROJECT, eventually, guaranteed


def scheduled(name, cpu, **options):
    return guaranteed(name, cpu, nodeName="", schedulerName="nri-topology", **options)


def test_a_pod_waits_for_room_and_then_runs_where_the_plan_says(node, cluster, plugin, tmp_path):
    shipped = yaml.safe_load_all((PROJECT / "deploy/publish.yaml").read_text())
    # The lab's daemon has a token that is bound to no node, which the admission policy would turn away.
    cluster.apply(*(each for each in shipped if each and "Admission" not in each["kind"]))
    plugin.configure({"publishState": True})
    eventually(lambda: cluster.get("nodeplacement", "localhost")["status"]["freeCPUs"] == 14)
    cluster.start(guaranteed("filler", 6))
    cluster.start(guaranteed("other", 4))

    with scheduler(LAB_DIR / "run/admin.conf", tmp_path):
        cluster.start(scheduled("spare", 2))
        cluster.delete("filler")
        cluster.apply(scheduled("db", 8, wants={"align": "numa"}))
        eventually(lambda: "nri-topology: align" in cluster.described_events("db"))
        cluster.delete("other", "spare")
        db = node.container("db")
    plan = json.loads(cluster.get("pod", "db")["metadata"]["annotations"]["topology.nri.io/plan"])
    assert db.cpus == CpuSet.parse(plan["main"]) == CpuSet.parse("8-15")
