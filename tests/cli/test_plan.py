import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.shapes import MACHINES
from nri_plugin.topology.sysfs import read_machine
from tests.support.command import command
from tests.support.machines import REAL_MACHINES, real_root

EXAMPLES = Path(__file__).parents[2] / "deploy/examples"
ROME = "epyc-7742-2p-nps4"
SMALL = "xeon-d-1718t-1p"
MACHINE = MACHINES[ROME].build()


def plan(*arguments, documents=(), on=("--machine", ROME), status=0):
    """Each container's entry, in order, with the domains that it touches on the default machine."""
    result = command("plan", *arguments, *on, "-o", "json", stdin=yaml.safe_dump_all(documents))
    assert result.status == status, result
    return [placed(entry) for entry in result.json["containers"]]


def placed(entry):
    cpus = CpuSet.parse(entry["cpus"])
    return SimpleNamespace(
        **entry | {"cpus": cpus, "held": CpuSet.parse(entry["held"])},
        kind=entry["class"],
        cores=[core for core in MACHINE.cores if core & cpus],
        l3s=[l3 for l3 in MACHINE.l3 if l3 & cpus],
        nodes=[node.id for node in MACHINE.nodes if node.cpus & cpus],
    )


def container(name, cpu, **fields):
    return {"name": name, "resources": {"limits": {"cpu": cpu, "memory": "64Mi"}}, **fields}


def pod(name, *containers, namespace=None, annotations=None, **spec):
    metadata = {"name": name, "namespace": namespace, "annotations": annotations}
    return {"kind": "Pod", "metadata": metadata, "spec": {"containers": list(containers), **spec}}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_example_is_placed_with_no_warning(path):
    entries = plan(path)
    assert entries
    assert [entry.warnings for entry in entries if entry.warnings] == []


@pytest.mark.parametrize(("example", "count"), [("pinned", 4), ("alignment", 4), ("wait-for-plugin", 2)])
def test_examples_of_pinning(example, count):
    first = plan(EXAMPLES / f"{example}.yaml")[0]
    assert (first.kind, len(first.cpus), len(first.cores), len(first.l3s)) == (
        "exclusive",
        count,
        count // 2,
        1,
    )
    assert [first.mems] == list(map(str, first.nodes))


def test_a_shared_container_is_shown_where_later_pods_leave_it():
    early, pinned, late = plan("-", EXAMPLES / "pinned.yaml", documents=[pod("early", {"name": "main"})])
    assert early.cpus == late.cpus == MACHINE.online - pinned.cpus


def test_example_scope_pod():
    server, cache, proxy = plan(EXAMPLES / "scope-pod.yaml")
    assert [server.kind, cache.kind, proxy.kind] == ["exclusive", "exclusive", "shared"]
    assert len({*server.nodes, *cache.nodes, *proxy.nodes}) == 1


def test_example_smt():
    whole, single = plan(EXAMPLES / "smt.yaml")
    assert [(len(each.cpus), len(each.cores), len(each.held)) for each in (whole, single)] == [
        (3, 2, 4),
        (2, 2, 4),
    ]


def test_example_affinity():
    first, second = plan(EXAMPLES / "affinity.yaml")
    assert first.l3s == second.l3s
    assert not first.cpus & second.cpus


@pytest.mark.parametrize("example", ["anti-affinity", "katalyst"])
def test_examples_that_part_two_pods(example):
    first, second = plan(EXAMPLES / f"{example}.yaml")
    assert len(first.nodes) == len(second.nodes) == 1
    assert first.nodes != second.nodes


def test_example_anti_affinity_on_one_node_is_refused():
    first, second = plan(EXAMPLES / "anti-affinity.yaml", on=("--machine", SMALL), status=1)
    assert (first.kind, second.kind, str(second.cpus)) == ("exclusive", "refused", "")
    assert "apart-0" in " ".join(second.reasons)


def test_example_devices():
    assert plan(EXAMPLES / "devices.yaml", "--device", "nvidia.com/gpu=5")[0].nodes == [5]
    assert "--device nvidia.com/gpu=NODE" in command("plan", EXAMPLES / "devices.yaml", "--machine", ROME).out


