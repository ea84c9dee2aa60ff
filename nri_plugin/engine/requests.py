"""From a runtime's container to a request, and on to a grant, under this node's circumstances."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nri_plugin.engine.environment import Abilities, Permissions, Probes
from nri_plugin.model.cgroup_names import parse_pod_cgroup, top_level_of
from nri_plugin.model.config import Config
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.model.pod import Container, Pod, QoS, Resources
from nri_plugin.model.pod_spec import PodSpec
from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.model.selectors import is_platform
from nri_plugin.policy.allocator.place import place, run_shared
from nri_plugin.policy.allocator.read import is_sandboxed, read_request
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import FreePages
from nri_plugin.policy.request.annotations import is_steered
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.request.sizing import CountedSize, by_spec, inferred, looks_ephemeral
from nri_plugin.policy.rules.quiet import crio_takes_it_as_pinned, not_exclusive, read_quiet
from nri_plugin.support.text import quote
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_STATIC_POLICY = "kubelet's static CPU policy manages cpusets on this node"


@dataclass(frozen=True)
class Admission:
    """The node's circumstances, and the steps of a placement that depend on them."""

    config: Config
    kubelet: KubeletSettings
    abilities: Abilities
    probes: Probes
    runtime: str = ""  # its name, in lower case

    @cached_property
    def permissions(self) -> Permissions:
        return Permissions.of(self.config, self.kubelet, self.abilities)

    def size(
        self, pod: Pod, container: Container, total: int = 0, others: Sequence[Resources] = ()
    ) -> CountedSize:
        """`total` and `others` are its pod's millicpu and other containers, for want of the pod's spec."""
        seen = container.resources
        if manifest := self.probes.manifest(pod.uid):
            return by_spec(container.name, seen, manifest.spec)
        if not self._class_is_known(pod):
            text = (
                f"its QoS class is unknown, so it is not pinned: its pod's cgroup {quote(pod.cgroup_parent)} "
                "is not named as kubelet names them, and its pod's spec cannot be seen"
            )
            return CountedSize(seen, "its QoS class is unknown", (Reason(Code.UNKNOWN, text),))
        ephemeral = looks_ephemeral(pod, seen) if self.abilities.intercept else None
        return ephemeral or inferred(pod, seen, total, others)

    def request(
        self, pod: Pod, container: Container, *, terms: bool = True, size: CountedSize | None = None
    ) -> Request:
        size = size or self.size(pod, container)
        if pod.out_of_reach:
            return Request(pod, container.name, size.resources, Mode.UNTOUCHED, pod.out_of_reach)
        if self.kubelet.static_cpu_policy:
            request = Request(pod, container.name, size.resources, Mode.UNTOUCHED, _STATIC_POLICY)
        elif size.ephemeral:
            request = Request(pod, container.name, size.resources, Mode.SHARED, size.obstacle)
        else:
            request = self._read(pod, container.name, size, terms)
            if request.mode is Mode.UNTOUCHED:
                return request
        return self._as_platform(request, container) if self.config.platform.pods else request

    def place(self, request: Request, container: Container, ledger: Ledger) -> Grant:
        """For a new container. Raises Refused, where we can refuse."""
        wants_pages = any(request.resources.hugepages.values()) and request.located
        free_pages = self.probes.free_hugepages() if wants_pages else {}
        return self._place(request, container, self.abilities.intercept, ledger, free_pages)

    # The kernel counts a running container's own huge pages as taken, so the next two do not ask it.

    def resize(self, request: Request, container: Container, ledger: Ledger, previous: CpuSet) -> Grant:
        """Raises Refused, where we can refuse."""
        return self._place(request, container, self.abilities.intercept, ledger, {}, previous)

    def adopt(self, request: Request, container: Container, ledger: Ledger, previous: CpuSet) -> Grant:
        bound = container.mems != ledger.domains.memory_nodes
        near = ledger.domains.cpus_near(container.mems) if bound else EMPTY
        return self._place(request, container, False, ledger, {}, previous, near)

    def find_devices(self, request: Request, container: Container) -> None:
        pod = request.pod
        if (report := self.probes.devices(pod, container)) is None:
            request.devices = self.probes.device_nodes(pod, container)
            return
        if request.pod_scope and not report.counts:
            # It may be the one that picks the domain for its whole pod, which has no name of its own.
            report = self.probes.devices(pod, Container("", pod.id, "")) or report
        request.devices, request.device_counts = report.nodes, report.counts
        request.unlocated_devices = report.unlocated

    def platform_path(self, pod: Pod, container: Container) -> str:
        """The cgroups path that moves a new container to the platform cgroup, if it can be moved."""
        if not (cgroup := parse_pod_cgroup(pod.cgroup_parent)):
            return ""
        return cgroup.hierarchy.container_path(self.config.platform.name, container.id, container.cgroup_path)

    def in_platform_cgroup(self, container: Container) -> bool:
        return top_level_of(container.cgroup_path) == self.config.platform.name

    def _class_is_known(self, pod: Pod) -> bool:
        """A pod whose cgroup tells nothing arrives as Burstable, unless CRI mode has looked at its limits."""
        judged_by_limits = not pod.cgroup_parent and not self.abilities.intercept
        return pod.qos is not QoS.BURSTABLE or judged_by_limits or bool(parse_pod_cgroup(pod.cgroup_parent))

    def _read(self, pod: Pod, name: str, size: CountedSize, terms: bool) -> Request:
        names = None
        if manifest := self.probes.manifest(pod.uid):
            pod, names = _with_spec(pod, manifest.spec), [each.name for each in manifest.spec.containers]
        request = read_request(
            pod, name, size.resources, self.config, terms=terms, obstacle=size.obstacle, containers=names
        )
        if manifest and request.pod_scope:
            request.lasting = manifest.spec.lasting_from(name)
        if size.notes:
            # What is only a detail of its place is noise for a container that has none.
            relevant = request.located or request.terms_unread
            request.warnings += tuple(note for note in size.notes if note.warning or relevant)
        if is_steered(pod):
            quiet = read_quiet(pod, name, self.config, self.runtime)
            request.warnings += quiet.warnings
            request.problems += quiet.problems
            if request.mode is Mode.EXCLUSIVE:
                request.quiet = quiet.kinds
                request.insists |= crio_takes_it_as_pinned(pod, self.runtime)
            elif quiet.kinds:
                request.warnings += (not_exclusive(quiet.kinds),)
        return request

    def _place(
        self,
        request: Request,
        container: Container,
        may_refuse: bool,
        ledger: Ledger,
        free_pages: FreePages,
        previous: CpuSet = EMPTY,
        near: CpuSet = EMPTY,
    ) -> Grant:
        if request.located and not request.devices.mask:
            self.find_devices(request, container)
        try:
            return place(request, ledger, free_pages, previous, near)
        except Refused as refusal:
            if may_refuse:
                raise
            notes = (
                Reason(Code.UNMET, f"it runs with a requirement unmet: {r.text}") for r in refusal.reasons
            )
            return run_shared(request, *notes)

    def _as_platform(self, request: Request, container: Container) -> Request:
        pod = request.pod
        if is_sandboxed(pod, self.config):
            return request
        matches = is_platform(pod, self.config.platform, self.probes.namespace_labels)
        if matches is None and not self.in_platform_cgroup(container):
            text = "its namespace's labels are not known yet, so it is not treated as a platform pod for now"
            request.warnings += (Reason(Code.DETAIL, text),)
            return request
        if matches is False:
            return request
        warnings = request.lenient_warnings
        if request.insists or request.align or request.terms:
            warnings += (Reason(Code.IGNORED, "ignored: placement settings do not apply to platform pods"),)
        in_tree = self.abilities.cgroups and parse_pod_cgroup(pod.cgroup_parent)
        why = f"it matches platform.pods{', so it belongs in the platform cgroup' if in_tree else ''}"
        return Request(pod, request.name, request.resources, Mode.PLATFORM, why, warnings=warnings)


def copy_devices(source: Request, target: Request) -> None:
    """A running container's devices never change."""
    target.devices, target.device_counts = source.devices, source.device_counts
    target.unlocated_devices = source.unlocated_devices


def _with_spec(pod: Pod, spec: PodSpec) -> Pod:
    """The pod with its class, if its cgroup does not tell that, and with today's totals."""
    qos = pod.qos if parse_pod_cgroup(pod.cgroup_parent) else spec.qos
    total = pod.total
    if pod.annotations:  # only they can make its totals matter
        counted = None if spec.requested_memory == spec.total.memory else spec.requested_memory
        total = replace(spec.total, memory_request=counted)
    return pod if (qos, total) == (pod.qos, pod.total) else replace(pod, qos=qos, total=total)
