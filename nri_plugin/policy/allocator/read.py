"""What a container asks for, once its resources, annotations, its profiles and the config are all counted."""

from collections.abc import Mapping

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Config, Exclusive
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.model.pod_spec import PodSpec
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.model.selectors import matches_any
from nri_plugin.policy.allocator.near_miss import near_miss, why_not_guaranteed
from nri_plugin.policy.request.annotations import Annotations, ExclusiveAsk
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules import RULES, rules_with
from nri_plugin.policy.rules.base import Rule
from nri_plugin.policy.rules.pool import Pool
from nri_plugin.support.text import quote

KEYS = tuple(dict.fromkeys(rule.key for rule in RULES if rule.key))


def is_sandboxed(pod: Pod, config: Config) -> bool:
    return bool(pod.runtime_handler) and matches_any(pod.runtime_handler.lower(), config.sandboxed_runtimes)


def read_request(
    pod: Pod,
    name: str,
    resources: Resources,
    config: Config,
    *,
    terms: bool = True,
    obstacle: str = "",
    spec: PodSpec | None = None,
    runtime: str = "",
    namespace_labels: Mapping[str, str] | None = None,
) -> Request:
    """Return what a container asks for. What is wrong ends up in `problems`, so this never raises.

    Terms are the one slow part, and can be left out. `obstacle` is why it cannot be pinned, if that is known.
    """
    profiles = config.profile_index.match(pod.namespace, pod.labels, namespace_labels)
    annotations = Annotations(pod, name, config, KEYS, runtime, spec, profiles)
    request = Request(pod, name, resources, hint=annotations.hint)
    request.terms_unread = annotations.may_have_terms and not terms
    for rule in rules_with(Rule.read):
        if (setting := rule.read(request, annotations)) is not None:
            request.settings[type(rule)] = setting
    annotations.check_containers(alone=resources.millicpu >= pod.total.millicpu)
    _choose_mode(request, annotations, obstacle or _obstacle(request, config, spec))
    for rule in rules_with(Rule.settle):
        rule.settle(request, annotations)
    if profiles.keys or profiles.undecided:
        annotations.warnings += annotations.profile_notes()
    if config.dry_run and request.mode is Mode.SHARED and not is_sandboxed(pod, config):
        annotations.warnings += near_miss(request, spec)
    if annotations.warnings or annotations.problems:
        # Rules that share a key each find the same fault in its value.
        request.warnings = tuple(dict.fromkeys(annotations.warnings))
        request.problems = tuple(dict.fromkeys(annotations.problems))
    return request


def _choose_mode(request: Request, annotations: Annotations, obstacle: str) -> None:
    cpus, config = Pool.of(request), annotations.config
    who = "its profile asks" if annotations.profile_of(Pool.key) else "its annotations ask"
    if cpus in ("untouched", "reserved"):
        request.mode, request.why = Mode[cpus.upper()], f"{who} for that"
    elif obstacle or cpus == "shared":
        request.why = obstacle or f"{who} for shared CPUs"
        _cannot_be_exclusive(request, annotations, config)
    elif config.exclusive is Exclusive.ANNOTATED and cpus == "auto" and not annotations.asks:
        request.why = f"this node pins only containers that ask, with cpus{OURS}: exclusive"
    else:
        request.mode, request.insists = Mode.EXCLUSIVE, any(ask.insists for ask in annotations.asks)


def _obstacle(request: Request, config: Config, spec: PodSpec | None) -> str:
    millicpu = request.resources.millicpu
    if request.pod.qos is not QoS.GUARANTEED:
        return f"the pod is {request.pod.qos}, not Guaranteed{why_not_guaranteed(spec) if spec else ''}"
    if not millicpu:
        return "no CPU request is known for it"
    if Pool.of(request) == "mixed":
        if not request.count:
            return f"it asks for {millicpu}m, which has no whole CPU"
    elif request.fraction:
        return f"it asks for {millicpu}m, not for whole CPUs"
    if is_sandboxed(request.pod, config):
        return f"the runtime {quote(request.pod.runtime_handler)} runs it in a sandbox that we cannot pin"
    return ""


def _cannot_be_exclusive(request: Request, annotations: Annotations, config: Config) -> None:
    sandboxed, asks = is_sandboxed(request.pod, config), annotations.asks
    if sandboxed and (request.align or request.terms):
        asks = (
            [*asks, ExclusiveAsk("align or an affinity term", True, True)] if request.requires_place else asks
        )
        request.align, request.terms = None, ()
    for ask in asks:
        if not ask.refuses:
            if not annotations.profile_of(ask.key):  # a profile speaks of many kinds of pod at once
                annotations.ignore(f"{ask.setting} is for exclusive containers, but {request.why}")
            continue
        whole = "of one CPU or more" if Pool.of(request) == "mixed" else "in whole CPUs"
        fix = "use another runtime class" if sandboxed else f"set equal requests and limits, {whole}"
        text = (
            f"{ask.setting} cannot be met: {request.why}; {fix}, or annotate only the containers that need it"
        )
        annotations.problems.append(Reason(Code.NOT_ELIGIBLE, text))
    if sandboxed and request.pod.qos is QoS.GUARANTEED and request.count * 1000 == request.resources.millicpu:
        annotations.warnings.append(Reason(Code.FELL_BACK, f"not pinned: {request.why}"))
