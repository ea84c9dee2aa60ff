"""The whole daemon beside a stand-in for kubelet's PodResources API."""

import asyncio

from nri_plugin.devices import inventory
from nri_plugin.formats.node_state import decode
from nri_plugin.kube.publish import node_placement
from nri_plugin.kubelet.podresources_pb2 import Allocatable, Listing
from nri_plugin.topology.cpuset import CpuSet
from tests.support.kube import configured_api, stand_in_kubelet
from tests.support.machines import write_files
from tests.support.nri import eventually, grid

NODES = CpuSet.parse("0-7"), CpuSet.parse("8-15")


def listing(devices_by_pod):
    pods = [
        {"name": name, "namespace": "default", "containers": [{"name": "main", "devices": devices}]}
        for name, devices in devices_by_pod.items()
    ]
    return Listing(pods=pods).SerializeToString()


async def test_free_devices_are_published_and_a_plain_pod_still_costs_one_write(boot, tmp_path, monkeypatch):
    monkeypatch.setenv("NODE_NAME", "node-a")
    monkeypatch.setattr(node_placement, "PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(inventory, "POLL_SECONDS", 0.02)
    gpus = [{"resource": "a.io/gpu", "ids": [id_], "topology": {"nodes": [{"id": 0}]}} for id_ in "ab"]
    pods = {}

    def states():
        written = (body for plural, _, body in list(api.changes) if plural == "nodeplacements")
        return [decode(body["status"]["state"]) for body in written]

    with configured_api(tmp_path, monkeypatch) as api:
        api.put({"kind": "Node", "metadata": {"name": "node-a", "uid": "uid"}})
        node = await boot(grid(2, 8), "publishState: true", daemon=False)
        offered = Allocatable(devices=gpus).SerializeToString()
        with stand_in_kubelet(node.sim.root, lambda context: listing(pods), lambda context: offered):
            await node.start_daemon()
            await eventually(lambda: states() and states()[-1].free_devices == {"a.io/gpu": {0: 2}})
            before = len(states())
            web = await node.burstable("web")
            await eventually(lambda: len(states()) > before)
            await web.pod.delete()
            await asyncio.sleep(0.5)
            assert len(states()) == before + 1

            pods |= {"cpu": [], "train": gpus[:1]}
            assert (await node.start("cpu", 2)).cpus <= NODES[1]
            train = await node.start("train", 2)
            assert train.cpus <= NODES[0]
            await eventually(
                lambda: states()[-1].device_holders == {train.pod.sandbox.uid: {"a.io/gpu": {0: 1}}}
            )
            assert states()[-1].free_devices == {"a.io/gpu": {0: 1}}
            await node.stop_daemon()


async def test_vfs_whose_node_is_withheld_bind_nobody_to_it(boot):
    node = await boot(grid(2, 8), "alignment: single-numa-node", daemon=False)
    addresses = {"first": "0000:3b:02.0", "second": "0000:3b:02.1"}
    write_files(node.sim.root, {f"sys/bus/pci/devices/{each}/numa_node": 0 for each in addresses.values()})
    pods = {name: [{"resource": "intel.com/sriov", "ids": [id_]}] for name, id_ in addresses.items()}
    with stand_in_kubelet(node.sim.root, lambda context: listing(pods)):
        await node.start_daemon()
        first, second = await node.start("first", 6), await node.start("second", 6, wants={"align": "numa"})
        assert first.cpus <= NODES[0] and second.cpus <= NODES[1]
        view = await node.view("second")
    assert view.aligned and not view.warnings
