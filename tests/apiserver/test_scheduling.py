"""The real kube-scheduler and our extender, with the RBAC that we ship, over nodes with real daemons."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from bench.cluster.nodes import cluster, until
from bench.cluster.objects import container, pod
from bench.cluster.scheduler import scheduler
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import Shape
from tests.support.command import command

# Two NUMA nodes of 16 CPUs, in L3 caches of 8. The first has 14 to give.
MACHINE = Shape(2, 1, 2, 8, 2, 64).build()
NUMA = {"align": "numa"}


@pytest.fixture
def scheduled(cluster_plane, tmp_path):
    @asynccontextmanager
    async def running(nodes, *options):
        kubeconfig = cluster_plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
        async with cluster(cluster_plane, {f"node-{n}": MACHINE for n in range(nodes)}) as found:
            with scheduler(kubeconfig, tmp_path, *options) as found.extender:
                yield found

    return running


def deployment(name, replicas, template):
    labels = template["metadata"]["labels"] = {"app": name}
    del template["metadata"]["name"]
    strategy = {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}
    spec = {"replicas": replicas, "selector": {"matchLabels": labels}, "strategy": strategy}
    spec["template"] = {"metadata": template["metadata"], "spec": template["spec"]}
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": name}, "spec": spec}


def why_pending(found, name):
    conditions = (found.pod(name) or {}).get("status", {}).get("conditions", ())
    return next((each["message"] for each in conditions if each.get("reason") == "Unschedulable"), "")


async def fragment(found, node):
    """Leaves it 14 CPUs by the scheduler's count, and 8 at most on one NUMA node."""
    for half in "ab":
        await found.create(pod(f"{node}-{half}", 8, NUMA, nodeName=node))
        await found.running(f"{node}-{half}")


async def test_a_burst_fills_every_node_and_none_refuses(scheduled):
    async with scheduled(3) as found:
        names = [f"db-{n}" for n in range(11)]
        await found.create(*(pod(name, 7, {"align": "l3"}) for name in names))
        await until(lambda: sum(each.running for each in found.residents.values()) == 9)
        pending = [name for name in names if not found.resident(name)]
        await until(lambda: all("nri-topology: align" in why_pending(found, name) for name in pending))
        for each in found.residents.values():
            plan = json.loads(found.pod(each.name)["metadata"]["annotations"]["topology.nri.io/plan"])
            assert each.containers["main"].cpus == CpuSet.parse(plan["main"])

        await found.delete(*[name for name in names if name not in pending][:2])
        await found.running(*pending)
        assert not any(each.refused for each in found.residents.values())
        assert 'nri_topology_extender_attempts_total{outcome="bound"} 11' in found.extender.ask("metrics")


async def test_init_containers_and_sidecars_count(scheduled):
    async with scheduled(2) as found:
        await fragment(found, "node-0")
        inits = [container("proxy", 2, restartPolicy="Always"), container("load", 10)]
        await found.create(pod("db", 2, NUMA, initContainers=inits), pod("web", 0.1, guaranteed=False))
        db, _ = await found.running("db", "web")
        assert (db.node, db.refused) == ("node-1", False)


async def test_a_rollout_of_replicas_that_keep_apart_ends(scheduled, cluster_plane):
    term = {"level": "numa", "matchLabels": {"app": "db"}, "matchLabelKeys": ["pod-template-hash"]}
    async with scheduled(2) as found:
        cluster_plane.apply(deployment("db", 4, pod("db", 4, {"anti-affinity": json.dumps([term])})))
        await until(lambda: sum(each.running for each in found.residents.values()) == 4)
        old = set(found.residents)
        cluster_plane.kubectl("rollout", "restart", "deployment/db")
        await asyncio.to_thread(cluster_plane.kubectl, "rollout", "status", "deployment/db", "--timeout=120s")
        await until(lambda: not old & found.residents.keys())
        places = {
            (each.node, numa.id)
            for each in found.residents.values()
            for numa in MACHINE.nodes
            if each.containers["main"].cpus <= numa.cpus
        }
        assert len(places) == 4 and not any(each.refused for each in found.residents.values())


