"""Manifests for a simulated cluster."""

import json


def container(name, cpus, guaranteed=True, **fields):
    amounts = {"cpu": str(cpus), "memory": "256Mi"}
    return {
        "name": name,
        "image": "none",
        "resources": {"limits" if guaranteed else "requests": amounts},
        **fields,
    }


def pod(name, cpus, wants=None, labels=None, guaranteed=True, **spec):
    """`wants` holds our annotations by their short keys, such as `align`."""
    annotations = {f"{key}.topology.nri.io": value for key, value in (wants or {}).items()}
    metadata = {"name": name, "namespace": "default", "labels": labels or {}, "annotations": annotations}
    usual = {"schedulerName": "nri-topology", "containers": [container("main", cpus, guaranteed)]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": usual | spec}


def costly_pod(name, number):
    """Ten tiny containers, each with 128 preferred terms that no other such pod has."""
    terms = json.dumps([{"matchLabels": {"app": f"a{number}-{n}"}, "required": False} for n in range(64)])
    containers = [container(f"c{n}", "1m", guaranteed=False) for n in range(10)]
    for each in containers:
        each["resources"]["requests"]["memory"] = "1Mi"
    return pod(name, 0, {"affinity": terms, "anti-affinity": terms}, containers=containers)


def with_devices(found, **counts):
    """Adds `example.com/gpu` and the like to the limits of a pod's first container."""
    resources = found["spec"]["containers"][0]["resources"]
    resources.setdefault("limits", {}).update(
        {f"example.com/{kind}": str(n) for kind, n in counts.items() if n}
    )
    return found


def node(name, machine, reserved, devices=None):
    memory = sum(each.memory_bytes for each in machine.nodes)
    totals = {"cpu": str(len(machine.online - reserved)), "memory": str(memory), "pods": "250"}
    totals |= {resource: str(len(nodes)) for resource, nodes in (devices or {}).items()}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    status = {"capacity": totals, "allocatable": totals, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": labels}, "status": status}
