"""A pod to be scheduled, and what a node's engine says of it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from hashlib import blake2b
from itertools import islice
from math import ceil
from typing import NamedTuple

from nri_plugin.formats.scheduler_hint import HINT_KEY, RETRY_KEY, write_hint
from nri_plugin.model.annotation_keys import is_steering_key
from nri_plugin.model.config import Config, is_platform
from nri_plugin.model.outputs import Class
from nri_plugin.model.pod_spec import PodManifest, as_pod
from nri_plugin.policy.allocator.read import read_request
from nri_plugin.policy.request.request import Mode, Request
from nri_plugin.whatif.simulator import PodResult

PREFIX = "nri-topology: "  # of all that we say through kube-scheduler
DEFAULT_CONFIG = Config()
_TRUSTING = Config(trusted_namespaces=("*",))
MAX_CONFIGS = 32  # that differ in their profiles

# The least score of each outcome. Preferred terms add to the last two, but never as far as the next.
FELL_BACK, MISALIGNED, ALIGNED = 1, 2, 7
BEST_SCORE = 10  # kube-scheduler's own limit
_TERMS = BEST_SCORE - ALIGNED
# Beside its devices a pod counts as aligned, and these are the most that it scores with a lesser flaw.
_SCATTERED_DEVICES, _LOOSE_CPUS = ALIGNED - 2, ALIGNED + 1
_POINTS_A_NODE = 4  # that a pod loses for taking a whole NUMA node's CPUs from idle devices

NamespaceLabels = Callable[[str], Mapping[str, str] | None]


class Candidate:
    """A pod that needs a node. A scheduler hint that it already carries is ignored.

    `configs` are those of the cluster's nodes, since a config can give settings to a pod that has none.
    `published` is False in a cluster that has no NodePlacements, where no node can tell of its devices.
    """

    def __init__(
        self,
        manifest: PodManifest,
        runtime_handler: str = "",
        configs: Iterable[Config] = (),
        namespace_labels: Mapping[str, str] | None = None,
        published: bool = True,
    ) -> None:
        steering = {
            key: text
            for key, text in manifest.annotations.items()
            if is_steering_key(key) and key.strip().lower() not in (HINT_KEY, RETRY_KEY)
        }
        self.manifest = replace(manifest, annotations=steering)
        self.runtime_handler = runtime_handler
        asking = manifest.spec.containers if published else ()
        self.devices = frozenset([name for each in asking for name in each.devices])
        """The extended resources that it asks for."""
        self.brought_hint = HINT_KEY in manifest.annotations
        self._configs, self._namespace_labels = (
            (DEFAULT_CONFIG, *islice(configs, MAX_CONFIGS)),
            namespace_labels,
        )
        self._read: dict[int, tuple[Config, list[Request]]] = {}  # by the config's identity
        self._shapes: dict[frozenset[str], bytes] = {}

    def requests(self, config: Config) -> list[Request]:
        """Return what each of its containers would ask for on a node with this config."""
        if id(config) not in self._read:
            pod = as_pod(self.manifest, self.manifest.uid, self.runtime_handler)
            read = partial(read_request, pod, config=config, namespace_labels=self._namespace_labels)
            self._read[id(config)] = (
                config,
                [read(e.name, e.resources) for e in self.manifest.spec.containers],
            )
        return self._read[id(config)][1]

    def may_be_platform(self, config: Config) -> bool:
        """Return whether a node with this config might run it as a platform pod, whatever it asks for."""
        pod = as_pod(self.manifest, self.manifest.uid)
        return is_platform(pod, config.platform, lambda _: self._namespace_labels) is not False

    @cached_property
    def plain(self) -> bool:
        """Whether it would run shared on any node, so that none need be asked."""
        if self.devices or self.manifest.annotations:
            return False
        return not (any(e.located or e.problems for e in self._all_requests))

    @cached_property
    def has_requirement(self) -> bool:
        """Whether it would rather wait than run with no place of its own."""
        return any(each.insists or each.requires_place or each.problems for each in self._all_requests)

    @cached_property
    def terms(self) -> int:
        """How many terms its containers have together, under the config that gives them the most."""
        return max(sum(len(each.terms) for each in self.requests(config)) for config in self._term_configs)

    def shape(self, label_keys: frozenset[str]) -> bytes:
        """Return a digest that is equal for pods that a node treats alike, if it reads only these labels."""
        if label_keys not in self._shapes:
            keys, labels = label_keys | self._own_label_keys, self.manifest.labels
            read = sorted((key, labels[key]) for key in keys & labels.keys())
            self._shapes[label_keys] = blake2b(self._digest + ascii(read).encode(), digest_size=16).digest()
        return self._shapes[label_keys]

    def is_like(self, other: "Candidate") -> bool:
        """Return whether the two ask for the same under the same configs, without reading either."""
        same_configs = list(map(id, self._configs)) == list(map(id, other._configs))
        return same_configs and (self.manifest, self._namespace_labels) == (
            other.manifest,
            other._namespace_labels,
        )

    @cached_property
    def full_shape(self) -> bytes:
        return self.shape(frozenset(self.manifest.labels))

    @cached_property
    def pinnable(self) -> set[str]:
        """The containers that a node with the default config would pin. Another config may not."""
        specs = {each.name for each in self.manifest.spec.containers if each.fixed_cpu}
        return {each.name for each in self.requests(DEFAULT_CONFIG) if each.mode is Mode.EXCLUSIVE} & specs

    def hint(self, fit: PodResult) -> str:
        """Return the scheduler hint's value. A container with unknown devices is left to the node."""
        specs = self.manifest.spec.containers
        known = (each.name for each in specs if each.name in fit.devices or not (each.devices or each.claims))
        names = [name for name in known if name in fit.plan]
        return write_hint({name: fit.plan[name] for name in names}) if names else ""

    def hinted(self, hint: str) -> PodManifest:
        """Return the pod as it will be once it is bound with this hint."""
        if not (hint or self.brought_hint):
            return self.manifest
        return replace(self.manifest, annotations={**self.manifest.annotations, HINT_KEY: hint or "{}"})

    @cached_property
    def _digest(self) -> bytes:
        pod, labels = self.manifest, sorted((self._namespace_labels or {}).items())
        traits = pod.namespace, labels, sorted(pod.annotations.items()), pod.spec, self.runtime_handler
        return blake2b(ascii((traits, pod.claimed)).encode(), digest_size=16).digest()

    @cached_property
    def _all_requests(self) -> list[Request]:
        return [each for config in self._configs for each in self.requests(config)]

    @cached_property
    def _own_label_keys(self) -> frozenset[str]:
        return label_keys_of(each for config in self._term_configs for each in self.requests(config))

    @property
    def _term_configs(self) -> tuple[Config, ...]:
        """Terms that name namespaces are read only where the pod's own is trusted, which any node may do."""
        reach_out = any("namespaces" in text for text in self.manifest.annotations.values())
        return (*self._configs, _TRUSTING) if reach_out else self._configs


