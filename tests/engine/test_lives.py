"""Random pod lives, with lost, repeated, late and reordered events, on a node that keeps changing.

STEPS=1000000 makes it a long run, and SEED another one.
"""

import json
import os
from collections import Counter
from contextlib import suppress
from copy import copy

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from nri_plugin.engine.journal import Journal
from nri_plugin.engine.roster import Roster
from nri_plugin.policy.claims import Claims
from nri_plugin.policy.describe import runs_on
from nri_plugin.policy.reasons import Refused
from nri_plugin.policy.workload import QoS
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.shapes import Shape
from tests.support.rig import GIB, Rig, without

STEPS = int(os.environ.get("STEPS", "2000"))
SEED = int(os.environ.get("SEED", "0"))
STEPS_A_LIFE = 50

MACHINES = [
    Shape(2, 1, 2, 6, 2, 16).build(),
    Shape(2, 2, 1, 4, 2, 8).build(),
    Shape(1, 1, 3, 12, 1, 32).build(),
]
CONFIGS = [
    "",
    "fence: per-container",
    "strictReservation: true",
    "reservedCores: 2",
    "reservedCPUs: 3-4",
    "liftQuota: false",
    "exclusive: annotated",
    "wholeCores: true",
    "alignment: restricted",
    "alignment: single-numa-node",
    "adopt: report",
    "{strictReservation: true, platform: {pods: [{namespaces: [kube-system]}]}}",
]


def term(level, app, required=True):
    return json.dumps([{"level": level, "matchLabels": {"app": app}, "required": required}])


WANTS = [
    *[{}] * 8,
    *({"align": level, "scope": scope} for level in ("l3", "numa") for scope in ("container", "pod")),
    {"cpus": "exclusive"},
    {"cpus": "shared"},
    {"smt": "whole-cores"},
    {"smt": "single-thread"},
    {"l3": "exclusive"},
    {"memory": "any"},
    {"align": "sideways"},
    *({"anti-affinity": term(level, app)} for level in ("l3", "numa") for app in "ab"),
    {"affinity": term("numa", "a")},
    {"affinity": term("l3", "b", required=False)},
]
NEW_PODS = st.tuples(
    st.sampled_from([QoS.GUARANTEED] * 3 + [QoS.BURSTABLE, QoS.BEST_EFFORT]),
    st.sampled_from(["default"] * 3 + ["kube-system"]),
    st.sampled_from("ab"),
    st.sampled_from(WANTS),
)
SIZES = st.sampled_from([1, 1, 2, 2, 3, 4, 6, 0.5])
UNSEEN = st.tuples(NEW_PODS, SIZES)
OFFLINE = [CpuSet.parse(cpus) for cpus in ("", "", "1", "3-4", "2,8", "5,11", "6-7")]
NODE_CHANGES = [*CONFIGS, *OFFLINE, True, True, False, False]  # the last: whether the fence works
PICK = st.integers(0, 255)


def pick(items, index):
    items = list(items)
    return items[index % len(items)]


