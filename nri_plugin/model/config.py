"""The node's config file."""

import re
from collections.abc import Iterable
from enum import StrEnum
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from nri_plugin.support.documents import describe_text, load_document
from nri_plugin.support.schema import convert
from nri_plugin.support.text import BadInput, quote
from nri_plugin.topology.cpuset import CpuSet

MAX_CONFIG_BYTES = 1 << 20

# No dash, which systemd reads as a parent slice, and no cgroup that others manage.
_CGROUP_NAME = re.compile(r"(?!(kubepods|kubelet|system|user|init|machine)$)[a-z][a-z0-9_]{0,63}")
_PERCENT = re.compile(r"([0-9]{1,2}(?:\.[0-9]+)?) *%|0")
_WILDCARDS = re.compile(r"[*?]|\[.*", re.DOTALL)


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


class Config(_Section, frozen=True):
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

    def __post_init__(self) -> None:
        try:
            self.listed_reserved_cpus()
        except ValueError as error:
            raise ValueError(f"reservedCPUs is not a cpulist: {error}") from None
        if not _PERCENT.fullmatch(self.memory_headroom):
            raise ValueError(
                f"memoryHeadroom cannot be {quote(self.memory_headroom)}: write a percentage, as in 5%"
            )

    def listed_reserved_cpus(self) -> CpuSet | None:
        listed = self.reserved_cpus
        if listed is None:
            return None
        return CpuSet.parse(",".join(map(str, listed)) if isinstance(listed, tuple) else str(listed))

    @property
    def headroom(self) -> float:
        return float(self.memory_headroom.rstrip("% ")) / 100

    def trusts(self, namespace: str) -> bool:
        return matches_any(namespace, self.trusted_namespaces)


def matches_any(name: str, globs: Iterable[str]) -> bool:
    # To compile every glob of a long list would take seconds, in the middle of a reply.
    return any(fnmatchcase(name, glob) for glob, plain in _with_plain_parts(tuple(globs)) if plain in name)


@lru_cache(maxsize=64)
def _with_plain_parts(globs: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return each glob, with a stretch of it that every name that it matches must contain."""
    # Kubernetes' names are lower case, so a capital in a glob can only be a slip.
    return [(glob, max(_WILDCARDS.split(glob), key=len)) for glob in map(str.lower, globs)]


def parse_config(source: bytes | str) -> Config:
    """Parse a config file. Raises BadInput, naming the key at fault."""
    document = load_document(source, MAX_CONFIG_BYTES)
    if not isinstance(document, dict | None):
        found = describe_text(document) if isinstance(document, str) else "a list"
        raise BadInput(f"it must be a mapping of keys to values, such as `reservedCPUs: 0-1`, not {found}")
    return convert(document or {}, Config)
