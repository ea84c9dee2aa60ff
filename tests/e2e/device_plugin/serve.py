"""Runs in the guest: offers kubelet devices that are only names, and registers again when it restarts.

Each argument is RESOURCE=NODE,NODE,..., with one NUMA node for each device; `?` is a device that names none.
A container finds its devices' nodes in its environment, as `GPU_NODE=0,0,1` for `lab.test/gpu`.
"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import device_plugin_pb2 as api
import grpc

FOLDER = Path("/var/lib/kubelet/device-plugins")


class DevicePlugin:
    def __init__(self, argument):
        self.resource, _, nodes = argument.partition("=")
        self.name = self.resource.rpartition("/")[2]
        self.nodes = {f"{self.name}-{number}": node for number, node in enumerate(nodes.split(","))}
        self.socket = FOLDER / f"{self.name}.sock"
        self.server = None

    def list_and_watch(self, request, context):
        devices = [
            {"id": id_, "health": "Healthy"}
            | ({} if node == "?" else {"topology": {"nodes": [{"id": int(node)}]}})
            for id_, node in self.nodes.items()
        ]
        yield api.ListAndWatchResponse(devices=devices).SerializeToString()
        threading.Event().wait()

    def allocate(self, request, context):
        answers = [
            {"envs": {f"{self.name.upper()}_NODE": ",".join(sorted(map(self.nodes.get, each.device_ids)))}}
            for each in api.AllocateRequest.FromString(request).containers
        ]
        return api.AllocateResponse(containers=answers).SerializeToString()

    def register(self):
        methods = {
            "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self.list_and_watch),
            "Allocate": grpc.unary_unary_rpc_method_handler(self.allocate),
        }
        if self.server:
            self.server.stop(0).wait()
        handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
        self.server = grpc.server(ThreadPoolExecutor(), [handler])
        self.server.add_insecure_port(f"unix://{self.socket}")
        self.server.start()

        request = api.RegisterRequest(
            version="v1beta1", endpoint=self.socket.name, resource_name=self.resource
        )
        with grpc.insecure_channel(f"unix://{FOLDER}/kubelet.sock") as channel:
            call = channel.unary_unary("/v1beta1.Registration/Register")
            call(request.SerializeToString(), wait_for_ready=True, timeout=120)


plugins = [DevicePlugin(argument) for argument in sys.argv[1:]]
while True:
    for plugin in plugins:
        if not (plugin.server and plugin.socket.exists()):  # kubelet empties the folder as it starts
            plugin.register()
    time.sleep(1)
