"""From a runtime's container to a request, and on to a grant, under this node's circumstances."""

from collections.abc import Sequence
from dataclasses import replace

from nri_plugin.engine.environment import Environment
from nri_plugin.model.annotation_keys import is_steering_key
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.config import is_platform
from nri_plugin.model.pod import Container, Pod, QoS, Resources
from nri_plugin.model.pod_spec import PodSpec
from nri_plugin.model.reasons import Code, Reason, Refused
from nri_plugin.policy.allocator.place import place, run_shared
from nri_plugin.policy.allocator.read import is_sandboxed, read_request
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.ledger.memory import UNSEEN, FreeMemory
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.request.sizing import CountedSize, by_spec, inferred, looks_ephemeral
from nri_plugin.policy.rules.scope import PodScope
from nri_plugin.support.text import quote
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_STATIC_POLICY = "kubelet's static CPU policy manages cpusets on this node"


def size_of(
    env: Environment, pod: Pod, container: Container, total: int = 0, others: Sequence[Resources] = ()
) -> CountedSize:
    """Return what a container counts for. Its pod's `total` and `others` stand in for an unknown spec."""
    seen = container.resources
    if manifest := env.probes.manifest(pod.uid):
        return by_spec(container.name, seen, manifest.spec)
    if not _class_is_known(env, pod):
        text = (
            f"its QoS class is unknown, so it is not pinned: its pod's cgroup {quote(pod.cgroup_parent)} "
            "is not named as kubelet names them, and its pod's spec cannot be seen"
        )
        return CountedSize(seen, "its QoS class is unknown", (Reason(Code.UNKNOWN, text),))
    ephemeral = looks_ephemeral(pod, seen) if env.abilities.intercept else None
    return ephemeral or inferred(pod, seen, total, others)


def request_for(
    env: Environment, pod: Pod, container: Container, *, terms: bool = True, size: CountedSize | None = None
) -> Request:
    size = size or size_of(env, pod, container)
    if pod.out_of_reach:
        return Request(pod, container.name, size.resources, Mode.UNTOUCHED, pod.out_of_reach)
    if env.kubelet.static_cpu_policy:
        request = Request(pod, container.name, size.resources, Mode.UNTOUCHED, _STATIC_POLICY)
    elif size.ephemeral:
        request = Request(pod, container.name, size.resources, Mode.SHARED, size.obstacle)
    else:
        request = _read(env, pod, container.name, size, terms)
        if request.mode is Mode.UNTOUCHED:
            return request
    return _as_platform(env, request, container) if env.config.platform.pods else request


def place_new(
    env: Environment, request: Request, container: Container, ledger: Ledger, expected: CpuSet
) -> Grant:
    """Place a new container. Raises Refused, where we can refuse."""
    wants_pages = any(request.resources.hugepages.values()) and request.located
    has_choice = request.located and request.local_memory and len(env.domains.numa) > 1
    free_memory = FreeMemory(
        env.probes.free_hugepages() if wants_pages else {},
        env.probes.available_memory(env.domains.memory_nodes) if has_choice else {},
    )
    return _place(env, request, container, env.abilities.intercept, ledger, free_memory, expected=expected)


# The kernel counts a running container's own huge pages as taken, so the next two do not ask it.


def place_resized(
    env: Environment, request: Request, container: Container, ledger: Ledger, previous: CpuSet
) -> Grant:
    """Place a resized container. Raises Refused, where we can refuse."""
    return _place(env, request, container, env.abilities.intercept, ledger, UNSEEN, previous=previous)


def place_running(
    env: Environment, request: Request, container: Container, ledger: Ledger, previous: CpuSet
) -> Grant:
    bound = container.mems != ledger.domains.memory_nodes
    near = ledger.domains.cpus_near(container.mems) if bound else EMPTY
    return _place(env, request, container, False, ledger, UNSEEN, previous=previous, near=near)


def find_devices(env: Environment, request: Request, container: Container) -> None:
    pod = request.pod
    request.devices = env.probes.devices(pod, container)
    if PodScope.of(request) and not request.devices.counts:
        # It may be the one that picks the domain for its whole pod, which has no name of its own.
        request.devices = env.probes.devices(pod, Container("", pod.id, ""))