def test_example_nri_plugins():
    solver, logger = plan(EXAMPLES / "nri-plugins.yaml")
    assert (solver.kind, len(solver.cpus), len(solver.cores), logger.kind) == ("exclusive", 2, 2, "shared")


def test_init_containers_give_their_cpus_back_and_sidecars_do_not():
    inits = [container("init", 6), container("sidecar", 2, restartPolicy="Always")]
    documents = [pod("p", container("app", 4), initContainers=inits)]
    init, sidecar, app = plan(documents=documents, on=("--machine", SMALL))
    assert [(each.kind, each.finished) for each in (init, sidecar, app)] == [
        ("exclusive", True),
        ("exclusive", False),
        ("exclusive", False),
    ]
    assert init.cpus == sidecar.cpus | app.cpus


def test_a_refused_container_holds_up_its_pod_but_not_the_next():
    annotations = {"align.topology.nri.io/container.big": "l3"}
    stuck = pod("stuck", container("app", 2), initContainers=[container("big", 16)], annotations=annotations)
    big, app, other = plan(documents=[stuck, pod("next", container("main", 2))], status=1)
    assert [big.kind, app.kind, other.kind] == ["refused", "refused", "exclusive"]
    assert "'big' was refused" in app.reasons[0]


def test_a_refused_app_container_does_not_hold_up_its_siblings():
    annotations = {"align.topology.nri.io/container.big": "l3"}
    documents = [pod("p", container("big", 16), container("app", 2), annotations=annotations)]
    assert [each.kind for each in plan(documents=documents, status=1)] == ["refused", "exclusive"]


