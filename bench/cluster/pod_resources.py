"""Shows a DeviceKubelet to a daemon as kubelet would: in its config, PodResources API and checkpoint."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc

from nri_plugin.kubelet.podresources_pb2 import Allocatable, Listing


@contextmanager
def serving(kubelet, host_root):
    folder = host_root / "var/lib/kubelet"
    for name in "pod-resources", "device-plugins":
        (folder / name).mkdir(parents=True, exist_ok=True)
    with (folder / "config.yaml").open("a") as config:
        config.write(f"topologyManagerPolicy: {kubelet.policy}\ntopologyManagerScope: {kubelet.scope}\n")
    kubelet.on_change = partial(_write_checkpoint, kubelet, folder / "device-plugins")
    methods = {
        name: grpc.unary_unary_rpc_method_handler(
            lambda *_, answer=answer: answer(kubelet).SerializeToString()
        )
        for name, answer in (("List", _listing), ("GetAllocatableResources", _allocatable))
    }
    handler = grpc.method_handlers_generic_handler("v1.PodResourcesLister", methods)
    server = grpc.server(ThreadPoolExecutor(2), [handler])
    server.add_insecure_port(f"unix:{folder}/pod-resources/kubelet.sock")
    server.start()
    try:
        yield kubelet
    finally:
        server.stop(0).wait()


def _entries(kubelet, devices):
    for resource, ids in devices.items():
        for id_ in ids:
            nodes = [] if (node := kubelet.stock[resource][id_]) is None else [{"id": node}]
            yield {"resource": resource, "ids": [f"device-{id_}"], "topology": {"nodes": nodes}}


def _allocatable(kubelet):
    return Allocatable(devices=_entries(kubelet, {name: range(len(e)) for name, e in kubelet.stock.items()}))


def _listing(kubelet):
    listing = Listing()
    for pod, given in kubelet.pods.values():
        entry = listing.pods.add(name=pod["metadata"]["name"], namespace=pod["metadata"]["namespace"])
        for name in (each["name"] for each in pod["spec"]["containers"]):
            entry.containers.add(name=name, devices=_entries(kubelet, given.get(name, {})))
    return listing


def _write_checkpoint(kubelet, folder):
    entries = []
    for uid, (_, given) in kubelet.pods.items():
        for container, devices in given.items():
            for resource, ids in devices.items():
                by_node = {}
                for id_ in ids:
                    node = kubelet.stock[resource][id_]
                    by_node.setdefault(-1 if node is None else node, []).append(f"device-{id_}")
                names = {"PodUID": uid, "ContainerName": container, "ResourceName": resource}
                entries.append(names | {"DeviceIDs": by_node})
    (new := folder / "new").write_text(json.dumps({"Data": {"PodDeviceEntries": entries}}))
    new.replace(folder / "kubelet_internal_checkpoint")
