"""GPUs and NICs under the real kubelet. They are only names, from a test device plugin and DRA driver."""

from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml
from grpc_tools import protoc

from nri_plugin.formats.node_state import decode
from nri_plugin.model.devices import DeviceInventory
from nri_plugin.topology.cpuset import CpuSet
from tests.e2e.harness import NUMA_NODES, PROJECT, container, eventually, pod

SOURCE = Path(__file__).with_name("device_plugin")
ALIGN = {"align": "numa"}
DRA = "resource.k8s.io/v1"


@pytest.fixture
def drivers(node, cluster, tmp_path):
    """Runs one of the test drivers in the guest, until the block ends."""
    assert (
        protoc.main(["protoc", f"-I{SOURCE}", f"--python_out={tmp_path}", "device_plugin.proto", "dra.proto"])
        == 0
    )
    for file in (*tmp_path.glob("*_pb2.py"), *SOURCE.glob("*.py")):
        node.write(f"/opt/device-plugin/{file.name}", file.read_text())

    @contextmanager
    def running(command):
        node.run(f"systemd-run --collect --unit device-plugin python3 /opt/device-plugin/{command}")
        try:
            yield
            cluster.clear()  # kubelet needs a DRA driver to let go of its claims
        finally:
            # kubelet would go on dialling a DRA driver's socket, through every later test.
            node.run("systemctl stop device-plugin; rm -f /var/lib/kubelet/plugins_registry/*.lab.test.sock")

    return running


@pytest.fixture
def server(node, cluster, drivers):
    """Four GPUs and four NICs, half of each on either NUMA node, under a topology policy of kubelet's."""

    @contextmanager
    def under(policy, nics="1,0,1,0"):
        with (
            node.kubelet_with(topologyManagerPolicy=policy),
            drivers(f"serve.py lab.test/gpu=0,0,1,1 lab.test/nic={nics}"),
        ):
            wanted = {"lab.test/gpu": "4", "lab.test/nic": str(len(nics.split(",")))}
            eventually(
                lambda: wanted.items() <= cluster.get("node", "localhost")["status"]["allocatable"].items()
            )
            eventually(lambda: node.run("ls /var/lib/kubelet/device-plugins/{gpu,nic}.sock"))
            yield

    return under


def with_devices(name, cpu, wants=None, **devices):
    main = container(cpu=cpu)
    main["resources"]["limits"] |= {f"lab.test/{kind}": str(count) for kind, count in devices.items()}
    return pod(name, main, wants=wants)


def device_nodes(node, running):
    environment = node.read(f"/proc/{running.pid}/environ").split("\0")
    found = (each.partition("=")[2] for each in environment if each.startswith(("GPU_NODE=", "NIC_NODE=")))
    return CpuSet.parse(",".join(found))


def note(cluster, name, reason):
    return eventually(lambda: next((e["note"] for e in cluster.events(name) if e["reason"] == reason), None))


def test_a_gpu_and_a_nic_are_aligned_under_single_numa_node(node, cluster, plugin, server):
    with server("single-numa-node"):
        names = [f"train-{n}" for n in range(4)]
        cluster.start(*(with_devices(name, 2, ALIGN, gpu=1, nic=1) for name in names))
        for running in map(node.container, names):
            assert running.numa_nodes == device_nodes(node, running)
            assert len(running.numa_nodes) == 1
        cluster.delete(*names)

        cluster.apply(with_devices("wide", 4, gpu=4))
        assert (
            eventually(lambda: cluster.get("pod", "wide")["status"].get("reason")) == "TopologyAffinityError"
        )


@pytest.mark.long
def test_with_no_topology_policy_the_refusal_and_doctor_name_the_fix(node, cluster, plugin, server):
    with server("none", nics="1"):
        cluster.apply(with_devices("parted", 2, ALIGN, gpu=3, nic=1))
        assert "so that it runs beside them all" in note(cluster, "parted", "Refused")
        assert "topologyManagerPolicy is none" in " ".join(plugin.cli("doctor || true").split())


@pytest.mark.long
def test_best_effort_suits_pods_that_span_nodes(node, cluster, plugin, server):
    with server("best-effort"):
        wide = cluster.start(with_devices("wide", 8, gpu=4))
        assert [len(wide.cpus & cpus) for cpus in NUMA_NODES] == [4, 4]
        cluster.delete("wide")

        # kubelet picks devices with no regard to CPUs, so their node may have none left.
        assert cluster.start(with_devices("filler", 6, nic=1)).numa_nodes == CpuSet.of([0])
        remote = cluster.start(with_devices("remote", 2, gpu=1, nic=1))
        assert (device_nodes(node, remote), remote.numa_nodes) == (CpuSet.of([0]), CpuSet.of([1]))
        assert "not beside its devices" in note(cluster, "remote", "Misaligned")
        cluster.apply(with_devices("strict", 2, ALIGN, gpu=1))
        assert "its devices are on NUMA node 0" in note(cluster, "strict", "Refused")
        cluster.delete("filler")
        assert node.container("strict").numa_nodes == CpuSet.of([0])


def by_uid(cluster, **by_name):
    return {cluster.get("pod", name)["metadata"]["uid"]: value for name, value in by_name.items()}


def publish(cluster, plugin):
    shipped = yaml.safe_load_all((PROJECT / "deploy/publish.yaml").read_text())
    # The lab's daemon has a token that is bound to no node, which the admission policy would turn away.
    cluster.apply(*(each for each in shipped if each and "Admission" not in each["kind"]))
    cluster.kubectl("wait", "--for=condition=Established", "crd/nodeplacements.topology.nri.io")
    plugin.configure({"publishState": True})


