"""What must hold on a node, judged from the runtime's own records and the pods' own annotations.

It has plain sets for CPUs, and none of the product's code. Of the engine it reads only what users are told.
"""

import json
import math
import re
from itertools import combinations

SUFFIX = ".topology.nri.io"
# The words by which a refusal names a rule, and the annotations that lift it.
LIFTED_BY = {
    r"its required \w+ affinity": {"affinity": None},
    r"its required \w+ anti-affinity": {"anti-affinity": None},
    r"wants its memory|unpromised memory": {"memory": "any"},
    r"scope\.topology": {"scope": None},
    r"align\.topology\.nri\.io: \w+( wants its \d|;|$)": {"align": None},
    r"must share one": {"align": None, "affinity": None, "anti-affinity": None},
    r"smt\.topology": {"smt": None, "cpus": "exclusive"},
    r"cpus\.topology\.nri\.io: mixed": {"cpus": "exclusive"},
    r"l3\.topology": {"l3": None, "cpus": "exclusive"},
}
OTHERS_TERMS = r"required anti-affinity of"


def asked(pod, key):
    return pod.annotations.get(key + SUFFIX)


def selects(term, owner, pod):
    return owner.namespace == pod.namespace and term["matchLabels"].items() <= pod.labels.items()


def lifted(texts):
    """The annotations to change, and whether to drop its labels."""
    said = "\n".join(texts)
    changes = [change for words, change in LIFTED_BY.items() if re.search(words, said, re.M)]
    if OTHERS_TERMS in said:
        changes.append({"affinity": None})  # with no labels, it is no longer the first of its own kind
    return {key + SUFFIX: value for each in changes for key, value in each.items()}, OTHERS_TERMS in said


