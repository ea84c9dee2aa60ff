"""Verdicts from a node's summary alone. They settle the usual pods on thousands of nodes, with no trial.

An estimate never passes a node that a trial would refuse, nor the reverse, and never scores higher.
"""

from functools import lru_cache
from typing import NamedTuple

from nri_plugin.engine.capacity import Capacity
from nri_plugin.model.config import Config
from nri_plugin.model.pod import Pod, QoS, Resources
from nri_plugin.model.reasons import Code
from nri_plugin.policy.allocator.read import read_request
from nri_plugin.policy.request.request import Isolation, Mode, Request
from nri_plugin.policy.rules.pool import Pool
from nri_plugin.policy.search.ideal import ideal_for_cpus
from nri_plugin.support.text import counted
from nri_plugin.topology.domains import Level
from nri_plugin.whatif.verdict import BEST_SCORE, DEFAULT_CONFIG, MISALIGNED, Candidate, Verdict

_ALIGNED, _PINNED, _PASSES = (Verdict(score, estimated=True) for score in (BEST_SCORE, MISALIGNED, 0))
_USUAL_SETTINGS = read_request(Pod("", "", "", "", QoS.GUARANTEED), "", Resources(), DEFAULT_CONFIG).settings


class Summary(NamedTuple):
    """The little that is kept of every node's model."""

    capacity: Capacity
    config: Config
    label_keys: frozenset[str]  # of the labels that could bear on a new pod's place
    watched_namespaces: frozenset[str]  # those whose pods its pods' terms could select
    missing: frozenset[str]  # the UIDs of bound pods with places that its state does not list at all
    slow: bool  # it has so many containers or terms that a trial takes long
    devices: frozenset[str]  # the resources whose devices it lists


class _Needs(NamedTuple):
    """What a pod asks for under one config."""

    required: list[tuple[Level | None, int]]  # the CPUs that a container must have in one domain, or at all
    refusable: bool
    simple: Request | None  # its one pinned container, if no rule but `align` has a say in the pod's place
    shared_millicpu: int


class Estimator:
    """Estimates one pod's verdicts."""

    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        self._needs: dict[int, _Needs] = {}  # by the identity of a config, which the candidate keeps alive

    def __call__(self, summary: Summary) -> Verdict | None:
        """Return None if it takes a trial."""
        if not (needs := self._needs.get(id(summary.config))):
            needs = self._needs[id(summary.config)] = self._read(summary.config)
        capacity, manifest = summary.capacity, self._candidate.manifest
        for level, count in needs.required:
            if capacity.most[level] < count:
                return _too_few(level, count)
        if manifest.namespace in summary.watched_namespaces:
            return None
        if summary.devices and (manifest.claimed or summary.devices & self._candidate.devices):
            return None
        if needs.shared_millicpu:
            capacity = capacity.beside(needs.shared_millicpu)
        if needs.simple and (pinned := _pinned(needs.simple, capacity)):
            return pinned
        return None if needs.refusable else _PASSES

    def _read(self, config: Config) -> _Needs:
        requests = self._candidate.requests(config)
        if self._candidate.may_be_platform(config):
            return _Needs([], True, None, 0)
        located = [each for each in requests if each.located]
        pinned = [each for each in located if each.mode is Mode.EXCLUSIVE]
        required = [(each.align, each.count) for each in pinned if each.insists or each.requires_place]
        usual = all(map(_is_usual, requests))
        refusable = not usual or any(each.insists or each.requires_place for each in requests)
        simple = usual and len(located) == len(pinned) == 1 and not any(each.terms for each in requests)
        shared = sum(each.resources.millicpu for each in requests if not each.located)
        return _Needs(required, refusable, pinned[0] if simple else None, shared)


def _is_usual(request: Request) -> bool:
    """Return whether it has no setting but `align`, `cpus: exclusive` and terms."""
    settings = request.settings | {Pool: "auto"} if Pool.of(request) == "exclusive" else request.settings
    special = request.problems or request.node_insists or request.resources.hugepages
    return not special and request.isolation is Isolation.NEVER and settings == _USUAL_SETTINGS


def _pinned(request: Request, capacity: Capacity) -> Verdict | None:
    """Return its verdict if one NUMA node surely has its CPUs and its memory."""
    count, memory, verdict = request.count, max(1, request.resources.memory), None
    if count > capacity.spare:
        return None
    ideal = ideal_for_cpus(capacity.domains, capacity.pool, count)
    one_l3 = request.align is Level.L3
    for node in capacity.numa:
        if node.memory >= memory and count <= (node.in_one_l3 if one_l3 else node.cpus):
            best = node.in_whole_cores[: 1 if one_l3 else ideal.l3s]
            if best and count <= best[-1] and memory <= node.unkept_memory:
                return _ALIGNED
            verdict = _PINNED
    return verdict


@lru_cache(maxsize=256)
def _too_few(level: Level | None, count: int) -> Verdict:
    if level:
        text = f"align wants {counted(count, 'CPU')} in one {level.noun}, and none has as many free"
        return Verdict(0, text, Code.ALIGNMENT.value, estimated=True)
    text = f"it needs {counted(count, 'exclusive CPU')}, and fewer are free"
    return Verdict(0, text, Code.NO_CPUS.value, estimated=True)
