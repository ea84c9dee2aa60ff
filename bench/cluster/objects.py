"""Manifests for a simulated cluster."""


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


def node(name, machine, reserved):
    memory = sum(each.memory_bytes for each in machine.nodes)
    totals = {"cpu": str(len(machine.online - reserved)), "memory": str(memory), "pods": "250"}
    labels = {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}
    status = {"capacity": totals, "allocatable": totals, "conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": labels}, "status": status}
