"""`status` and `explain` for a node that is elsewhere: its engine is restored, and asked as on the node."""

import time
from contextlib import suppress

from msgspec.structs import replace

from nri_plugin.cli.cluster import Reader, describe_age
from nri_plugin.engine.view import NodeView
from nri_plugin.formats.kinds import PODS, UNFINISHED, Object
from nri_plugin.formats.node_placement import DISCONNECTED, PLACEMENTS, read_placement
from nri_plugin.formats.node_state import BadState, NodeState
from nri_plugin.formats.status import ContainerView, Explanation, Snapshot
from nri_plugin.kube.informer import by_uid
from nri_plugin.manifests.pod import read_pod
from nri_plugin.model.outputs import Class
from nri_plugin.support.text import BadInput, quote
from nri_plugin.whatif.restore import restore


async def status_of(reader: Reader, node: str) -> Snapshot:
    node_view, caveats = await _restored(reader, node)
    view = node_view.snapshot()
    return replace(view, warnings=(*caveats, *view.warnings))


async def explain_pod(reader: Reader, namespace: str, name: str) -> list[Explanation]:
    namespace = namespace or reader.namespace
    if not (pod := await reader.one(PODS, name, namespace)):
        raise BadInput(f"the cluster has no pod {quote(f'{namespace}/{name}')}")
    if not (node := pod["spec"].get("nodeName")):
        return [Explanation(view, ()) for view in describe_unbound(pod)]
    node_view, caveats = await _restored(reader, node)
    if not (found := node_view.explain(namespace, name)):
        why = "; ".join(caveats) or "it has yet to start, or has finished"
        raise BadInput(f"its node {node} reports no container of it: {why}")
    views = (ContainerView.of(decision) for decision, _ in found)
    return [
        Explanation(
            replace(
                view, reasons=(f"on node {node}", *caveats, *view.reasons), warnings=caveats + view.warnings
            ),
            tuple(passed_over),
        )
        for view, (_, passed_over) in zip(views, found, strict=True)
    ]


def scheduler_message(pod: Object) -> str:
    conditions = (pod.get("status") or {}).get("conditions") or ()
    return next((each.get("message") or "" for each in conditions if each.get("type") == "PodScheduled"), "")


def describe_unbound(pod: Object) -> list[ContainerView]:
    """Describe a pod with no node. It counts as refused only once a scheduler has turned it away."""
    gates = ", ".join(quote(each.get("name")) for each in pod["spec"].get("schedulingGates") or ())
    if gates:
        class_, why = Class.PENDING, f"it waits for the scheduling gate {gates}; no scheduler looks at it yet"
    elif said := scheduler_message(pod):
        class_, why = Class.REFUSED, f"it is Pending, with no node: {said}"
    else:
        class_, why = Class.PENDING, "it is Pending, with no node: no scheduler has looked at it yet"
    manifest, warnings = read_pod(pod), (why,) if class_ is Class.REFUSED else ()
    return [
        ContainerView(manifest.namespace, manifest.name, each.name, class_, reasons=(why,), warnings=warnings)
        for each in manifest.spec.containers
    ]


async def _without_departed(reader: Reader, node: str, state: NodeState) -> NodeState:
    """A plain pod's leaving is not worth a write, so ask the API server which are still there."""
    if any(pod.plain and pod.watched for pod in state.pods):
        with suppress(BadInput):
            uids = set(await reader.all(PODS, by_uid, fields=f"spec.nodeName={node},{UNFINISHED}"))
            return replace(
                state, pods=[e for e in state.pods if e.uid in uids or not (e.plain and e.watched)]
            )
    return state


async def _restored(reader: Reader, node: str) -> tuple[NodeView, tuple[str, ...]]:
    """Return a view of the node's published state, and warnings if that may be out of date."""
    if not (node and (found := await reader.one(PLACEMENTS, node))):
        raise BadInput(f"the node {quote(node)} has no NodePlacement; `nodes` lists those that publish one")
    placement, now = read_placement(found), time.time()
    try:
        node_view = restore(await _without_departed(reader, node, placement.state())).engine.view
    except BadState as error:
        raise BadInput(f"node {node}: {error}") from None
    caveats = []
    if placement.stale(now):
        age = describe_age(now - placement.updated)
        caveats.append(f"this is stale: {node} last wrote {age} ago; see whether its daemon runs")
    if placement.mode == DISCONNECTED:
        caveats.append(
            f"{node} is disconnected from its runtime, and places nothing; this is what it last knew"
        )
    return node_view, tuple(caveats)
