"""What a container asks for, once its resources, its annotations and the config are all counted."""

from collections.abc import Collection

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Alignment, Config, Exclusive, matches_any
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.request.annotations import Annotations, ExclusiveAsk, is_steered
from nri_plugin.policy.request.request import Mode, Request, Smt
from nri_plugin.policy.rules import RULES
from nri_plugin.policy.rules.quiet import KEY as _QUIET
from nri_plugin.support.text import quote

_KEYS = (*dict.fromkeys(rule.key for rule in RULES if rule.key), _QUIET.removesuffix(OURS))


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
    request.strict_memory = config.strict_memory
    if not (obstacle := obstacle or _obstacle(request, config)) and not is_steered(pod):
        return _make_exclusive(request, config)
    annotations = Annotations(pod, name, config, _KEYS)
    request.planned = annotations.planned
    if annotations:
        request.terms_unread = annotations.may_have_terms and not terms
        for rule in RULES:
            rule.read(request, annotations)
        annotations.check_containers(containers, alone=resources.millicpu >= pod.total.millicpu)
    cpus, asks = request.options.get("cpus", "auto"), [ask for ask in annotations.asks if ask.insists]

    if not obstacle and cpus == "shared":
        obstacle = "its annotations ask for shared CPUs"
    if cpus in ("untouched", "reserved"):
        request.mode = Mode[cpus.upper()]
        request.why = "its annotations ask for that"
    elif obstacle:
        request.why = obstacle
        _cannot_be_exclusive(request, annotations, config)
    else:
        _make_exclusive(request, config, asked=bool(annotations.asks) or cpus != "auto")
        request.insists = bool(asks)

    request.warnings, request.problems = tuple(annotations.warnings), tuple(annotations.problems)
    return request


def _make_exclusive(request: Request, config: Config, asked: bool = False) -> Request:
    """For one that could be pinned. The config may still want it to have `asked`."""
    if config.exclusive is Exclusive.ANNOTATED and not asked:
        request.why = f"this node pins only containers that ask, with cpus{OURS}: exclusive"
    else:
        request.mode, request.alignment = Mode.EXCLUSIVE, config.alignment
        strict = config.whole_cores and request.smt is Smt.WHOLE_CORES
        request.node_insists = strict or config.alignment is not Alignment.BEST_EFFORT
    return request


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


def _cannot_be_exclusive(request: Request, annotations: Annotations, config: Config) -> None:
    sandboxed, asks = is_sandboxed(request.pod, config), annotations.asks
    if sandboxed and (request.align or request.terms):
        asks = (
            [*asks, ExclusiveAsk("align or an affinity term", True, True)] if request.demands_place else asks
        )
        request.align, request.terms = None, ()
    for ask in asks:
        if not ask.refuses:
            annotations.ignore(f"{ask.setting} is for exclusive containers, but {request.why}")
            continue
        fix = "use another runtime class" if sandboxed else "set equal requests and limits, in whole CPUs"
        text = (
            f"{ask.setting} cannot be met: {request.why}; {fix}, or annotate only the containers that need it"
        )
        annotations.problems.append(Reason(Code.NOT_ELIGIBLE, text))
    if sandboxed and request.pod.qos is QoS.GUARANTEED and request.count * 1000 == request.resources.millicpu:
        annotations.warnings.append(Reason(Code.FELL_BACK, f"not pinned: {request.why}"))
