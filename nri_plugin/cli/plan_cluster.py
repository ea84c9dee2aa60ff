"""`plan --cluster`: each pod goes to its best node in turn, by the extender's own verdicts."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import msgspec

from nri_plugin.cli.cluster import Access, Reader
from nri_plugin.cli.options import Output
from nri_plugin.cli.render.nodes import NONE_PUBLISHED, print_table
from nri_plugin.cli.render.terminal import console, print_json, wrap
from nri_plugin.formats.kinds import NAMESPACES, NODES, RUNTIME_CLASSES, Object, Resource
from nri_plugin.formats.status import ContainerView
from nri_plugin.manifests.files import Manifests
from nri_plugin.manifests.node_filter import NodeFilter
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod_spec import requests_of
from nri_plugin.support.text import BadInput, counted, plain, quote
from nri_plugin.whatif.plan_node import refused_views, views_of
from nri_plugin.whatif.remote_node import Arrival, RemoteNode
from nri_plugin.whatif.totals import NodeTotals
from nri_plugin.whatif.verdict import BEST_SCORE, Candidate

COUNTING_SECONDS = 5.0  # for how many more fit; past it, the answer is "at least"
_MOST_COUNTED = 8  # kinds of pod
_MOST_REASONS = 4


@dataclass
class _Site:
    """A node that pods may go to."""

    name: str
    model: RemoteNode
    totals: NodeTotals
    api_object: Object | None  # its Node, if that can be seen


class _Pod(NamedTuple):
    """A pod to be planned, and what kube-scheduler's own filters look at."""

    candidate: Candidate
    node_filter: NodeFilter
    requests: Counter[str]

    @property
    def name(self) -> str:
        return f"{self.candidate.manifest.namespace}/{self.candidate.manifest.name}"


class _Room(msgspec.Struct):
    """How many more like one pod would fit, once all the planned ones have landed."""

    pod: str
    more: int
    exact: bool


def plan_on_cluster(access: Access, manifests: Manifests, output: Output) -> int:
    """Prints the plan, and returns the exit status."""
    sites, warnings = access.read(lambda reader: _read_sites(reader, manifests))
    pods = [
        _Pod(
            Candidate(replace(pod, uid=f"plan-{n}"), manifests.runtime_handler(pod)),
            only,
            requests_of(pod.spec),
        )
        for n, (pod, only) in enumerate(zip(manifests.pods, manifests.node_filters, strict=True))
    ]
    landings = [each for pod in pods for each in _land(pod, sites)]
    kinds = list({(pod.candidate.shape, pod.node_filter): pod for pod in pods}.values())[:_MOST_COUNTED]
    rooms = [_count_more(pod, sites, COUNTING_SECONDS / len(kinds)) for pod in kinds]
    warnings += [*manifests.describe_skipped(), *(["the input starts no pod"] * (not pods))]
    warnings += (f"DaemonSet {quote(name)} is planned as one pod" for name in manifests.daemon_sets)
    if any(spec.devices or spec.claims for pod in manifests.pods for spec in pod.spec.containers):
        warnings.append("kubelet chooses devices later, so a container with devices may get other CPUs")

    if output is Output.JSON:
        entries = [msgspec.to_builtins(view, enc_hook=str) | {"node": node} for node, view in landings]
        print_json({"containers": entries, "room": rooms, "warnings": warnings})
    else:
        _print(landings, rooms, warnings)
    return int(any(view.class_ is Class.REFUSED for _, view in landings))


async def _read_sites(reader: Reader, manifests: Manifests) -> tuple[list[_Site], list[str]]:
    if not (placements := await reader.placements()):
        raise BadInput(NONE_PUBLISHED)
    warnings: list[str] = []

    async def by_name(resource: Resource, left_out: str) -> dict[str, Object]:
        try:
            return dict(await reader.all(resource, lambda each: (each["metadata"]["name"], _trimmed(each))))
        except BadInput as error:
            warnings.append(f"{left_out} are left out, as {error}")
            return {}

    nodes = await by_name(NODES, "taints, node selectors and allocatable totals")
    namespaces = await by_name(NAMESPACES, "namespaces' labels")

    classes = await by_name(RUNTIME_CLASSES, "RuntimeClasses")
    manifests.handlers = {name: each["handler"] for name, each in classes.items()} | manifests.handlers

    def labels(namespace: str) -> Mapping[str, str]:
        found = namespaces.get(namespace)
        return found["metadata"]["labels"] if found else manifests.namespace_labels(namespace)

    models = {
        each.name: RemoteNode(each, labels) for each in sorted(placements, key=lambda each: -each.free_cpus)
    }
    models |= {name: RemoteNode() for name in nodes if name not in models}
    sites = [
        _Site(name, model, model.totals(nodes.get(name, {}).get("allocatable")), nodes.get(name))
        for name, model in models.items()
    ]
    causes = Counter(site.model.unusable for site in sites if site.model.unusable)
    warnings += (f"{counted(number, 'node')} cannot be asked: {cause}" for cause, number in causes.items())
    return sites, warnings


