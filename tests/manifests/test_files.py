import json
from collections import Counter

import pytest
import yaml

from nri_plugin.manifests.files import read_manifests
from nri_plugin.model.pod import QoS, Resources
from nri_plugin.support.text import BadInput

FULL = {"cpu": "2", "memory": "1Gi"}


def container(name="main", restart=None, **resources):
    return {"name": name, "resources": resources, "restartPolicy": restart}


def pod(*containers, name="p", **spec):
    return {"kind": "Pod", "metadata": {"name": name}, "spec": {"containers": list(containers), **spec}}


def workload(kind, **spec):
    template = {"metadata": {"labels": {"app": "w"}}, "spec": {"containers": [container()]}}
    spec = {"template": template, **spec}
    spec = {"jobTemplate": {"spec": spec}} if kind == "CronJob" else spec
    return {"kind": kind, "metadata": {"name": "w", "namespace": "team"}, "spec": spec}


def read(*documents):
    return read_manifests([("in.yaml", yaml.safe_dump_all(documents).encode())])


def spec_of(document):
    return read(document).pods[0].spec


@pytest.mark.parametrize(
    ("document", "qos"),
    [
        (pod(container()), QoS.BEST_EFFORT),
        (pod(container(limits={"cpu": 0, "example.com/gpu": 1})), QoS.BEST_EFFORT),
        (pod(container(limits=FULL)), QoS.GUARANTEED),
        (pod(container(limits=FULL, requests={"cpu": "2000m", "memory": 1 << 30})), QoS.GUARANTEED),
        (pod(container(limits=FULL, requests={"cpu": "1"})), QoS.BURSTABLE),
        (pod(container(limits=FULL, requests={"cpu": "0"})), QoS.BURSTABLE),
        (pod(container(limits={"cpu": 2})), QoS.BURSTABLE),
        (pod(container(requests=FULL)), QoS.BURSTABLE),
        (pod(container(limits=FULL), container("bare")), QoS.BURSTABLE),
        (pod(container(limits=FULL), initContainers=[container("bare")]), QoS.BURSTABLE),
        (pod(container(limits=FULL), ephemeralContainers=[container("bare")]), QoS.GUARANTEED),
        (pod(container(), resources={"limits": FULL}), QoS.GUARANTEED),
        (pod(container(), resources={"requests": FULL}), QoS.BURSTABLE),
        (pod(container(requests={"cpu": 1}), resources={"limits": FULL}), QoS.BURSTABLE),
        (pod(container(requests={"cpu": 1}), resources={"limits": FULL, "requests": FULL}), QoS.GUARANTEED),
        (pod(container(limits=FULL), resources={"limits": {"cpu": 2}}), QoS.BURSTABLE),
    ],
)
def test_qos(document, qos):
    assert spec_of(document).qos is qos


def test_resources_are_what_the_runtime_would_be_told():
    limits = {**FULL, "hugepages-2Mi": "64Mi", "hugepages-1Gi": 0, "example.com/gpu": 1}
    (main,) = spec_of(pod(container(limits=limits, requests={"cpu": "1500m"}))).containers
    assert main.resources == Resources(1500, 200_000, memory=1 << 30, hugepages={2 << 20: 64 << 20})
    assert main.devices == ("example.com/gpu",)
    assert spec_of(pod(container(limits={"cpu": 300}))).containers[0].resources.millicpu == 300_000


def test_a_container_without_limits_gets_its_pods():
    spec = spec_of(pod(container(), container("small", requests={"cpu": "500m"}), resources={"limits": FULL}))
    assert [each.resources for each in spec.containers] == [
        Resources(2000, 200_000, memory=1 << 30),
        Resources(500, 200_000, memory=1 << 30),
    ]


def test_the_total_is_the_peak_as_containers_start_in_turn():
    inits = [
        container("early", limits={"cpu": 6, "memory": "1Gi"}),
        container("sidecar", "Always", limits={"cpu": 2, "memory": "1Gi"}),
        container("late", limits={"cpu": 5, "memory": "1Gi"}),
    ]
    spec = spec_of(pod(container(limits={"cpu": 1, "memory": "4Gi"}), initContainers=inits))
    assert spec.total == Resources(7000, 700_000, memory=5 << 30)
    assert [each.name for each in spec.containers if each.finishes] == ["early", "late"]