async def test_scheduling_outlives_the_extender_a_daemon_and_the_api_server(scheduled, cluster_plane):
    async with scheduled(2) as found:
        names = iter(f"db-{n}" for n in range(4))

        async def one_more(meanwhile=None):
            await found.create(pod(name := next(names), 10, NUMA))
            await (meanwhile or asyncio.sleep(0))
            await found.running(name)

        await one_more()
        found.extender.kill()
        await one_more(asyncio.to_thread(found.extender.start))
        for node in found.nodes:
            await found.kill_daemon(node)
            await found.start_daemon(node)
        await one_more()
        cluster_plane.kill()
        await asyncio.to_thread(cluster_plane.start)
        await one_more()

        await found.create(pod("too-many", 10, NUMA))
        await until(lambda: "nri-topology: align" in why_pending(found, "too-many"))
        places = {
            (each.node, numa.id)
            for each in found.residents.values()
            for numa in MACHINE.nodes
            if each.containers["main"].cpus <= numa.cpus
        }
        assert len(places) == 4 and not any(each.refused for each in found.residents.values())


async def test_a_pod_that_stands_refused_is_evicted_only_if_it_will_be_replaced(scheduled, cluster_plane):
    rule = {"apiGroups": [""], "resources": ["pods/eviction"], "verbs": ["create"]}
    patch = json.dumps([{"op": "add", "path": "/rules/-", "value": rule}])
    cluster_plane.kubectl("patch", "clusterrole", "nri-topology-scheduler", "--type=json", f"--patch={patch}")
    async with scheduled(2, "--evict-after=2s", "--evict-lease=kube-system/nri-topology-scheduler") as found:
        await fragment(found, "node-0")
        # Its template names the node, so that each replacement is refused in its turn.
        cluster_plane.apply(deployment("db", 1, pod("db", 12, NUMA, nodeName="node-0")))
        await found.create(pod("bare", 12, NUMA, nodeName="node-0"))

        def evictions():
            events = cluster_plane.get("events.events.k8s.io", "--field-selector=reason=EvictedAsRefused")
            return [each["note"] for each in events.get("items", ())]

        await until(lambda: "evictions_total 3" in found.extender.ask("metrics"))
        await asyncio.sleep(10)  # several more rounds
        assert len(evictions()) == 3 and "node-1 would not" in evictions()[0]
        assert found.resident("bare").refused


async def test_the_fleet_from_a_laptop(scheduled, cluster_plane, tmp_path):
    cluster_plane.kubectl("create", "serviceaccount", "viewer")
    viewer = cluster_plane.kubeconfig_of("default", "viewer")

    async def ask(*arguments, **options):
        return await asyncio.to_thread(command, *arguments, "--kubeconfig", viewer, **options)

    async with scheduled(2) as found:
        assert "permission to list nodeplacements.topology.nri.io" in (await ask("nodes")).err
        binding = "--clusterrole=nri-topology-viewer", "--serviceaccount=default:viewer"
        cluster_plane.kubectl("create", "clusterrolebinding", "viewer", *binding)
        await fragment(found, "node-0")
        await until(lambda: found.placements.items["node-0"]["exclusive"] == 2)

        rooms = (await ask("nodes", "-o", "json")).json["nodes"]
        assert [(each["name"], each["freeCPUs"], each["stale"]) for each in rooms] == [
            ("node-0", 14, False),
            ("node-1", 30, False),
        ]
        assert cluster_plane.kubectl("get", "nodeplacements").split()[:4] == [
            "NAME",
            "FREE",
            "ALIGNED",
            "PINNED",
        ]

        def essence(entry):
            return {key: value for key, value in entry.items() if key != "id"}

        socket = "--admin-socket", found.nodes["node-0"].admin_socket
        on_node = (await asyncio.to_thread(command, "status", "-o", "json", *socket)).json["containers"]
        from_afar = (await ask("status", "--node", "node-0", "-o", "json")).json["containers"]
        assert list(map(essence, from_afar)) == list(map(essence, on_node))
        assert "on node node-0" in (await ask("explain", "--cluster", "default/node-0-a")).out
        assert "has no NodePlacement" in (await ask("status", "--node", "absent")).err

        plan = await ask("plan", "--cluster", "-o", "json", stdin=json.dumps(pod("db", 12, NUMA)))
        assert [each["node"] for each in plan.json["containers"]] == ["node-1"]
        assert plan.json["room"] == [{"pod": "default/db", "more": 1, "exact": True}]
        cluster_plane.kubectl("cordon", "node-1")
        plan = await ask("plan", "--cluster", stdin=json.dumps(pod("db", 12, NUMA)))
        assert plan.status == 1 and "1 node: its taints" in plan.out and "1 node: align" in plan.out

        await found.kill_daemon("node-1")
        cluster_plane.kubectl("delete", "node", "node-1")
        await until(lambda: "node-1" not in found.placements.items)
