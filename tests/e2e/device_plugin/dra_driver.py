"""Runs in the guest: the node's half of DRA drivers whose devices are only names. The tests publish them.

`gpu.lab.test` puts `GPU_3=1` in the environment of a container that has `gpu-3`, through CDI.
`net.lab.test` tells kubelet of no devices, as DRANET does.
"""

import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import urlopen

import dra_pb2 as api
import grpc

CLAIMS = "https://10.0.2.100:6443/apis/resource.k8s.io/v1/namespaces/{0.namespace}/resourceclaims/{0.name}"
CDI = Path("/var/run/cdi")

tls = ssl.create_default_context(cafile="/etc/kubernetes/ca.crt")
tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
tls.load_cert_chain("/etc/kubernetes/kubelet.crt", "/etc/kubernetes/kubelet.key")


def prepare_gpus(claim):
    with urlopen(CLAIMS.format(claim), context=tls, timeout=60) as answer:
        results = json.load(answer)["status"]["allocation"]["devices"]["results"]
    return [
        {
            "requests": [each["request"]],
            "pool": each["pool"],
            "name": each["device"],
            "cdi_ids": [f"lab.test/gpu={each['device']}"],
        }
        for each in results
        if each["driver"] == "gpu.lab.test"
    ]


def serve(driver, devices_of):
    socket = f"/var/lib/kubelet/plugins_registry/{driver}.sock"

    def answer(devices_of):
        def method(request, context):
            claims = api.Request.FromString(request).claims
            answers = {claim.uid: {"devices": devices_of(claim)} for claim in claims}
            return api.Response(claims=answers).SerializeToString()

        return method

    info = api.PluginInfo(type="DRAPlugin", name=driver, endpoint=socket, versions=["v1.DRAPlugin"])
    services = {
        "pluginregistration.Registration": {
            "GetInfo": lambda request, context: info.SerializeToString(),
            "NotifyRegistrationStatus": lambda request, context: b"",
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": answer(devices_of),
            "NodeUnprepareResources": answer(lambda claim: []),
        },
    }
    handlers = [
        grpc.method_handlers_generic_handler(
            service, {name: grpc.unary_unary_rpc_method_handler(method) for name, method in methods.items()}
        )
        for service, methods in services.items()
    ]
    server = grpc.server(ThreadPoolExecutor(), handlers)
    server.add_insecure_port(f"unix://{socket}")
    server.start()
    return server


CDI.mkdir(exist_ok=True)
edits = [{"name": f"gpu-{n}", "containerEdits": {"env": [f"GPU_{n}=1"]}} for n in range(8)]
(CDI / "lab.json").write_text(json.dumps({"cdiVersion": "0.5.0", "kind": "lab.test/gpu", "devices": edits}))
servers = [serve("gpu.lab.test", prepare_gpus), serve("net.lab.test", lambda claim: [])]
threading.Event().wait()
