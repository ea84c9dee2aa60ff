"""The admission policies on a real API server, and an unedited StatefulSet under the real kube-scheduler."""

import asyncio
import json
import subprocess
import time
from contextlib import ExitStack

import pytest

from bench.cluster.nodes import cluster, until
from bench.cluster.objects import container, pod, with_devices
from bench.cluster.scheduler import scheduler
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.pod_spec import as_pod
from nri_plugin.policy.allocator.read import read_request
from nri_plugin.policy.allocator.settings import read_config
from nri_plugin.policy.request.request import Mode
from nri_plugin.topology.shapes import Shape
from tests.apiserver.conftest import started
from tests.support.chart import needs_helm, render
from tests.support.command import command

pytestmark = needs_helm

MUTATING = "--api-versions=admissionregistration.k8s.io/v1beta1/MutatingAdmissionPolicy"
OURS, THEIRS = "nri-topology", "default-scheduler"
DB = {"app": "db"}
NAMESPACES = {"default": {}, "team-a": {}, "gold": {"tier": "gold"}}
TERM, WISH = {"matchLabels": DB}, {"matchLabels": DB, "required": False}
PROFILES = [
    {"name": "tenants", "namespaces": ["team-?"], "forced": {"smt": "whole-cores"}, "forbidden": ["align"]},
    {"name": "free", "matchLabels": {"free": "yes"}, "forced": {"align": "auto"}},
    {"name": "db", "matchLabels": DB, "defaults": {"align": "l3", "align/container.side": "auto"}},
    {"name": "gold", "namespaceLabels": {"tier": "gold"}, "defaults": {"cpus/container.main": "exclusive"}},
    {
        "name": "apart",
        "matchExpressions": [
            {"key": "apart", "operator": "Exists"},
            {"key": "apart", "operator": "NotIn", "values": ["maybe"]},
        ],
        "defaults": {"anti-affinity": [TERM]},
    },
    {"name": "maybe", "matchLabels": {"apart": "maybe"}, "defaults": {"anti-affinity": [WISH]}},
]
KATALYST = "katalyst.kubewharf.io/microtopology_antiaffinity"


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ExitStack() as stack:
        plane = started(stack, tmp_path_factory.mktemp("routing"), "publish.yaml", "scheduler.yaml")
        plane.start_controllers()
        metadata = ({"name": name, "labels": labels} for name, labels in NAMESPACES.items())
        plane.apply(*({"apiVersion": "v1", "kind": "Namespace", "metadata": each} for each in metadata))
        yield plane


def plain(cpus=2, wants=None, labels=None, namespace="default", annotations=None, **spec):
    found = pod("one", cpus, wants, labels, **({"schedulerName": THEIRS} | spec))
    found["metadata"] |= {"namespace": namespace, "name": "", "generateName": "p-"}
    found["metadata"]["annotations"] |= annotations or {}
    return found


def tried(plane, *objects):
    """Return the objects as the server would store them, and its warnings."""
    words = [plane.programs["kubectl"], f"--kubeconfig={plane.admin}", f"--cache-dir={plane.folder}/cache"]
    listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
    words += "create", "--dry-run=server", "--validate=false", "-f-", "-ojsonpath={@}{'\\n'}"
    done = subprocess.run(words, input=listed, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines())), done.stderr


def install(plane, *flags, route="requirements", config=None, **values):
    """Put these policies in place of any others, and wait until they are in force."""
    mark = {"mark": f"m{time.time_ns()}"}
    profiles = [{"name": "mark", "matchLabels": mark, "forced": {"align": "l3"}}, *PROFILES]
    values |= {
        "scheduler": {"enabled": True, "route": route} | values.get("scheduler", {}),
        "config": {"profiles": profiles} | (config or {}),
    }
    objects = render("--kube-version=1.34.3", *flags, **values)
    for kind in "mutating", "validating":
        plane.kubectl("delete", "--ignore-not-found", f"{kind}admissionpolicy", "nri-topology-route")
    plane.apply(*(each for (kind, _), each in objects.items() if "AdmissionPolicy" in kind))
    deadline = time.monotonic() + 60
    while True:
        # Burstable, or an earlier policy that routes pinned pods would pass for the new one.
        (marked,), warnings = tried(plane, plain(labels=mark, guaranteed=False))
        if marked["spec"]["schedulerName"] == OURS or "set schedulerName" in warnings:
            return read_config(objects["ConfigMap", "nri-topology"]["data"]["config.yaml"])
        assert time.monotonic() < deadline, "the policy never took effect"
        time.sleep(0.3)


