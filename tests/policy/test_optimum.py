"""Placement against brute force, on small machines of every shape."""

import itertools
import json
import os

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from nri_plugin.model.reasons import Refused
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine, Node
from tests.support.rig import BURSTABLE, GIB, Rig

EXAMPLES = int(os.environ.get("EXAMPLES", "250"))
seeded = settings(
    max_examples=EXAMPLES, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
)

LEVELS = ("l3", "numa", "socket")
CONFIG = "{reservedCPUs: '0', memoryHeadroom: 0%}"


@st.composite
def machines(draw):
    """Cores of one to three threads with shuffled ids, dealt to domains that need not nest."""
    sizes = draw(
        st.lists(st.sampled_from([1, 2, 2, 2, 3]), min_size=3, max_size=7).filter(lambda s: sum(s) <= 13)
    )
    ids = iter(draw(st.permutations(range(sum(sizes)))))
    cores = sorted((CpuSet.of(itertools.islice(ids, size)) for size in sizes), key=lambda core: core.first)

    def deal(most):
        hands = draw(st.lists(st.integers(0, most - 1), min_size=len(cores), max_size=len(cores)))
        return tuple(
            CpuSet.union(c for c, h in zip(cores, hands, strict=True) if h == hand)
            for hand in sorted(set(hands))
        )

    nodes = tuple(Node(2 * i, cpus, draw(st.integers(2, 8)) * GIB) for i, cpus in enumerate(deal(4)))
    return Machine(CpuSet.union(cores), tuple(cores), deal(5), deal(3), nodes)


def domains(machine, level):
    return {"l3": machine.l3, "socket": machine.sockets, "numa": [node.cpus for node in machine.nodes]}[level]


def spans(sets, cpus):
    return sum(bool(each & cpus) for each in sets)


def subsets(cpus, count):
    return (CpuSet.of(each) for each in itertools.combinations(cpus, count))


def occupy(rig, cpus, **pod):
    """A pod found running on exactly these CPUs."""
    return rig.start_unseen(f"on-{cpus}", len(cpus), on=str(cpus), **pod)


def nodes_needed(machine, cpus, memory):
    local = [node for node in machine.nodes if node.cpus & cpus]
    others = sorted((node.memory_bytes for node in machine.nodes if node not in local), reverse=True)
    have, count = sum(node.memory_bytes for node in local), len(local)
    while have < memory:
        have, count = have + others[count - len(local)], count + 1
    return count


def tightness(machine, cpus):
    return tuple(spans(sets, cpus) for sets in (machine.sockets, machine.l3, machine.cores))


