"""The pods that a workload runs at once: Kubernetes' own kinds, and the common add-ons'."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from nri_plugin.manifests.fields import Fields

Labels = dict[str, str]


class Template(NamedTuple):
    """A pod template, with the name of each pod made from it and the labels that its controller adds."""

    fields: Fields
    pods: Iterator[tuple[str, Labels]]


_Reader = Callable[[str, Fields], Iterator[Template]]  # from a workload's name and its spec


def is_workload(group: str, kind: str) -> bool:
    """Say whether this kind runs pods. Both are in lower case. Kubernetes' own groups are ""."""
    return (group, kind) in _READERS or (group, kind) == ("", "pod")


def templates(group: str, kind: str, name: str, workload: Fields) -> Iterator[Template]:
    if (group, kind) == ("", "pod"):
        return iter([Template(workload, iter([(name, {})]))])
    return _READERS[group, kind](name, workload.section("spec"))


def _numbered(name: str, count: int, labels: Labels | None = None) -> Iterator[tuple[str, Labels]]:
    return ((f"{name}-{index}", labels or {}) for index in range(count))


def _daemon_set(name: str, spec: Fields) -> Iterator[Template]:
    yield Template(spec.section("template"), iter([(name, {})]))


def _deployment(name: str, spec: Fields) -> Iterator[Template]:
    yield Template(spec.section("template"), _numbered(name, spec.count("replicas", 1)))


def _rollout(name: str, spec: Fields) -> Iterator[Template]:
    if "workloadRef" not in spec:  # else the Deployment that it names has the template
        yield from _deployment(name, spec)


def _stateful_set(name: str, spec: Fields) -> Iterator[Template]:
    def pod(index: int) -> tuple[str, Labels]:
        own = f"{name}-{index}"
        return own, {"statefulset.kubernetes.io/pod-name": own, "apps.kubernetes.io/pod-index": str(index)}

    start = spec.section("ordinals").count("start", 0)
    yield Template(spec.section("template"), map(pod, range(start, start + spec.count("replicas", 1))))


def _job(name: str, spec: Fields) -> Iterator[Template]:
    labels = {"job-name": name, "batch.kubernetes.io/job-name": name}
    yield Template(spec.section("template"), _numbered(name, _parallelism(spec), labels))


def _parallelism(job: Fields) -> int:
    parallelism = job.count("parallelism", 1)
    return min(parallelism, job.count("completions", parallelism))


def _cron_job(name: str, spec: Fields) -> Iterator[Template]:
    return _job(name, spec.section("jobTemplate").section("spec"))


def _kubeflow_job(name: str, spec: Fields) -> Iterator[Template]:
    """Each kind has its own key for the roles, such as pytorchReplicaSpecs."""
    for roles in (spec.section(key) for key in spec.names() if key.endswith("ReplicaSpecs")):
        for key in roles.names():
            role = roles.section(key)
            labels = {
                "training.kubeflow.org/job-name": name,
                "training.kubeflow.org/replica-type": key.lower(),
            }
            pods = _numbered(f"{name}-{key.lower()}", role.count("replicas", 1), labels)
            yield Template(role.section("template"), pods)


def _job_set(name: str, spec: Fields) -> Iterator[Template]:
    for jobs in spec.sections("replicatedJobs"):
        job, role = jobs.section("template").section("spec"), jobs.text("name")
        labels = {"jobset.sigs.k8s.io/jobset-name": name, "jobset.sigs.k8s.io/replicatedjob-name": role}
        count = jobs.count("replicas", 1) * _parallelism(job)
        yield Template(job.section("template"), _numbered(f"{name}-{role}", count, labels))


def _volcano_job(name: str, spec: Fields) -> Iterator[Template]:
    for task in spec.sections("tasks"):
        labels = {"volcano.sh/job-name": name, "volcano.sh/task-spec": task.text("name")}
        pods = _numbered(f"{name}-{task.text('name')}", task.count("replicas", 1), labels)
        yield Template(task.section("template"), pods)


def _leader_worker_set(name: str, spec: Fields) -> Iterator[Template]:
    group, groups = spec.section("leaderWorkerTemplate"), spec.count("replicas", 1)
    labels = {"leaderworkerset.sigs.k8s.io/name": name}
    worker = group.section("workerTemplate")
    yield Template(group.section("leaderTemplate") or worker, _numbered(name, groups, labels))
    yield Template(worker, _numbered(f"{name}-worker", groups * (group.count("size", 1) - 1), labels))


def _ray_cluster(name: str, spec: Fields) -> Iterator[Template]:
    if not spec:
        return  # a RayJob for a cluster that is running already
    head = spec.section("headGroupSpec").section("template")
    yield Template(head, iter([(f"{name}-head", {"ray.io/node-type": "head"})]))
    for group in spec.sections("workerGroupSpecs"):
        count = max(group.count("replicas", 0), group.count("minReplicas", 0)) * group.count("numOfHosts", 1)
        labels = {"ray.io/node-type": "worker", "ray.io/group": group.text("groupName")}
        yield Template(
            group.section("template"), _numbered(f"{name}-{group.text('groupName')}", count, labels)
        )


_KUBEFLOW_JOBS = ("pytorchjob", "tfjob", "mpijob", "xgboostjob", "paddlejob", "jaxjob", "mxjob")
_READERS: dict[tuple[str, str], _Reader] = {
    ("", "deployment"): _deployment,
    ("", "replicaset"): _deployment,
    ("", "replicationcontroller"): _deployment,
    ("", "statefulset"): _stateful_set,
    ("", "daemonset"): _daemon_set,
    ("", "job"): _job,
    ("", "cronjob"): _cron_job,
    **{("kubeflow.org", kind): _kubeflow_job for kind in _KUBEFLOW_JOBS},
    ("kubeflow.org", "notebook"): _stateful_set,
    ("jobset.x-k8s.io", "jobset"): _job_set,
    ("batch.volcano.sh", "job"): _volcano_job,
    ("leaderworkerset.x-k8s.io", "leaderworkerset"): _leader_worker_set,
    ("ray.io", "raycluster"): _ray_cluster,
    ("ray.io", "rayjob"): lambda name, spec: _ray_cluster(name, spec.section("rayClusterSpec")),
    ("ray.io", "rayservice"): lambda name, spec: _ray_cluster(name, spec.section("rayClusterConfig")),
    ("argoproj.io", "rollout"): _rollout,
    ("apps.openshift.io", "deploymentconfig"): _deployment,
    ("apps.kruise.io", "cloneset"): _deployment,
    ("apps.kruise.io", "statefulset"): _stateful_set,
    ("apps.kruise.io", "daemonset"): _daemon_set,
}
