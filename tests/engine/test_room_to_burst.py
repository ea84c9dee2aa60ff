"""Confined containers spread while caches stand empty, and gather when a pinned one needs a cache."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from nri_plugin.model.pod import QoS, Resources
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.domains import Domains
from nri_plugin.topology.shapes import Shape
from tests.support.rig import GIB, Rig

EIGHT_CACHES = Shape(2, 1, 4, 32, 2, 256).build()
L3 = {"align": "l3"}


def bursting(rig, name, request=1, limit=8, **pod):
    size = Resources(round(1000 * request), 100_000 * limit, memory=GIB)
    return rig.create(rig.pod(name, QoS.BURSTABLE, **{"wants": L3} | pod), size)


def caches(rig, ids):
    l3s = Domains(rig.machine).l3
    assert all(len(l3s.touching(rig.cpus(id_))) == 1 for id_ in ids)
    return Counter(l3s.of(rig.cpus(id_).first).index for id_ in ids)


@pytest.fixture(params=[True, False], ids=["fenced", "unfenced"])
def rig(request):
    return Rig(EIGHT_CACHES, fence=request.param)


@pytest.mark.parametrize("limit", [8, 0], ids=["limit", "no limit"])
def test_they_spread_over_empty_caches(rig, limit):
    used = caches(rig, [bursting(rig, f"web{n}", limit=limit) for n in range(12)])
    assert (len(used), max(used.values())) == (8, 2)


def test_those_that_cannot_burst_stay_together(rig):
    assert len(caches(rig, [bursting(rig, f"web{n}", limit=1) for n in range(12)])) == 1


@pytest.mark.parametrize("wants", [L3, {}], ids=["required", "unasked"])
def test_they_gather_for_pinned_pods_and_spread_again_afterwards(rig, wants):
    webs = [bursting(rig, f"web{n}") for n in range(12)]
    dbs = [rig.start(f"db{n}", 16, wants=wants) for n in range(6)]
    assert all(rig.decision(db).aligned for db in dbs) and len(caches(rig, dbs)) == 6
    assert len(caches(rig, webs)) == 2 and not any(map(rig.warnings, webs))
    assert not any(rig.cpus(web) & rig.cpus(db) for web in webs for db in dbs)
    places = [rig.cpus(web) for web in webs]
    assert rig.restart_plugin() == [] and [rig.cpus(web) for web in webs] == places
    for db in dbs:
        rig.delete(db)
    assert max(caches(rig, webs).values()) <= 2


def test_a_pinned_pod_squeezes_none_below_its_limit_while_there_is_room(rig):
    webs = [bursting(rig, f"web{n}") for n in range(12)]
    for n in range(4):
        rig.start(f"db{n}", 12)
        assert min(len(rig.cpus(web)) for web in webs) >= 8


def test_a_pinned_pod_is_refused_and_nobody_moves_if_the_requests_fit_nowhere_else(rig):
    webs = [bursting(rig, f"web{n}", request=9, limit=16) for n in range(8)]
    places = [rig.cpus(web) for web in webs]
    with pytest.raises(Refused):
        rig.start("db", 16, wants=L3)
    assert rig.settle() == [] and [rig.cpus(web) for web in webs] == places


def test_one_that_another_pod_has_joined_is_not_moved(rig):
    webs = [bursting(rig, f"web{n}", labels={"app": f"web{n}"}) for n in range(8)]
    term = "[{level: l3, matchLabels: {app: web3}}]"
    friend = bursting(rig, "friend", wants={"affinity": term})
    home = rig.cpus(webs[3])
    for n in range(6):
        rig.start(f"db{n}", 16, wants=L3)
    assert rig.cpus(webs[3]) == rig.cpus(friend) == home


@pytest.mark.parametrize(("pods", "terms", "moves"), [(8, 8, True), (8, 9, False), (16, 5, False)])
def test_one_with_too_many_terms_to_weigh_is_not_moved(pods, terms, moves):
    rig = Rig(EIGHT_CACHES)

    def wants(n):
        others = ({"key": "app", "operator": "NotIn", "values": [f"{n}-{m}"]} for m in range(terms))
        shunned = [{"level": "l3", "matchExpressions": [each], "required": False} for each in others]
        return L3 | {"anti-affinity": json.dumps(shunned)}

    webs = [bursting(rig, f"web{n}", wants=wants(n)) for n in range(pods)]
    before = caches(rig, webs)
    rig.start("db", 16)
    assert (caches(rig, webs) != before) == moves


def test_bound_memory_keeps_one_on_its_node():
    rig = Rig(EIGHT_CACHES, "strictMemory: true")
    webs = [bursting(rig, f"web{n}") for n in range(12)]
    nodes = [rig.bound_mems(web) for web in webs]
    for n in range(6):
        rig.start(f"db{n}", 16, wants=L3)
    assert [rig.bound_mems(web) for web in webs] == nodes
    assert all(
        rig.cpus(web) <= rig.machine.nodes[int(node)].cpus for web, node in zip(webs, nodes, strict=True)
    )


def test_a_raised_limit_counts(rig):
    webs = [bursting(rig, f"web{n}", limit=1) for n in range(4)]
    for web in webs:
        rig.containers[web] = replace(rig.containers[web], resources=Resources(1000, 1_600_000, memory=GIB))
        rig.engine.resize(rig.containers[web])
        rig.settle()
    assert len(caches(rig, webs)) == 4


@pytest.mark.parametrize("seed", range(10))
def test_moves_come_to_rest_and_no_request_is_starved(seed):
    rig, random, running = Rig(EIGHT_CACHES), Random(seed), {}
    for n in range(80):
        if running and random.random() < 0.3:
            running.pop(id_ := random.choice(list(running)))
            rig.delete(id_)
        with suppress(Refused):
            if random.random() < 0.3:
                running[rig.start(f"db{n}", random.choice([2, 6, 12, 16]), wants=L3)] = 0
            else:
                request = random.choice([0.25, 1, 3])
                running[bursting(rig, f"web{n}", request, random.choice([0, 4, 8, 32]))] = request
        requested = Counter()
        for id_, request in running.items():
            requested[rig.cpus(id_)] += request
        assert all(total <= len(cpus) for cpus, total in requested.items())
    for _ in range(4):
        before = len(rig.updates)
        rig.delete(rig.start("passing", 0, QoS.BEST_EFFORT))
    assert len(rig.updates) == before


def test_none_goes_round_the_remains_of_three_caches():
    rig = Rig(Shape(1, 1, 4, 32, 2, 256).build())
    for n, limit in enumerate([8, 4, 8, 8, 4]):
        bursting(rig, f"web{n}", 0.1, limit)
    for count in (9, 14, 13, 12):
        rig.start("db", count, wants=L3)
    rig.engine.stop_pod(rig.pod("passing", QoS.BEST_EFFORT).id)
    for _ in range(20):
        rig.engine.catch_up(lambda: True)  # one move at a time
    assert not rig.engine._state.may_spread
    rig.settle()
    before = len(rig.updates)
    rig.delete(rig.pod("passing", QoS.BEST_EFFORT))
    assert len(rig.updates) == before


@pytest.mark.parametrize("by", ["restart", "reload"])
def test_a_moved_one_counts_in_its_new_domain_while_adoption_is_under_way(by):
    rig = Rig(Shape(1, 1, 4, 32, 2, 256).build())
    for n in range(4):
        bursting(rig, f"web{n}", 4.5)
    for _ in range(2):
        rig.start("db", 16, wants=L3)
    if by == "restart":
        rig.engine = rig.fresh_engine(slowly=True)
    else:
        rig.engine.reconfigure(out_of_time=lambda: True)
    with pytest.raises(Refused):
        rig.start("late", 12, wants=L3)
