"""Puts a running container's place into words, as the decision that people are shown."""

from collections.abc import Iterable, Iterator

from nri_plugin.engine.containers import RunningContainer
from nri_plugin.engine.desired import cpus_of
from nri_plugin.engine.environment import Environment
from nri_plugin.model.cgroup_names import parse_pod_cgroup
from nri_plugin.model.outputs import Class, Decision, Trigger
from nri_plugin.model.reasons import Code, Reason
from nri_plugin.policy.explain.describe import describe, shared_part
from nri_plugin.policy.ledger.grant import Grant
from nri_plugin.policy.ledger.ledger import Ledger
from nri_plugin.policy.request.request import Mode
from nri_plugin.policy.rules.mixed import may_run_unthrottled
from nri_plugin.policy.rules.quiet import Quiet, spelled
from nri_plugin.support.text import quote
from nri_plugin.topology.cpuset import EMPTY, CpuSet

_CLASSES = {Mode.PLATFORM: Class.PLATFORM, Mode.UNTOUCHED: Class.UNTOUCHED}


def decide(
    running: RunningContainer,
    trigger: Trigger,
    ledger: Ledger,
    env: Environment,
    fenced: bool,
    notes: Iterable[Reason],
) -> Decision:
    grant, container = running.grant, running.container
    reasons, aligned = describe(grant, ledger)
    return Decision(
        running.pod,
        container.name,
        container.id,
        _class_of(grant),
        trigger,
        # A container from a published state has some of its reasons twice.
        tuple(dict.fromkeys((*reasons, *remarks_on(running, env), *notes))),
        unmanaged_cpus(running, ledger, env, fenced) or cpus_of(running, ledger),
        grant.mems or container.mems or ledger.domains.memory_nodes,
        grant.held,
        grant.confined,
        aligned,
        last_place=grant.last_place if grant.place else None,
        memory_bound=grant.memory_bound and env.abilities.cgroups,
        shared_cpus=shared_part(grant, ledger),
    )


def _class_of(grant: Grant) -> Class:
    if grant.exclusive.mask:
        return Class.MIXED if grant.domain.mask else Class.EXCLUSIVE
    return _CLASSES.get(grant.request.mode, Class.SHARED)


def unmanaged_cpus(running: RunningContainer, ledger: Ledger, env: Environment, fenced: bool) -> CpuSet:
    """Return where a container runs whose cpuset is not ours to set. Empty for any other."""
    if running.grant.request.mode is not Mode.UNTOUCHED and not env.kubelet.static_cpu_policy:
        return EMPTY
    limit = ledger.shared if fenced and running.behind_fence else ledger.domains.machine.online
    return (running.container.cpus & limit) or limit


def remarks_on(running: RunningContainer, env: Environment) -> Iterator[Reason]:
    """Yield all that there is to say of a container, other than what follows from its place."""
    grant, pod = running.grant, running.pod
    yield from grant.notes
    yield from grant.request.warnings
    if grant.request.mode is Mode.PLATFORM:
        yield from _platform_remarks(running, env)
    elif grant.held and (kinds := Quiet.of(grant.request)):
        yield Reason(Code.DETAIL, f"asks for quiet CPUs: {spelled(kinds)}")
    elif running.preset and grant.only_shared:
        yield Reason(Code.DETAIL, f"kept inside CPUs {running.preset}, which the runtime gave it")
    if may_run_unthrottled(grant) and not parse_pod_cgroup(pod.cgroup_parent) and env.abilities.intercept:
        text = f"its pod's cgroup {quote(pod.cgroup_parent)} is not named as kubelet names them"
        yield Reason(Code.UNKNOWN, f"{text}, so a CPU quota there cannot be lifted")
    yield from running.notes
    yield from (Reason(Code.UNMET, f"a resize was refused: {each.text}") for each in running.refused_resize)


def _platform_remarks(running: RunningContainer, env: Environment) -> Iterator[Reason]:
    movable = env.abilities.cgroups and parse_pod_cgroup(running.pod.cgroup_parent)
    if env.kubelet.static_cpu_policy:
        yield Reason(Code.DETAIL, "its cpuset is left to kubelet's static CPU policy")
    elif not movable or env.in_platform_cgroup(running.container) or env.permissions.dry_run:
        return
    elif not env.abilities.intercept:
        yield Reason(Code.UNMET, "it stays in kubelet's cgroup: only NRI can choose a container's cgroup")
    else:
        text = "it is still in kubelet's cgroup, as a running container cannot be moved; it needs a restart"
        yield Reason(Code.NEEDS_RESTART, text)
