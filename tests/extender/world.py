"""A cluster in one event loop: an API server, kubelets with real engines, and a model of kube-scheduler.

The extender and the nodes' publishers are the real ones.
"""

import asyncio
import copy
import random
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, suppress
from itertools import count

from bench.cluster import objects
from bench.cluster.device_kubelet import DeviceKubelet
from nri_plugin.engine.engine import Engine
from nri_plugin.engine.environment import Probes
from nri_plugin.extender import holds, requeue
from nri_plugin.extender.binding import Failure
from nri_plugin.extender.cluster import Fleet
from nri_plugin.extender.preparing import prepare_models
from nri_plugin.extender.verbs import Extender
from nri_plugin.extender.workers import Workers
from nri_plugin.formats.kinds import POD_STATUS, PODS
from nri_plugin.formats.scheduler_hint import HINT_KEY, hinted_cpus, read_hint
from nri_plugin.kube.access import ApiFailure
from nri_plugin.kube.publish import node_placement
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.config import parse_config
from nri_plugin.model.devices import DeviceInventory, tidied
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.outputs import Notice, Topic
from nri_plugin.model.pod import Container, DeviceReport
from nri_plugin.model.pod_spec import as_pod
from nri_plugin.model.reasons import Refused
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape

# Two NUMA nodes, each of two caches of 8 CPUs. The first cache has 4 to give.
MACHINE = Shape(2, 1, 2, 8, 2, 64).build()
RESERVED = CpuSet.union(MACHINE.cores[:2])
L3, NUMA = {"align": "l3"}, {"align": "numa"}
GPU = "example.com/gpu"
GPUS = {GPU: [0, 0, 0, 0, 1, 1, 1, 1]}
STEP = 0.003
SELECTED = "volume.kubernetes.io/selected-node"


