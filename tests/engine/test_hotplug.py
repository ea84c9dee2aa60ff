"""Running containers when CPUs go offline."""

import pytest

from nri_plugin.model.outputs import Trigger
from nri_plugin.model.reasons import Code
from tests.support.rig import BURSTABLE, FLAT, Rig, cpus, without


def crowded(rig):
    inside, astride = rig.start_unseen("inside", 2, on="4-5"), rig.start_unseen("astride", 2, on="7-8")
    confined = rig.start_unseen("confined", 1, BURSTABLE, on="4-7", wants={"align": "l3"})
    rig.restart_plugin()
    rig.restart_plugin()  # which finds them pinned, and keeps them in this order
    assert rig.cpus(confined) == cpus("6")
    return inside, astride, confined


@pytest.mark.parametrize("fence", [True, False])
def test_a_confined_container_moves_if_displaced_neighbours_fill_its_domain(fence):
    rig = Rig(fence=fence)
    inside, astride, confined = crowded(rig)
    rig.reconfigure(machine=without(FLAT, cpus("4,8")))
    assert rig.cpus(inside) == cpus("5-6") and cpus("7") <= rig.cpus(astride)
    assert any(rig.cpus(confined) <= l3 for l3 in FLAT.l3)
    assert Code.OVERFLOWED not in rig.warnings(confined)


@pytest.mark.parametrize("first_slice", range(8))
def test_that_move_is_news_even_after_a_restart(first_slice):
    rig = Rig()
    *_, confined = crowded(rig)
    rig.machine = without(FLAT, cpus("4,8"))
    rig.engine = rig.fresh_engine(slowly=True)
    time_left = iter([False] * first_slice)
    rig.engine.catch_up(lambda: next(time_left, True))
    news = rig.news()
    rig.engine.catch_up()
    rig.settle()
    told = [each for each in news + rig.news() if each.container_id == confined]
    assert all(each.confined for each in told)
    assert (told[-1].trigger, told[-1].cpus) == (Trigger.ADOPTED, rig.cpus(confined))


def test_a_domain_that_is_left_short_is_a_warning():
    rig = Rig()
    confined = rig.start("confined", 4, BURSTABLE, wants={"align": "l3"})
    home = rig.cpus(confined)
    assert rig.news() and not rig.warnings(confined)

    rig.reconfigure(machine=without(FLAT, cpus(str(max(home)))))
    assert "has 3 shared CPUs left" in rig.warnings(confined)[Code.NEEDS_RESTART]
    assert [each.container_id for each in rig.news()] == [confined]
    rig.reconfigure(machine=FLAT)
    assert rig.cpus(confined) == home and not rig.warnings(confined)