def _class_is_known(env: Environment, pod: Pod) -> bool:
    """Return whether its QoS class is known.

    With an unusual cgroup, only CRI mode can tell, from its limits.
    """
    judged_by_limits = not pod.cgroup_parent and not env.abilities.intercept
    return pod.qos is not QoS.BURSTABLE or judged_by_limits or bool(parse_pod_cgroup(pod.cgroup_parent))


def _read(env: Environment, pod: Pod, name: str, size: CountedSize, terms: bool) -> Request:
    manifest = env.probes.manifest(pod.uid)
    spec = manifest.spec if manifest else None
    pod = _with_spec(env, pod, spec) if spec else pod
    request = read_request(
        pod,
        name,
        size.resources,
        env.config,
        terms=terms,
        obstacle=size.obstacle,
        spec=spec,
        runtime=env.runtime,
        namespace_labels=env.namespace_labels(pod),
    )
    if size.notes:
        # What is only a detail of its place is noise for a container that has none.
        relevant = request.located or request.terms_unread
        request.warnings += tuple(note for note in size.notes if note.warning or relevant)
    return request


def _place(
    env: Environment,
    request: Request,
    container: Container,
    may_refuse: bool,
    ledger: Ledger,
    free_memory: FreeMemory,
    **leanings: CpuSet,
) -> Grant:
    if request.located and not request.devices.counts:
        find_devices(env, request, container)
    try:
        return place(request, ledger, free_memory, **leanings)
    except Refused as refusal:
        if may_refuse:
            raise Refused(_with_profiles(refusal.reasons, request)) from None
        notes = (Reason(Code.UNMET, f"it runs with a requirement unmet: {r.text}") for r in refusal.reasons)
        return run_shared(request, *notes)


def _with_profiles(reasons: tuple[Reason, ...], request: Request) -> tuple[Reason, ...]:
    """Name the profiles in a refusal's first reason, which is all that kube-scheduler shows."""
    given = "; ".join(note.text for note in request.warnings if note.code is Code.PROFILE)
    return (Reason(reasons[0].code, f"{reasons[0].text} ({given})"), *reasons[1:]) if given else reasons


def _as_platform(env: Environment, request: Request, container: Container) -> Request:
    pod = request.pod
    if is_sandboxed(pod, env.config):
        return request
    matches = is_platform(pod, env.config.platform, env.probes.namespace_labels)
    if matches is None and not env.in_platform_cgroup(container):
        text = "its namespace's labels are not known yet, so it is not treated as a platform pod for now"
        request.warnings += (Reason(Code.DETAIL, text),)
        return request
    if matches is False:
        return request
    warnings = tuple(each for each in request.lenient_warnings if each.code is not Code.PROFILE)
    if not any(map(is_steering_key, pod.annotations)) and env.config.profiles:
        warnings = ()  # a profile for a whole namespace is not meant for its platform pods
    elif request.insists or request.align or request.terms:
        warnings += (Reason(Code.IGNORED, "ignored: placement settings do not apply to platform pods"),)
    in_tree = env.abilities.cgroups and parse_pod_cgroup(pod.cgroup_parent)
    why = f"it matches platform.pods{', so it belongs in the platform cgroup' if in_tree else ''}"
    return Request(pod, request.name, request.resources, Mode.PLATFORM, why, warnings=warnings)


def _with_spec(env: Environment, pod: Pod, spec: PodSpec) -> Pod:
    """Return the pod with its class, if its cgroup does not tell that, and with today's totals."""
    qos = pod.qos if parse_pod_cgroup(pod.cgroup_parent) else spec.qos
    total = pod.total
    if env.has_settings(pod):  # only those can make its totals matter
        counted = None if spec.requested_memory == spec.total.memory else spec.requested_memory
        total = replace(spec.total, memory_request=counted)
    return pod if (qos, total) == (pod.qos, pod.total) else replace(pod, qos=qos, total=total)
