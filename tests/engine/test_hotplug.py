"""Running containers when CPUs go offline."""

import pytest

from nri_plugin.policy.reasons import Code
from tests.support.rig import BURSTABLE, FLAT, Rig, cpus, without


@pytest.mark.parametrize("fence", [True, False])
def test_a_confined_container_moves_if_displaced_neighbours_fill_its_domain(fence):
    rig = Rig(fence=fence)
    inside, astride = rig.start_unseen("inside", 2, on="4-5"), rig.start_unseen("astride", 2, on="7-8")
    confined = rig.start_unseen("confined", 1, BURSTABLE, on="4-7", wants={"align": "l3"})
    rig.restart_plugin()
    assert rig.cpus(confined) == cpus("6")

    rig.reconfigure(machine=without(FLAT, cpus("4,8")))
    assert rig.cpus(inside) == cpus("5-6") and cpus("7") <= rig.cpus(astride)
    assert any(rig.cpus(confined) <= l3 for l3 in FLAT.l3)
    assert Code.OVERFLOWED not in rig.warnings(confined)