def _trimmed(found: Object) -> Object:
    metadata = {"name": found["metadata"]["name"], "labels": found["metadata"].get("labels") or {}}
    kept = {key: found.get(key) for key in ("spec", "handler")}
    return kept | {"metadata": metadata, "allocatable": (found.get("status") or {}).get("allocatable")}


def _objection(pod: _Pod, site: _Site) -> str:
    """What kube-scheduler would have against the node before it asks us."""
    if site.api_object and not pod.node_filter.admits(site.api_object):
        return "its taints, or the pod's node selector or affinity, rule it out"
    return site.totals.lack(pod.requests)


def _land(pod: _Pod, sites: list[_Site]) -> Iterator[tuple[str, ContainerView]]:
    """Among equals the first wins, and then goes to the back: the stock scheduler too spreads pods."""
    best, top, refusals = None, -1, Counter[str]()
    for site in sites:
        if why := _objection(pod, site) or site.model.verdict(pod.candidate).refusal:
            refusals[why] += 1
        elif (score := site.model.verdict(pod.candidate).score) > top:
            best, top = site, score
            if score == BEST_SCORE:
                break
    if not best:
        reasons = [f"{counted(n, 'node')}: {why}" for why, n in refusals.most_common(_MOST_REASONS)]
        yield from (
            ("", view) for view in refused_views(pod.candidate.manifest, ("no node would take it", *reasons))
        )
        return
    fit = best.model.trial(pod.candidate)[1]
    best.model.count(Arrival(pod.candidate.manifest, pod.candidate.runtime_handler))
    best.totals.take(pod.requests)
    sites.append(sites.pop(next(index for index, site in enumerate(sites) if site is best)))
    views = views_of(fit) if fit else _unplaced(pod, best.model.unusable)
    yield from ((best.name, view) for view in views)


def _unplaced(pod: _Pod, why: str) -> list[ContainerView]:
    views = refused_views(pod.candidate.manifest, (f"its CPUs there are not known: {why}",))
    return [msgspec.structs.replace(view, class_=Class.UNTOUCHED) for view in views]


def _count_more(pod: _Pod, sites: Sequence[_Site], seconds: float) -> _Room:
    deadline, more, serial = time.monotonic() + seconds, 0, count()
    for site in sites:
        if time.monotonic() > deadline:
            return _Room(pod.name, more, exact=False)
        if not _objection(pod, site):
            most = site.totals.times(pod.requests)
            copies = (replace(pod.candidate.manifest, uid=f"more-{next(serial)}") for _ in range(most))
            more += most if pod.candidate.plain else site.model.takes(copies, pod.candidate.runtime_handler)
    return _Room(pod.name, more, exact=True)


def _print(
    landings: Sequence[tuple[str, ContainerView]], rooms: Sequence[_Room], warnings: Sequence[str]
) -> None:
    width = console().width
    rows = [
        (
            plain(view.name),
            plain(node) or "-",
            view.class_.value,
            str(view.cpus) or "-",
            str(view.mems) or "-",
        )
        for node, view in landings
    ]
    print_table([("NAMESPACE/POD/CONTAINER", "NODE", "CLASS", "CPUS", "MEMS"), *rows])
    alike: dict[tuple[str, ...], list[str]] = {}
    for _, view in landings:
        alike.setdefault(view.warnings, []).append(view.name)
    for texts, (first, *others) in alike.items():
        if texts:
            print("\n" + wrap(first + f" and {len(others)} more" * bool(others) + ":", width))
            print(*(wrap(text, width, "  ! ") for text in texts), sep="\n")
    print()
    for room in rooms:
        print(
            wrap(
                f"Then {'' if room.exact else 'at least '}{room.more} more like {room.pod} would fit.", width
            )
        )
    for text in warnings:
        print(wrap(text, width, "! "))