@seeded
@given(machines(), st.data())
def test_nothing_is_tighter_than_what_a_container_gets(machine, data):
    allocatable = list(machine.online)[1:]
    busy = CpuSet.of(data.draw(st.sets(st.sampled_from(allocatable), max_size=len(allocatable) - 1)))
    free = CpuSet.of(allocatable) - busy
    count = data.draw(st.integers(1, len(free)))
    memory = data.draw(st.integers(1, sum(node.memory_bytes for node in machine.nodes) // GIB)) * GIB
    rig = Rig(machine, CONFIG)
    if busy:
        occupy(rig, busy, wants={"memory": "any"})
    rig.restart_plugin()

    id_ = rig.start("new", count, memory=memory)

    got, mems = rig.cpus(id_), rig.decision(id_).mems
    assert len(got) == count and got <= free
    assert sum(node.memory_bytes for node in machine.nodes if node.id in mems) >= memory
    assert all(node.id in mems for node in machine.nodes if node.cpus & got)
    best = min(
        (nodes_needed(machine, each, memory), *tightness(machine, each)) for each in subsets(free, count)
    )
    assert (len(mems), *tightness(machine, got)) == best


terms = st.lists(
    st.fixed_dictionaries(
        {
            "level": st.sampled_from(LEVELS),
            "matchLabels": st.fixed_dictionaries({"app": st.sampled_from("abc")}),
            "required": st.booleans(),
            "weight": st.integers(1, 100),
        }
    ),
    max_size=2,
)
pods = st.fixed_dictionaries(
    {
        "app": st.sampled_from("abc"),
        "count": st.integers(1, 3),
        "affinity": terms,
        "anti-affinity": terms,
        "align": st.sampled_from(["auto", "auto", "auto", *LEVELS]),
    }
)


class Oracle:
    def __init__(self, machine):
        self.machine, self.running = machine, []

    def holds(self, pod, term, attracts, cpus):
        app = term["matchLabels"]["app"]
        theirs = CpuSet.union(where for other, where in self.running if other["app"] == app)
        if attracts and not theirs:
            return pod["app"] == app or not term["required"]
        return all(bool(d & theirs) == attracts for d in domains(self.machine, term["level"]) if d & cpus)

    def own_terms(self, pod, required):
        keys = (("affinity", True), ("anti-affinity", False))
        return [
            (term, attracts) for key, attracts in keys for term in pod[key] if term["required"] == required
        ]

    def allows(self, pod, cpus):
        barred = (
            domain & where and domain & cpus
            for other, where in self.running
            for term in other["anti-affinity"]
            if term["required"] and term["matchLabels"]["app"] == pod["app"]
            for domain in domains(self.machine, term["level"])
        )
        return (
            (pod["align"] == "auto" or spans(domains(self.machine, pod["align"]), cpus) == 1)
            and all(self.holds(pod, *term, cpus) for term in self.own_terms(pod, True))
            and not any(barred)
        )

    def rank(self, pod, cpus):
        missed = sum(
            t["weight"]
            for t, attracts in self.own_terms(pod, False)
            if not self.holds(pod, t, attracts, cpus)
        )
        return (spans(domains(self.machine, "numa"), cpus), missed, *tightness(self.machine, cpus))


def start(rig, pod, cpu, **options):
    wants = {key: json.dumps(pod[key]) for key in ("affinity", "anti-affinity")} | {"align": pod["align"]}
    wants |= options.pop("wants", {})
    return rig.start("pod", cpu, memory=1, labels={"app": pod["app"]}, wants=wants, **options)


@seeded
@given(machines(), st.lists(st.tuples(pods, st.booleans()), min_size=2, max_size=6))
def test_required_terms_hold_and_only_the_impossible_is_refused(machine, arrivals):
    rig, oracle = Rig(machine, CONFIG), Oracle(machine)
    free = machine.online - CpuSet.of([0])
    for pod, restart_first in arrivals:
        if restart_first:
            assert rig.restart_plugin() == []
        possible = [each for each in subsets(free, pod["count"]) if oracle.allows(pod, each)]
        try:
            got = rig.cpus(start(rig, pod, pod["count"], wants={"cpus": "exclusive"}))
        except Refused as refusal:
            assert not possible, refusal
            continue
        assert got in possible
        assert oracle.rank(pod, got) == min(oracle.rank(pod, each) for each in possible)
        oracle.running.append((pod, got))
        free -= got


@seeded
@given(machines(), st.lists(pods, min_size=2, max_size=6))
def test_shared_containers_obey_the_same_terms(machine, arrivals):
    rig, oracle = Rig(machine, CONFIG), Oracle(machine)
    for pod in arrivals:
        levels = {term["level"] for term in pod["affinity"] + pod["anti-affinity"]} | {pod["align"]} - {
            "auto"
        }
        if not levels:
            continue
        homes = [machine.online]
        for level in levels:
            homes = [home & domain for home in homes for domain in domains(machine, level) if home & domain]
        possible = [home for home in homes if oracle.allows(pod, home)]
        try:
            id_ = start(rig, pod, 0, qos=BURSTABLE)
        except Refused as refusal:
            assert not possible, refusal
            continue
        assert rig.cpus(id_) in possible
        oracle.running.append((pod, rig.cpus(id_)))


@seeded
@given(machines(), st.data())
def test_pinned_containers_leave_each_domain_what_was_requested_there(machine, data):
    rig = Rig(machine, CONFIG)
    level, requests = data.draw(st.sampled_from(LEVELS)), {}
    for cpu in data.draw(st.lists(st.sampled_from([0.25, 0.5, 1, 1.5]), max_size=4)):
        try:
            immovable = {"align": level, "scope": "pod"}
            home = rig.cpus(rig.start("confined", cpu, BURSTABLE, memory=1, wants=immovable))
            requests[home] = requests.get(home, 0) + cpu
        except Refused:
            assert all(len(domain) < requests.get(domain, 0) + cpu for domain in domains(machine, level))
    count, align = data.draw(st.integers(1, 6)), data.draw(st.sampled_from(["auto", *LEVELS]))
    aligned = [
        each
        for each in subsets(machine.online - CpuSet.of([0]), count)
        if align == "auto" or spans(domains(machine, align), each) == 1
    ]
    possible = [each for each in aligned if all(len(home - each) >= cpu for home, cpu in requests.items())]
    try:
        got = rig.cpus(rig.start("pinned", count, memory=1, wants={"cpus": "exclusive", "align": align}))
    except Refused:
        got = EMPTY
    assert got in (possible or [EMPTY])

    # Requests that are in the way of none of the tightest places cost no tightness.
    ranks = {each: (spans(domains(machine, "numa"), each), *tightness(machine, each)) for each in aligned}
    best = min(ranks.values(), default=None)
    tightest = {each for each, rank in ranks.items() if rank == best}
    if tightest and tightest <= set(possible):
        assert got in tightest