class Lives(RuleBasedStateMachine):
    steps = 0
    seen = Counter()  # noqa: RUF012

    @initialize(machine=st.sampled_from(MACHINES), config=st.sampled_from(CONFIGS))
    def boot(self, machine, config):
        self.whole, self.rig = machine, Rig(machine, config)
        self.checked = None
        self.late = []  # events that have been sent, or are yet to be, and may come at any time

    def create(self, pod, name, cpu):
        rig = self.rig
        for id_ in [
            c.id for c in rig.containers.values() if rig.pods[c.pod_id].uid == pod.uid and c.name == name
        ]:
            del rig.containers[id_]  # it failed to start, and nobody said so
            self.late.append(("stop", id_))
        try:
            id_ = rig.create(pod, 0 if pod.qos is QoS.BEST_EFFORT else cpu, name, memory=3 * GIB)
        except Refused as refusal:
            assert refusal.reasons
            Lives.seen["refused"] += 1
            rig.settle()
            return None
        Lives.seen[rig.decision(id_).class_.value] += 1
        return id_

    @rule(kind=NEW_PODS, cpu=SIZES)
    def start_pod(self, kind, cpu):
        qos, namespace, app, wants = kind
        pod = self.rig.pod("pod", qos, namespace=namespace, labels={"app": app}, wants=wants)
        if id_ := self.create(pod, "main", cpu):
            self.check_affinity(id_)

    @precondition(lambda self: self.rig.pods)
    @rule(index=PICK, name=st.sampled_from(["main", "side"]), cpu=SIZES)
    def start_or_restart_container(self, index, name, cpu):
        self.create(pick(self.rig.pods.values(), index), name, cpu)

    @precondition(lambda self: self.rig.containers)
    @rule(index=PICK)
    def stop_container(self, index):
        id_ = pick(self.rig.containers, index)
        self.rig.stop(id_)
        self.late.append(("stop", id_))

    @precondition(lambda self: self.rig.containers)
    @rule(index=PICK, cpu=SIZES)
    def resize(self, index, cpu):
        id_ = pick(self.rig.containers, index)
        if self.rig.pod_of(id_).qos is not QoS.BEST_EFFORT:
            with suppress(Refused):
                self.rig.resize(id_, cpu, memory=3 * GIB)
            self.rig.settle()

    @precondition(lambda self: self.rig.pods)
    @rule(index=PICK, recreate=st.booleans())
    def delete_pod(self, index, recreate):
        pod = pick(self.rig.pods.values(), index)
        self.late += [("stop", c.id) for c in self.rig.containers.values() if c.pod_id == pod.id]
        self.late.append(("stop_pod", pod.id))
        self.rig.delete(pod)
        if recreate:
            same = {"namespace": pod.namespace, "labels": pod.labels, "annotations": pod.annotations}
            self.create(self.rig.pod(pod.name, pod.qos, uid=pod.uid, **same), "main", 2)

    @precondition(lambda self: self.late)
    @rule(index=PICK)
    def deliver_late_or_again(self, index):
        method, id_ = pick(self.late, index)
        getattr(self.rig.engine, method)(id_)
        assert self.rig.settle() == []

    @rule(change=st.sampled_from(NODE_CHANGES))
    def change_node(self, change):
        match change:
            case str(config):
                self.rig.reconfigure(config)
            case CpuSet() as offline:
                self.rig.reconfigure(machine=without(self.whole, offline))
            case bool(fence_works):
                self.rig.can_fence = fence_works
                self.rig.settle()

    @rule(lost=st.lists(PICK, max_size=2), unseen=st.lists(UNSEEN, max_size=2), slowly=st.booleans())
    def kill_plugin(self, lost, unseen, slowly):
        rig = self.rig
        for index in lost:
            if rig.containers:
                del rig.containers[pick(rig.containers, index)]
        for (qos, namespace, app, wants), cpu in unseen:
            size = 0 if qos is QoS.BEST_EFFORT else cpu
            rig.start_unseen("unseen", size, qos, namespace=namespace, labels={"app": app}, wants=wants)
        pinned = {id_: live.grant.cpus for id_, live in lives_of(rig.engine).items() if live.grant.held}
        rig.restart_plugin(slowly)
        assert all(rig.cpus(id_) == cpus for id_, cpus in pinned.items() if id_ in rig.containers)

    @invariant()
    def all_is_well(self):
        Lives.steps += 1
        rig, lives = self.rig, lives_of(self.rig.engine)
        assert lives.keys() == rig.containers.keys()
        held, ledger = CpuSet.union(live.grant.held for live in lives.values()), rig.engine._ledger
        assert len(held) == sum(len(live.grant.held) for live in lives.values())
        for id_, live in lives.items():
            cpus = rig.cpus(id_)
            # The kernel gives an overflowed container the whole fence, which may be open to platform pods.
            assert cpus == runs_on(live.grant, ledger) or (overflows(live, ledger) and cpus == rig.fence)
            assert cpus and not cpus & (held - live.grant.held)
        self.check_anti_affinity([live.grant for live in lives.values() if live.grant.cpus])
        state = (
            rig.engine,
            rig.config,
            rig.machine,
            rig.fence,
            [(live, live.container) for live in lives.values()],
        )
        if state != self.checked:
            self.checked = state
            self.check_rebuild(lives)

    def check_anti_affinity(self, grants):
        for grant in grants:
            pod = grant.request.pod
            for each in grant.request.terms:
                if each.required and not each.attracts:
                    near = self.rig.engine._domains[each.level].around(grant.cpus)
                    others = (other for other in grants if other.request.pod.uid != pod.uid)
                    assert not any(near & o.cpus and each.selects(o.request.pod, pod) for o in others)

    def check_affinity(self, id_):
        """Affinity binds when a pod arrives, and not when the pod that drew it has gone."""
        lives = lives_of(self.rig.engine)
        grant, pod = lives[id_].grant, lives[id_].pod
        for each in grant.request.terms:
            if each.required and each.attracts:
                others = (
                    o.grant.cpus for o in lives.values() if o.pod is not pod and each.selects(o.pod, pod)
                )
                near = self.rig.engine._domains[each.level].around(CpuSet.union(others))
                assert grant.cpus <= near if near else each.selects(pod, pod)

    def check_rebuild(self, lives):
        """One that fell back or overflowed after its creation has no record of it, and may be placed anew."""
        rig, engine = self.rig, self.rig.engine
        # Synchronize starts from nothing but the machine and the config, so a copy saves setting those up.
        fresh = copy(engine)
        fresh.journal, fresh._claims = Journal(fresh._decide), Claims()
        fresh._roster = Roster(engine._ledger)
        fresh.synchronize(rig.pods.values(), rig.containers.values())
        rebuilt = lives_of(fresh)
        gained = [id_ for id_, live in lives.items() if rebuilt[id_].grant.cpus and not live.grant.cpus]
        for id_ in gained:
            assert lives[id_].grant.notes
        overflowed = (live for live in lives.values() if overflows(live, engine._ledger))
        # One that was running when wholeCores came on takes its idle spares as they come free.
        spares = any(rebuilt[id_].grant.held - live.grant.held for id_, live in lives.items())
        if (
            gained
            or (spares and rig.config.whole_cores)
            or not all("domain" in live.container.record for live in overflowed)
        ):
            Lives.seen["not comparable"] += 1
            return
        assert {id_: summary(live) for id_, live in rebuilt.items()} == {
            id_: summary(live) for id_, live in lives.items()
        }
        assert fresh.take_updates() == []
        assert fresh._ledger.memory.room(0) == engine._ledger.memory.room(0)

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        for pod in list(self.rig.pods.values()):
            self.rig.delete(pod)
        engine, empty = self.rig.engine, Rig(self.rig.machine).engine
        empty.reconfigure(engine.config)
        list(engine.journal.read())
        assert not engine.decisions() and not engine.pods() and not engine.host_plan().unthrottled_pods
        assert (engine.cpu_room(), engine.memory_room()) == (empty.cpu_room(), empty.memory_room())
        ledger = engine._ledger
        assert (ledger.held, ledger.shared_millicpu) == (EMPTY, 0)
        assert not (
            ledger.claims or ledger.located or ledger.demand or ledger.with_terms or engine.journal._told
        )


def lives_of(engine):
    return engine._roster.by_id


def overflows(live, ledger):
    return live.grant.confined and not live.grant.cpus & ledger.shared


def summary(live):
    return live.grant.mode, live.grant.cpus, live.grant.held, live.grant.mems or live.container.mems


def test_pod_lives():
    while Lives.steps < STEPS:
        lives = seed(SEED + Lives.steps)(type("Lives", (Lives,), {}))
        limits = settings(
            max_examples=min(200, max(5, (STEPS - Lives.steps) // STEPS_A_LIFE)),
            stateful_step_count=STEPS_A_LIFE,
            phases=[Phase.generate],
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(lives, settings=limits)
        print(f"{Lives.steps} steps: {dict(Lives.seen)}", flush=True)
    assert Lives.seen["exclusive"] and Lives.seen["shared"] and Lives.seen["refused"]
