"""Admission: gives a place to a container that is being created or resized, or refuses it."""

from dataclasses import replace

from nri_plugin.engine.adoption import Adoption
from nri_plugin.engine.containers import RunningContainer
from nri_plugin.engine.environment import OutOfTime, never
from nri_plugin.engine.presets import honour_preset
from nri_plugin.engine.requests import find_devices, place_new, place_resized, request_for
from nri_plugin.engine.state import State
from nri_plugin.engine.transaction import Transaction
from nri_plugin.model.outputs import Class, Decision, Trigger, Update
from nri_plugin.model.pod import Container, Pod
from nri_plugin.model.reasons import Code, Refused
from nri_plugin.policy.allocator.existing import never_narrow
from nri_plugin.policy.ledger.reservations import MAX_PENDING
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.policy.request.sizing import has_room_to_burst
from nri_plugin.policy.rules import rules_of
from nri_plugin.policy.rules.base import Rule
from nri_plugin.topology.cpuset import EMPTY


def create(state: State, pod: Pod, container: Container, out_of_time: OutOfTime) -> Update:
    """Return the new container's own settings. Raises Refused."""
    env = state.env
    # kubelet runs one attempt at a time, so an earlier one has gone even if we were not told.
    if earlier := state.containers.find(pod.uid, container.name):
        state.release(earlier)
    size = state.size_of(pod, container, state.totals.of(pod))
    request = request_for(env, pod, container, size=size)
    _read_neighbours(state, request, out_of_time)
    expected = EMPTY
    if state.reservations.pending and request.located and not state.adoption.busy:
        find_devices(env, request, container)
        expected = state.lookahead.place_for(request, out_of_time)
    try:
        grant = place_new(env, request, container, state.ledger, expected)
    except Refused as refusal:
        _record_refusal(state, request, container, refusal, was_foreseen=bool(expected))
        raise
    running, path = RunningContainer(container, grant, size=size), ""
    if env.permissions.shape_creation:
        if container.cpus:
            running.preset = container.cpus
            honour_preset(running, state.ledger)
        if request.mode is Mode.PLATFORM and (path := env.platform_path(pod, container)):
            running.container = replace(container, cgroup_path=path)
    with Transaction(state.containers):
        state.containers.add(running)
        if grant.mixed:  # its shared CPUs may be another's idle siblings until then
            state.review_room(running)
        update = state.desired.for_creation(running, path)
        _admit(state, running, Trigger.CREATED)
        state.lookahead.started(grant, expected)
    return update


def resize(state: State, running: RunningContainer, resized: Container, out_of_time: OutOfTime) -> None:
    """Give a container its new size, or raise Refused and change nothing."""
    old, new = running.container.resources, resized.resources
    container = replace(running.container, resources=new, cpus=resized.cpus, mems=resized.mems)
    same_limit = (
        new.quota == old.quota if running.grant.confined else has_room_to_burst(new) == has_room_to_burst(old)
    )
    if new.same_size(old) and (new.quota <= 0 or same_limit):
        running.container = replace(container, resources=replace(old, quota=new.quota))
        state.containers.dirty[running] = None
        state.withdraw_refused_resize(running)
        return
    try:
        _place_again(state, running, container, out_of_time)
    except Refused as refusal:
        running.refused_resize = refusal.reasons
        state.journal.refused_resize(state.decide(running, Trigger.RESIZED), refusal.reasons)
        raise


def _place_again(
    state: State, running: RunningContainer, container: Container, out_of_time: OutOfTime
) -> None:
    env, ledger, pod, old = state.env, state.ledger, running.pod, running.grant
    old_quota = running.container.resources.quota
    total = state.totals.after_resize(running, container.resources.millicpu)
    size = state.size_of(pod, container, total)
    request = request_for(env, pod, container, size=size)
    _read_neighbours(state, request, out_of_time)
    request.devices = old.request.devices
    # What was wrong with it already, when it was adopted, is no reason to refuse the resize.
    could_be_pinned = old.request.mode is Mode.EXCLUSIVE
    request.problems = tuple(p for p in request.problems if could_be_pinned and p.code is Code.NOT_ELIGIBLE)
    with Transaction(state.containers):
        state.containers.remove(running)
        previous = old.taken if request.mode is Mode.EXCLUSIVE else old.cpus
        grant = place_resized(env, request, container, ledger, previous)
        mems = container.mems or running.container.mems
        notes = never_narrow(grant, mems, ledger) if env.permissions.memory_nodes else ()
        resized = RunningContainer(container, grant, notes, size=size, preset=running.preset)
        # kubelet takes the limit in the pod's status from the runtime's record, so that must show it.
        new_limit = request.resources.millicpu != old.request.resources.millicpu
        resized.keeps_quota = new_limit or (running.keeps_quota and old_quota > 0)
        honour_preset(resized, ledger)
        state.containers.add(resized)
        _admit(state, resized, Trigger.RESIZED)
    state.totals.set(pod, total)
    state.lookahead.start_over()
    state.room_freed()


def _read_neighbours(state: State, request: Request, out_of_time: OutOfTime) -> None:
    """Read the running pods' terms that bear on a request, which may be unread just after a start."""
    if state.adoption.reading and request.located:
        deadline = out_of_time if state.env.abilities.intercept else never
        Adoption(state).read_terms(deadline, request.pod.namespace)


def _admit(state: State, running: RunningContainer, trigger: Trigger) -> None:
    """Do the bookkeeping for a container that has just been entered. What could fail comes first."""
    grant, request = running.grant, running.grant.request
    for rule in rules_of(request, state.ledger, Rule.reserve):
        rule.reserve(grant, state.ledger)
    if state.adoption.unread:
        Adoption(state).check_later(running)
    state.started(running, trigger)
    state.review_room(running)


def _record_refusal(
    state: State, request: Request, container: Container, refusal: Refused, was_foreseen: bool
) -> None:
    pod, pending = request.pod, state.reservations.pending
    reasons = (*refusal.reasons, *(each for each in request.warnings if each.code is not Code.PROFILE))
    state.journal.refused(
        Decision(pod, container.name, container.id, Class.REFUSED, Trigger.CREATED, reasons)
    )
    changes_the_outlook = was_foreseen or container.name not in pending.get(pod.uid, ())
    state.reservations.add_pending(request)
    if changes_the_outlook and len(pending) <= MAX_PENDING:
        state.lookahead.start_over()