def variety():
    wants = [
        *({}, {"align": " NUMA"}, {"align": "auto"}, {"align/container.main": "l3", "align": "auto"}),
        *({"align/container.other": "l3"}, {"align": "l3", "align/pod": "auto"}, {"memory": "any"}),
        *(
            {"cpus": "exclusive"},
            {"cpus": "mixed"},
            {"cpus": "shared"},
            {"smt": "single-thread"},
            {"smt": "auto"},
            {"spread": "l3"},
        ),
        *({"affinity": json.dumps(each)} for each in ([WISH], [WISH, TERM], [])),
        {"anti-affinity": "- level: l3\n  matchLabels: {app: db}\n  required: false\n"},
    ]
    for each in wants:
        for short in list(each):
            key, slash, scope = short.partition("/")
            each[f"{key}.topology.nri.io{slash}{scope}"] = each.pop(short)
    wants += ({KATALYST: json.dumps({kind: [TERM]})} for kind in ("required", "preferred"))
    sidecar = {"containers": [container("side", 2)]}
    bare_init = {"initContainers": [{"name": "init", "image": "none"}]}
    for annotations in wants:
        for namespace, labels in ("default", {}), ("default", DB), ("team-a", {}), ("gold", {}):
            for guaranteed in True, False:
                yield plain(2, None, labels, namespace, annotations, guaranteed=guaranteed)
    for labels in DB | {"free": "yes"}, {"apart": "yes"}, {"apart": "maybe"}:
        yield plain(1.5, labels=labels)
    yield from (
        plain(labels=DB, **sidecar),
        plain(1.5, namespace="team-a"),
        plain(1.5, annotations={"cpus.topology.nri.io": "mixed"}),
        plain(namespace="team-a", **bare_init),
    )


@pytest.mark.parametrize(
    ("route", "config"),
    [
        ("requirements", {}),
        ("requirements", {"wholeCores": True}),
        ("pinned", {}),
        ("pinned", {"exclusive": "annotated"}),
    ],
)
def test_the_policy_routes_just_the_pods_in_which_the_rules_see_a_requirement(plane, route, config):
    settings = install(plane, MUTATING, route=route, config=config)
    stored, warnings = tried(plane, *variety())
    assert not warnings and {each["spec"]["schedulerName"] for each in stored} == {OURS, THEIRS}
    for each in stored:
        manifest = read_pod(each)
        sandbox, around = as_pod(manifest, "uid"), NAMESPACES[manifest.namespace]
        requests = [
            read_request(sandbox, spec.name, spec.resources, settings, namespace_labels=around)
            for spec in manifest.spec.containers
        ]
        needs = any(r.insists or r.node_insists or r.requires_place or r.problems for r in requests)
        pinned = route == "pinned" and any(r.mode is Mode.EXCLUSIVE for r in requests)
        assert (each["spec"]["schedulerName"] == OURS) == (needs or pinned), (sandbox, manifest.spec.qos)


def test_it_counts_every_pool_and_leaves_some_pods_alone(plane):
    many = [{"name": f"p{n}", "matchLabels": {"n": str(n)}, "defaults": {"align": "l3"}} for n in range(100)]
    install(plane, MUTATING, poolLabel="kind", pools={"big": {"config": {"profiles": many}}})
    last = {"n": "99"}
    pods = [plain(labels=last, containers=[container(f"c{n}", 1) for n in range(50)])]
    pods += plain(labels=last, schedulerName="volcano"), plain(labels=last, nodeName="a")
    pods.append(plain(labels=last | {"app.kubernetes.io/name": "nri-topology"}))
    assert [each["spec"]["schedulerName"] for each in tried(plane, *pods)[0]] == [
        OURS,
        "volcano",
        THEIRS,
        THEIRS,
    ]


def test_pods_with_the_named_devices_are_routed(plane):
    install(plane, MUTATING, scheduler={"routeDevices": ["example.com/gpu"]})
    init = container("init", 1, resources={"limits": {"example.com/gpu": 1}})
    none = container("main", 1, resources={"limits": {"example.com/gpu": "0"}})
    ours = with_devices(plain(guaranteed=False), gpu=2), plain(initContainers=[init])
    theirs = (
        with_devices(plain(), nic=1),
        plain(containers=[none]),
        plain(containers=[{"name": "a", "image": "b"}]),
    )
    stored, warnings = tried(plane, *ours, *theirs)
    assert not warnings and [each["spec"]["schedulerName"] for each in stored] == [OURS] * 2 + [THEIRS] * 3


