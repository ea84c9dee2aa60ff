"""Reads the cluster for `plan --cluster`, and prints the plan."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from nri_plugin.cli.cluster import Reader
from nri_plugin.cli.options import Output
from nri_plugin.cli.render.nodes import NONE_PUBLISHED, print_table
from nri_plugin.cli.render.terminal import console, print_json, wrap
from nri_plugin.formats.kinds import (
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    UNFINISHED,
    Object,
    Resource,
    labels_of,
)
from nri_plugin.manifests.files import Manifests
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod_spec import PodManifest
from nri_plugin.support.text import BadInput, plain
from nri_plugin.whatif.plan_cluster import ClusterObjects, ClusterPlan, plan_cluster

T = TypeVar("T")


def plan_on_cluster(manifests: Manifests, cluster: ClusterObjects, output: Output) -> int:
    """Print the plan, and return the exit status."""
    plan = plan_cluster(manifests, cluster)
    if output is Output.JSON:
        entries = [msgspec.to_builtins(view, enc_hook=str) | {"node": node} for node, view in plan.landings]
        print_json({"containers": entries, "room": plan.rooms, "warnings": plan.warnings})
    else:
        _print(plan)
    return int(not plan.landings or any(view.class_ is Class.REFUSED for _, view in plan.landings))


async def read_cluster(reader: Reader) -> tuple[ClusterObjects, str]:
    """Return the cluster's objects, and the namespace of the user's context."""
    if not (placements := await reader.placements()):
        raise BadInput(NONE_PUBLISHED)
    warnings: list[str] = []

    async def by_name(resource: Resource, read: Callable[[Object], T], left_out: str) -> dict[str, T]:
        try:
            return dict(await reader.all(resource, lambda each: (each["metadata"]["name"], read(each))))
        except BadInput as error:
            warnings.append(f"{left_out} are left out, as {error}")
            return {}

    try:
        bound = await reader.all(PODS, _bound_pod, fields=f"spec.nodeName!=,{UNFINISHED}")
        pods = [pod for pod in bound if pod]
    except BadInput as error:
        pods = None
        warnings.append(f"pods that are bound but not running are left out, as {error}")
    objects = ClusterObjects(
        placements,
        await by_name(NODES, _trimmed, "taints, node selectors and allocatable totals"),
        await by_name(NAMESPACES, labels_of, "namespaces' labels"),
        await by_name(RUNTIME_CLASSES, lambda each: each["handler"], "RuntimeClasses"),
        warnings,
        pods,
    )
    return objects, reader.namespace


def _bound_pod(pod: Object) -> PodManifest | None:
    try:
        return read_pod(pod)
    except BadInput:
        return None


def _trimmed(node: Object) -> Object:
    """Keep what a plan needs of a Node, since there may be thousands."""
    return {
        "metadata": {"name": node["metadata"]["name"], "labels": labels_of(node)},
        "spec": node.get("spec"),
        "allocatable": (node.get("status") or {}).get("allocatable"),
    }


def _print(plan: ClusterPlan) -> None:
    width = console().width
    rows = [
        (plain(view.name), plain(node), view.class_.value, str(view.cpus), str(view.mems))
        for node, view in plan.landings
    ]
    header = "NAMESPACE/POD/CONTAINER", "NODE", "CLASS", "CPUS", "MEMS"
    print_table([header, *([cell or "-" for cell in row] for row in rows)])
    alike: dict[tuple[str, ...], list[str]] = {}
    for _, view in plan.landings:
        alike.setdefault(view.warnings, []).append(view.name)
    for texts, (first, *others) in alike.items():
        if texts:
            print("\n" + wrap(f"{first} and {len(others)} more:" if others else f"{first}:", width))
            print(*(wrap(text, width, "  ! ") for text in texts), sep="\n")
    print()
    for room in plan.rooms:
        more = room.more if room.exact else f"at least {room.more}"
        print(wrap(f"Then {more} more like {room.pod} would fit.", width))
    for text in plan.warnings:
        print(wrap(text, width, "! "))
