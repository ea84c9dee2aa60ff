"""How kubelet names its cgroups under each driver."""

import re
from dataclasses import dataclass
from functools import lru_cache

from nri_plugin.model.pod import QoS

_SYSTEMD = re.compile(r"(?:.*/)?((?:\w[\w.]*-)*kubepods)(?:-(burstable|besteffort))?-pod\w+\.slice", re.ASCII)
_CGROUPFS = re.compile(r"/?((?:\w[\w.-]*/)*kubepods)(?:/(burstable|besteffort))?/pod[\w-]+", re.ASCII)
_QOS = {None: QoS.GUARANTEED, "burstable": QoS.BURSTABLE, "besteffort": QoS.BEST_EFFORT}


def slice_path(unit: str) -> str:
    """Return a slice's path: `a-b.slice` lives at `/a.slice/a-b.slice`."""
    parts = unit.removesuffix(".slice").split("-")
    return "".join(f"/{'-'.join(parts[: depth + 1])}.slice" for depth in range(len(parts)))


def cgroup_of(cgroups_path: str) -> str:
    """Return the cgroup that an OCI cgroups path names, or "". Under systemd it is `slice:prefix:name`."""
    match cgroups_path.split(":"):
        case [parent, prefix, name] if parent.endswith(".slice"):
            cgroup = f"{slice_path(parent.rpartition('/')[2])}/{prefix}-{name}.scope"
        case _:
            cgroup = cgroups_path
    return cgroup if cgroup.startswith("/") and ".." not in cgroup.split("/") and "\0" not in cgroup else ""


@dataclass(frozen=True)
class Hierarchy:
    """kubelet's cgroup tree. Paths start with a slash, at the root of the cgroup file system."""

    systemd: bool
    kubepods: str

    @property
    def qos_parents(self) -> tuple[str, str]:
        """The parents of all Burstable and of all BestEffort pods."""
        if self.systemd:
            stem = self.kubepods.rpartition("/")[2].removesuffix(".slice")
            return slice_path(f"{stem}-burstable"), slice_path(f"{stem}-besteffort")
        return f"{self.kubepods}/burstable", f"{self.kubepods}/besteffort"

    def top_level(self, name: str) -> str:
        return f"/{name}.slice" if self.systemd else f"/{name}"

    def container_path(self, name: str, container_id: str, old_path: str) -> str:
        """Return the OCI cgroups path that puts a container directly in the top-level cgroup `name`."""
        if self.systemd:
            scope = old_path.partition(":")[2] or f"cri-containerd:{container_id}"
            return f"{name}.slice:{scope}"
        return f"/{name}/{old_path.rpartition('/')[2] or container_id}"


@dataclass(frozen=True, slots=True)
class PodCgroup:
    """What the name of a pod's cgroup tells."""

    hierarchy: Hierarchy
    qos: QoS
    path: str


_hierarchy = lru_cache(maxsize=4)(Hierarchy)  # one object for all of a node's pods


@lru_cache(maxsize=2048)
def parse_pod_cgroup(cgroup_parent: str) -> PodCgroup | None:
    """Parse the name of a pod's cgroup. None if kubelet would not have named it so."""
    if match := _SYSTEMD.fullmatch(cgroup_parent):
        path = slice_path(cgroup_parent.rpartition("/")[2])
        return PodCgroup(_hierarchy(True, slice_path(match[1])), _QOS[match[2]], path)
    if match := _CGROUPFS.fullmatch(cgroup_parent):
        return PodCgroup(_hierarchy(False, f"/{match[1]}"), _QOS[match[2]], "/" + cgroup_parent.lstrip("/"))
    return None


def qos_of(cgroup_parent: str) -> QoS:
    """Return a pod's QoS class. One outside kubelet's tree counts as Burstable, and so is not pinned."""
    cgroup = parse_pod_cgroup(cgroup_parent)
    return cgroup.qos if cgroup else QoS.BURSTABLE


def top_level_of(container_path: str) -> str:
    """Return the name of the top-level cgroup that directly holds a container, or "" if it sits deeper."""
    match = re.fullmatch(r"(\w+)\.slice:.*|/(\w+)(?:\.slice)?/[^/]+", container_path, re.ASCII)
    return (match[1] or match[2]) if match else ""
