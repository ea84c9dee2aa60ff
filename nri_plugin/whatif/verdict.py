"""A pod to be scheduled, and what a node's engine says of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from hashlib import blake2b
from typing import NamedTuple

from nri_plugin.formats.scheduler_hint import HINT_KEY, RETRY_KEY, write_hint
from nri_plugin.model.annotation_keys import concerning_us
from nri_plugin.model.config import Config
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod_spec import PodManifest, as_pod
from nri_plugin.policy.allocator.read import read_request
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.whatif.simulator import PodResult

PREFIX = "nri-topology: "  # of all that we say through kube-scheduler
BEST_SCORE = 10  # kube-scheduler's own limit

_DEFAULTS = Config()


class Candidate:
    """A pod that needs a node. A scheduler hint that it already carries is ignored."""

    def __init__(self, manifest: PodManifest, runtime_handler: str = "") -> None:
        ours = concerning_us(manifest.annotations)
        steering = {
            key: text for key, text in ours.items() if key.strip().lower() not in (HINT_KEY, RETRY_KEY)
        }
        self.manifest = replace(manifest, annotations=steering)
        self.runtime_handler = runtime_handler
        self.brought_hint = HINT_KEY in manifest.annotations

    @cached_property
    def plain(self) -> bool:
        """Whether it would run shared on any node, so that none need be asked."""
        return not self.manifest.annotations and not any(each.located for each in self._requests)

    @cached_property
    def has_requirement(self) -> bool:
        """Whether it would rather wait than run with no place of its own."""
        return any(each.insists or each.requires_place or each.problems for each in self._requests)

    @cached_property
    def shape(self) -> bytes:
        """A digest that is equal for pods that every node treats alike, such as replicas."""
        return self._digest(self.manifest.labels)

    @cached_property
    def unlabelled_shape(self) -> bytes:
        """The shape without labels, for a node on which nothing selects by label."""
        return self.shape if any(each.terms for each in self._requests) else self._digest({})

    @cached_property
    def largest(self) -> int:
        """The most CPUs that one of its containers would have to itself."""
        return max((each.count for each in self._requests if each.mode is Mode.EXCLUSIVE), default=0)

    @cached_property
    def pinnable(self) -> set[str]:
        """The containers that a node with the default config would pin. Another config may not."""
        specs = {each.name for each in self.manifest.spec.containers if each.fixed_cpu}
        return {each.name for each in self._requests if each.mode is Mode.EXCLUSIVE} & specs

    def hint(self, fit: PodResult) -> str:
        """Return the scheduler hint's value. Containers with devices are left to the node."""
        specs = self.manifest.spec.containers
        names = [each.name for each in specs if each.name in fit.plan and not (each.devices or each.claims)]
        return write_hint({name: fit.plan[name] for name in names}) if names else ""

    def _digest(self, labels: Mapping[str, str]) -> bytes:
        pod = self.manifest
        traits = pod.namespace, sorted(labels.items()), sorted(pod.annotations.items()), pod.spec
        return blake2b(ascii((traits, self.runtime_handler)).encode(), digest_size=16).digest()

    @cached_property
    def _requests(self) -> list[Request]:
        pod = as_pod(self.manifest, self.manifest.uid, self.runtime_handler)
        return [
            read_request(pod, each.name, each.resources, _DEFAULTS) for each in self.manifest.spec.containers
        ]


class Verdict(NamedTuple):
    """How well one node suits one pod."""

    score: int = 0  # 0 where that cannot be known
    refusal: str = ""  # why the pod must not go there
    kind: str = ""  # the refusal in a word

    @property
    def tier(self) -> int:
        """The score without the terms' share: unknown, shared, misaligned or aligned."""
        return sum(self.score >= floor for floor in (_FELL_BACK, _MISALIGNED, _ALIGNED))


# The least score of each outcome. Terms add to the last two, but never as far as the next.
_FELL_BACK, _MISALIGNED, _ALIGNED = 1, 2, 7
_TERMS = BEST_SCORE - _ALIGNED

_shared = lru_cache(maxsize=4096)(Verdict)  # thousands of nodes keep a few dozen verdicts each


def judge(fit: PodResult, candidate: Candidate) -> Verdict:
    if fit.refusals:
        first = fit.refusals[0]
        return _shared(0, first.text, first.code.value)
    shared = {each.container for each in fit.decisions if each.class_ is Class.SHARED}
    if fit.fell_back or shared & candidate.pinnable:
        return _shared(_FELL_BACK)
    total = fit.met_weight + fit.missed_weight
    # Any weight met is worth a point, and only all of it the last.
    points = 1 + (_TERMS - 1) * fit.met_weight // total if fit.met_weight else 0 if total else _TERMS
    return _shared((_ALIGNED if fit.aligned else _MISALIGNED) + points)


def unknown(candidate: Candidate, why: str) -> Verdict:
    """Judge a node that cannot be asked. It is a last resort, and closed to a pod with a requirement."""
    return _shared(0, why, "unknown") if candidate.has_requirement else _shared()
