"""Short seeded histories of a node, each boiled down to a digest of all that was decided in it.

After a change that is meant to alter a decision, record them again:

    python -m tests.policy.histories > tests/policy/histories.json
"""

import json
import zlib
from contextlib import suppress
from dataclasses import replace
from functools import cache
from random import Random

from nri_plugin.engine.environment import Probes
from nri_plugin.model.pod import DeviceReport, QoS
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from tests.support.rig import GIB, Rig, resources

SEEDS = 300
STEPS = 16
LEVELS = ("l3", "numa", "socket")

# What each kind adds to plain pinned and shared pods that start, crash, resize and end. Left out is what the
# release decided wrongly: affinity, busy confined pods, spilt memory, several or remote devices, full nodes.
KINDS = {
    "plain": (),
    "align": ("align",),
    "cores": ("cores", "align"),
    "trusted": ("trusted", "align"),
    "strict-node": ("strict", "align"),
    "one-device": ("device", "align"),
    "found-running": ("unseen", "align"),
    "idle-confined": ("idle-confined", "align"),
    "anti-affinity": ("anti-affinity", "align"),
    "pod-scope": ("scope", "cores"),
}


@cache
def machines():
    hybrid = replace(Shape(1, 1, 2, 16, 1, 256).build(), kinds=(CpuSet.parse("0-5"), CpuSet.parse("6-15")))
    isolated = replace(Shape(2, 1, 2, 8, 2, 256).build(), isolated=CpuSet.parse("6-7,22-23"))
    shapes = [(2, 1, 2, 4, 2), (2, 2, 4, 8, 2), (1, 1, 8, 32, 2), (2, 4, 1, 12, 2), (2, 1, 1, 12, 1)]
    shapes += [(2, 1, 2, 4, 4)]
    return [*(Shape(*shape, 256).build() for shape in shapes), hybrid, isolated]


