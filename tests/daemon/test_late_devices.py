"""With no API server, only kubelet knows whether a pod has devices. Its answer may be late, or never come."""

import asyncio
import threading
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from nri_plugin.devices import locator
from nri_plugin.kubelet.podresources_pb2 import Listing
from nri_plugin.model.pod import QoS
from nri_plugin.topology.cpuset import CpuSet
from tests.support.kube import stand_in_kubelet
from tests.support.nri import eventually, grid

NODE_1 = CpuSet.parse("8-15")
ALIGN = {"align": "numa"}
TROUBLES = ["late", "hung", "failing", "restarting"]


def listing():
    gpu = {"resource": "nvidia.com/gpu", "ids": ["GPU-0"], "topology": {"nodes": [{"id": 1}]}}
    pods = [
        {"name": name, "namespace": "default", "containers": [{"name": "main", "devices": devices}]}
        for name, devices in (("gpu", [gpu]), ("plain", []))
    ]
    return Listing(pods=pods).SerializeToString()


@pytest.fixture(params=TROUBLES)
def kubelet_away(request, monkeypatch):
    """`with kubelet_away(node):` has no answer from kubelet until the block ends."""
    back = threading.Event()
    monkeypatch.setattr(locator, "CALL_SECONDS", 0.1 if request.param == "hung" else 20)

    def answer(context):
        if request.param == "failing" and not back.is_set():
            context.abort(grpc.StatusCode.INTERNAL, "not now")
        back.wait()
        return listing()

    with ExitStack() as stack:

        @contextmanager
        def away(node):
            kubelet = stand_in_kubelet(node.sim.root, answer)
            if request.param == "restarting":
                (node.sim.root / "var/lib/kubelet/pod-resources").mkdir(parents=True)
            else:
                stack.enter_context(kubelet)
            try:
                yield
            finally:
                back.set()
            if request.param == "restarting":
                stack.enter_context(kubelet)

        yield away


async def is_called_aligned(node, pod):
    async with asyncio.timeout(20):
        while not (view := await node.view(pod)).aligned:
            await asyncio.sleep(0.02)
    return view


@pytest.mark.parametrize("adopted", [False, True], ids=["created", "adopted"])
@pytest.mark.parametrize("wants", [ALIGN, {}], ids=["align", "plain"])
async def test_a_container_moves_beside_its_gpu_when_kubelet_answers(boot, kubelet_away, wants, adopted):
    node = await boot(grid(2, 8), daemon=False)
    with kubelet_away(node):
        if not adopted:
            await node.start_daemon()
        gpu = await node.start("gpu", 2, wants=wants)
        if adopted:
            await node.start_daemon()
        await eventually(lambda: len(gpu.cpus) == 2)
        assert not gpu.cpus & NODE_1
        assert (await node.view("gpu")).aligned is None
    await eventually(lambda: gpu.cpus <= NODE_1)
    assert len(gpu.cpus) == 2 and 1 in gpu.mems
    assert not [each for each in (await node.view("gpu")).warnings if "devices" in each]


async def test_so_does_one_that_has_no_record_though_the_daemon_restarts_meanwhile(boot, kubelet_away):
    node = await boot(grid(2, 8), daemon=False)
    with kubelet_away(node):
        gpu = await node.start("gpu", 2, wants=ALIGN)
        await node.start_daemon()
        await eventually(lambda: len(gpu.cpus) == 2)
        await node.restart_daemon()
        assert (await node.view("gpu")).aligned is None
    await eventually(lambda: gpu.cpus <= NODE_1)


async def test_a_confined_container_moves_too(boot, kubelet_away):
    node = await boot(grid(2, 8), daemon=False)
    with kubelet_away(node):
        await node.start_daemon()
        gpu = await node.start("gpu", 1, qos=QoS.BURSTABLE, wants=ALIGN)
        assert not gpu.cpus & NODE_1
    await eventually(lambda: gpu.cpus <= NODE_1)


@pytest.mark.parametrize("wants", [ALIGN, {}], ids=["align", "plain"])
async def test_a_pod_with_no_devices_starts_and_stays_where_it_is(boot, kubelet_away, wants):
    node = await boot(grid(2, 8), daemon=False)
    with kubelet_away(node):
        await node.start_daemon()
        plain = await node.start("plain", 2, wants=wants)
        assert len(plain.cpus) == 2
        assert bool((await node.view("plain")).warnings) == bool(wants)
    view = await is_called_aligned(node, "plain")
    assert not view.warnings and node.runtime.updates == 0
