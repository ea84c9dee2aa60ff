"""Pods with GPUs under the real kube-scheduler, over real daemons. kubelet and the GPUs are stand-ins."""

import asyncio
import json
import random
from contextlib import asynccontextmanager

import pytest

from bench.cluster.device_kubelet import DeviceKubelet
from bench.cluster.nodes import cluster, until
from bench.cluster.objects import container, pod, with_devices
from bench.cluster.scheduler import scheduler
from nri_plugin.formats.node_placement import read_placement
from tests.apiserver.test_scheduling import MACHINE, NUMA, why_pending
from tests.support.command import command

GPU, DRIVER, DRA = "example.com/gpu", "gpu.example.com", "resource.k8s.io/v1"


@pytest.fixture
def servers(cluster_plane, tmp_path):
    """Two nodes, each with a policy of kubelet's."""

    @asynccontextmanager
    async def running(*policies, stock=None):
        stock = {GPU: [0] * 4 + [1] * 4} if stock is None else stock
        devices = {
            f"node-{n}": DeviceKubelet(stock, 2, each, random.Random(n)) for n, each in enumerate(policies)
        }
        kubeconfig = cluster_plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
        async with cluster(cluster_plane, dict.fromkeys(devices, MACHINE), devices=devices) as found:
            with scheduler(kubeconfig, tmp_path, packing=True):
                yield found

    return running


def job(name, cpus, gpus, wants=None, **spec):
    return with_devices(pod(name, cpus, wants, **spec), gpu=gpus)


async def start(found, *pods):
    for each in pods:
        await found.create(each)
        (resident,) = await found.running(each["metadata"]["name"])
    return resident


def state_of(found, node):
    return read_placement({"metadata": {"name": node}, "status": found.placements.items[node]}).state()


async def run(plane, *arguments, **options):
    return await asyncio.to_thread(command, *arguments, f"--kubeconfig={plane.admin}", **options)


async def test_no_pod_is_bound_where_kubelet_would_fail_it(servers, cluster_plane):
    async with servers("single-numa-node", "single-numa-node") as found:
        await start(
            found, *(job(name, 1, n, nodeName="node-0") for name, n in (("a", 1), ("b", 3), ("c", 1)))
        )
        await found.delete("b")  # usually before the node has reported it
        names = [f"train-{n}" for n in range(3)]
        await found.create(*(job(name, 2, 4, guaranteed=False) for name in names))
        await until(lambda: sum(each.running for each in found.residents.values()) == 4)
        (waiting,) = [name for name in names if not found.resident(name)]
        await until(lambda: "TopologyAffinityError" in why_pending(found, waiting))

        await until(lambda: not state_of(found, "node-1").free_devices)
        await until(lambda: state_of(found, "node-0").free_devices == {GPU: {0: 3, 1: 3}})
        table = (await run(cluster_plane, "nodes")).out
        assert f"single-numa-node  {GPU}=0:3,1:3" in table and f"{GPU}=0:0,1:0" in table
        listed = (await run(cluster_plane, "nodes", "-o", "json")).json["nodes"][0]
        assert listed["freeDevices"] == {GPU: {"0": 3, "1": 3}}
        assert f'{{"{GPU}":{{"0":3,"1":3}}}}' in cluster_plane.kubectl("get", "nodeplacements", "-o", "wide")
        for gpus, status in (4, 1), (3, 0):
            manifest = json.dumps(job("more", 2, gpus))
            plan = await run(cluster_plane, "plan", "-", "--cluster", "-o", "json", stdin=manifest)
            assert plan.status == status and ("TopologyAffinityError" in plan.out) == bool(status)
        assert plan.json["room"][0]["more"] == 1

        await found.delete("c")
        await found.running(waiting)
        assert not any(each.failed or each.refused for each in found.residents.values())


async def test_a_pod_goes_where_its_cpus_can_be_beside_its_gpu(servers, cluster_plane):
    async with servers("best-effort", "none") as found:
        await start(found, job("full", 14, 1, nodeName="node-0"))
        for wants in NUMA, None:
            resident = await start(found, job("train", 4, 1, wants))
            (node,) = found.devices[resident.node].nodes_of(found.pod("train")["metadata"]["uid"])
            assert resident.node == "node-1" and resident.containers["main"].cpus <= MACHINE.nodes[node].cpus
            await found.delete("train")

        manifest = json.dumps(job("all", 2, 8, NUMA, guaranteed=False))
        assert (await run(cluster_plane, "plan", "-", "--cluster", stdin=manifest)).status == 1
        await start(found, pod("half", 16, NUMA, nodeName="node-1"))
        await until(
            lambda: [each.name for each in state_of(found, "node-1").pods if each.containers] == ["half"]
        )
        await until(lambda: not state_of(found, "node-1").device_holders)
        manifest = json.dumps(job("unsure", 4, 1, NUMA))
        plan = await run(cluster_plane, "plan", "-", "--cluster", "-o", "json", stdin=manifest)
        assert plan.status == 0 and "topologyManagerPolicy is none" in str(
            plan.json["containers"][0]["reasons"]
        )
        assert "cannot be known on 1 node" in (await run(cluster_plane, "nodes")).out


def dra(kind, name, **spec):
    return {"apiVersion": DRA, "kind": kind, "metadata": {"name": name}, "spec": spec}


def gpu_slice(node):
    devices = [{"name": "gpu-0", "attributes": {"numaNode": {"int": 1}}}]
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    return dra("ResourceSlice", node, driver=DRIVER, nodeName=node, pool=pool, devices=devices)


async def test_a_claims_real_allocation_is_judged_before_the_bind(servers, cluster_plane):
    request = {"requests": [{"name": "gpu", "exactly": {"deviceClassName": "gpu"}}]}
    claims = [dra("ResourceClaim", name, devices=request) for name in ("one", "two")]

    def claiming(name):
        main = container("main", 4)
        main["resources"]["claims"] = [{"name": "gpu"}]
        return pod(
            name, 0, NUMA, containers=[main], resourceClaims=[{"name": "gpu", "resourceClaimName": name}]
        )

    async with servers("none", "none", stock={}) as found:
        cluster_plane.apply(dra("DeviceClass", "gpu"), *claims, *map(gpu_slice, found.nodes))
        await start(found, pod("full", 16, NUMA, nodeName="node-0"))  # which makes it the scheduler's choice
        await until(lambda: all(state_of(found, name).claimable_devices for name in found.nodes))
        resident = await start(found, claiming("one"))
        assert resident.node == "node-1" and resident.containers["main"].cpus <= MACHINE.nodes[1].cpus

        await found.create(claiming("two"))
        await until(lambda: "its devices are on NUMA node 1" in why_pending(found, "two"))
        await found.delete("full")
        await found.running("two")
        assert not any(each.refused for each in found.residents.values())