@pytest.mark.parametrize(
    ("document", "names"),
    [
        (workload("Deployment"), ["w-0"]),
        (workload("Deployment", replicas=0), []),
        (workload("StatefulSet", replicas=2, ordinals={"start": 3}), ["w-3", "w-4"]),
        (workload("Deployment", replicas=2.0), ["w-0", "w-1"]),
        (workload("DaemonSet"), ["w"]),
        (workload("Job", completions=9), ["w-0"]),
        (workload("Job", parallelism=5, completions=2), ["w-0", "w-1"]),
        (workload("CronJob", parallelism=2), ["w-0", "w-1"]),
    ],
)
def test_workloads(document, names):
    found = [(each.namespace, each.name, each.labels["app"]) for each in read(document).pods]
    assert found == [("team", name, "w") for name in names]


def test_lists_in_yaml_and_json():
    a, b = pod(container(), name="a"), pod(container(), name="b")
    for document in (
        {"kind": "List", "items": [a, b]},
        {"kind": "PodList", "items": [a, b | {"kind": None}]},
        [a, b],
    ):
        for text in (json.dumps(document), yaml.safe_dump(document)):
            assert [each.name for each in read_manifests([("", text.encode())]).pods] == ["a", "b"]


def skipped(found):
    return Counter(kind for (kind, _), names in found.skipped_names.items() for _ in names)


def test_other_kinds_ended_pods_and_pods_of_a_listed_owner_are_skipped():
    def owned(kind, name, owner):
        owners = [{"kind": owner, "name": "w"}]
        return pod(container()) | {
            "kind": kind,
            "metadata": {"name": name, "namespace": "team", "ownerReferences": owners},
        }

    found = read(
        owned("Pod", "w-x7", "ReplicaSet"),
        owned("Pod", "orphan", "StatefulSet"),
        owned("ReplicaSet", "w", "Deployment"),
        workload("Deployment"),
        workload("Job") | {"apiVersion": "batch.example.com/v1"},
        pod(container()) | {"status": {"phase": "Succeeded"}},
        {"kind": "Service"},
    )
    assert [each.name for each in found.pods] == ["orphan", "w-0"]
    assert skipped(found) == {"Pod": 2, "ReplicaSet": 1, "Job": 1, "Service": 1}


def test_an_add_ons_list_is_skipped_whatever_it_holds():
    kind = {"apiVersion": "example.com/v1", "kind": "AllowList"}
    found = read(
        kind | {"items": ["a"]}, {"apiVersion": "example.com/v1", "kind": "JobList", "items": [{}, {"a": 1}]}
    )
    assert (found.pods, skipped(found)) == ([], {"AllowList": 1, "JobList": 1})


def test_too_many_pods_are_refused_before_the_rest_is_parsed():
    text = "{kind: Pod, metadata: {name: p}, spec: {containers: [{name: c}]}}\n---\n" * 5001
    with pytest.raises(BadInput, match="limit of 5000 containers"):
        read_manifests([("", f"{text}not: [valid".encode())])


def test_pods_that_start_nothing_do_not_count_toward_the_limit():
    owned = pod(container()) | {
        "metadata": {"name": "p", "namespace": "team", "ownerReferences": [{"kind": "Job", "name": "w"}]}
    }
    ended = pod(container()) | {"status": {"phase": "Failed"}}
    found = read_manifests([("", json.dumps([*[owned, ended] * 5001, workload("Job")]).encode())])
    assert ([each.name for each in found.pods], skipped(found)) == (["w-0"], {"Pod": 10_002})


def test_files_as_windows_saves_them():
    text = "---\n---\n" + yaml.safe_dump(pod(container(limits=FULL))) + "---\n# the end\n"
    expected = read_manifests([("", text.encode())])
    for encoding in ("utf-8-sig", "utf-16"):
        assert read_manifests([("", text.replace("\n", "\r\n").encode(encoding))]) == expected


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            pod(container(limits={"cpu": "two"})),
            "Pod 'p': spec.containers[0].resources.limits.cpu: 'two' is not",
        ),
        (pod(container(limits={"CPU": 2})), "did you mean 'cpu'?"),
        (pod(container(limits={"hugepages-0": 2})), "names no size"),
        (pod(container(limit=FULL)), "unknown key 'limit'"),
        (pod(container(limits=FULL, requests={"cpu": 3})), "more cpu than its limit"),
        (pod({"name": "main", "Resources": {}}), "misspelled as 'Resources'"),
        (pod(container(), container()), "containers[1] needs a name"),
        (pod(), "spec.containers is missing"),
        (pod(container(), name=None), "metadata.name is missing"),
        (pod("main"), "spec.containers[0] must be a mapping"),
        (workload("Deployment", replicas=-1), "spec.replicas must be a whole number"),
        (workload("Deployment", replicas=2_000_000_000), "limit of 5000 containers"),
        ({"reservedCPUs": "0"}, "has no kind"),
        (workload("Deployment."), "kind cannot be 'Deployment.'"),
        ("words", "must be a mapping"),
    ],
)
def test_a_bad_manifest_names_the_file_and_the_cause(document, message):
    with pytest.raises(BadInput) as caught:
        read(document)
    assert str(caught.value).startswith("in.yaml: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("spec:\n\tcontainers: []", "not tabs"),
        ("kind:\xa0Pod\nspec: {}", "no-break spaces"),
        ("kind:\xa0Pod\nmetadata:\xa0{}", "no-break spaces"),
        ("kind: Pod\nmetadata:\n  name:\xa0p", "metadata must be a mapping.*no-break spaces"),
    ],
)
def test_characters_that_editors_hide_are_named(text, hint):
    with pytest.raises(BadInput, match=hint):
        read_manifests([("", text.encode())])