def label_keys_of(requests: Iterable[Request]) -> frozenset[str]:
    """Return the keys of the labels that these containers' terms read."""
    keys: set[str] = set()
    for term in {term for request in requests for term in request.terms}:
        keys.update(term.labels, term.same_keys, term.different_keys, (each.key for each in term.expressions))
    return frozenset(keys)


class Verdict(NamedTuple):
    """How well one node suits one pod."""

    score: int = 0  # 0 where that cannot be known
    refusal: str = ""  # why the pod must not go there
    kind: str = ""  # the refusal in a word
    term_points: int = 0  # the share of the score that preferred terms have earned
    estimated: bool = False  # no trial was made: whether it passes is sure, but the score may be too low
    risky: bool = False  # kubelet's choice of devices cannot be known, and with some it would not start

    @property
    def tier(self) -> int:
        """The score without the terms' share: unknown, shared, misaligned or aligned."""
        return sum(self.score >= floor for floor in (FELL_BACK, MISALIGNED, ALIGNED))

    @property
    def tie_break(self) -> int:
        """The score in the smallest steps that keep the tiers in order."""
        return max(0, self.tier - 1) + self.term_points


_shared = lru_cache(maxsize=4096)(Verdict)  # thousands of nodes keep a few dozen verdicts each


def judge(fit: PodResult, candidate: Candidate) -> Verdict:
    if fit.refusals:
        first = fit.refusals[0]
        return _shared(0, first.text, first.code.value)
    shared = {each.container for each in fit.decisions if each.class_ is Class.SHARED}
    if fit.fell_back or shared & candidate.pinnable:
        return _shared(FELL_BACK)
    aligned, most = fit.aligned, BEST_SCORE
    if fit.devices:
        aligned = not fit.remote
        most = _SCATTERED_DEVICES if fit.scattered else most if fit.aligned else _LOOSE_CPUS
    if not (total := fit.met_weight + fit.missed_weight):
        spoils = _TERMS if fit.breaks_set else ceil(round(_POINTS_A_NODE * fit.stranded, 6))
        return _shared(min(most, max(ALIGNED, BEST_SCORE - spoils)) if aligned else MISALIGNED)
    # Any weight met is worth a point, and only all of it the last.
    points = 1 + (_TERMS - 1) * fit.met_weight // total if fit.met_weight else 0
    return _shared(min(most, (ALIGNED if aligned else MISALIGNED) + points), "", "", points)


def unknown(candidate: Candidate, why: str) -> Verdict:
    """Judge a node that cannot be asked. It is a last resort, and closed to a pod with a requirement."""
    return _shared(0, why, "unknown") if candidate.has_requirement else _shared()