def workload(kind, template, **more):
    labels = template["metadata"]["labels"] or {"app": "x"}
    inner = {"metadata": {"labels": labels, "annotations": template["metadata"]["annotations"]}}
    inner["spec"] = {key: value for key, value in template["spec"].items() if value != THEIRS}
    spec = {"selector": {"matchLabels": labels}, "template": inner, **more}
    if kind == "CronJob":
        inner["spec"]["restartPolicy"] = "Never"
        spec = {"schedule": "@daily", "jobTemplate": {"spec": {"template": inner}}}
    version = "batch/v1" if kind == "CronJob" else "apps/v1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "db"}, "spec": spec}


def test_without_the_mutating_api_kubectl_is_warned(plane):
    install(plane)
    while tried(plane, plain(labels=DB))[0][0]["spec"]["schedulerName"] == OURS:
        time.sleep(0.3)  # the mutating policy is on its way out
    for each in (
        plain(labels=DB),
        workload("StatefulSet", plain(labels=DB)),
        workload("CronJob", plain(labels=DB)),
    ):
        assert "set schedulerName: nri-topology" in tried(plane, each)[1]
    tenants = workload("Deployment", plain())
    tenants["metadata"]["namespace"] = "team-a"
    assert "set schedulerName" in tried(plane, tenants)[1]
    assert not tried(plane, plain(), workload("Deployment", plain(labels=DB, schedulerName=OURS)))[1]


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({"align.topology.nri.io": "L4"}, "align.topology.nri.io: 'L4' is not one of auto, l3, numa, socket"),
        ({"SMT.topology.nri.io/container.main": "a\nb"}, "its value is not one of auto, whole-cores"),
        ({"quiet.topology.nri.io": "none, all"}, "is not none, or a comma list of all, interrupts"),
        ({"affinity.topology.nri.io": "app=db"}, "is not a list of terms"),
        ({"algin.topology.nri.io": "l3"}, "algin.topology.nri.io will be ignored"),
        ({"align.topology.nri.io/main": "l3"}, "align.topology.nri.io/main will be ignored"),
        ({"quiet.topology.nri.io": " Interrupts , c-states", "topology.nri.io/plan": "{}"}, ""),
    ],
)
def test_kubectl_is_told_of_a_bad_annotation(plane, annotations, words):
    while "L4" not in tried(plane, plain(wants={"align": "L4"}, schedulerName=OURS))[1]:
        time.sleep(0.3)
    template = plain(annotations=annotations, schedulerName=OURS)
    for each in template, workload("Deployment", template):
        warnings = tried(plane, each)[1]
        assert words in warnings and bool(words) == bool(warnings)


async def test_an_unedited_stateful_set_is_routed_aligned_and_never_refused(plane, tmp_path):
    machine = Shape(2, 1, 2, 8, 2, 64).build()  # three whole caches of 8 CPUs to give
    await asyncio.to_thread(install, plane, MUTATING)
    kubeconfig = plane.kubeconfig_of("kube-system", "nri-topology-scheduler")
    async with cluster(plane, dict.fromkeys("ab", machine), f"profiles: {json.dumps(PROFILES)}") as found:
        with scheduler(kubeconfig, tmp_path):
            # By the nodes' totals all eight would fit, so the default scheduler would have two refused.
            more = {"replicas": 8, "podManagementPolicy": "Parallel"}
            plane.apply(workload("StatefulSet", plain(7, labels=DB), **more))
            await until(lambda: sum(each.running for each in found.residents.values()) == 6)
            await until(lambda: str(found.pods.items).count("the profile 'db' sets align: l3") == 2)
            for each in found.residents.values():
                assert found.pod(each.name)["spec"]["schedulerName"] == OURS and not each.refused
                assert any(each.containers["main"].cpus <= cache for cache in machine.l3)

            await until(lambda: sum(each["exclusive"] for each in found.placements.items.values()) == 6)
            access = f"--kubeconfig={plane.admin}"
            listed = await asyncio.to_thread(command, "pods", access, "-o", "json")
            assert (
                sorted(each["class"] for each in listed.json["containers"])
                == ["exclusive"] * 6 + ["refused"] * 2
            )
            chosen = await asyncio.to_thread(
                command, "nodes", access, "-l", "kubernetes.io/hostname in (b)", "-ojson"
            )
            assert [(each["name"], each["freeL3Caches"]) for each in chosen.json["nodes"]] == [("b", 0)]
            name = next(iter(found.residents.values())).name
            assert "the profile 'db'" in (await asyncio.to_thread(command, "explain", name, access)).out
            await until(
                lambda: "the profile 'db'" in plane.kubectl("get", "events", "--field-selector=reason=Pinned")
            )
            plane.kubectl("delete", "statefulset", "db", "--cascade=orphan")