def test_a_key_given_twice_reads_as_in_kubectl():
    account = "kind: ServiceAccount\nmetadata:\n  name: sa\n  labels: {a: b, a: c}\n---\n"
    twice = "kind: Pod\nmetadata: {name: p, labels: {app: old, app: new}}\nspec: {containers: [{name: c}]}"
    assert read_manifests([("", (account + twice).encode())]).pods[0].labels == {"app": "new"}


TEMPLATE = {"spec": {"containers": [container(limits=FULL)]}}
RAY = {
    "headGroupSpec": {"template": TEMPLATE},
    "workerGroupSpecs": [{"groupName": "gpu", "replicas": 1, "numOfHosts": 2, "template": TEMPLATE}],
}
ROLES = {"Master": {"template": TEMPLATE}, "Worker": {"replicas": 2, "template": TEMPLATE}}
JOBS = {"name": "a", "replicas": 2, "template": {"spec": {"parallelism": 2, "template": TEMPLATE}}}


def custom(group, kind, spec):
    return {"apiVersion": f"{group}/v1", "kind": kind, "metadata": {"name": "w"}, "spec": spec}


@pytest.mark.parametrize(
    ("group", "kind", "spec", "names"),
    [
        ("kubeflow.org", "PyTorchJob", {"pytorchReplicaSpecs": ROLES}, "master-0 worker-0 worker-1"),
        (
            "kubeflow.org",
            "MPIJob",
            {"slotsPerWorker": 8, "mpiReplicaSpecs": ROLES},
            "master-0 worker-0 worker-1",
        ),
        ("ray.io", "RayCluster", RAY, "head gpu-0 gpu-1"),
        ("ray.io", "RayJob", {"rayClusterSpec": RAY}, "head gpu-0 gpu-1"),
        ("jobset.x-k8s.io", "JobSet", {"replicatedJobs": [JOBS]}, "a-0 a-1 a-2 a-3"),
        (
            "batch.volcano.sh",
            "Job",
            {"tasks": [{"name": "t", "replicas": 2, "template": TEMPLATE}]},
            "t-0 t-1",
        ),
        ("argoproj.io", "Rollout", {"replicas": 2, "template": TEMPLATE}, "0 1"),
        ("apps", "ReplicaSet", {"replicas": 2, "template": TEMPLATE}, "0 1"),
        (
            "leaderworkerset.x-k8s.io",
            "LeaderWorkerSet",
            {"replicas": 2, "leaderWorkerTemplate": {"size": 2, "workerTemplate": TEMPLATE}},
            "0 1 worker-0 worker-1",
        ),
    ],
)
def test_the_pods_of_common_add_ons(group, kind, spec, names):
    owned = pod(container()) | {"metadata": {"name": "p", "ownerReferences": [{"kind": kind, "name": "w"}]}}
    found = read(custom(group, kind, spec), owned)
    assert [each.name for each in found.pods] == [f"w-{name}" for name in names.split()]
    assert {each.spec.total.millicpu for each in found.pods} == {2000}


def test_what_is_skipped_is_named_with_the_reason():
    found = read(
        *({"kind": "Service", "metadata": {"name": name}} for name in "abcdef"),
        custom("argoproj.io", "Rollout", {"workloadRef": {"name": "other"}}),
        custom("example.com", "Trainer", {"roles": [{"template": TEMPLATE}]}),
        pod(container()) | {"status": {"phase": "Failed"}},
    )
    assert list(found.describe_skipped()) == [
        "skipped: 6 Service ('a', 'b', 'c', 'd', 'e', ...), 1 Rollout ('w'): no pod template",
        "skipped: 1 Trainer ('w'): it has containers, but its kind is not known; plan its pods instead",
        "skipped: 1 Pod ('p'): it has finished",
    ]
