"""The attributes by which DRA drivers say where a device is."""

import pytest

from nri_plugin.devices.dra_slices import Slices
from nri_plugin.kube.client import Api
from nri_plugin.kubelet.podresources import ClaimedDevice
from tests.support.kube import StandInApi, running, write_kubeconfig
from tests.support.machines import write_files
from tests.support.nri import eventually

ADDRESS = "0000:c1:00.0"


@pytest.mark.parametrize(
    ("attributes", "node"),
    [
        ({"resource.kubernetes.io/numaNode": {"int": 3}}, 3),
        ({"resource.kubernetes.io/pciBusID": {"string": ADDRESS}}, 1),
        ({"pcieBusID": {"string": "00000000:C1:00.0"}}, 1),
        ({"dra.net/pciAddress": {"string": ADDRESS}, "dra.net/numaNode": {"int": 0}}, 1),
        ({"numaNode": {"int": 2}}, 2),
        ({"numaNode": {"int": -1}}, None),
        ({"productName": {"string": "H100"}}, None),
    ],
)
async def test_a_devices_node_is_found_by_its_attributes(tmp_path, monkeypatch, attributes, node):
    server = StandInApi()
    monkeypatch.setenv("KUBECONFIG", str(write_kubeconfig(tmp_path / "kubeconfig", server.url)))
    write_files(tmp_path, {f"sys/bus/pci/devices/{ADDRESS}/numa_node": "1\n"})
    devices = [{"name": "gpu-0", "attributes": attributes}]
    spec = {"driver": "gpu.test", "nodeName": "node-a", "pool": {"name": "node-a"}, "devices": devices}
    server.put({"kind": "ResourceSlice", "metadata": {"name": "gpus"}, "spec": spec})
    slices = Slices(tmp_path, lambda: None)
    async with running(slices.run(api := Api(), "node-a")):
        await eventually(slices.listed.is_set)
        found = slices.node_of(ClaimedDevice("gpu.test", "node-a", "gpu-0"))
    await api.aclose()
    server.stop()
    assert found == node if node is not None else isinstance(found, str)