def hasten(monkeypatch):
    monkeypatch.setattr(node_placement, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(requeue, "TICK_SECONDS", 0.005)
    monkeypatch.setattr(requeue, "PREEMPT_SECONDS", (0.02, 120))
    monkeypatch.setattr(requeue, "BURST_SECONDS", 0.01)
    monkeypatch.setattr(holds, "NOMINATED_SECONDS", 60)


class MemoryApi:
    """Stands in for `Api`. A watch hears of each change `lag[plural]` seconds late."""

    def __init__(self):
        self.objects, self.lag, self.writes = defaultdict(dict), defaultdict(float), defaultdict(int)
        self.deleted = []  # the names of pods, as their deletion began
        self.bound = []  # the UIDs of pods, in the order in which they were given a node
        self._history, self._serial = [], count(1)

    def put(self, plural, body):
        metadata = body["metadata"]
        metadata.setdefault("uid", f"uid-{metadata['name']}")
        metadata.setdefault("creationTimestamp", f"{next(self._serial):08}")
        metadata["resourceVersion"] = str(len(self._history) + 1)
        self.objects[plural][metadata["name"]] = body
        if body.get("spec", {}).get("nodeName") and metadata["uid"] not in self.bound:
            self.bound.append(metadata["uid"])
        self._record(plural, "MODIFIED", body)

    def remove(self, plural, name):
        self._record(plural, "DELETED", self.objects[plural].pop(name))

    def _record(self, plural, change, body):
        self.writes[plural] += 1
        self._history.append((asyncio.get_running_loop().time(), plural, change, copy.deepcopy(body)))

    async def pages(self, resource, fields="", stale=False):
        yield copy.deepcopy(list(self.objects[resource.plural].values())), str(len(self._history))

    async def watch(self, resource, version, fields, on_open, patience):
        on_open()
        for seen in count(int(version)):
            while seen >= len(self._history):
                await asyncio.sleep(2 * STEP)
            when, plural, change, body = self._history[seen]
            if plural == resource.plural:
                await asyncio.sleep(when + self.lag[plural] - asyncio.get_running_loop().time())
                yield change, body

    async def get(self, resource, name, namespace=""):
        if name not in self.objects[resource.plural]:
            raise ApiFailure("not found", 404)
        return self.objects[resource.plural][name]

    async def direct_route(self):
        return None

    async def apply(self, resource, body):
        self.put(resource.plural, body)

    async def create(self, resource, body):
        if resource.subresource == "binding":
            pod = await self.get(resource, body["metadata"]["name"])
            pod["spec"]["nodeName"] = body["target"]["name"]
            pod["metadata"]["annotations"] |= body["metadata"]["annotations"]
            self.put("pods", pod)
        else:
            self.put(resource.plural, body)

    async def patch(self, resource, name, body, namespace="", strategic=False):
        found = await self.get(resource, name)
        found["metadata"]["annotations"] |= body.get("metadata", {}).get("annotations", {})
        found["status"] = found.get("status", {}) | body.get("status", {})
        self.put(resource.plural, found)

    async def delete(self, resource, name, namespace="", options=None):
        pod = await self.get(resource, name)
        if "deletionTimestamp" in pod["metadata"]:
            return
        self.deleted.append(name)
        grace = pod["spec"].get("terminationGracePeriodSeconds", 30)
        pod["metadata"] |= {"deletionTimestamp": "now", "deletionGracePeriodSeconds": grace}
        self.put("pods", pod)
        if not (grace and pod["spec"].get("nodeName")):
            self.remove("pods", name)


class Node:
    """A kubelet and the plugin's engine. While it is `paused`, or a pod is `crashed`, nothing is started."""

    def __init__(self, name, api, chance, config, policy):
        self.devices = DeviceKubelet(GPUS if policy else {}, 2, policy or "none", random.Random(name))
        self.name, self._api, self._chance = name, api, chance
        self._config = parse_config(f"publishState: true\nreservedCPUs: '{RESERVED}'\n{config}")
        self.refused, self.crashed, self.paused = [], set(), False
        self.may_stop = lambda uid: True
        self._manifests, self._publisher = {}, None
        self.boot()

    def boot(self):
        self.stop()
        self._manifests.clear()
        self.engine = Engine(
            MACHINE,
            self._config,
            KubeletSettings(topology_policy=self.devices.policy),
            probes=Probes(
                manifest=self._manifests.get,
                manifests=self._manifests.values,
                devices=self._report,
            ),
        )
        self._count_devices()
        self.publish()

    def publish(self):
        publisher = node_placement.Publisher(self.name, self.engine.view)
        publisher.noticed(Notice(Topic.RUNTIME, True, ""))
        self._publisher = asyncio.create_task(publisher.run(self._api))

    def stop(self):
        if self._publisher:
            self._publisher.cancel()

    def cpus(self, name):
        """Where the pod's main container runs, or None."""
        decision = self.engine.view.container(f"uid-{name}/main") and self.engine.view.decision(
            f"uid-{name}/main"
        )
        return decision.cpus if decision else None

    def has_heard_of(self, name):
        return f"uid-{name}" in self._manifests

    def gpus(self, uid):
        """How many the pod has on each NUMA node."""
        return (
            Counter(GPUS[GPU][each] for each in self.devices.held(uid, GPU))
            if uid in self.devices.pods
            else {}
        )

    def _report(self, pod, container):
        """As the daemon, it does not ask kubelet about a container that is yet to be created."""
        return DeviceReport(self.gpus(pod.uid)) if container.id else DeviceReport(unlocated=("its GPUs",))

    def _count_devices(self):
        if self.devices.stock:
            free = tidied({GPU: Counter(GPUS[GPU][each] for each in self.devices.free(GPU))})
            holders = {uid: {GPU: self.gpus(uid)} for uid in self.devices.pods if self.gpus(uid)}
            self.engine.set_devices(DeviceInventory({GPU: Counter(GPUS[GPU])}, free, holders))

    def crash(self, name):
        self.crashed.add(name)
        self.engine.stop(f"uid-{name}/main")

    async def run(self):
        while True:
            await asyncio.sleep(self._chance.uniform(STEP, 4 * STEP))
            own = {
                p["metadata"]["uid"]: p
                for p in self._api.objects["pods"].values()
                if p["spec"].get("nodeName") == self.name
            }
            for uid in self._manifests.keys() - own.keys():
                del self._manifests[uid]
                self.engine.stop_pod(uid)
                self.engine.pod_changed(uid)
            for uid in self.devices.pods.keys() - own.keys():
                self.devices.release(uid)
            for uid in sorted(own.keys() - self._manifests.keys(), key=self._api.bound.index):
                self._manifests[uid] = read_pod(own[uid])
                if uid not in self.devices.pods and not self.devices.admit(uid, own[uid]):
                    self.refused.append(f"{uid} on {self.name}: kubelet failed it")
                self.engine.pod_changed(uid)
            if self.devices.stock and self._chance.random() < 0.3:  # the daemon's count lags
                self._count_devices()
            self.engine.catch_up()
            for uid in self._chance.sample(sorted(own), len(own)):
                if "deletionTimestamp" in own[uid]["metadata"]:
                    if not self.paused and self.may_stop(uid):
                        self.engine.stop_pod(uid)
                        self._api.remove("pods", own[uid]["metadata"]["name"])
                elif not (self.paused or self._manifests[uid].name in self.crashed):
                    self._start(self._manifests[uid])
            self.engine.take_updates()

    def _start(self, manifest):
        for spec in manifest.spec.containers:
            if not self.engine.view.container(id_ := f"{manifest.uid}/{spec.name}"):
                try:
                    self.engine.create(
                        as_pod(manifest, manifest.uid),
                        Container(id_, manifest.uid, spec.name, spec.resources),
                    )
                except Refused as refusal:
                    self.refused.append(f"{manifest.name} on {self.name}: {refusal}")


def millicpu(pod):
    return read_pod(pod).spec.total.millicpu


def gpus(pod):
    return read_pod(pod).spec.containers[0].device_counts.get(GPU, 0)


def priority(pod):
    return pod["spec"].get("priority", 0)


class World:
    """`scheduling` can be switched off, for tests that ask the extender themselves."""

    def __init__(self, nodes, seed, config, policy):
        self.api, self.chance, self.scheduling = MemoryApi(), random.Random(seed), True
        self.pods, self.said, self.volume_seconds = self.api.objects["pods"], {}, 10 * STEP
        self.nodes = {
            f"node-{n}": Node(f"node-{n}", self.api, random.Random(seed + n), config, policy)
            for n in range(nodes)
        }
        for name in self.nodes:
            self.api.put("nodes", objects.node(name, MACHINE, RESERVED, self.nodes[name].devices.stock))
        self._assumed, self._tried, self._bound, self._gone = {}, {}, set(), 0
        self._extender_task, self._binds = None, set()

    async def start_extender(self):
        """Start it, or start it anew with nothing remembered."""
        self.stop_extender()
        fleet, self._workers, prepared = Fleet(), Workers(), asyncio.Event()
        self.fleet, self.extender = fleet, Extender(self.api, fleet, self._workers)
        jobs = (
            fleet.run(self.api),
            prepare_models(fleet, self._workers, prepared),
            self.extender.requeuer.run(),
        )
        self._extender_task = asyncio.gather(*jobs)
        await prepared.wait()

    def stop_extender(self):
        if self._extender_task:
            self._extender_task.cancel()
            self._extender_task.add_done_callback(lambda done: done.cancelled() or done.exception())

    def add(self, name, cpus, wants=L3, volume=False, labels=None, namespace="default", gpus=0, **spec):
        pod = objects.pod(name, cpus, wants, labels, guaranteed=cpus == int(cpus), **spec)
        pod["metadata"]["namespace"] = namespace
        if gpus:
            objects.with_devices(pod, gpu=gpus)
        if volume:
            self.api.put(
                "persistentvolumeclaims",
                {"metadata": {"name": name, "namespace": namespace, "annotations": {}}},
            )
            pod["spec"]["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": name}}]
        self.api.put("pods", pod)
        return pod

    async def fill(self, node, *pods, **spec):
        """Start these, each a name and its CPUs, on a node, in this order."""
        for name, cpus, *wants in pods:
            self.add(name, cpus, *wants, nodeName=node, **spec)
            await self.running(name)

    @property
    def binding(self):
        return bool(self._assumed)

    def node_of(self, name):
        return self.pods[name]["spec"].get("nodeName")

    def cpus(self, name):
        node = name in self.pods and self.node_of(name)
        return self.nodes[node].cpus(name) if node else None

    def plan(self, name):
        return hinted_cpus(read_hint(self.pods[name]["metadata"]["annotations"][HINT_KEY]), "main")

    def on(self, node):
        return [
            pod for name, pod in self.pods.items() if node in (self.node_of(name), self._assumed.get(name))
        ]

    async def until(self, condition, seconds=20):
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    await asyncio.sleep(2 * STEP)
                return
        raise AssertionError(
            f"it never came about; {[n.refused[-1:] for n in self.nodes.values()]} {self.said}"
        )

    async def running(self, *names):
        await self.until(lambda: all(map(self.cpus, names)))

    async def heard(self):
        """Wait until the extender has all that the nodes and the API server have."""

        def current(name):
            node = self.fleet.node(name)
            placed = {grant.request.pod.uid for _, grant in self.nodes[name].engine.view.placed()}
            listed = node.placement and {e.uid for e in node.placement.state().pods if e.located}
            return listed == placed and node.residents.keys() == {e["metadata"]["uid"] for e in self.on(name)}

        await self.until(lambda: all(map(current, self.nodes)))

    # kube-scheduler

    async def schedule(self):
        """Like kube-scheduler, try a pod again only when it has changed or a bound pod has gone."""
        while True:
            await asyncio.sleep(STEP)
            bound = {name for name in self.pods if self.node_of(name)}
            self._gone += bool(self._bound - bound)
            self._bound = bound
            due = [
                pod
                for name, pod in self.pods.items()
                if name not in bound
                and name not in self._assumed
                and self._tried.get(name) != self._occasion(pod)
            ]
            if due and self.scheduling:
                pod = max(due, key=priority)
                self._tried[name := pod["metadata"]["name"]] = self._occasion(pod)
                try:
                    await self._attempt(name, copy.deepcopy(pod))
                except (Failure, ApiFailure):
                    del self._tried[name]

    def _occasion(self, pod):
        return pod["metadata"]["annotations"].get("topology.nri.io/retry"), self._gone

    def _spare(self, node, without=()):
        return 1000 * len(MACHINE.online - RESERVED) - sum(
            millicpu(e) for e in self.on(node) if e not in without
        )

    def has_totals(self, node, pod, without=()):
        in_use = sum(gpus(each) for each in self.on(node) if each not in without) if gpus(pod) else 0
        return self._spare(node, without) >= millicpu(pod) and in_use + gpus(pod) <= len(GPUS[GPU])

    def allowed_nodes(self, name):
        claim = self.api.objects["persistentvolumeclaims"].get(name)
        return (
            [claim["metadata"]["annotations"][SELECTED]]
            if claim and claim["metadata"]["annotations"]
            else [*self.nodes]
        )

    async def _attempt(self, name, pod):
        offered = [node for node in self.allowed_nodes(name) if self.has_totals(node, pod)]
        answer = await self.extender.filter(pod, offered) if offered else None
        if answer and answer.passed:
            scores = await self.extender.prioritize(pod["metadata"]["uid"], pod, answer.passed)
            node = self._assumed[name] = max(
                answer.passed, key=lambda each: (scores.get(each, 0), -self._spare(each))
            )
            self._binds.add(task := asyncio.create_task(self._bind(name, node)))
            task.add_done_callback(self._binds.discard)
            return
        self.said[name] = answer.failed if answer else {}
        message = " ".join(self.said[name].values())
        await self.api.patch(POD_STATUS, name, {"status": {"conditions": [{"message": message}]}})
        if pod["spec"].get("preemptionPolicy") != "Never":
            await self._preempt(pod, [node for node in self.allowed_nodes(name) if node not in offered])

    async def _bind(self, name, node):
        try:
            if claim := self.api.objects["persistentvolumeclaims"].get(name):
                await asyncio.sleep(STEP)
                claim["metadata"]["annotations"][SELECTED] = node
                self.api.put("persistentvolumeclaims", claim)
                await asyncio.sleep(self.volume_seconds)
                self.api.put("persistentvolumeclaims", claim | {"status": {"phase": "Bound"}})
            await self.extender.bind(self.pods[name]["metadata"]["namespace"], name, f"uid-{name}", node)
        except (Failure, KeyError):
            self._tried.pop(name, None)
        finally:
            del self._assumed[name]

    async def _preempt(self, pod, nodes):
        """Choose victims by totals alone, the lowest and youngest first. Keep no nomination."""
        proposals = {}
        for node in nodes:
            lower = [each for each in self.on(node) if priority(each) < priority(pod)]
            for each in sorted(lower, key=lambda e: (-priority(e), e["metadata"]["creationTimestamp"])):
                if self.has_totals(node, pod, [e for e in lower if e is not each]):
                    lower.remove(each)
            if lower and self.has_totals(node, pod, lower):
                proposals[node] = frozenset(each["metadata"]["uid"] for each in lower)
        if proposals and (chosen := await self.extender.preempt(pod, proposals)):
            for uid in next(iter(chosen.values())):
                await self.api.delete(PODS, uid.removeprefix("uid-"))


@asynccontextmanager
async def world(nodes, seed=0, config="", policy=""):
    """With a `policy` of kubelet's, each node has four GPUs on either NUMA node."""
    found = World(nodes, seed, config, policy)
    await found.until(lambda: len(found.api.objects["nodeplacements"]) == nodes)
    await found.start_extender()
    tasks = [
        asyncio.create_task(each) for each in (found.schedule(), *(n.run() for n in found.nodes.values()))
    ]
    try:
        yield found
    finally:
        ended = [task for task in (*tasks, found._extender_task) if task.done()]
        found.stop_extender()
        for each in (*tasks, *found._binds):
            each.cancel()
        for node in found.nodes.values():
            node.stop()
        for task in ended:
            task.result()
    assert not [text for node in found.nodes.values() for text in node.refused]
