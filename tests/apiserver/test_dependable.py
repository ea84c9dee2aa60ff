"""Crashes, volumes, priorities, preferences and tenants, under the real kube-scheduler."""

import asyncio
import json
import subprocess
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from bench.cluster import objects
from bench.cluster.control_plane import ControlPlane, Missing
from bench.cluster.nodes import cluster, reserved, until
from bench.cluster.objects import pod
from bench.cluster.scheduler import scheduler
from deploy.generate import CHART
from nri_plugin.formats.kinds import NODES, POD_STATUS, Resource
from nri_plugin.formats.node_placement import PLACEMENTS
from nri_plugin.kube.informer import Informer
from tests.apiserver.test_scheduling import MACHINE, NUMA, fragment, why_pending
from tests.support.chart import needs_helm
from tests.support.command import command
from tests.support.kube import running

L3 = {"align": "l3"}
URGENT = {"priorityClassName": "urgent"}
CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
VOLUMES = Resource("v1", "PersistentVolume", "persistentvolumes")


@pytest.fixture
def scheduled(cluster_plane, tmp_path):
    cluster_plane.apply(
        {
            "apiVersion": "scheduling.k8s.io/v1",
            "kind": "PriorityClass",
            "metadata": {"name": "urgent"},
            "value": 9,
        }
    )

    @asynccontextmanager
    async def start(nodes, **options):
        kubeconfig = cluster_plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
        async with cluster(cluster_plane, {f"node-{n}": MACHINE for n in range(nodes)}) as found:
            with scheduler(kubeconfig, tmp_path, **options) as found.extender:
                yield found
            assert not any(each.refused for each in found.residents.values())

    return start


async def fill(found, node, sizes, wants=L3, **spec):
    names = [f"{node}-{n}" for n in range(len(sizes))]
    for name, cpus in zip(names, sizes, strict=True):
        await found.create(pod(name, cpus, wants, nodeName=node, **spec))
        await found.running(name)
    return names


def survivors(found, names):
    return [
        name for name in names if found.pod(name) and "deletionTimestamp" not in found.pod(name)["metadata"]
    ]


async def test_a_crashed_container_keeps_its_place(scheduled):
    async with scheduled(1) as found:
        first, *_ = await fill(found, "node-0", [7, 7, 7])
        await found.resident(first).containers["main"].stop()
        await until(lambda: found.placements.items["node-0"]["exclusive"] == 2)
        await found.create(pod("late", 7, L3))
        await until(lambda: "it would fit on node-0 without node-0-" in why_pending(found, "late"))
        await found.delete(first)
        await found.running("late")


async def test_two_volumes_are_not_made_where_only_one_pod_fits(scheduled, cluster_plane):
    local = {"provisioner": "example.com/local", "volumeBindingMode": "WaitForFirstConsumer"}
    cluster_plane.apply(
        {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "local"}} | local
    )
    size = {"storage": "1Gi"}
    usual = {"accessModes": ["ReadWriteOnce"], "storageClassName": "local"}
    claims = Informer(CLAIMS, lambda found: found)

    async def provision(name):
        def selected():
            annotations = claims.items.get(f"default/{name}", {}).get("metadata", {}).get("annotations", {})
            return annotations.get("volume.kubernetes.io/selected-node")

        node = await until(selected)
        await asyncio.sleep(1)
        term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]}
        spec = {
            "capacity": size,
            "local": {"path": "/data"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        }
        await found.api.create(VOLUMES, {"metadata": {"name": name}, "spec": spec | usual})
        bound = {
            "metadata": {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}},
            "spec": {"volumeName": name},
        }
        await found.api.patch(CLAIMS, name, bound, "default")

    async with scheduled(2, packing=True) as found, running(claims.run(found.api)):
        await fill(found, "node-0", [7, 7])
        await fill(found, "node-1", [7])
        pods = []
        for name in "pq":
            metadata = {"name": name, "namespace": "default"}
            await found.api.create(
                CLAIMS, {"metadata": metadata, "spec": usual | {"resources": {"requests": size}}}
            )
            pods.append(
                pod(name, 7, L3, volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": name}}])
            )
        await found.create(*pods)
        await asyncio.gather(provision("p"), provision("q"))
        assert {each.node for each in await found.running("p", "q")} == {"node-0", "node-1"}


async def test_one_victim_dies_and_the_urgent_pod_gets_its_room(scheduled):
    async with scheduled(3) as found:
        filling = (fill(found, node, [8, 8, 8, 5], terminationGracePeriodSeconds=0) for node in found.nodes)
        names = [name for each in await asyncio.gather(*filling) for name in each]
        await found.create(pod("urgent", 8, L3, **URGENT))
        await until(lambda: len(survivors(found, names)) < len(names))
        await found.create(pod("replacement", 8, L3), pod("shared", 7.5))
        await found.running("urgent")
        assert len(survivors(found, names)) == len(names) - 1


async def test_victims_come_from_one_numa_node(scheduled):
    async with scheduled(1) as found:
        names = await fill(found, "node-0", [4] * 7, NUMA)
        # kube-scheduler would take the two that started last.
        by_place = sorted(names, key=lambda name: found.resident(name).containers["main"].cpus.first)
        for name in names:
            year = 2021 if name in (by_place[0], by_place[-1]) else 2020
            status = {"status": {"startTime": f"{year}-01-01T00:00:00Z"}}
            await found.api.patch(POD_STATUS, name, status, "default")
        await found.create(pod("urgent", 8, NUMA, **URGENT))
        await found.running("urgent")
        assert len(survivors(found, names)) == 5


async def test_a_pod_that_fits_by_totals_preempts_and_a_preference_does_not(scheduled, cluster_plane):
    async with scheduled(1) as found:
        await fragment(found, "node-0")
        await found.create(pod("easy", 10, **URGENT))
        await found.running("easy")
        await found.delete("easy")
        await found.create(pod("urgent", 10, NUMA, **URGENT))
        await found.running("urgent")
        [victim] = {"node-0-a", "node-0-b"} - set(survivors(found, ["node-0-a", "node-0-b"]))
        assert "Preempted" in cluster_plane.reasons(victim)
        assert "nri_topology_extender_victims_total 1.0" in found.extender.ask("metrics")


async def test_a_pods_own_spreading_outranks_alignment(scheduled):
    spread = {"topologyKey": "kubernetes.io/hostname", "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"}
    spread["labelSelector"] = {"matchLabels": {"app": "db"}}
    async with scheduled(2) as found:
        await fill(found, "node-0", [3, 6, 6, 6])
        await found.create(pod("alone", 7))
        assert (await found.running("alone"))[0].node == "node-1"
        await found.delete("alone")
        for name in "ab":
            await found.create(pod(name, 7, labels={"app": "db"}, topologySpreadConstraints=[spread]))
            await found.running(name)
        assert [found.resident(name).node for name in "ab"] == ["node-1", "node-0"]


async def test_preferred_nodes_are_found_among_many(scheduled):
    term = {"matchExpressions": [{"key": "fast", "operator": "Exists"}]}
    prefers = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]}
    async with scheduled(1) as found:
        for number in range(150):
            node = objects.node(name := f"copy-{number}", MACHINE, reserved(MACHINE))
            node["metadata"]["labels"] |= {} if number % 15 else {"fast": ""}
            await found.api.apply(
                PLACEMENTS, {"metadata": {"name": name}, "status": found.placements.items["node-0"]}
            )
            await found.api.create(NODES, node)
        await until(lambda: 'nodes{state="fresh"} 151' in found.extender.ask("metrics"))
        names = [f"db-{n}" for n in range(20)]
        await found.create(*(pod(name, 2, affinity={"nodeAffinity": prefers}) for name in names))
        await until(
            lambda: all(found.pod(name) and found.pod(name)["spec"].get("nodeName") for name in names)
        )
        numbers = [int(found.pod(name)["spec"]["nodeName"].partition("-")[2]) for name in names]
        assert Counter(number % 15 for number in numbers) == {0: 20}


