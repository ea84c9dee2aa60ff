"""What a container asks for, once its resources, its annotations and the config are all counted."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from nri_plugin.policy._request import Mode, Request, Smt
from nri_plugin.policy.annotations import KATALYST, OURS, Annotations
from nri_plugin.policy.config import Alignment, Config, Exclusive, matches_any
from nri_plugin.policy.documents import quote
from nri_plugin.policy.reasons import Code, Reason
from nri_plugin.policy.terms import Term, parse_katalyst_terms, parse_terms
from nri_plugin.policy.workload import Pod, QoS, Resources
from nri_plugin.topology.domains import Level

__all__ = ["Mode", "Request", "Smt", "is_sandboxed", "read_request"]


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
    containers: Collection[str] | None = None,
) -> Request:
    """Never raises: what is wrong ends up in `problems`. Terms are the one slow part, and can be left out."""
    request = Request(pod, name, resources, smt=Smt.WHOLE_CORES if config.whole_cores else Smt.AUTO)
    annotations = Annotations(pod, name, config)
    request.planned = annotations.planned
    cpus, asks = _read(request, annotations, terms) if annotations else ("auto", [])

    obstacle = obstacle or _obstacle(request, config)
    if not obstacle and cpus == "shared":
        obstacle = "its annotations ask for shared CPUs"
    if cpus in ("untouched", "reserved"):
        request.mode = Mode[cpus.upper()]
        request.why = "its annotations ask for that"
    elif obstacle:
        request.why = obstacle
        _cannot_be_exclusive(request, annotations, asks, config)
    elif config.exclusive is Exclusive.ANNOTATED and not asks and cpus == "auto":
        request.why = f"this node pins only containers that ask, with cpus{OURS}: exclusive"
    else:
        request.mode, request.alignment = Mode.EXCLUSIVE, config.alignment
        strict = config.whole_cores and request.smt is Smt.WHOLE_CORES
        request.insists = bool(asks)
        request.node_insists = strict or config.alignment is not Alignment.BEST_EFFORT

    request.warnings, request.problems = tuple(annotations.warnings), tuple(annotations.problems)
    return request


def _read(request: Request, annotations: Annotations, terms: bool) -> tuple[str, list[str]]:
    """Fills in `request`. Returns the kind of CPUs wanted, and the settings that need exclusive ones."""
    asks = []
    privileged = ("isolated", "untouched")
    cpus = annotations.choice("cpus", "auto", "exclusive", "shared", *privileged, privileged=privileged)
    if cpus in ("exclusive", "isolated"):
        asks.append(f"cpus{OURS}: {cpus}")
    request.only_isolated = cpus == "isolated"
    cpus = cpus or _peer_cpus(annotations)
    request.isolated = cpus == "isolated"

    if smt := annotations.choice("smt", *Smt):
        request.smt = Smt(smt)
        asks += [f"smt{OURS}: {smt}"] if smt != Smt.AUTO else []
    elif annotations.peer_flag("hide-hyperthreads"):
        request.smt = Smt.SINGLE_THREAD

    request.own_l3 = annotations.choice("l3", "shared", "exclusive", privileged=("exclusive",)) == "exclusive"
    asks += [f"l3{OURS}: exclusive"] if request.own_l3 else []

    align = annotations.choice("align", "auto", *Level)
    request.align = Level(align) if align and align != "auto" else None
    request.pod_scope = annotations.choice("scope", "container", "pod") == "pod"
    memory = annotations.choice("memory", "local", "any")
    request.local_memory = memory == "local" if memory else not annotations.peer_flag("memory.preserve")
    request.terms_unread = annotations.may_have_terms and not terms
    if annotations.may_have_terms and terms:
        request.terms = _terms(request.pod, annotations, True) + _terms(request.pod, annotations, False)
    return cpus, asks


def _peer_cpus(annotations: Annotations) -> str:
    """nri-plugins' preferences, in its own order of precedence."""
    if annotations.peer_flag("cpu.preserve", privileged=True):
        return "untouched"
    if annotations.peer_flag("prefer-reserved-cpus", privileged=True):
        return "reserved"
    if shared := annotations.peer_flag("prefer-shared-cpus"):
        return "shared"
    if annotations.peer_flag("prefer-isolated-cpus", privileged=True):
        return "isolated"
    return "auto" if shared is None else "exclusive"


def _terms(pod: Pod, annotations: Annotations, attracts: bool) -> tuple[Term, ...]:
    key = "affinity" if attracts else "anti-affinity"
    terms = annotations.read(key + OURS, partial(parse_terms, attracts=attracts))
    if terms is None:
        katalyst = KATALYST + key.replace("-", "")
        return annotations.read(katalyst, partial(parse_katalyst_terms, attracts=attracts)) or ()
    reaches_out = any(term.namespaces - {pod.namespace} for term in terms if term.namespaces)
    if reaches_out and not annotations.permits(f"namespaces in {key}{OURS}"):
        return tuple(replace(term, namespaces=frozenset()) for term in terms)
    return terms


def _obstacle(request: Request, config: Config) -> str:
    millicpu = request.resources.millicpu
    if request.pod.qos is not QoS.GUARANTEED:
        return f"the pod is {request.pod.qos}, not Guaranteed"
    if not millicpu:
        return "no CPU request is known for it"
    if millicpu % 1000:
        return f"it asks for {millicpu}m, not for whole CPUs"
    if is_sandboxed(request.pod, config):
        return f"the runtime {quote(request.pod.runtime_handler)} runs it in a sandbox that we cannot pin"
    return ""


def _cannot_be_exclusive(request: Request, annotations: Annotations, asks: list[str], config: Config) -> None:
    sandboxed = is_sandboxed(request.pod, config)
    if sandboxed and (request.align or request.terms):
        asks = [*asks, "align or an affinity term"] if request.demands_place else asks
        request.align, request.terms = None, ()
    for ask in asks:
        if ask.startswith("smt"):
            # Meaningless on shared CPUs rather than unmet, and often set for a pod that has small sidecars.
            annotations.ignore(f"{ask} is for exclusive containers, but {request.why}")
            continue
        fix = "use another runtime class" if sandboxed else "set equal requests and limits, in whole CPUs"
        text = f"{ask} cannot be met: {request.why}; {fix}, or annotate only the containers that need it"
        annotations.problems.append(Reason(Code.NOT_ELIGIBLE, text))
    if sandboxed and request.pod.qos is QoS.GUARANTEED and request.count * 1000 == request.resources.millicpu:
        annotations.warnings.append(Reason(Code.FELL_BACK, f"not pinned: {request.why}"))
