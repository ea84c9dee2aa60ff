"""`quiet`: what a container asks to have kept off its CPUs: interrupts, load balancing and deep sleep."""

from nri_plugin.model.annotation_keys import OURS
from nri_plugin.model.outputs import BALANCING, C_STATES, HOUSEKEEPING, INTERRUPTS, QUIET_KINDS
from nri_plugin.model.pod import Pod
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.request.annotations import Annotations
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.rules.base import Context, Rule
from nri_plugin.policy.rules.mixed import is_mixed
from nri_plugin.support.text import BadInput, quote
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.domains import Domains

KEY = "quiet" + OURS

_CRIO = "cri-o"  # its name in Configure
_CRIO_KEYS = {
    "irq-load-balancing.crio.io": INTERRUPTS,
    "cpu-load-balancing.crio.io": BALANCING,
    "cpu-c-states.crio.io": C_STATES,
}
_CRIO_ONLY = ("cpu-freq-governor.crio.io", "cpu-shared.crio.io")
_STILL_BALANCED = Reason(
    Code.NOT_QUIET,
    "not wholly quiet: unbound kernel work is kept off its exclusive CPUs, but they are still load-balanced, "
    "since a partition would take its shared CPUs from it; leave out balancing, or use cpus: exclusive",
)
_NOT_FOR_CRIO = Reason(
    Code.BAD_ANNOTATION,
    f"CRI-O would quieten all of a mixed container's CPUs, the shared ones too; use {KEY} instead of its "
    "annotations",
)


class Quiet(Rule[frozenset[str]]):
    """Its setting is the kinds of quiet. The host's controllers provide them, if it gets exclusive CPUs."""

    key, values = "quiet", ("none", "all", *QUIET_KINDS)
    takes_list = True

    def read(self, request: Request, annotations: Annotations) -> frozenset[str] | None:
        if not annotations.steered:
            return None
        pod, problems = request.pod, len(annotations.problems)

        def crios() -> frozenset[str]:
            keys = _CRIO_KEYS if annotations.has_say(self.key) and annotations.runtime != _CRIO else ()
            return frozenset(kind for key in keys for kind in _crio_asks(pod, request.name, key, annotations))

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
        if is_mixed(request) and BALANCING in (self.of(request) or ()):
            annotations.warnings.append(_STILL_BALANCED)
        if request.mode is not Mode.EXCLUSIVE:
            if (kinds := self.of(request)) and not annotations.profile_of(self.key):
                annotations.ignore(f"quiet ({spelled(kinds)}) is for exclusive containers")
        elif annotations.runtime == _CRIO and annotations.steered:
            # CRI-O's hooks would quieten whatever cpuset it has, even the whole shared pool.
            request.insists |= any(key.partition("/")[0] in _CRIO_KEYS for key in request.pod.annotations)
            if is_mixed(request) and any(_crio_value(request.pod, request.name, k)[1] for k in _CRIO_KEYS):
                annotations.problems.append(_NOT_FOR_CRIO)

    def insists(self, context: Context) -> bool:
        """Wait for a former partition's CPUs.

        They are back within seconds, and it needs them from its start.
        """
        returning = (context.pool & context.ledger.withheld) - context.ledger.held
        return bool(returning) and len(context.free | returning) >= context.request.count


def spelled(kinds: frozenset[str]) -> str:
    words = {INTERRUPTS: f"{INTERRUPTS} (but for its first core)"} if HOUSEKEEPING in kinds else {}
    return ", ".join(words.get(kind, kind) for kind in QUIET_KINDS if kind in kinds)


def housekeeping_core(grant: Grant, domains: Domains) -> CpuSet:
    """Return the core that goes on taking interrupts, if it asks for one: that of its lowest CPU."""
    if HOUSEKEEPING not in (Quiet.of(grant.request) or ()):
        return EMPTY
    return domains.cores.around(CpuSet.of([grant.exclusive.first]))


def _parse_kinds(text: str) -> frozenset[str]:
    words = frozenset(filter(None, map(str.strip, text.lower().split(","))))
    if words == {"none"}:
        return frozenset()
    if not words or words - {"all", *QUIET_KINDS}:
        raise BadInput(f"{quote(text)} is not none, all, or a comma list of {', '.join(QUIET_KINDS)}")
    return frozenset(QUIET_KINDS) if "all" in words else words


def _crio_value(pod: Pod, container_name: str, key: str) -> tuple[str, str]:
    """Return the spelling of CRI-O's key that applies, and its value unless that asks for nothing.

    The two on balancing may be `KEY/NAME`.
    """
    if _CRIO_KEYS[key] != C_STATES and (own := f"{key}/{container_name}") in pod.annotations:
        key = own
    value = pod.annotations.get(key, "").strip().lower()
    return key, "" if value in ("enable", "false") else value


def _crio_asks(pod: Pod, container_name: str, key: str, annotations: Annotations) -> tuple[str, ...]:
    """Return the kinds that CRI-O's key asks for. The two on balancing may say `true` for `disable`."""
    kind = _CRIO_KEYS[key]
    if kind == C_STATES and f"{key}/{container_name}" in pod.annotations:
        annotations.ignore(f"{key} is for a whole pod; for one container, use {KEY}/container.NAME")
    key, value = _crio_value(pod, container_name, key)
    if value == "disable" or (kind != C_STATES and value == "true"):
        return (kind,) if annotations.permits(f"{key}: {value}") else ()
    if kind == INTERRUPTS and value == HOUSEKEEPING:
        return (kind, HOUSEKEEPING) if annotations.permits(f"{key}: {value}") else ()
    if value:
        honoured = f"values disable and {HOUSEKEEPING} are" if kind == INTERRUPTS else "value disable is"
        annotations.ignore(f"{key}: {quote(value)}; only the {honoured} honoured")
    return ()
