"""Random pod lives, with lost, repeated, late and reordered events, on a node that keeps changing.

STEPS=1000000 makes it a long run, and SEED another one.
"""

import json
import os
from collections import Counter
from contextlib import suppress
from dataclasses import replace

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

from nri_plugin.engine.environment import NO_PROBES, Probes
from nri_plugin.model.outputs import Update
from nri_plugin.model.pod import Container, QoS
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from tests.engine.oracle import Oracle, asked, lifted
from tests.support.rig import GIB, Rig, resources, without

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
    "strictMemory: true",
    "{strictMemory: true, reservedCores: 2}",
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
    {"cpus": "mixed"},
    {"smt": "whole-cores"},
    {"smt": "single-thread"},
    {"l3": "exclusive"},
    {"memory": "any"},
    {"memory": "strict"},
    {"memory": "strict", "align": "numa"},
    {"align": "sideways"},
    *({"anti-affinity": term(level, app)} for level in ("l3", "numa") for app in "ab"),
    {"affinity": term("numa", "a")},
    {"affinity": term("l3", "b", required=False)},
]
NAMESPACES = st.sampled_from(["default"] * 3 + ["kube-system"])
NEW_PODS = st.tuples(
    st.sampled_from([QoS.GUARANTEED] * 3 + [QoS.BURSTABLE, QoS.BEST_EFFORT]),
    NAMESPACES,
    st.sampled_from("ab"),
    st.sampled_from(WANTS),
)
MIXED_PODS = st.tuples(
    st.just(QoS.GUARANTEED),
    NAMESPACES,
    st.sampled_from("ab"),
    st.sampled_from([wants | {"cpus": "mixed"} for wants in WANTS]),
)
SIZES = st.sampled_from([1, 1, 2, 2, 3, 4, 6, 0.5, 1.5, 2.5])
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
        self.whole, self.rig = machine, Rig(machine, config, probes=Probes(last_places=self.saved_places))
        self.checked = None
        self.former = {}  # by pod UID and container name, the CPUs of its last place
        self.late = []  # events that have been sent, or are yet to be, and may come at any time

    def saved_places(self, uids):
        saved = {}
        for each in self.rig.engine.view.decisions():
            if each.class_ == "mixed" and each.pod.uid in uids:
                saved.setdefault(each.pod.uid, {})[each.container] = each.last_place
        return saved

    def create(self, pod, name, cpu, memory=3 * GIB):
        rig, cpu = self.rig, 0 if pod.qos is QoS.BEST_EFFORT else cpu
        for id_ in [
            c.id for c in rig.containers.values() if rig.pods[c.pod_id].uid == pod.uid and c.name == name
        ]:
            del rig.containers[id_]  # it failed to start, and nobody said so
            self.late.append(("stop", id_))
        stranded = Oracle(rig).stranded()
        try:
            id_ = rig.create(pod, cpu, name, memory=memory)
        except Refused as refusal:
            self.check_refusal(pod, name, resources(cpu, memory), refusal.reasons)
            Lives.seen["refused"] += 1
            rig.settle()
            return None
        Lives.seen[rig.decision(id_).class_.value] += 1
        (oracle := Oracle(rig)).check_arrival(id_, self.former.get((pod.uid, name), set()))
        assert oracle.stranded() <= stranded
        if not pod.annotations:
            oracle.check_no_room_for(id_)
        return id_

    @rule(kind=NEW_PODS, sizes=st.lists(SIZES, min_size=1, max_size=2), gib=st.sampled_from([1, 3, 3, 7, 12]))
    def start_pod(self, kind, sizes, gib):
        qos, namespace, app, wants = kind
        # Other pods' containers come and go at any size, which a total would cap.
        total = (
            resources(sum(sizes), gib * GIB * len(sizes)) if wants.get("scope") == "pod" else resources(0, 0)
        )
        pod = self.rig.pod("pod", qos, namespace=namespace, labels={"app": app}, wants=wants, total=total)
        for name, cpu in zip(["main", "side"], sizes, strict=False):
            Lives.seen["in a pod's scope"] += bool(self.create(pod, name, cpu, gib * GIB) and total.millicpu)

    @rule(kind=MIXED_PODS, cpu=SIZES)
    def start_mixed_pod(self, kind, cpu):
        self.start_pod(kind, [cpu], 1)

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
                self.rig.resize(id_, cpu, memory=self.rig.containers[id_].resources.memory)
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
        pinned = {e.container_id: e.cpus - e.shared_cpus for e in rig.engine.view.decisions() if e.held}
        rig.restart_plugin(slowly)
        for id_ in pinned.keys() & rig.containers.keys():
            assert rig.cpus(id_) - rig.decision(id_).shared_cpus == pinned[id_]

    @invariant()
    def all_is_well(self):
        Lives.steps += 1
        rig, oracle = self.rig, Oracle(self.rig)
        assert set(rig.engine.view.container_ids()) == rig.containers.keys()
        for told in (told for told in oracle.told.values() if told.last_place):
            self.former[told.pod.uid, told.container] = set(told.last_place.place)
        oracle.check_truth()
        oracle.check_mixed()
        oracle.check_memory()
        oracle.check_binding()
        oracle.check_anti_affinity()
        oracle.check_tenants()
        if (state := (rig.engine, rig.config, rig.machine, rig.fence, dict(rig.containers))) != self.checked:
            self.checked = state
            self.check_restart(oracle)

    def check_refusal(self, pod, name, size, reasons):
        """With the rules that it names lifted, the same container gets in."""
        rig, texts = self.rig, [reason.text for reason in reasons]
        changes, drop_labels = lifted(texts)
        by_the_node = rig.config.whole_cores or rig.config.alignment != "best-effort"
        if by_the_node or any("sideways" in text or "cannot be met" in text for text in texts):
            return
        if any(text.endswith("or use another node") and "anti-affinity" not in text for text in texts):
            return  # no rule of its own, but the node's size
        assert changes or drop_labels, texts
        annotations = {key: value for key, value in (pod.annotations | changes).items() if value}
        eased = replace(pod, annotations=annotations, labels={} if drop_labels else pod.labels)
        if "cpus.topology.nri.io" in changes and asked(pod, "cpus") == "mixed":
            size = resources(size.millicpu // 1000, size.memory)  # only a mixed one can have a fraction
        rig.engine.copy(NO_PROBES).create(eased, Container("eased", pod.id, name, size))
        Lives.seen["let in once eased"] += 1

    def check_restart(self, oracle):
        """A new plugin finds everything as it is, unless it can now do better."""
        fresh = self.rig.fresh_engine()
        fresh.set_fenced(self.rig.engine.view.fenced)
        found = {id_: fresh.view.decision(id_) for id_ in oracle.told}
        unsettled = {"fell-back", "overflowed", "unmet", "unknown"}
        # One that was running when wholeCores came on takes its idle siblings as they come free.
        spares = self.rig.config.whole_cores and any(found[id_].held - oracle.told[id_].held for id_ in found)
        if spares or any(oracle.warned(id_) & unsettled for id_ in found):
            Lives.seen["not comparable"] += 1
            return
        assert list(map(summary, found.values())) == list(map(summary, oracle.told.values()))
        # Unbound memory nodes are known from the record, so those of a moved container are chosen anew.
        chosen_anew = [id_ for id_ in found if found[id_].mems != oracle.told[id_].mems]
        # One that was bound, widened and made strict again looks like one that was bound to every node.
        counted = [id_ for id_ in chosen_anew if "needs-restart" not in oracle.warned(id_)]
        assert not any(map(oracle.counted, counted))
        assert not any(oracle.told[id_].memory_bound for id_ in chosen_anew)
        # Only its record shows that a container has its quota because it was resized.
        unrecorded = [id_ for id_, each in self.rig.containers.items() if '"exclusive"' not in each.record]
        lifts = [Update(id_, quota=-1) for id_ in unrecorded if self.rig.engine.view.keeps_quota(id_)]
        assert all(update in lifts for update in fresh.take_updates())
        # With no spec, a restart knows only a pod's first totals, which its containers may have outgrown.
        sizes = Counter()
        for each in self.rig.containers.values():
            sizes[each.pod_id] += each.resources.millicpu
        outgrown = any(0 < self.rig.pods[id_].total.millicpu < size for id_, size in sizes.items())
        assert outgrown or chosen_anew or fresh.view.memory_room() == self.rig.engine.view.memory_room()

    def teardown(self):
        if not hasattr(self, "rig"):
            return
        for pod in list(self.rig.pods.values()):
            self.rig.delete(pod)
        engine, empty = self.rig.engine, Rig(self.rig.machine).engine
        empty.reconfigure(engine.view.config)
        assert (
            not engine.view.decisions()
            and not engine.view.pods()
            and not engine.view.desired_host().unthrottled_pods
        )
        assert (engine.view.cpu_room(), engine.view.memory_room()) == (
            empty.view.cpu_room(),
            empty.view.memory_room(),
        )
        ledger = engine._state.ledger
        assert not (
            ledger.reservations or ledger.reservations.pending or ledger.located or ledger.shared_millicpu
        )
        assert not (ledger.confined_load or ledger.mixed_tenants)


def summary(decision):
    return decision.class_, decision.cpus, decision.held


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
    assert all(
        Lives.seen[each] for each in ("exclusive", "mixed", "shared", "let in once eased", "in a pod's scope")
    )