def published(cluster):
    found = cluster.get("nodeplacements")["items"]
    return decode(found[0]["status"]["state"]).devices if found else None


def test_the_published_devices_follow_kubelet_and_cpu_pods_keep_away(node, cluster, plugin, drivers):
    def free():
        return (inventory := published(cluster)) and inventory.free

    gpu, nic = "lab.test/gpu", "lab.test/nic"
    publish(cluster, plugin)
    eventually(lambda: free() == {})
    # With no devices, the first pod goes to the node that has the reserved CPUs.
    assert cluster.start(pod("before", container(cpu=2))).numa_nodes == CpuSet.of([0])
    cluster.delete("before")

    with drivers(f"serve.py {gpu}=0,0,0 {nic}=1,?"):
        stock = {gpu: {0: 3}, nic: {-1: 1, 1: 1}}
        eventually(lambda: free() == stock)
        eventually(lambda: {gpu, nic} <= cluster.get("node", "localhost")["status"]["allocatable"].keys())
        assert cluster.start(pod("cpu", container(cpu=2))).numa_nodes == CpuSet.of([1])
        assert "to the idle devices there" in " ".join(plugin.cli("explain default/cpu").split())

        # kubelet does not list what an init container holds beyond the rest of its pod.
        train, init = with_devices("train", 2, gpu=1), container("init", cpu=2, script="true")
        init["resources"]["limits"][gpu] = "2"
        train["spec"]["initContainers"] = [init]
        assert cluster.start(train).numa_nodes == CpuSet.of([0])
        cluster.apply(with_devices("refused", 6, ALIGN, gpu=1))
        assert "its devices are on NUMA node 0" in note(cluster, "refused", "Refused")
        holders = by_uid(cluster, train={gpu: {0: 2}}, refused={gpu: {0: 1}})
        eventually(lambda: published(cluster) == DeviceInventory(stock, {nic: stock[nic]}, holders))
        cluster.delete("refused", "train")
        eventually(lambda: free() == stock)

        job = pod("job", container(cpu="100m", script="sleep 20"), restartPolicy="Never")
        job["spec"]["containers"][0]["resources"]["limits"][nic] = "2"
        cluster.apply(job)
        eventually(lambda: free() == {gpu: stock[gpu]})
        eventually(lambda: cluster.get("pod", "job")["status"]["phase"] == "Succeeded")
        eventually(lambda: free() == stock)
    eventually(lambda: published(cluster) == DeviceInventory())


def dra_objects(driver, attributes):
    """A driver with one device, its class, and a claim on it. All are named after the driver."""
    name = driver.partition(".")[0]
    device = {"name": f"{name}-0", "attributes": attributes}
    pool = {"name": "localhost", "generation": 1, "resourceSliceCount": 1}
    specs = {
        "ResourceSlice": {"driver": driver, "nodeName": "localhost", "pool": pool, "devices": [device]},
        "DeviceClass": {"selectors": [{"cel": {"expression": f"device.driver == '{driver}'"}}]},
        "ResourceClaim": {"devices": {"requests": [{"name": name, "exactly": {"deviceClassName": name}}]}},
    }
    return [
        {"apiVersion": DRA, "kind": kind, "metadata": {"name": name}, "spec": spec}
        for kind, spec in specs.items()
    ]


def claiming(name, claim, wants=None):
    """The scheduler allocates claims, so this one is not bound in advance."""
    init, main = container("init", cpu=2, script="grep Cpus_allowed_list /proc/self/status"), container(cpu=2)
    for each in init, main:
        each["resources"]["claims"] = [{"name": claim}]
    claims = [{"name": claim, "resourceClaimName": claim}]
    return pod(name, main, wants=wants, nodeName="", initContainers=[init], resourceClaims=claims)


def test_a_container_follows_its_dra_claim(node, cluster, plugin, drivers):
    objects = [*dra_objects("gpu.lab.test", {"numaNode": {"int": 1}}), *dra_objects("net.lab.test", {})]
    with drivers("dra_driver.py"):
        publish(cluster, plugin)
        cluster.apply(*objects)
        gpu, net = {"gpu.lab.test": {1: 1}}, {"net.lab.test": {-1: 1}}
        eventually(lambda: (inventory := published(cluster)) and inventory.free == gpu | net)
        train = cluster.start(claiming("train", "gpu", ALIGN))
        assert "GPU_0=1" in node.read(f"/proc/{train.pid}/environ").split("\0")
        assert train.numa_nodes == CpuSet.of([1])
        assert CpuSet.parse(cluster.kubectl("logs", "train", "-c", "init").split()[1]) <= NUMA_NODES[1]

        cluster.start(claiming("lenient", "net"))
        assert "no NUMA node is known" in note(cluster, "lenient", "NotKnown")
        holders = by_uid(cluster, train=gpu, lenient=net)
        nodes = {"gpu.lab.test": {"localhost/gpu-0": 1}, "net.lab.test": {"localhost/net-0": -1}}
        eventually(lambda: published(cluster) == DeviceInventory(gpu | net, {}, holders, claimable=nodes))
        cluster.apply(claiming("strict", "net", ALIGN))
        assert "no NUMA node is known" in note(cluster, "strict", "Refused")
    cluster.kubectl("delete", "resourceclaims,resourceslices,deviceclasses", "--all", "--wait=false")
