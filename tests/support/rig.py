"""The engine with a runtime and a fence that are just dictionaries."""

import itertools
import json
from dataclasses import replace

from nri_plugin.engine.engine import Engine
from nri_plugin.model.config import parse_config
from nri_plugin.model.pod import Container, Pod, QoS, Resources
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape

GIB = 1 << 30
BURSTABLE, BEST_EFFORT = QoS.BURSTABLE, QoS.BEST_EFFORT

# Two sockets of one node, each with two L3s of two cores. CPUs n and n + 8 are siblings.
SMALL = Shape(2, 1, 2, 4, 2, 16).build()
# The same with no SMT: L3s are 0-3, 4-7, 8-11 and 12-15.
FLAT = Shape(2, 1, 2, 8, 1, 16).build()

cpus = CpuSet.parse


def resources(cpu, memory=GIB, hugepages=None):
    millicpu = round(cpu * 1000)
    return Resources(millicpu, millicpu * 100, memory=memory, hugepages=hugepages or {})


def planned(cpulist):
    """The annotation with the scheduler's plan for the container `main`."""
    return {"topology.nri.io/plan": json.dumps({"main": str(cpulist)})}


def without(machine, offline):
    def cut(sets):
        return tuple(filter(None, (cpus - offline for cpus in sets)))

    nodes = tuple(replace(node, cpus=node.cpus - offline) for node in machine.nodes)
    parts = {level: cut(getattr(machine, level)) for level in ("cores", "l3", "sockets")}
    return replace(machine, online=machine.online - offline, nodes=nodes, offline=offline, **parts)


class Rig:
    def __init__(self, machine=FLAT, config="", *, fence=True, **engine_options):
        self.machine, self.config, self.can_fence = machine, parse_config(config), fence
        self.options = engine_options
        self.engine = Engine(machine, self.config, **engine_options)
        self.pods, self.containers = {}, {}
        self.fence, self.updates = None, []
        self._ids = itertools.count()

    def pod(
        self,
        name,
        qos=QoS.GUARANTEED,
        *,
        namespace="default",
        wants=None,
        annotations=None,
        uid=None,
        **fields,
    ):
        uid = uid or f"uid{next(self._ids)}"
        parent = "" if qos is QoS.GUARANTEED else f"/{qos.lower()}"
        ours = {}
        for key, value in (wants or {}).items():
            key, slash, scope = key.partition("/")
            ours[f"{key}.topology.nri.io{slash}{scope}"] = value
        pod = Pod(
            f"sandbox{next(self._ids)}",
            uid,
            namespace,
            name,
            qos,
            annotations=ours | (annotations or {}),
            cgroup_parent=f"/kubepods{parent}/pod{uid}",
            **fields,
        )
        self.pods[pod.id] = pod
        self.engine.run_pod(pod)
        self._move_fence()
        return pod

    def create(self, pod, cpu, name="main", on="", out_of_time=lambda: False, **size):
        """Returns the new container's id. `cpu` may be its whole Resources. Raises Refused."""
        id_ = f"c{next(self._ids)}"
        size = cpu if isinstance(cpu, Resources) else resources(cpu, **size)
        container = Container(id_, pod.id, name, size, cpus(on), cgroup_path=f"{pod.cgroup_parent}/{id_}")
        change = self.engine.create(pod, container, out_of_time)
        path = change.cgroup_path or container.cgroup_path
        self.containers[id_] = replace(container, record=change.record, cgroup_path=path)
        self._apply(change)
        self.settle()
        return id_

    def start(self, name, cpu, qos=QoS.GUARANTEED, memory=GIB, hugepages=None, **pod):
        return self.create(self.pod(name, qos, **pod), cpu, memory=memory, hugepages=hugepages)

    def start_unseen(self, name, cpu, qos=QoS.GUARANTEED, on="", mems="", **pod):
        """As when the plugin is down."""
        pod, id_ = self.pod(name, qos, **pod), f"c{next(self._ids)}"
        path = f"{pod.cgroup_parent}/{id_}"
        self.containers[id_] = Container(id_, pod.id, "main", resources(cpu), cpus(on), cpus(mems), path)
        return id_

    def resize(self, id_, cpu, **size):
        container = replace(self.containers[id_], resources=resources(cpu, **size))
        self.engine.resize(container)
        self.containers[id_] = container
        self.settle()

    def stop(self, id_):
        self.containers.pop(id_, None)
        self.engine.stop(id_)
        self.settle()

    def delete(self, pod):
        pod = self.pod_of(pod) if isinstance(pod, str) else pod
        self.pods.pop(pod.id, None)
        self.containers = {id_: c for id_, c in self.containers.items() if c.pod_id != pod.id}
        self.engine.stop_pod(pod.id)
        self.settle()

    def fresh_engine(self, slowly=False):
        engine = Engine(self.machine, self.config, **self.options)
        engine.synchronize(self.pods.values(), self.containers.values(), out_of_time=lambda: slowly)
        return engine

    def restart_plugin(self, slowly=False):
        """Returns the updates that it caused. `slowly`: it must reply before it has judged anyone."""
        self.engine = self.fresh_engine(slowly)
        return self.settle(catch_up=False) + self.settle()

    def reconfigure(self, config=None, machine=None):
        self.config = self.config if config is None else parse_config(config)
        self.machine = machine or self.machine
        self.engine.reconfigure(self.config, self.machine)
        return self.settle()

    def settle(self, catch_up=True):
        if catch_up:
            self.engine.catch_up()
        self._move_fence()
        updates = self.engine.take_updates()
        for change in updates:
            self._apply(change)
        self.updates += updates
        return updates

    def pod_of(self, id_):
        return self.pods[self.containers[id_].pod_id]

    def cpus(self, id_):
        """As the kernel would have it."""
        container, online = self.containers[id_], self.machine.online
        behind = container.cgroup_path.startswith(("/kubepods/burstable/", "/kubepods/besteffort/"))
        parent = self.fence & online if behind and self.fence else online
        return (container.cpus & parent) or parent

    def mems(self, id_):
        """The nodes that were chosen for it."""
        return str(self.decision(id_).mems)

    def bound_mems(self, id_):
        return str(self.containers[id_].mems)

    def quota(self, id_):
        return self.containers[id_].resources.quota

    def decision(self, id_):
        return self.engine.view.decision(id_)

    def warnings(self, id_):
        return {reason.code: reason.text for reason in self.decision(id_).reasons if reason.warning}

    def news(self):
        return [entry for entry in self.engine.take_decisions() if not isinstance(entry, Pod)]

    def _move_fence(self):
        self.fence = self.engine.view.desired_host().fence if self.can_fence else None
        self.engine.set_fenced(self.fence is not None)

    def _apply(self, change):
        if old := self.containers.get(change.container_id):
            size = old.resources if change.quota is None else replace(old.resources, quota=change.quota)
            self.containers[old.id] = replace(
                old, cpus=change.cpus or old.cpus, mems=change.mems or old.mems, resources=size
            )


async def no_shares():
    """Stands in for the measuring of local memory."""
    return {}
