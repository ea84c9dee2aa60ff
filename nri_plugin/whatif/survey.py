"""`pods`: what the nodes have placed or refused, and what a dry run would change, from their states."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec
from msgspec import Struct

from nri_plugin.formats.node_placement import DRY_RUN, Placement
from nri_plugin.formats.node_state import BadState, ContainerState, NodeState, PodState
from nri_plugin.formats.status import ContainerView
from nri_plugin.model.outputs import Class
from nri_plugin.model.reasons import WARNING_CODES, Code
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.domains import Domains
from nri_plugin.whatif.restore import domains_of, restore
from nri_plugin.whatif.simulator import container_id

_WARNINGS = frozenset(code.value for code in WARNING_CODES)
_parse = lru_cache(maxsize=1 << 14)(CpuSet.parse)


class Span(Struct, rename="camel"):
    """The domains that some containers may run on, summed over the containers."""

    l3_caches: int = 0
    numa_nodes: int = 0


class NearMiss(Struct, order=True):
    """A shared container that one small edit would have pinned."""

    namespace: str
    pod: str
    container: str
    node: str
    edit: str


class DryRun(Struct, rename="camel"):
    """What the nodes that are in a dry run would do if they were switched on."""

    nodes: int = 0
    containers: int = 0
    pinned: int = 0
    confined: int = 0
    refused: int = 0  # at their next start, if they were found running
    warned: int = 0  # of all those that would run
    before: Span = msgspec.field(default_factory=Span)  # these two are of the pinned and the confined
    after: Span = msgspec.field(default_factory=Span)
    near_misses: list[NearMiss] = []


@dataclass
class Survey:
    """The containers of interest on all nodes, in one namespace or, if that is empty, in all."""

    namespace: str = ""
    only_warnings: bool = False
    brief: bool = False  # of the reasons, only warnings are needed
    containers: list[tuple[str, ContainerView]] = field(default_factory=list)  # each with its node
    dry_run: DryRun = field(default_factory=DryRun)
    unreadable: dict[str, str] = field(default_factory=dict)  # why, by node

    def add(self, placement: Placement) -> None:
        if self.only_warnings and placement.warned == 0 == placement.refused:
            return
        try:
            state = placement.state()
            pods = [pod for pod in state.pods if self.namespace in ("", pod.namespace)]
            views = _views(state, pods, self.brief and placement.warned == 0)
            if placement.mode == DRY_RUN and not self.only_warnings:
                self._count(placement.name, domains_of(state), pods, views)
        except (BadState, ValueError) as error:
            self.unreadable[placement.name] = str(error)
            return
        self.containers += ((placement.name, v) for v in views if v.warnings or not self.only_warnings)

    def _count(self, node: str, domains: Domains, pods: list[PodState], views: list[ContainerView]) -> None:
        total = self.dry_run
        total.nodes += 1
        total.containers += sum([len(pod.containers) + len(pod.refused) for pod in pods])
        unmet = {
            container_id(pod.uid, each.name)
            for pod in pods
            for each in pod.containers
            if each.notes and not each.cpus and any(code == Code.UNMET for code, _ in each.notes)
        }
        for view in views:
            refused = view.class_ is Class.REFUSED or view.id in unmet
            total.refused += refused
            total.warned += bool(view.warnings) and not refused
            if view.class_.pinned or view.confined:
                total.pinned += not view.confined
                total.confined += view.confined
                total.before.l3_caches += len(domains.l3)
                total.before.numa_nodes += len(domains.numa)
                total.after.l3_caches += len(domains.l3.touching(view.cpus - view.shared_cpus))
                total.after.numa_nodes += len(domains.numa.touching(view.cpus - view.shared_cpus))
        total.near_misses += (
            NearMiss(pod.namespace, pod.name, each.name, node, text)
            for pod in pods
            for each in pod.containers
            for code, text in each.notes
            if code == Code.NEAR_MISS
        )


def _views(state: NodeState, pods: Iterable[PodState], as_published: bool) -> list[ContainerView]:
    """Describe these pods' containers, but for the plainly shared.

    Restoring the node is the slow part. `as_published` spares it for pinned ones, which then lack reasons.
    """
    views, wanted = [], {}
    for pod in pods:
        for each in filter(_is_of_interest, pod.containers):
            if as_published and each.mode == Class.EXCLUSIVE and each.cpus and each.mems:
                cpus, mems = _parse(each.cpus), _parse(each.mems)
                views.append(ContainerView(pod.namespace, pod.name, each.name, Class.EXCLUSIVE, cpus, mems))
            else:
                wanted[container_id(pod.uid, each.name)] = pod.uid
        for name in pod.refused:
            wanted[container_id(pod.uid, name)] = pod.uid
    if wanted:
        node = restore(state, whole=set(wanted.values())).engine.view
        views += map(ContainerView.of, filter(None, map(node.decision, wanted)))
    return views


def _is_of_interest(container: ContainerState) -> bool:
    if container.cpus or container.mode in ("platform", "reserved"):
        return True
    return bool(container.notes) and any(code in _WARNINGS for code, _ in container.notes)
