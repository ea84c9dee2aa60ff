"""Nodes are upgraded after the extender and the commands, which must read what the last release publishes."""

from dataclasses import replace

import pytest

from bench.cluster.objects import pod
from nri_plugin.formats.node_placement import read_placement
from nri_plugin.manifests.pod import read_pod
from nri_plugin.whatif.node_model import Resident
from nri_plugin.whatif.remote_node import RemoteNode
from nri_plugin.whatif.restore import restore
from nri_plugin.whatif.verdict import Candidate
from tests.release.trees import python

PUBLISH = """
import json
from bench.cluster.objects import pod
from tests.scheduler.test_extender import NUMA, placement
print(json.dumps(placement("old", pod("a", 6, NUMA), pod("web", 0.5, guaranteed=False))))
"""


def test_an_older_nodes_state_is_judged_and_shown(release):
    if not (release / "deploy/crds/nodeplacements.yaml").exists():
        pytest.skip("this release publishes no state")
    placement = read_placement(python(release, "-c", PUBLISH))
    shown = restore(placement.state()).engine.view.snapshot().containers
    assert {each.pod: each.class_.value for each in shown} == {"a": "exclusive", "web": "shared"}

    node, wanted = RemoteNode(placement, complete=True), read_pod(pod("b", 6, {"align": "numa"}))
    assert node.verdict(Candidate(wanted)).score == 10
    node.add(Resident(replace(wanted, uid="not-running")))
    assert node.verdict(Candidate(wanted)).refusal