class Oracle:
    def __init__(self, rig):
        self.rig, machine = rig, rig.machine
        self.told = {id_: rig.decision(id_) for id_ in rig.containers}
        self.cpus = {id_: set(rig.cpus(id_)) for id_ in rig.containers}
        self.pinned = [id_ for id_, each in self.told.items() if each.class_ in ("exclusive", "mixed")]
        self.mixed = [id_ for id_ in self.pinned if self.told[id_].class_ == "mixed"]
        # Where each is for `align` and for terms, which pass over a mixed container's shared CPUs.
        self.cpuset = dict(self.cpus)
        self.cpus |= {id_: self.cpus[id_] & set(self.told[id_].held) for id_ in self.mixed}
        self.domains = {"l3": list(map(set, machine.l3)), "numa": [set(node.cpus) for node in machine.nodes]}

    def warned(self, id_):
        return {reason.code for reason in self.told[id_].reasons if reason.warning}

    def placed(self):
        """Those that are said to be pinned or confined, and not to have overflowed."""
        return [
            id_
            for id_, each in self.told.items()
            if id_ in self.pinned or (each.confined and "overflowed" not in self.warned(id_))
        ]

    def around(self, level, cpus):
        return {cpu for domain in self.domains[level] if domain & cpus for cpu in domain}

    def terms(self, id_, key):
        return [each for each in json.loads(asked(self.rig.pod_of(id_), key) or "[]") if each["required"]]

    def selected(self, term, id_):
        owner = self.rig.pod_of(id_)
        others = (other for other in self.placed() if self.rig.pod_of(other).uid != owner.uid)
        return [other for other in others if selects(term, owner, self.rig.pod_of(other))]

    def check_truth(self):
        """Each container is where users are told, and a pinned one is alone there."""
        for id_, told in self.told.items():
            assert self.cpuset[id_] == set(told.cpus) or "overflowed" in self.warned(id_)
            assert not any(
                self.cpuset[id_] & set(self.told[other].held) for other in self.pinned if other != id_
            )
        for id_ in self.placed():
            if (level := asked(self.rig.pod_of(id_), "align")) in self.domains and "unmet" not in self.warned(
                id_
            ):
                assert any(self.cpus[id_] <= domain for domain in self.domains[level])

    def check_mixed(self):
        """It has the shared CPUs of its NUMA nodes, and only the trusted can outrun their limit."""
        rig = self.rig
        held = {cpu for each in self.told.values() for cpu in each.held}
        reserved = set(rig.engine.view.pools.reserved) if rig.config.strict_reservation else set()
        pool = set(rig.machine.online) - held - reserved
        for id_ in self.mixed:
            pod, size = rig.pod_of(id_), rig.containers[id_].resources
            near = pool & self.around("numa", self.cpus[id_])
            assert self.cpuset[id_] - self.cpus[id_] == (near or pool) == set(self.told[id_].shared_cpus)
            assert ("overflowed" in self.warned(id_)) == (not near)
            assert asked(pod, "cpus") == "mixed" or size.millicpu % 1000
            if pod.namespace != "kube-system":
                assert size.quota == size.millicpu * 100 and not rig.engine.view.keeps_quota(id_)
                if not any(rig.pod_of(each).uid == pod.uid for each in {*self.pinned} - {*self.mixed}):
                    assert pod.cgroup_parent not in rig.engine.view.desired_host().unthrottled_pods

    def stranded(self):
        """The mixed containers that have no shared CPU near them."""
        return {id_ for id_ in self.mixed if "overflowed" in self.warned(id_)}

    def check_memory(self):
        """Every set of nodes can hold all that is bound inside it."""
        nodes = {node.id: node.memory_bytes for node in self.rig.machine.nodes}
        bound = [
            (set(self.told[id_].mems), each.resources.memory)
            for id_, each in self.rig.containers.items()
            if (each.mems or self.counted(id_)) and self.rig.pod_of(id_).qos == "Guaranteed"
        ]
        for size in range(1, len(nodes)):
            for some in map(set, combinations(nodes, size)):
                assert sum(amount for mems, amount in bound if mems <= some) <= sum(map(nodes.get, some))

    def counted(self, id_):
        """Whether its memory nodes were chosen with room for it, as they are at a creation."""
        unmoved = f'"mems":"{self.told[id_].mems}"' in self.rig.containers[id_].record
        return id_ in self.placed() and unmoved

    def check_binding(self):
        """Only the operator binds memory."""
        for id_, each in self.rig.containers.items():
            trusted = self.rig.pod_of(id_).namespace == "kube-system"
            asks = trusted and asked(self.rig.pod_of(id_), "memory") == "strict"
            narrowed = 0 < len(each.mems) < len(self.rig.machine.nodes)
            assert not narrowed or asks or self.rig.config.strict_memory
            assert not self.told[id_].memory_bound or each.mems == self.told[id_].mems or not narrowed

    def check_anti_affinity(self):
        for id_ in self.placed():
            for term in self.terms(id_, "anti-affinity"):
                near = self.around(term["level"], self.cpus[id_])
                assert not any(near & self.cpus[other] for other in self.selected(term, id_))

    def check_arrival(self, id_, former):
        """Affinity and `scope: pod` bind when a container starts, but it may return to `former` CPUs."""
        pod = self.rig.pod_of(id_)
        if id_ not in self.placed():
            return
        for term in self.terms(id_, "affinity"):
            places = {cpu for other in self.selected(term, id_) for cpu in self.told[other].last_place.place}
            if places and not any("overflowed" in self.warned(other) for other in self.told):
                assert self.cpus[id_] <= self.around(term["level"], places | former)
        if asked(pod, "scope") == "pod":
            siblings = [
                each for each in self.placed() if each != id_ and self.rig.pod_of(each).uid == pod.uid
            ]
            there = {cpu for each in siblings for cpu in self.cpus[each]}
            assert not there or self.cpus[id_] <= self.around(asked(pod, "align"), there)

    def check_tenants(self):
        """No container runs on more CPUs than the scheduler counted, and only the trusted keep more idle."""
        for id_ in self.pinned:
            count, pod = self.rig.containers[id_].resources.millicpu // 1000, self.rig.pod_of(id_)
            assert len(self.cpus[id_]) <= count
            if not (self.may_keep_spares(pod) or asked(pod, "smt") == "whole-cores"):
                assert len(self.told[id_].held) == count

    def check_no_room_for(self, id_):
        """A plain pod runs shared only if others' idle siblings would not have made room for it."""
        if (
            self.mixed
            or any(each.confined for each in self.told.values())
            or "fell-back" not in self.warned(id_)
        ):
            return
        engine, sizes = (
            self.rig.engine,
            {key: each.resources.millicpu for key, each in self.rig.containers.items()},
        )
        lenders = (each for each in self.pinned if not self.may_keep_spares(self.rig.pod_of(each)))
        spares = sum(len(self.told[each].held) - sizes[each] // 1000 for each in lenders)
        requested = sum(
            sizes[key] for key, each in self.told.items() if each.class_ == "shared" and key != id_
        )
        pool = set(engine.view.shared_pool)
        room = min(
            len(pool - set(engine.view.pools.reserved)), len(pool) - max(1, math.ceil(requested / 1000))
        )
        assert sizes[id_] // 1000 > room + spares

    def may_keep_spares(self, pod):
        return pod.namespace == "kube-system" or self.rig.config.whole_cores
