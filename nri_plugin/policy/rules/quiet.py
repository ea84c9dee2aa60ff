"""`quiet`: what a container asks to have kept off its CPUs: interrupts, load balancing and deep sleep."""

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.outputs import BALANCING, C_STATES, INTERRUPTS, QUIET_KINDS
from nri_plugin.model.pod import Pod
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.support.text import BadInput, quote

KEY = "quiet" + OURS

_CRIO = "cri-o"  # its name in Configure
_CRIO_KEYS = {
    "irq-load-balancing.crio.io": INTERRUPTS,
    "cpu-load-balancing.crio.io": BALANCING,
    "cpu-c-states.crio.io": C_STATES,
}
_CRIO_ONLY = ("cpu-freq-governor.crio.io", "cpu-shared.crio.io")


class Quiet(Rule[frozenset[str]]):
    """Its setting is the kinds of quiet. The host's controllers provide them, if it gets exclusive CPUs."""

    key, values = "quiet", ("none", "all", *QUIET_KINDS)
    takes_list = True

    def read(self, request: Request, annotations: Annotations) -> frozenset[str] | None:
        if not annotations.steered:
            return None
        pod, problems = request.pod, len(annotations.problems)

        def crios() -> frozenset[str]:
            keys = (
                _CRIO_KEYS.items() if annotations.has_say(self.key) and annotations.runtime != _CRIO else ()
            )
            return frozenset(kind for key, kind in keys if _crio_asks(pod, request.name, key, annotations))

        kinds = annotations.read(KEY, _parse_kinds, peer=crios)
        if kinds and not annotations.permits(f"{KEY}: {spelled(kinds)}", self.key):
            kinds = frozenset()
        if annotations.runtime == _CRIO:
            return kinds or None
        if kinds is None and len(annotations.problems) == problems:
            kinds = crios()
        for key in pod.annotations:
            if key.partition("/")[0] in _CRIO_ONLY:
                annotations.ignore(f"{quote(key)} is for CRI-O, and nri-topology does not honour it")
        return kinds or None

    def settle(self, request: Request, annotations: Annotations) -> None:
        if request.mode is not Mode.EXCLUSIVE:
            if (kinds := self.of(request)) and not annotations.profile_of(self.key):
                annotations.ignore(f"quiet ({spelled(kinds)}) is for exclusive containers")
        elif annotations.runtime == _CRIO and annotations.steered:
            # CRI-O's hooks would quieten whatever cpuset it has, even the whole shared pool.
            request.insists |= any(key.partition("/")[0] in _CRIO_KEYS for key in request.pod.annotations)

    def insists(self, context: Context) -> bool:
        """Wait for a former partition's CPUs.

        They are back within seconds, and it needs them from its start.
        """
        returning = (context.pool & context.ledger.withheld) - context.ledger.held
        return bool(returning) and len(context.free | returning) >= context.request.count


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
    """Return whether CRI-O's key asks for quiet.

    The two on balancing may be `KEY/NAME`, and may say `true`.
    """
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
