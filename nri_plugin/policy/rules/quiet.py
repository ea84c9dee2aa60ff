"""What a container asks to have kept off its CPUs: interrupts, load balancing and deep sleep."""

from typing import NamedTuple

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.config import Config
from nri_plugin.model.outputs import BALANCING, C_STATES, INTERRUPTS, QUIET_KINDS
from nri_plugin.model.pod import Pod
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.support.text import BadInput, quote

KEY = "quiet" + OURS

_CRIO = "cri-o"  # its name in Configure
_CRIO_KEYS = {
    "irq-load-balancing.crio.io": INTERRUPTS,
    "cpu-load-balancing.crio.io": BALANCING,
    "cpu-c-states.crio.io": C_STATES,
}
_CRIO_ONLY = ("cpu-freq-governor.crio.io", "cpu-shared.crio.io")


class Quiet(NamedTuple):
    """The kinds of quiet that a container may have, and what is wrong with how it asked."""

    kinds: frozenset[str] = frozenset()
    warnings: tuple[Reason, ...] = ()
    problems: tuple[Reason, ...] = ()  # any of these refuses it


def read_quiet(pod: Pod, container_name: str, config: Config, runtime: str) -> Quiet:
    """Never raises. The kinds count only if the container gets exclusive CPUs; see `not_exclusive`."""
    annotations = Annotations(pod, container_name, config)
    annotations.warnings.clear()  # those about the pod's other annotations
    kinds = annotations.read(KEY, _parse_kinds)
    if kinds and not annotations.permits(f"{KEY}: {spelled(kinds)}"):
        kinds = frozenset()
    elif kinds is None and not annotations.problems and runtime != _CRIO:
        kinds = frozenset(
            kind for key, kind in _CRIO_KEYS.items() if _crio_asks(pod, container_name, key, annotations)
        )
    for key in pod.annotations if runtime != _CRIO else ():
        if key.partition("/")[0] in _CRIO_ONLY:
            annotations.ignore(f"{quote(key)} is for CRI-O, and nri-topology does not honour it")
    return Quiet(kinds or frozenset(), tuple(annotations.warnings), tuple(annotations.problems))


def crio_takes_it_as_pinned(pod: Pod, runtime: str) -> bool:
    """CRI-O's hooks would then quieten whatever cpuset it has, even the whole shared pool."""
    return runtime == _CRIO and any(key.partition("/")[0] in _CRIO_KEYS for key in pod.annotations)


def not_exclusive(kinds: frozenset[str]) -> Reason:
    """The warning for a container that asks for quiet and runs on CPUs that others use."""
    return Reason(Code.IGNORED, f"ignored: quiet ({spelled(kinds)}) is for exclusive containers")


def spelled(kinds: frozenset[str]) -> str:
    return ", ".join(kind for kind in QUIET_KINDS if kind in kinds)


def _parse_kinds(text: str) -> frozenset[str]:
    words = frozenset(filter(None, map(str.strip, text.lower().split(","))))
    if words == {"none"}:
        return frozenset()
    if not words or words - {"all", *QUIET_KINDS}:
        raise BadInput(f"{quote(text)} is not none, all, or a comma list of {', '.join(QUIET_KINDS)}")
    return frozenset(QUIET_KINDS) if "all" in words else words


def _crio_asks(pod: Pod, container_name: str, key: str, annotations: Annotations) -> bool:
    """As in CRI-O, the two about balancing may be `KEY/NAME`, and still take their old value `true`."""
    of_balancing = _CRIO_KEYS[key] != C_STATES
    if (own := f"{key}/{container_name}") in pod.annotations:
        if of_balancing:
            key = own
        else:
            annotations.ignore(f"{key} is for a whole pod; for one container, use {KEY}/container.NAME")
    value = pod.annotations.get(key, "").strip().lower()
    if value == "disable" or (of_balancing and value == "true"):
        return annotations.permits(f"{key}: {value}")
    if value not in ("", "enable", "false"):
        annotations.ignore(f"{key}: {quote(value)}; only the value disable is honoured")
    return False
