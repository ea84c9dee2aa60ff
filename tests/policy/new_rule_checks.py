"""What `numa: exclusive` must do. `test_new_rule.py` runs these on a package that has the rule."""

import pytest

from nri_plugin.formats.node_state import decode, encode
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.reasons import Refused
from nri_plugin.whatif.restore import restore
from nri_plugin.whatif.verdict import Candidate, judge
from tests.support.rig import BURSTABLE, Rig, cpus

OWN_NODE = {"wants": {"numa": "exclusive"}, "namespace": "kube-system"}
NODE_1 = cpus("8-15")


def test_it_holds_its_node_through_a_reload_and_a_restart():
    rig = Rig()
    web, db = rig.start("web", 1, BURSTABLE), rig.start("db", 2, **OWN_NODE)
    for disturb in (rig.settle, lambda: rig.reconfigure("memoryHeadroom: 10%"), rig.restart_plugin):
        assert disturb() == []
        assert rig.decision(db).held == NODE_1 and not rig.cpus(web) & NODE_1
    assert not rig.cpus(rig.start("next", 2)) & NODE_1


def test_it_is_adopted_onto_a_node_of_its_own():
    rig = Rig()
    db = rig.start_unseen("db", 2, **OWN_NODE)
    rig.restart_plugin()
    assert len(rig.cpus(db)) == 2 and rig.decision(db).held == NODE_1


def test_it_leaves_the_shared_pool_its_requests():
    rig = Rig()
    rig.start("web", 9, BURSTABLE)
    with pytest.raises(Refused, match=r"can leave the shared pool.*numa\.topology\.nri\.io"):
        rig.start("db", 2, **OWN_NODE)


def test_it_is_explained():
    rig = Rig()
    rig.start("db", 2, **OWN_NODE)
    ((decision, other_places),) = rig.engine.view.explain("kube-system", "db")
    assert "also holds" in str(decision.reasons)
    assert "ruled out by numa.topology.nri.io" in str(other_places)


def test_the_extender_knows_it():
    spec = {"containers": [{"name": "main", "resources": {"limits": {"cpu": "2", "memory": "1Gi"}}}]}
    metadata = {"name": "db", "uid": "db", "namespace": "kube-system"}
    annotations = {"numa.topology.nri.io": "exclusive"}
    candidate = Candidate(read_pod({"metadata": metadata | {"annotations": annotations}, "spec": spec}))
    rig = Rig()

    def refusal():
        node = restore(decode(encode(rig.engine.view.export())))
        return judge(node.start(candidate.manifest), candidate).refusal

    assert candidate.has_requirement and not refusal()
    rig.start("first", 2, **OWN_NODE)
    assert "NUMA nodes that nobody else uses" in refusal()
