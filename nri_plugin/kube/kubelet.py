"""kubelet's settings, as far as its files and command line can be seen under the host's root."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from nri_plugin.policy.documents import load_document
from nri_plugin.policy.pools import Kubelet
from nri_plugin.topology.cpuset import EMPTY, CpuSet

DEFAULT_ROOT_DIR = "/var/lib/kubelet"
MAX_FILE_BYTES = 1 << 20

# Where distributions keep these. They are tried only if kubelet's flags do not say.
CONFIG_FILES = (
    "/var/lib/kubelet/config.yaml",
    "/etc/kubernetes/kubelet.yaml",
    "/etc/kubernetes/kubelet-config.yaml",
    "/etc/kubernetes/kubelet/config.json",
    "/etc/kubernetes/kubelet/kubelet-config.json",
    "/home/kubernetes/kubelet-config.yaml",
)
_DROP_IN_DIRS = (
    "/etc/kubernetes/kubelet.conf.d",
    "/etc/kubernetes/kubelet/config.json.d",
    "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d",
    "/var/lib/rancher/rke2/agent/etc/kubelet.conf.d",
)
_FLAG_FILES = ("/var/lib/kubelet/kubeadm-flags.env", "/etc/default/kubelet", "/etc/sysconfig/kubelet")

_FLAG = re.compile(r"--([a-z_-]+)(?:=|\s+(?!-))[\"']?([^\s\"']*)")
# Anyone can name a process kubelet. The real one is root's, and in no pod's PID namespace.
_IMPOSTOR = re.compile(r"^(?:Uid:\t[1-9]|NSpid:\t[0-9]+\t)", re.MULTILINE)
_KEYS_OF_FLAGS = {
    "reserved-cpus": "reservedSystemCPUs",
    "cpu-manager-policy": "cpuManagerPolicy",
    "memory-manager-policy": "memoryManagerPolicy",
    "topology-manager-policy": "topologyManagerPolicy",
    "cgroup-driver": "cgroupDriver",
    "kube-reserved": "kubeReserved.cpu",
    "system-reserved": "systemReserved.cpu",
}

T = TypeVar("T")


@dataclass(frozen=True)
class KubeletFacts:
    reserved_cpus: CpuSet = EMPTY  # reservedSystemCPUs
    reserved_millicpu: int = 0  # kubeReserved and systemReserved together
    static_cpu_policy: bool = False
    static_memory_policy: bool = False
    cgroup_driver: str = ""  # empty if no setting names it
    root_dir: str = DEFAULT_ROOT_DIR
    config_seen: bool = False  # if not, the reservations are unknown rather than absent
    state_seen: bool = False  # its CPU manager's checkpoint, which names the policy in force
    sources: tuple[str, ...] = ()  # what was read
    problems: tuple[str, ...] = ()  # what is there but could not be used
    topology_policy: str = ""  # empty if it is not to be seen
    cpus: CpuSet | None = None  # all that `kubepods` has; None if it has every CPU, or is not to be seen

    def for_placement(self) -> Kubelet:
        return Kubelet(self.reserved_cpus, self.static_cpu_policy, self.cpus, self.topology_policy)


def read_kubelet(host_root: Path) -> KubeletFacts:
    """Never raises."""
    return next(follow_kubelet(host_root))


def follow_kubelet(host_root: Path) -> Iterator[KubeletFacts]:
    """A fresh reading each time. While kubelet restarts, its last command line still holds."""
    pid = command_line = ""
    while True:
        if not (pid and _is_kubelet(host_root, pid)):  # a search reads a file for each process on the node
            pid = _find_kubelet(host_root)
        command_line = (pid and _process_file(host_root, pid, "cmdline").replace("\0", " ")) or command_line
        yield _read_facts(host_root, command_line)


def _find_kubelet(host_root: Path) -> str:
    with suppress(OSError):
        pids = (each.name for each in (host_root / "proc").iterdir() if each.name.isdecimal())
        return next((pid for pid in pids if _is_kubelet(host_root, pid)), "")
    return ""


def _is_kubelet(host_root: Path, pid: str) -> bool:
    # By its name, as reading the command line of a stuck process can hang.
    named = _process_file(host_root, pid, "comm").strip() == "kubelet"
    return named and not _IMPOSTOR.search(_process_file(host_root, pid, "status"))


def _process_file(host_root: Path, pid: str, name: str) -> str:
    with suppress(OSError):
        return Path(host_root, "proc", pid, name).read_text(errors="replace")
    return ""


def _read_facts(host_root: Path, command_line: str) -> KubeletFacts:
    """As in kubelet, drop-ins beat the config file, and flags beat both."""
    reader = _Reader(host_root)
    flags = reader.flags(command_line)
    settings = reader.config(flags)
    config_seen = bool(settings)
    settings |= _settings_of_flags(flags)
    root_dir = flags.get("root-dir") or DEFAULT_ROOT_DIR

    def value(key: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(settings.get(key, "").strip())
        except (ValueError, ArithmeticError):
            reader.problems.append(f"kubelet's {key} cannot be understood")
            return parse("")

    def is_static(manager: str) -> bool:
        # kubelet will not start while the two disagree, so either one is enough.
        state = reader.settings(f"{root_dir}/{manager}_manager_state")
        return "static" in (state.get("policyName", "").lower(), value(f"{manager}ManagerPolicy", str.lower))

    return KubeletFacts(
        reserved_cpus=value("reservedSystemCPUs", CpuSet.parse),
        reserved_millicpu=value("kubeReserved.cpu", _millicpu) + value("systemReserved.cpu", _millicpu),
        static_cpu_policy=is_static("cpu"),
        static_memory_policy=is_static("memory"),
        topology_policy=value("topologyManagerPolicy", str.lower) or ("none" if config_seen else ""),
        cgroup_driver=value("cgroupDriver", str.lower),
        root_dir=root_dir,
        config_seen=config_seen,
        state_seen=f"{root_dir}/cpu_manager_state" in reader.sources,
        sources=tuple(reader.sources),
        problems=tuple(reader.problems),
    )


def under(host_root: Path, path: str) -> Path:
    """Where a path of the node is seen."""
    return host_root / posixpath.normpath(f"/{path}").lstrip("/")


def _millicpu(quantity: str) -> int:
    return int(float(quantity[:-1]) if quantity.endswith("m") else float(quantity or 0) * 1000 + 0.5)


def _parse_flags(words: str) -> dict[str, str]:
    return {name.replace("_", "-"): value for name, value in _FLAG.findall(words)}


def _settings_of_flags(flags: dict[str, str]) -> dict[str, str]:
    settings = {key: flags[flag] for flag, key in _KEYS_OF_FLAGS.items() if flag in flags}
    for key in settings.keys() & {"kubeReserved.cpu", "systemReserved.cpu"}:
        settings[key] = dict(pair.partition("=")[::2] for pair in settings[key].split(",")).get("cpu", "")
    return settings


def _flatten(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """With keys such as `kubeReserved.cpu`, a drop-in merges in by a plain update."""
    for key, value in mapping.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif not isinstance(value, list):
            yield prefix + key, value or ""


class _Reader:
    def __init__(self, host_root: Path) -> None:
        self._root = Path(os.path.realpath(host_root))
        self.sources: list[str] = []
        self.problems: list[str] = []

    def flags(self, command_line: str) -> dict[str, str]:
        """Those of the running kubelet, or else those that its unit is likely to give it."""
        if command_line:
            self.sources.append("kubelet's command line")
            return _parse_flags(command_line)
        text = b"\n".join(map(self._read, _FLAG_FILES)).decode(errors="replace")
        return _parse_flags(re.sub(r"#.*", "", text))

    def config(self, flags: dict[str, str]) -> dict[str, str]:
        files = [flags["config"]] if flags.get("config") else CONFIG_FILES
        settings = next(filter(None, map(self.settings, files)), {})
        for directory in [flags["config-dir"]] if flags.get("config-dir") else _DROP_IN_DIRS:
            with suppress(OSError):
                for drop_in in sorted(under(self._root, directory).rglob("*.conf")):
                    settings |= self.settings(f"/{drop_in.relative_to(self._root).as_posix()}")
        return settings

    def settings(self, path: str) -> dict[str, str]:
        try:
            document = load_document(self._read(path), MAX_FILE_BYTES, lenient=True)
        except ValueError as error:
            self.problems.append(f"{path} cannot be used: {error}")
            return {}
        if not isinstance(document, dict | None):
            self.problems.append(f"{path} cannot be used: it is not a mapping of keys to values")
            return {}
        return dict(_flatten(document or {}))

    def _read(self, path: str) -> bytes:
        file = Path(os.path.realpath(under(self._root, path)))
        try:
            if not file.is_relative_to(self._root):
                self.problems.append(f"{path} is a link that leads out of the host's root")
            elif file.is_file():
                with file.open("rb") as stream:
                    self.sources.append(path)
                    return stream.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            self.problems.append(f"{path} cannot be read: {error.strerror}")
        return b""