def test_namespaces_and_runtime_classes_in_the_input_count(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("{reservedCPUs: 0-1, platform: {pods: [{namespaceLabels: {tier: platform}}]}}")
    documents = [
        pod("agent", container("main", 2), namespace="infra"),
        pod("vm", container("main", 2), runtimeClassName="secure"),
        {"kind": "Namespace", "metadata": {"name": "infra", "labels": {"tier": "platform"}}},
        {"kind": "RuntimeClass", "metadata": {"name": "secure"}, "handler": "kata-qemu"},
    ]
    agent, vm = plan("--config", config, documents=documents)
    assert (agent.kind, str(agent.cpus)) == ("platform", "0-1")
    assert vm.kind != "exclusive"


@pytest.mark.parametrize("name", REAL_MACHINES)
def test_every_real_machine_can_be_placed_on(name):
    pinned, neighbour = plan(EXAMPLES / "pinned.yaml", on=("--host-root", real_root(name)))
    assert (pinned.kind, len(pinned.cpus)) == ("exclusive", 4)
    assert pinned.cpus | neighbour.cpus <= read_machine(real_root(name)).online
    assert not pinned.cpus & neighbour.cpus


def test_confined_replicas_that_can_burst_get_a_node_each():
    assert sorted(each.nodes for each in plan(EXAMPLES / "confined.yaml")) == [[0], [1]]


GPUS = "--device=nvidia.com/gpu=0:4,4:4", "--device=nic.test/vf=0:2,4:2"


def with_devices(name, cpu, gpus, nics=0):
    main = container("main", cpu)
    main["resources"]["limits"] |= {"nvidia.com/gpu": gpus, "nic.test/vf": nics}
    return pod(name, main)


def test_counted_devices_are_handed_out_until_none_is_left():
    pods = [with_devices(f"train-{number}", 4, 2, 1) for number in range(5)]
    *placed_pods, last = plan(*GPUS, documents=pods, status=1)
    assert [each.nodes for each in placed_pods] == [[0], [0], [4], [4]]
    assert "0 of the machine's 4 are free" in last.reasons[0]


def test_a_pod_with_all_the_gpus_is_on_both_sides_unless_kubelet_would_reject_it():
    [whole] = plan(*GPUS, documents=[with_devices("train", 16, 8)])
    assert (whole.nodes, whole.mems, whole.warnings) == ([0, 4], "0,4", [])
    [whole] = plan(
        *GPUS, "--topology-policy=single-numa-node", documents=[with_devices("train", 16, 8)], status=1
    )
    assert "TopologyAffinityError" in whole.reasons[0]


def test_devices_with_no_node_are_spelled_as_nodes_shows_them():
    pods = [with_devices(name, 4, 1) for name in "ab"]
    first, second = plan("--device=nvidia.com/gpu=?:1", documents=pods, status=1)
    assert (first.kind, first.warnings, second.kind) == ("exclusive", [], "refused")


@pytest.mark.parametrize("limits", [{"cpu": 300}, {"memory": "2Ti"}, {"hugepages-1Gi": "2Gi"}], ids=str)
def test_a_pod_that_the_machine_could_never_hold_is_refused(limits):
    main = container("main", 2)
    main["resources"]["limits"] |= limits
    [entry] = plan(documents=[pod("large", main)], status=1)
    assert entry.kind == "refused" and "can never be scheduled here" in entry.reasons[0]


def test_a_pod_holds_no_more_than_its_own_total():
    amounts = {"cpu": 4, "memory": "1Gi"}
    sidecar, total = container("proxy", 2, restartPolicy="Always"), {"requests": amounts, "limits": amounts}
    entries = plan(
        documents=[pod("db", {"name": "a"}, {"name": "b"}, initContainers=[sidecar], resources=total)]
    )
    assert sum(len(each.held) for each in entries) == 2


def test_a_machine_file_loses_nothing(tmp_path):
    printed = command("topology", "--machine", ROME, "-o", "json").out
    (file := tmp_path / "server.json").write_text("\ufeff" + printed.replace("\n", "\r\n"), newline="")
    assert command("topology", "--machine", file, "-o", "json").out == printed
    assert plan(EXAMPLES / "smt.yaml", on=("--machine", file)) == plan(EXAMPLES / "smt.yaml")


def test_custom_resources_are_planned_and_the_rest_is_named():
    role = {"replicas": 2, "template": {"spec": {"containers": [container("main", 2)]}}}
    job = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "metadata": {"name": "train"}}
    service = "kind: Service\nmetadata: {name: web, labels: {a: b, a: c}}"
    text = yaml.safe_dump(job | {"spec": {"pytorchReplicaSpecs": {"Worker": role}}}) + "---\n" + service
    result = command("plan", "--machine", ROME, "-o", "json", stdin=text).json
    assert [each["pod"] for each in result["containers"]] == ["train-worker-0", "train-worker-1"]
    assert "1 Service ('web')" in result["warnings"][0]


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_every_recipe_is_pinned_with_no_warning(path, tmp_path):
    server = command("topology", "--machine", "epyc-9654-2p-nps1", "-o", "json").json
    server["hugepages"] = {node: {str(2 << 20): 8192, str(1 << 30): 8} for node in server["numa"]}
    (file := tmp_path / "server.json").write_text(json.dumps(server))
    entries = plan(
        path, "--device=nvidia.com/gpu=0:4,1:4", "--device=example.com/vf=1", on=("--machine", file)
    )
    kind = "mixed" if "mixed" in path.stem else "exclusive"
    assert entries and all((each.kind, each.warnings) == (kind, []) for each in entries)


@pytest.mark.parametrize(
    ("recipe", "lcores"),
    [("dpdk", "0@1,1@2,2@7,3@129,4@130"), ("dpdk-mixed", "0@(0,3-6),1@1,2@2,3@7,4@129,5@130")],
)
def test_the_dpdk_recipes_number_their_lcores_from_zero(recipe, lcores):
    (main,) = yaml.safe_load((EXAMPLES / f"recipes/{recipe}.yaml").read_text())["spec"]["containers"]
    script = main["args"][0].replace("exec dpdk-testpmd", "echo")
    environment = os.environ | {"NRI_TOPOLOGY_CPUS": "1-2,7,129-130", "NRI_TOPOLOGY_SHARED_CPUS": "0,3-6"}
    said = subprocess.check_output([*main["command"], script], env=environment, text=True)
    assert said.startswith(f"--lcores {lcores} ")