async def test_a_costly_tenant_is_put_behind_others_or_told_the_limit(scheduled):
    async with scheduled(2) as found:
        huge = pod("huge", 0, containers=[{"name": f"c{n}", "image": "none"} for n in range(1000)])
        await found.create(huge, *(objects.costly_pod(f"costly-{n}", n) for n in range(3)))
        await found.create(pod("web", 0.1, guaranteed=False))
        await found.running("web", "costly-0", "costly-1", "costly-2")
        assert "1000 containers, and the limit is 256" in why_pending(found, "huge")
        assert 'outcome="deferred"} 0' not in found.extender.ask("metrics")


async def test_a_plain_pod_costs_one_write_and_a_node_that_is_made_again_soon_opens(scheduled, cluster_plane):
    writes = []
    watch = Informer(
        PLACEMENTS, lambda found: found["status"], on_change=lambda *change: writes.append(change)
    )
    async with scheduled(1) as found, running(watch.run(found.api)):
        await watch.listed.wait()
        await found.create(pod("web", 0.1, guaranteed=False))
        await until(lambda: '"name":"web"' in found.placements.items["node-0"]["state"])
        await found.delete("web")
        arguments = "status", "--node", "node-0", "-o", "json", "--kubeconfig", cluster_plane.admin
        assert not (await asyncio.to_thread(command, *arguments)).json["containers"]
        await asyncio.sleep(2)
        assert len(writes) == 2  # the first is the list

        # Here a daemon's token is bound to its Node and dies with it, which a pod's does not.
        await found.kill_daemon("node-0")
        await found.start_daemon("node-0", cluster_plane.admin)
        await until(lambda: len(writes) > 2)
        cluster_plane.kubectl("delete", "node", "node-0")
        cluster_plane.kubectl("delete", "nodeplacement", "node-0", "--ignore-not-found")
        await found.api.create(NODES, objects.node("node-0", MACHINE, reserved(MACHINE)))
        await found.create(pod("db", 4, NUMA))
        await until(lambda: found.resident("db"), 60)  # the heartbeat takes 120 s


@needs_helm
def test_the_chart_installs_and_takes_its_lease_with_it(tmp_path):
    try:
        plane = ControlPlane(tmp_path)
    except Missing as missing:
        pytest.skip(str(missing))
    values = json.dumps({"scheduler": {"enabled": True, "binPacking": True}, "reset": {"enabled": False}})
    lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
    lease["metadata"] = {"name": "nri-topology-scheduler", "namespace": "kube-system"}

    def helm(*arguments):
        command = ["helm", f"--kubeconfig={plane.admin}", "-n", "kube-system", *arguments]
        subprocess.run(command, input=values, text=True, check=True)

    try:
        plane.start_etcd()
        plane.start()
        plane.apply(lease)  # as an earlier release's kube-scheduler made it
        helm("install", "nri-topology", CHART, "--values=-")
        assert plane.get("poddisruptionbudget", "-n", "kube-system", "nri-topology-scheduler")
        helm("uninstall", "nri-topology")
        assert not plane.get("lease", "-n", "kube-system", "nri-topology-scheduler")
    finally:
        for name in list(plane.processes):
            plane.kill(name)
