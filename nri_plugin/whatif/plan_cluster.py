"""`plan --cluster`: each pod goes to its best node in turn, by the extender's own verdicts."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

import msgspec

from nri_plugin.formats.kinds import Object
from nri_plugin.formats.node_placement import Placement
from nri_plugin.formats.status import ContainerView
from nri_plugin.manifests.files import Manifests
from nri_plugin.manifests.node_filter import NodeFilter
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod_spec import PodManifest, requests_of
from nri_plugin.support.text import counted, quote
from nri_plugin.whatif.node_model import Resident
from nri_plugin.whatif.plan_node import refused_views, views_of
from nri_plugin.whatif.remote_node import RemoteNode
from nri_plugin.whatif.restore import config_with_profiles
from nri_plugin.whatif.totals import NodeTotals
from nri_plugin.whatif.verdict import BEST_SCORE, Candidate, NamespaceLabels, Verdict

COUNTING_SECONDS = 5.0  # for how many more fit; past it, the answer is "at least"
_MOST_COUNTED = 8  # kinds of pod
_MOST_REASONS = 4


class ClusterObjects(NamedTuple):
    """What was read from the API server. The dictionaries are by name, and empty if they cannot be listed."""

    placements: Sequence[Placement]
    nodes: Mapping[str, Object]
    namespace_labels: Mapping[str, Mapping[str, str]]
    runtime_handlers: Mapping[str, str]
    warnings: Sequence[str]
    pods: Sequence[PodManifest] | None = None  # the bound ones that have not ended, if they can be listed


@dataclass
class _Site:
    """A node that pods may go to."""

    name: str
    model: RemoteNode
    api_object: Object  # its Node, or empty
    verdicts: dict[bytes, Verdict] = field(default_factory=dict)  # by shape, until a pod lands

    def verdict(self, candidate: Candidate) -> Verdict:
        if candidate.full_shape not in self.verdicts:
            self.verdicts[candidate.full_shape] = self.model.verdict(candidate)
        return self.verdicts[candidate.full_shape]

    @cached_property
    def totals(self) -> NodeTotals:
        return self.model.totals(self.api_object.get("allocatable"))


class _Pod(NamedTuple):
    """A pod to be planned, and what kube-scheduler's own filters look at."""

    candidate: Candidate
    node_filter: NodeFilter
    requests: Counter[str]

    @property
    def name(self) -> str:
        return f"{self.candidate.manifest.namespace}/{self.candidate.manifest.name}"


class RoomLeft(msgspec.Struct):
    """How many more like one pod would fit, once all the planned ones have landed."""

    pod: str
    more: int
    exact: bool


class ClusterPlan(NamedTuple):
    """Where each container would land, and how much room would be left."""

    landings: list[tuple[str, ContainerView]]  # the node's name is empty if none takes the pod
    rooms: list[RoomLeft]
    warnings: list[str]


def plan_cluster(manifests: Manifests, cluster: ClusterObjects) -> ClusterPlan:
    manifests = replace(manifests, handlers={**cluster.runtime_handlers, **manifests.handlers})

    def labels(namespace: str) -> Mapping[str, str]:
        return cluster.namespace_labels.get(namespace) or manifests.namespace_labels(namespace)

    sites = _sites(manifests, cluster, labels)
    causes = Counter(site.model.unusable for site in sites if site.model.unusable)
    warnings = list(cluster.warnings)
    warnings += (f"{counted(number, 'node')} cannot be asked: {cause}" for cause, number in causes.items())
    if dry := sum(site.model.dry_run for site in sites):
        warnings.append(f"dryRun is set on {counted(dry, 'node')}: this is what would happen without it")
    configs = {id(each): each for each in map(config_with_profiles, cluster.placements) if each}.values()
    pods = [
        _Pod(
            Candidate(
                replace(pod, uid=f"plan-{n}"), manifests.runtime_handler(pod), configs, labels(pod.namespace)
            ),
            only,
            requests_of(pod.spec),
        )
        for n, (pod, only) in enumerate(zip(manifests.pods, manifests.node_filters, strict=True))
    ]
    landings = [each for pod in pods for each in _land(pod, sites)]
    kinds = list({(pod.candidate.full_shape, pod.node_filter): pod for pod in pods}.values())[:_MOST_COUNTED]
    rooms = [_count_more(pod, sites, COUNTING_SECONDS / len(kinds)) for pod in kinds]
    warnings += [*manifests.describe_skipped(), *(["the input starts no pod"] * (not pods))]
    warnings += (f"DaemonSet {quote(name)} is planned as one pod" for name in manifests.daemon_sets)
    if any(spec.claims for pod in manifests.pods for spec in pod.spec.containers):
        warnings.append("ResourceClaims are allocated later, so a container with one may get other CPUs")
    return ClusterPlan(landings, rooms, warnings)


