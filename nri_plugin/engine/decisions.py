"""Puts a running container's place into words, as the decision that people are shown."""

from collections.abc import Iterable

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.engine.desired import cpus_of
from nri_plugin.engine.environment import Environment
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.explain.describe import describe
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.rules.quiet import spelled
from nri_plugin.support.text import quote

_CLASSES = {
    Mode.EXCLUSIVE: Class.EXCLUSIVE,
    Mode.SHARED: Class.SHARED,
    Mode.RESERVED: Class.SHARED,
    Mode.PLATFORM: Class.PLATFORM,
    Mode.UNTOUCHED: Class.UNTOUCHED,
}


def decide(
    running: RunningContainer,
    trigger: Trigger,
    ledger: Ledger,
    env: Environment,
    fenced: bool,
    notes: Iterable[Reason],
) -> Decision:
    grant, container, domains = running.grant, running.container, ledger.domains
    reasons, aligned = describe(grant, ledger)
    cpus = cpus_of(running, ledger)
    if grant.mode is Mode.UNTOUCHED or env.kubelet.static_cpu_policy:
        limit = ledger.shared if fenced and running.behind_fence else domains.machine.online
        cpus = (container.cpus & limit) or limit
    if grant.mode is Mode.PLATFORM:
        reasons += _platform_notes(running, env)
    elif grant.held and grant.request.quiet:
        reasons.append(Reason(Code.DETAIL, f"asks for quiet CPUs: {spelled(grant.request.quiet)}"))
    elif running.preset and grant.mode is Mode.SHARED:
        reasons.append(Reason(Code.DETAIL, f"kept inside CPUs {running.preset}, which the runtime gave it"))
    if grant.held and not parse_pod_cgroup(running.pod.cgroup_parent) and env.abilities.intercept:
        text = (
            f"its pod's cgroup {quote(running.pod.cgroup_parent)} is not named as kubelet names them, "
            "so a CPU quota there cannot be lifted"
        )
        reasons.append(Reason(Code.UNKNOWN, text))
    mems = grant.mems or container.mems or domains.memory_nodes
    return Decision(
        running.pod,
        container.name,
        container.id,
        _CLASSES[grant.mode],
        trigger,
        (*reasons, *running.all_notes, *notes),
        cpus,
        mems,
        grant.held,
        grant.confined,
        aligned,
        last_place=grant.last_place if grant.place else None,
    )


def _platform_notes(running: RunningContainer, env: Environment) -> list[Reason]:
    if env.kubelet.static_cpu_policy:
        return [Reason(Code.DETAIL, "its cpuset is left to kubelet's static CPU policy")]
    movable = env.abilities.cgroups and parse_pod_cgroup(running.pod.cgroup_parent)
    if not movable or env.in_platform_cgroup(running.container) or env.permissions.dry_run:
        return []
    if not env.abilities.intercept:
        return [Reason(Code.UNMET, "it stays in kubelet's cgroup: only NRI can choose a container's cgroup")]
    text = "it is still in kubelet's cgroup, as a running container cannot be moved; it needs a restart"
    return [Reason(Code.NEEDS_RESTART, text)]
