"""The inventory of a node's devices follows a stand-in for kubelet."""

import asyncio
import json
import tempfile
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

import grpc
import pytest

from nri_plugin.devices import inventory as module
from nri_plugin.devices.census import MAX_RESOURCES
from nri_plugin.devices.inventory import InventoryWatch
from nri_plugin.devices.locator import DeviceLocator
from nri_plugin.kube.client import Api
from nri_plugin.kubelet.podresources import CHECKPOINT
from nri_plugin.kubelet.podresources_pb2 import Allocatable, Listing
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.devices import NO_INVENTORY, NO_NODE, DeviceInventory
from tests.support.kube import configured_api, eventually, make_pod, running, stand_in_kubelet

GPU = "nvidia.com/gpu"
GPUS = {(GPU, f"gpu-{number}"): [number // 2] for number in range(4)}
STOCK = {GPU: {0: 2, 1: 2}}


class Node:
    """kubelet's devices, and the pods that we know of."""

    def __init__(self, root):
        self.root, self.checkpoint = root, root / CHECKPOINT[1:]
        self.checkpoint.parent.mkdir(parents=True)
        self.offered, self.listed, self.recorded = {}, [], []
        self.manifests, self.sandboxes = [], []
        self.calls, self.away, self.inventory = 0, False, NO_INVENTORY
        self.locator = DeviceLocator(root, lambda uid: None, lambda uid: None)

    def offer(self, devices):
        self.offered = devices
        self._write_checkpoint()

    def admit(self, name, uid, main, init=(), recorded=True):
        self.listed.append({"name": name, "namespace": "default", "containers": [self._container(main)]})
        for container, ids in (("main", main), ("init", init)) if recorded else ():
            entry = {"PodUID": uid, "ContainerName": container, "ResourceName": GPU, "DeviceIDs": {"0": ids}}
            self.recorded += [entry] if ids else []
        self._write_checkpoint()

    def _container(self, ids):
        return {"name": "main", "devices": self._entries({(GPU, id_): GPUS[GPU, id_] for id_ in ids})}

    def _entries(self, devices):
        """kubelet lists a device once for each of its nodes."""
        return [
            {"resource": resource, "ids": [id_], "topology": topology}
            for (resource, id_), nodes in devices.items()
            for topology in [{"nodes": [{"id": node}]} for node in nodes] or [None]
        ]

    def _write_checkpoint(self):
        new = self.checkpoint.with_name("new")
        new.write_text(json.dumps({"Data": {"PodDeviceEntries": self.recorded}}))
        new.replace(self.checkpoint)

    def _allocatable(self, context):
        self.calls += 1
        if self.away:
            context.abort(grpc.StatusCode.UNAVAILABLE, "not now")
        return Allocatable(devices=self._entries(self.offered)).SerializeToString()

    @asynccontextmanager
    async def watched(self):
        dra = self.locator.slices, self.locator.claims
        watch = InventoryWatch(self.root, *dra, self.manifests.copy, self.sandboxes.copy, self._changed)
        with stand_in_kubelet(
            self.root, lambda context: Listing(pods=self.listed).SerializeToString(), self._allocatable
        ):
            async with running(watch.run()):
                yield

    def _changed(self, inventory):
        self.inventory = inventory

    async def has(self, *parts):
        await eventually(lambda: replace(self.inventory, claimable={}) == DeviceInventory(*parts), 10)


@pytest.fixture
def node(monkeypatch):
    monkeypatch.setattr(module, "POLL_SECONDS", 0.01)
    with tempfile.TemporaryDirectory() as short:  # a socket's path has room for 107 bytes
        yield Node(Path(short))


def manifest(name, uid, limits=None, **spec):
    main = {"name": "main", "resources": {"limits": limits or {"cpu": "1"}}}
    return read_pod({"metadata": {"name": name, "uid": uid}, "spec": {"containers": [main], **spec}})


async def test_it_follows_plugins_and_pods_that_have_no_sandbox_yet(node):
    async with node.watched():
        await eventually(lambda: node.calls)
        node.offer(GPUS)
        await node.has(STOCK, STOCK)
        node.admit("train", "a", ["gpu-0"], init=["gpu-0", "gpu-2"])
        await node.has(STOCK, {GPU: {0: 1, 1: 1}}, {"a": {GPU: {0: 1, 1: 1}}})
        node.offer({device: nodes for device, nodes in GPUS.items() if device[1] != "gpu-0"})
        await node.has({GPU: {0: 1, 1: 2}}, {GPU: {0: 1, 1: 1}}, {"a": {GPU: {1: 1}}})
        node.offer({device: nodes for device, nodes in GPUS.items() if device[1] in ("gpu-1", "gpu-3")})
        await node.has({GPU: {0: 1, 1: 1}}, {GPU: {0: 1, 1: 1}}, {"a": {GPU: {}}})
        node.offer({})
        await node.has()


@pytest.mark.parametrize("lingers", [False, True])
async def test_devices_come_back_though_kubelet_frees_them_late_and_keeps_its_checkpoint(node, lingers):
    node.offer(GPUS)
    node.sandboxes.append(make_pod("train", uid="a"))
    node.manifests.append(manifest("train", "a", {GPU: "1"}))
    node.admit("train", "a", ["gpu-0"])
    async with node.watched():
        await node.has(STOCK, {GPU: {0: 1, 1: 2}}, {"a": {GPU: {0: 1}}})
        if lingers:  # an older kubelet lists a finished pod, and we may not be told that its sandbox has gone
            node.listed[0]["containers"] = [{"name": "main"}]
            node.manifests.clear()
        else:
            calls = node.calls
            node.manifests.clear(), node.sandboxes.clear()
            await eventually(lambda: node.calls > calls + 1)
            node.listed.clear()
        await node.has(STOCK, STOCK)


async def test_whose_devices_they_are(node):
    node.offer(GPUS)
    node.admit("twin", "old", ["gpu-0"]), node.admit("twin", "new", ["gpu-1"])
    node.admit("named", "by-name", ["gpu-2"], recorded=False)
    node.admit("stranger", "", ["gpu-3"], recorded=False)
    node.manifests += [manifest("twin", "new", {GPU: "1"}), manifest("named", "by-name", {GPU: "1"})]
    async with node.watched():
        await node.has(STOCK, {}, {"old": {GPU: {0: 1}}, "new": {GPU: {0: 1}}, "by-name": {GPU: {1: 1}}})


async def test_a_pod_whose_init_container_alone_has_devices_keeps_them(node):
    node.offer(GPUS)
    node.manifests.append(manifest("warm-up", "a"))
    node.admit("warm-up", "a", [], init=["gpu-2", "gpu-3"])
    async with node.watched():
        await node.has(STOCK, {GPU: {0: 2}}, {"a": {GPU: {1: 2}}})


async def test_odd_devices_are_counted_once_and_software_slots_not_at_all(node):
    slots = {(name, str(n)): [] for name in ("devices.kubevirt.io/kvm", "a.io/slot") for n in range(5000)}
    node.offer(slots | {("a.io/wide", "x"): [0, 1], ("a.io/wide", "y"): [1]})
    stock = {"a.io/slot": {NO_NODE: 5000}, "a.io/wide": {NO_NODE: 1, 1: 1}}
    async with node.watched():
        await node.has(stock, stock)
        node.offer({(f"a.io/kind-{n}", "x"): [] for n in range(500)} | GPUS)
        await eventually(lambda: GPU in node.inventory.stock)
    assert len(node.inventory.stock) == MAX_RESOURCES


@pytest.mark.parametrize("offered", [{}, GPUS], ids=["no-devices", "gpus"])
async def test_a_plain_pods_life_costs_no_call(node, offered):
    node.offer(offered)
    async with node.watched():
        await eventually(lambda: node.calls and bool(node.inventory.stock) == bool(offered))
        await asyncio.sleep(0.2)
        calls = node.calls
        node.manifests.append(manifest("web", "web")), node.sandboxes.append(make_pod("web", uid="web"))
        await asyncio.sleep(0.2)
        node.manifests.clear(), node.sandboxes.clear()
        await asyncio.sleep(0.2)
    assert node.calls == calls


async def test_gpus_with_no_node_are_told_from_devices_whose_node_is_withheld(node):
    node.offer({(GPU, "GPU-0"): [], ("intel.com/sriov", "0000:81:00.0"): []})
    stock = {name: {NO_NODE: 1} for name in (GPU, "intel.com/sriov")}
    async with node.watched():
        await node.has(stock, stock, {}, (GPU,))


async def test_the_last_answer_stands_while_kubelet_fails(node):
    node.offer(GPUS)
    async with node.watched():
        await node.has(STOCK, STOCK)
        calls, node.away = node.calls, True
        node.admit("train", "a", ["gpu-0"])
        await eventually(lambda: node.calls > calls + 1)
        assert node.inventory.free == STOCK
        node.away = False
        await eventually(lambda: "a" in node.inventory.holders)


@pytest.mark.parametrize("socket_goes", [False, True])
async def test_an_answer_that_cannot_be_renewed_is_withdrawn(node, monkeypatch, socket_goes):
    monkeypatch.setattr(module, "SILENT_SECONDS", 0.05)
    node.offer(GPUS)
    async with node.watched():
        await node.has(STOCK, STOCK)
        if socket_goes:
            next(node.root.rglob("kubelet.sock")).unlink()
        else:
            node.away = True
            node.offer(GPUS)
        await node.has()


async def test_dra_devices_are_counted_from_slices_and_claims(node, monkeypatch):
    def resource_slice(name, generation, *devices):
        spec = {"driver": "gpu.test", "nodeName": "n", "pool": {"name": "n", "generation": generation}}
        return {"kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec | {"devices": devices}}

    gpus = [{"name": f"gpu-{n}", "attributes": {"numaNode": {"int": n}}} for n in (0, 1)]
    part = {"name": "half", "consumesCounters": [{"counterSet": "gpu-0"}]}
    results = [{"driver": "gpu.test", "pool": "n", "device": "gpu-1"}]
    claims = {"resourceClaims": [{"name": "gpu", "resourceClaimName": "gpu"}]}
    stock, free = {"gpu.test": {0: 1, 1: 1}}, {"gpu.test": {0: 1}}
    with configured_api(node.root, monkeypatch) as server:
        server.put(resource_slice("old", 1, {"name": "gone"}))
        server.put(resource_slice("new", 2, *gpus, part))
        claim = {"kind": "ResourceClaim", "metadata": {"name": "gpu", "namespace": "default"}}
        server.put(claim | {"status": {"allocation": {"devices": {"results": results}}}})
        async with running(node.locator.run(api := Api(), "n")), node.watched():
            await node.has(stock, stock)
            node.manifests.append(manifest("first", "a", **claims))
            await node.has(stock, free, {"a": {"gpu.test": {1: 1}}})
            node.manifests.append(manifest("sharer", "b", **claims))
            await node.has(stock, free)
            node.manifests.clear()
            await node.has(stock, stock)
        await api.aclose()
