"""A node that one version of the daemon left running is taken over, whole, by the other."""

import asyncio
import re
import socket
import sys
from urllib.request import ProxyHandler, build_opener

import pytest

from nri_plugin.model.pod import QoS
from nri_plugin.sim.kubelet import Size
from nri_plugin.sim.node import sim_node
from nri_plugin.topology.shapes import MACHINES
from tests.release.trees import PROJECT, command, fields
from tests.support.nri import eventually

CONFIG = "platform: {pods: [{namespaces: [platform]}]}"
APART = {"anti-affinity": "[{level: numa, matchLabels: {app: db}}]"}


async def fill(kubelet):
    containers = [
        await kubelet.start("web", qos=QoS.BURSTABLE),
        await kubelet.start("db", 8, labels={"app": "db"}, wants={"align": "l3"}),
        await kubelet.start("batch", 6, wants=APART),
        await kubelet.start("odd", 3, namespace="kube-system", wants={"smt": "whole-cores"}),
        await kubelet.start("single", 4, wants={"smt": "single-thread"}),
        await kubelet.start("cache", 2, namespace="kube-system", wants={"l3": "exclusive"}),
        await kubelet.start("confined", 0.5, qos=QoS.BURSTABLE, wants={"align": "numa"}),
        await kubelet.start("agent", qos=QoS.BURSTABLE, namespace="platform"),
        await kubelet.start("grown", 2),
    ]
    await containers[-1].resize(4)
    pod = await kubelet.run_pod("pair", Size(6, 2 << 30), wants={"align": "numa", "scope": "pod"})
    containers += [await pod.start("a", Size(2)), await pod.start("b", Size(4))]
    return [*containers, await kubelet.start("too-large", 100)]


def daemon(node, tree, listen):
    return node.process(sys.executable, "-P", *node.command(listen)[1:], env={"PYTHONPATH": str(tree)})


async def observe(node, tree, listen):
    """Its placements, and the fields of its JSON and its metrics."""

    def ask(*arguments):
        return command(tree, *arguments, "-o", "json", "--admin-socket", node.admin_socket)

    def scrape():
        return build_opener(ProxyHandler({})).open(f"http://{listen}/metrics").read().decode()

    status = await asyncio.to_thread(ask, "status")
    explanation = await asyncio.to_thread(ask, "explain", "default/db")
    metrics = set(re.findall(r"(?m)^# TYPE (nri_topology_.*)", await asyncio.to_thread(scrape)))
    keys = ("pod", "container", "class", "cpus", "mems", "held", "confined")
    places = {tuple(each[key] for key in keys) for each in status["containers"]}
    return places, fields(status) | fields(explanation) | metrics


@pytest.mark.parametrize("rollback", [False, True], ids=["upgrade", "rollback"])
async def test_a_running_node_is_taken_over(release, rollback):
    first, second = (PROJECT, release) if rollback else (release, PROJECT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        listen = f"127.0.0.1:{free.getsockname()[1]}"
    async with sim_node(MACHINES["epyc-9355-2p-nps2"].build()) as node:
        node.config.write_text(CONFIG)
        fence = node.kubelet.cgroup("/kubepods/burstable") / "cpuset.cpus"
        async with daemon(node, first, listen):
            containers = await fill(node.kubelet)
            pod_quota = containers[1].pod.cgroup / "cpu.max"
            await eventually(lambda: pod_quota.read_text().startswith("max"))
            places, offered = await observe(node, first, listen)
        before, updates = [(each.cpus, each.mems, each.quota) for each in containers], node.runtime.updates

        async with daemon(node, second, listen):
            places_now, offered_now = await observe(node, second, listen)
        if rollback:  # a release knows no memory nodes but those that are bound
            places, places_now = ({(*each[:4], *each[5:]) for each in seen} for seen in (places, places_now))
        assert places_now == places
        assert [each.cpus for each in containers] == [cpus for cpus, _, _ in before]
        # An upgrade widens the memory that a release bound, and a release lifts a resized pod's quota.
        assert {len(each.mems) for each in containers} == {len(node.kubelet.machine.nodes)}
        after = [(each.cpus, each.mems, each.quota) for each in containers]
        changed = [index for index, each in enumerate(after) if each != before[index]]
        assert all(after[n][2] == before[n][2] or (rollback and after[n][2] == -1) for n in changed)
        assert node.runtime.updates - updates == len(changed) and not node.runtime.faults
        assert rollback or offered <= offered_now

        assert fence.read_text().strip()
        reset = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "nri_plugin", "reset", "--host-root", node.root, cwd=second
        )
        assert await reset.wait() == 0
        assert (fence.read_text().strip(), pod_quota.read_text().strip()) == ("", "800000 100000")
