"""The node's config file."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from nri_plugin.model.pod import Pod
from nri_plugin.model.profiles import Profile, ProfileIndex
from nri_plugin.model.selectors import matches_any, selects
from nri_plugin.support.documents import describe_text, load_document
from nri_plugin.support.schema import convert
from nri_plugin.support.text import BadInput, quote
from nri_plugin.topology.cpuset import CpuSet

MAX_CONFIG_BYTES = 1 << 20

# No dash, which systemd reads as a parent slice, and no cgroup that others manage.
_CGROUP_NAME = re.compile(r"(?!(kubepods|kubelet|system|user|init|machine)$)[a-z][a-z0-9_]{0,63}")
_PERCENT = re.compile(r"([0-9]{1,2}(?:\.[0-9]+)?) *%|0")
_PROFILE_PATH = re.compile(r"profiles\[([0-9]+)\]")


class Exclusive(StrEnum):
    """Which of the containers that could be pinned are: all, or those that ask."""

    AUTO = "auto"
    ANNOTATED = "annotated"


class Alignment(StrEnum):
    """How tight every pinned container must be, in the words of kubelet's topology manager."""

    BEST_EFFORT = "best-effort"
    RESTRICTED = "restricted"
    SINGLE_NUMA_NODE = "single-numa-node"


class Fence(StrEnum):
    """How shared containers are kept off pinned CPUs: by their parent cgroups, or one by one."""

    AUTO = "auto"
    PER_CONTAINER = "per-container"


class Adopt(StrEnum):
    """What is done with a container that runs unpinned and could be pinned."""

    CPUS = "cpus"
    REPORT = "report"


class _Section(Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    pass


class PlatformPods(_Section, frozen=True):
    """Pods for which all of the given conditions hold."""

    namespaces: tuple[str, ...] = ()
    namespace_labels: dict[str, str] = field(default_factory=dict)
    match_labels: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not (self.namespaces or self.namespace_labels):
            raise ValueError(
                "needs namespaces or namespaceLabels: a pod's own labels cannot make it platform"
            )


class Platform(_Section, frozen=True):
    """Pods that run in a cgroup of their own, on the reserved CPUs."""

    cgroup: str = "platform"
    weight: Annotated[int, Meta(ge=1, le=10_000)] | Literal["auto"] = "auto"
    pods: tuple[PlatformPods, ...] = ()

    def __post_init__(self) -> None:
        if not _CGROUP_NAME.fullmatch(self.name):
            raise ValueError(
                f"cgroup cannot be {quote(self.cgroup)}: use letters, digits and underscores, "
                "and a name that neither kubelet nor systemd uses"
            )

    @property
    def name(self) -> str:
        """The cgroup's name without either driver's decoration."""
        return self.cgroup.lower().removeprefix("/").removesuffix(".slice")


class Locality(_Section, frozen=True):
    """Keeps ordinary pods in few L3 caches, by what they use."""

    enabled: bool = False
    holdout: str | Literal[0] = "0%"

    def __post_init__(self) -> None:
        if not re.fullmatch(rf"{_PERCENT.pattern}|100 *%", str(self.holdout)):
            raise ValueError(f"holdout cannot be {quote(self.holdout)}: write a percentage, as in 10%")

    @property
    def held_out(self) -> float:
        """The share of ordinary pods that is left alone."""
        return float(str(self.holdout).rstrip("% ")) / 100


class Config(_Section, frozen=True, dict=True):
    """nri-topology's settings for one node."""

    reserved_cpus: str | int | tuple[str | int, ...] | None = field(default=None, name="reservedCPUs")
    reserved_cores: Annotated[int, Meta(ge=0)] | None = None
    strict_reservation: bool = False
    exclusive: Exclusive = Exclusive.AUTO
    alignment: Alignment = Alignment.BEST_EFFORT
    whole_cores: bool = False
    memory_headroom: str = "5%"
    lift_quota: bool = True
    fence: Fence = Fence.AUTO
    fence_host_services: bool = False
    trusted_namespaces: tuple[str, ...] = ("kube-system",)
    sandboxed_runtimes: tuple[str, ...] = ("kata*", "runsc*", "gvisor*")
    adopt: Adopt = Adopt.CPUS
    dry_run: bool = False
    node_resource_topology: bool = False
    platform: Platform = field(default_factory=Platform)
    publish_state: bool = False
    strict_memory: bool = False
    locality: Locality = field(default_factory=Locality)
    profiles: tuple[Profile, ...] = ()

    def __post_init__(self) -> None:
        try:
            self.listed_reserved_cpus()
        except ValueError as error:
            raise ValueError(f"reservedCPUs is not a cpulist: {error}") from None
        if not _PERCENT.fullmatch(self.memory_headroom):
            raise ValueError(
                f"memoryHeadroom cannot be {quote(self.memory_headroom)}: write a percentage, as in 5%"
            )
        for name, count in Counter(each.name for each in self.profiles).items():
            if count > 1:
                raise ValueError(f"{count} profiles are named {quote(name)}: give each its own name")

    def listed_reserved_cpus(self) -> CpuSet | None:
        listed = self.reserved_cpus
        if listed is None:
            return None
        return CpuSet.parse(",".join(map(str, listed)) if isinstance(listed, tuple) else str(listed))

    @property
    def headroom(self) -> float:
        return float(self.memory_headroom.rstrip("% ")) / 100

    @cached_property
    def profile_index(self) -> ProfileIndex:
        return ProfileIndex(self.profiles)

    @cached_property
    def namespace_label_keys(self) -> frozenset[str]:
        """The labels of namespaces that it tests."""
        tests = [each.namespace_labels for each in self.profiles]
        return frozenset[str]().union(*tests, *(each.namespace_labels for each in self.platform.pods))

    def trusts(self, namespace: str) -> bool:
        return matches_any(namespace, self.trusted_namespaces)


def is_platform(
    pod: Pod, platform: Platform, namespace_labels: Callable[[str], Mapping[str, str] | None]
) -> bool | None:
    """Return whether it is a platform pod, or None if that depends on namespace labels not yet known."""
    answer: bool | None = False
    for entry in platform.pods:
        if entry.namespaces and not matches_any(pod.namespace, entry.namespaces):
            continue
        if not selects(pod.labels, entry.match_labels):
            continue
        labels = namespace_labels(pod.namespace) if entry.namespace_labels else {}
        if labels is None:
            answer = None
        elif selects(labels, entry.namespace_labels):
            return True
    return answer


def parse_config(source: bytes | str) -> Config:
    """Parse a config file, or raise BadInput. Only `read_config` also checks profiles' settings."""
    document = load_document(source, MAX_CONFIG_BYTES)
    if not isinstance(document, dict | None):
        found = describe_text(document) if isinstance(document, str) else "a list"
        raise BadInput(f"it must be a mapping of keys to values, such as `reservedCPUs: 0-1`, not {found}")
    try:
        return convert(document or {}, Config)
    except BadInput as error:
        raise BadInput(f"{error}{_profile_names(str(error), document or {})}") from None


def _profile_names(message: str, document: Mapping[str, Any]) -> str:
    """Return an ending for the message that names the profiles whose numbers it gives."""
    entries, numbers = document.get("profiles"), set(map(int, _PROFILE_PATH.findall(message)))
    return "".join(
        f"; profiles[{number}] is {quote(entry['name'])}"
        for number, entry in enumerate(entries if isinstance(entries, list) else ())
        if number in numbers and isinstance(entry, dict) and entry.get("name")
    )
