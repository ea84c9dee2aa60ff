"""Simulated nodes that run the real daemon, and one stand-in for all their kubelets."""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field

from bench.cluster import objects
from bench.cluster.pod_resources import serving
from nri_plugin.formats.kinds import NODES, POD_STATUS, PODS
from nri_plugin.formats.node_placement import PLACEMENTS
from nri_plugin.kube.access import ApiFailure, keep_trying
from nri_plugin.kube.client import Api
from nri_plugin.kube.informer import Informer, by_uid
from nri_plugin.kube.kubeconfig import user_context
from nri_plugin.manifests.pod import read_pod
from nri_plugin.sim.kubelet import Size
from nri_plugin.sim.node import sim_node
from nri_plugin.sim.runtime import Rejected
from nri_plugin.topology.cpuset import CpuSet

RETRY_SECONDS = 1.0


@dataclass
class Resident:
    """A pod that is bound to one of the nodes."""

    name: str
    node: str
    containers: dict = field(default_factory=dict)  # those that run, by name
    refused: bool = False  # at any time
    running: bool = False
    failed: bool = False  # by kubelet, for its devices
    leaving: asyncio.Event = field(default_factory=asyncio.Event)


def reserved(machine):
    return CpuSet.union(machine.cores[: 2 if len(machine.online) >= 64 else 1])


def admin(plane):
    return Api(user_context(plane.admin, None))


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.05)
    return result


class Cluster:
    """The nodes, and the pods that the API server has. Pods start after a random delay, as under kubelet."""

    def __init__(self, plane, tasks):
        self.api, self.nodes, self.residents = admin(plane), {}, {}
        self.devices = {}  # by node, for those that have any
        self._plane, self._tasks, self._daemons, self._chance = plane, tasks, {}, random.Random(1)
        self.pods = Informer(PODS, lambda found: found, key=by_uid, on_change=self._changed)
        self.placements = Informer(PLACEMENTS, lambda found: found["status"])

    async def start_daemon(self, name, kubeconfig=None):
        account = "kube-system", "nri-topology", name
        kubeconfig = kubeconfig or await asyncio.to_thread(self._plane.kubeconfig_of, *account)
        stack = self._daemons[name] = AsyncExitStack()
        await stack.enter_async_context(
            self.nodes[name].process(env={"KUBECONFIG": str(kubeconfig), "NODE_NAME": name})
        )

    async def kill_daemon(self, name):
        if stack := self._daemons.pop(name, None):
            await stack.aclose()

    def pod(self, name):
        return next((each for each in self.pods.items.values() if each["metadata"]["name"] == name), None)

    def resident(self, name):
        return next((each for each in self.residents.values() if each.name == name), None)

    async def create(self, *pods):
        await asyncio.gather(*(self.api.create(PODS, each) for each in pods))

    async def running(self, *names):
        await until(lambda: all((each := self.resident(name)) and each.running for name in names))
        return [self.resident(name) for name in names]

    async def delete(self, *names):
        await asyncio.gather(*(self.api.delete(PODS, name, "default") for name in names))
        await until(lambda: not any(self.pod(name) or self.resident(name) for name in names))

    def _changed(self, uid, old, new):
        if new and "deletionTimestamp" not in new["metadata"]:
            if new["spec"].get("nodeName") in self.nodes and uid not in self.residents:
                self.residents[uid] = Resident(new["metadata"]["name"], new["spec"]["nodeName"])
                # As in kubelet, pods are admitted at once and in order, and then start in their own time.
                devices = self.devices.get(new["spec"]["nodeName"])
                admitted = not devices or devices.admit(uid, new)
                self._tasks.append(asyncio.create_task((self._run if admitted else self._fail)(uid, new)))
        elif uid in self.residents:
            self.residents[uid].leaving.set()

    async def _fail(self, uid, found):
        resident, status = self.residents[uid], {"phase": "Failed", "reason": "TopologyAffinityError"}
        await _call(self.api.patch, POD_STATUS, resident.name, {"status": status}, "default")
        resident.failed = True
        await resident.leaving.wait()
        del self.residents[uid]

    async def _run(self, uid, found):
        resident, manifest = self.residents[uid], read_pod(found)
        await asyncio.sleep(self._chance.uniform(0, 0.3))
        details = {"labels": manifest.labels, "annotations": found["metadata"].get("annotations"), "uid": uid}
        kubelet, spec = self.nodes[resident.node].kubelet, manifest.spec
        sandbox = await kubelet.run_pod(manifest.name, _size(spec.total), qos=spec.qos, **details)
        for each in spec.containers:
            while not (resident.leaving.is_set() or each.name in resident.containers):
                try:
                    resident.containers[each.name] = await sandbox.start(each.name, _size(each.resources))
                except Rejected:
                    resident.refused = True
                    await asyncio.sleep(RETRY_SECONDS)
            if each.finishes and each.name in resident.containers:
                await resident.containers.pop(each.name).stop()
        if not resident.leaving.is_set():
            status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
            await _call(self.api.patch, POD_STATUS, manifest.name, {"status": status}, "default")
            resident.running = True
        await resident.leaving.wait()
        await sandbox.delete()
        if devices := self.devices.get(resident.node):
            devices.release(uid)
        await _call(self._finish, manifest.name, uid)
        del self.residents[uid]

    async def _finish(self, name, uid):
        """Since 1.27, kubelet deletes a pod only once it has reported that the pod has ended."""
        ended = {"metadata": {"uid": uid}, "status": {"phase": "Succeeded"}}
        await self.api.patch(POD_STATUS, name, ended, "default")
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": uid}}
        await self.api.delete(PODS, name, "default", options)


def _size(resources):
    return Size(resources.millicpu / 1000, resources.memory)


async def _call(method, *arguments):
    with suppress(ApiFailure):  # the pod has gone
        await keep_trying("act as kubelet", lambda failure: failure.passing)(method, *arguments)


@asynccontextmanager
async def cluster(plane, machines, config="", devices=None):
    """`machines` and `devices`, DeviceKubelets, are by node name. Afterwards the API server is empty."""
    tasks = []
    found = Cluster(plane, tasks)
    async with AsyncExitStack() as stack:
        stack.push_async_callback(found.api.aclose)
        stack.callback(plane.empty)
        for name, machine in machines.items():
            node, stock = await stack.enter_async_context(sim_node(machine)), None
            if kubelet := (devices or {}).get(name):
                found.devices[name], stock = stack.enter_context(serving(kubelet, node.root)), kubelet.stock
            found.nodes[name] = node
            await found.api.create(NODES, objects.node(name, machine, reserved(machine), stock))
            node.config.write_text(f"publishState: true\nreservedCPUs: '{reserved(machine)}'\n{config}")
            stack.push_async_callback(found.kill_daemon, name)
            await found.start_daemon(name)
        stack.callback(lambda: [task.cancel() for task in tasks])
        tasks += [asyncio.create_task(cache.run(found.api)) for cache in (found.pods, found.placements)]
        await until(lambda: found.placements.items.keys() >= machines.keys())
        yield found
        for task in tasks:
            if task.done():
                task.result()
        for node in found.nodes.values():
            if "Traceback" in (log := node.log.read_text()):
                raise RuntimeError(f"a daemon misbehaved:\n{log[-4000:]}")