def _sites(manifests: Manifests, cluster: ClusterObjects, labels: NamespaceLabels) -> list[_Site]:
    """List the nodes, the roomiest first."""
    placements, complete = (
        sorted(cluster.placements, key=lambda each: -each.free_cpus),
        cluster.pods is not None,
    )
    models = {each.name: RemoteNode(each, labels, complete, settled=True) for each in placements}
    models |= {name: RemoteNode() for name in cluster.nodes if name not in models}
    for pod in cluster.pods or ():
        if pod.node in models:
            models[pod.node].add(Resident.of(pod, manifests.runtime_handler(pod)))
    return [_Site(name, model, cluster.nodes.get(name, {})) for name, model in models.items()]


def _objection(pod: _Pod, site: _Site) -> str:
    """Return why kube-scheduler's own filters would drop the node, if they would."""
    if site.api_object and not pod.node_filter.admits(site.api_object):
        return "its taints, or the pod's node selector or affinity, rule it out"
    return site.totals.lack(pod.requests)


def _land(pod: _Pod, sites: list[_Site]) -> Iterator[tuple[str, ContainerView]]:
    """Put the pod on its best node. That node then goes last among equals, as kube-scheduler spreads pods."""
    best, top, refusals = None, -1, Counter[str]()
    for site in sites:
        if why := _objection(pod, site) or site.verdict(pod.candidate).refusal:
            refusals[why] += 1
        elif (score := site.verdict(pod.candidate).score) > top:
            best, top = site, score
            if score == BEST_SCORE:
                break
    if not best:
        reasons = [f"{counted(n, 'node')}: {why}" for why, n in refusals.most_common(_MOST_REASONS)]
        yield from (
            ("", view) for view in refused_views(pod.candidate.manifest, ("no node would take it", *reasons))
        )
        return
    trial = best.model.trial(pod.candidate)
    best.totals.take(pod.requests)
    best.model.add(Resident(pod.candidate.manifest, pod.candidate.runtime_handler))
    best.verdicts.clear()
    sites.append(sites.pop(next(index for index, site in enumerate(sites) if site is best)))
    views = views_of(trial.fit) if trial.fit else _unplaced(pod, best.model.unusable)
    if doubt := trial.doubt or _unlisted_devices(pod, best):
        views = [_warned(each, doubt) for each in views]
    yield from ((best.name, view) for view in views)


def _warned(view: ContainerView, text: str) -> ContainerView:
    return msgspec.structs.replace(view, reasons=(*view.reasons, text), warnings=(*view.warnings, text))


def _unlisted_devices(pod: _Pod, site: _Site) -> str:
    summary = model.summary if (model := site.model.model) and model.prepare() else None
    if summary and (names := pod.candidate.devices - summary.devices):
        return f"the node does not say where its {', '.join(sorted(names))} devices are, so they are left out"
    return ""


def _unplaced(pod: _Pod, why: str) -> list[ContainerView]:
    views = refused_views(pod.candidate.manifest, (f"its CPUs there are not known: {why}",))
    return [msgspec.structs.replace(view, class_=Class.UNTOUCHED) for view in views]


def _count_more(pod: _Pod, sites: Sequence[_Site], seconds: float) -> RoomLeft:
    deadline, more, serial = time.monotonic() + seconds, 0, count()
    for site in sites:
        if time.monotonic() > deadline:
            return RoomLeft(pod.name, more, exact=False)
        if not _objection(pod, site):
            most = site.totals.times(pod.requests)
            copies = (replace(pod.candidate.manifest, uid=f"more-{next(serial)}") for _ in range(most))
            more += most if pod.candidate.plain else site.model.takes(copies, pod.candidate.runtime_handler)
    return RoomLeft(pod.name, more, exact=True)
