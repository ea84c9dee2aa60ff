"""Turns a node's state into the versioned data that it publishes.

It leaves the node, so it holds only what placement and its reports need. Of a pod that neither has nor
wants a place of its own, that is its names and its CPU request: no labels, annotations or memory.
"""

from collections import Counter
from dataclasses import replace

import msgspec
from msgspec import Raw

from nri_plugin.engine.abridge import abridged, known_settings
from nri_plugin.engine.containers import RunningContainer
from nri_plugin.engine.decisions import remarks_on, unmanaged_cpus
from nri_plugin.engine.pods import one_each
from nri_plugin.engine.state import State
from nri_plugin.formats.node_state import (
    VERSION,
    ContainerState,
    NodeState,
    PodState,
    ReasonStates,
    SizeState,
)
from nri_plugin.model.config import Config
from nri_plugin.model.devices import tidied
from nri_plugin.model.pod import Pod, Resources
from nri_plugin.model.pod_spec import requests_of
from nri_plugin.model.reasons import Reason
from nri_plugin.topology.machine import Machine, Node

_MEMORY_BITS = 11


def export(node: State) -> NodeState:
    pods: dict[str, PodState] = {}

    def entry(pod: Pod, located: bool = False) -> PodState:
        if not (state := pods.get(pod.uid)):
            watched = node.env.probes.manifest(pod.uid) is not None
            state = pods[pod.uid] = PodState(pod.uid, pod.namespace, pod.name, pod.qos, watched=watched)
        if located and not state.located:
            state.located, state.handler, state.total = True, pod.runtime_handler, _size(pod.total)
            state.labels = {key: value for key, value in sorted(pod.labels.items()) if _is_own_label(key)}
            state.annotations = known_settings(dict(sorted(pod.annotations.items())))
            if (around := node.env.namespace_labels(pod)) is not None:
                state.namespace_labels = node.env.config.profile_index.tested_of(around)
        return state

    for pod in one_each(node.sandboxes.by_id.values()):
        entry(pod)
    for running in node.containers.by_id.values():
        entry(running.pod, running.grant.request.located).containers.append(_running(running, node))
    for refusal in node.journal.refusals():
        entry(refusal.pod).refused[refusal.container] = _notes(refusal.reasons)
    reservations = node.ledger.reservations
    for uid, state in pods.items():
        state.stopped = {name: last.spelled() for name, last in reservations.stopped_of(uid).items()}
        state.earmarked, state.for_replicas = (
            str(reservations.earmark_of(uid)),
            str(reservations.kept_for_replicas(uid)),
        )

    has_pages = any(any(each.hugepages.values()) for each in node.env.domains.machine.nodes)
    free_pages = node.env.probes.free_hugepages() if has_pages else {}
    devices = node.ledger.devices
    return NodeState(
        VERSION,
        _raw(_rounded(node.env.domains.machine)),
        _raw(_settings(node.env.config)),
        _raw(node.env.kubelet),
        node.env.abilities.cgroups,
        str(node.ledger.withheld),
        {id_: dict(pages) for id_, pages in free_pages.items()},
        abridged(list(pods.values())),
        _requested(node),
        node.env.runtime,
        device_stock=tidied(devices.stock),
        free_devices=tidied(devices.free),
        device_holders={
            uid: {name: {} for name in sorted(held)} | tidied(held)
            for uid, held in sorted(devices.holders.items())
        },
        unlocated_devices=devices.unlocated,
        claimable_devices={driver: dict(nodes) for driver, nodes in devices.claimable.items()},
    )


def _requested(node: State) -> dict[str, int]:
    """Return all pods' requests: by their specs, or else by what their containers count for."""
    total = sum(
        (requests_of(each.spec) for each in node.env.probes.manifests() if not each.mirror), Counter[str]()
    )
    total["pods"] += sum(not node.env.probes.manifest(uid) for uid in node.sandboxes.uids)
    for grant in (running.grant for running in node.containers.by_id.values()):
        if not node.env.probes.manifest(grant.request.pod.uid):
            total.update(cpu=grant.request.resources.millicpu, memory=grant.request.resources.counted_memory)
    return dict(sorted((+total).items()))


def _is_own_label(key: str) -> bool:
    """Return whether a label is the pod's. kubelet adds some to each sandbox that only repeat its names."""
    return not key.startswith(("io.kubernetes.", "io.cri-containerd."))


def _running(running: RunningContainer, node: State) -> ContainerState:
    grant, request = running.grant, running.grant.request
    notes = (*remarks_on(running, node.env), *node.notes.get(running.container.id, {}).values())
    return ContainerState(
        request.name,
        _size(request.resources) if request.located else SizeState(request.resources.millicpu),
        request.mode.name.lower(),
        request.why,
        cpus=str(grant.cpus),
        taken="" if grant.taken == grant.cpus else str(grant.taken),
        held="" if grant.held == grant.taken else str(grant.held),
        mems=str(grant.mems or running.container.mems),
        free_before=None if grant.free_before is None else str(grant.free_before),
        devices=dict(sorted(request.devices.counts.items())),
        notes=_notes(notes),
        unlocated_devices=request.devices.unlocated,
        memory_bound=grant.memory_bound,
        preset=str(running.preset),
        domain=str(grant.domain) if grant.mixed else "",
        runs_on=str(unmanaged_cpus(running, node.ledger, node.env, node.desired.fenced)),
    )


def _size(resources: Resources) -> SizeState:
    pages = {size: limit for size, limit in resources.hugepages.items() if limit}
    return SizeState(
        resources.millicpu, resources.memory, resources.memory_request, pages, resources.limit_millicpu
    )


def _notes(reasons: tuple[Reason, ...]) -> ReasonStates:
    return tuple((reason.code.value, reason.text) for reason in reasons)


def _settings(config: Config) -> dict[str, object]:
    """Return only the keys that are set, so that a new one troubles an older reader only where used."""
    usual = msgspec.to_builtins(Config())
    settings = msgspec.to_builtins(config, order="deterministic")
    return {key: value for key, value in settings.items() if value != usual[key]}


def _rounded(machine: Machine) -> Machine:
    """Round memory down by up to 0.1%, as servers of one model differ by a few pages."""

    def round_down(node: Node) -> Node:
        if not node.memory_bytes:
            return node
        spare_bits = max(0, node.memory_bytes.bit_length() - _MEMORY_BITS)
        return replace(node, memory_bytes=node.memory_bytes >> spare_bits << spare_bits)

    return replace(machine, nodes=tuple(map(round_down, machine.nodes)), pci=())


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value, enc_hook=str))