class History:
    def __init__(self, kind, seed):
        self.random, self.has = Random(f"{kind} {seed}"), set(KINDS[kind])
        self.machine = machines()[seed % len(machines())]
        self.devices, self.log, self.over = {}, [], False
        self.latest = ""  # the pod that last asked for something
        config = {"strictReservation": self.chance(0.2), "reservedCores": self.random.choice([0, 1, 1, 2])}
        config["strictMemory"] = True  # so that the runtime shows the chosen nodes
        if "strict" in self.has:
            config["alignment"] = self.random.choice(["restricted", "restricted", "single-numa-node"])
        if "trusted" in self.has:
            config["wholeCores"] = self.chance(0.2)
        probes = Probes(
            devices=lambda pod, container: DeviceReport(dict.fromkeys(self.devices.get(pod.name, ()), 1))
        )
        self.rig = Rig(self.machine, json.dumps(config), fence=self.chance(0.7), probes=probes)

    def chance(self, odds, feature=None):
        return (feature is None or feature in self.has) and self.random.random() < odds

    def play(self):
        steps = [self.start] * 7 + [self.delete, self.crash, self.resize, self.restart_plugin]
        steps += [self.find_running] * 3 * ("unseen" in self.has)
        while len(self.log) < STEPS and not self.over:
            try:
                (self.random.choice(steps) if self.rig.containers else self.start)()
                self.log.append(self.state())
            except Refused:
                self.log.append(self.remote() if self.latest in self.devices else "refused")
        return self.log

    def remote(self):
        self.over = True
        return "no room beside its devices"

    def state(self):
        rig, state = self.rig, []
        for id_ in rig.containers:
            decision = rig.decision(id_)
            if any("not beside its devices" in each.text for each in decision.reasons):
                return self.remote()
            # The release forgot a refused resize at the next look.
            lasting = [each for each in decision.reasons if not each.text.startswith("a resize was refused")]
            warnings = sorted({str(reason.code) for reason in lasting if reason.warning})
            self.over |= bool({"fell-back", "unmet"} & set(warnings))
            place = f"{rig.cpus(id_)} {decision.held} {rig.bound_mems(id_)} {self.quota(id_)}"
            state.append(f"{decision.pod.name} {decision.class_} {place} {warnings}")
        return state

    def quota(self, id_):
        """As the kernel has it, once the audit has lifted a resized container's."""
        return -1 if self.rig.engine.view.keeps_quota(id_) else self.rig.quota(id_)

    def size(self, wants):
        most = len(self.machine.online) // self.random.choice([2, 4, 8, 8])
        count = self.random.randint(1, most)
        if "smt" in wants:
            count += -count % len(self.machine.cores[0])
        return count

    def terms(self):
        choice = self.random.choice
        return json.dumps(
            [
                {
                    "level": choice(LEVELS),
                    "matchLabels": {"app": choice("abc")},
                    "required": self.chance(0.5),
                    "weight": choice([1, 5, 50]),
                }
                for _ in range(choice([1, 1, 2]))
            ]
        )

    def wants(self):
        choice, wants = self.random.choice, {}
        if self.chance(0.35, "align"):
            wants["align"] = choice(LEVELS)
        if self.chance(0.5, "scope"):
            wants |= {"align": choice(LEVELS), "scope": "pod"}
        if self.chance(0.4, "cores"):
            wants["smt"] = choice(["whole-cores", "single-thread"])
        if self.chance(0.5, "trusted"):
            wants |= choice([{"l3": "exclusive"}, {"cpus": "isolated"}, {"smt": "whole-cores"}])
        if self.chance(0.35, "anti-affinity"):
            wants["anti-affinity"] = self.terms()
        if self.chance(0.1):
            wants["memory"] = "any"
        if self.chance(0.8):
            wants.setdefault("cpus", "exclusive")
        return wants

    def start(self):
        name, wants, qos = f"p{len(self.log)}", self.wants(), QoS.GUARANTEED
        sizes = [self.size(wants) for _ in range(self.random.choice([1, 1, 2]))]
        if self.chance(0.4, "idle-confined"):
            wants = {"align": self.random.choice(LEVELS)} | {k: wants[k] for k in wants if k != "cpus"}
            qos, sizes = QoS.BURSTABLE, [0]
        elif self.chance(0.2):
            wants, qos, sizes = {}, QoS.BURSTABLE, [self.random.choice([0.1, 0.5, 2])]
        nodes = [node.id for node in self.machine.nodes]
        if self.chance(0.5, "device"):
            self.devices[name] = CpuSet.of(self.random.choices(nodes))
        pod = self.rig.pod(
            name,
            qos,
            namespace="kube-system" if "trusted" in self.has else "default",
            wants=wants,
            labels={"app": self.random.choice("abc")},
            total=resources(sum(sizes), GIB * len(sizes)),
        )
        for index, size in enumerate(sizes):
            self.create(pod, size, f"c{index}", GIB)
        self.state()  # a fall-back ends the history, even if the next step makes room

    def create(self, pod, size, name, memory):
        self.latest = pod.name
        try:
            self.rig.create(pod, size, name, memory=memory)
        except Refused:
            self.rig.delete(pod)
            raise

    def any_container(self):
        return self.random.choice(list(self.rig.containers.values()))

    def delete(self):
        self.rig.delete(self.any_container().id)

    def crash(self):
        container = self.any_container()
        pod, size = self.rig.pod_of(container.id), container.resources
        self.rig.stop(container.id)
        if self.chance(0.6):
            with suppress(Refused):
                self.start()
        self.create(pod, size.millicpu / 1000, container.name, size.memory)

    def resize(self):
        container = self.any_container()
        pod = self.rig.pod_of(container.id)
        self.latest = pod.name
        if pod.qos is QoS.GUARANTEED:
            size = self.size({key.partition(".")[0] for key in pod.annotations})
            self.rig.resize(container.id, size, memory=container.resources.memory)

    def restart_plugin(self):
        self.rig.restart_plugin(slowly=self.chance(0.3)) if self.chance(0.7) else self.rig.reconfigure()

    def find_running(self):
        wants = self.wants()
        size, first = self.size(wants), self.random.randrange(len(self.machine.online))
        on = CpuSet.of(range(first, first + size)) & self.machine.online if self.chance(0.6) else ""
        self.rig.start_unseen(f"p{len(self.log)}", size, on=str(on), wants=wants)
        self.rig.restart_plugin()


def digest(kind, seed):
    return f"{zlib.crc32(repr(History(kind, seed).play()).encode()) >> 8:06x}"


if __name__ == "__main__":
    digests = {kind: "".join(digest(kind, seed) for seed in range(SEEDS)) for kind in KINDS}
    print(json.dumps(digests, indent=0))
