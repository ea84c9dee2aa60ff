"""kubelet's settings, as far as its files and command line can be seen under the host's root."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from nri_plugin.kubelet.cpusets import crio_cpus, kubepods_cpus
from nri_plugin.kubelet.files import NodeFiles
from nri_plugin.kubelet.rancher import is_rancher, kubelet_args
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.topology.cpuset import EMPTY, CpuSet

DEFAULT_ROOT_DIR = "/var/lib/kubelet"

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
_UNIT_DIRS = ("/usr/lib/systemd/system", "/etc/systemd/system")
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
    """What was found of kubelet's settings, and where."""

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
    runtime_cpus: CpuSet = EMPTY  # where CRI-O puts containers of its own accord
    evident: bool = False  # there is some sign of a kubelet

    def for_placement(self) -> KubeletSettings:
        return KubeletSettings(
            self.reserved_cpus,
            self.static_cpu_policy,
            self.cpus,
            self.topology_policy,
            self.runtime_cpus,
            self.static_memory_policy,
        )


def read_kubelet(host_root: Path) -> KubeletFacts:
    """Never raises."""
    return next(follow_kubelet(host_root))


def follow_kubelet(host_root: Path) -> Iterator[KubeletFacts]:
    """A fresh reading each time. While kubelet restarts, its last command line still holds."""
    pid = command_line = ""
    reserved = EMPTY
    while True:
        if not (pid and _is_kubelet(host_root, pid)):  # a search reads a file for each process on the node
            pid = _find_kubelet(host_root)
        command_line = (pid and _process_file(host_root, pid, "cmdline").replace("\0", " ")) or command_line
        facts = _read_facts(host_root, command_line)
        # kubelet reads its config only as it starts, so a file that breaks later changes nothing.
        reserved = facts.reserved_cpus or (reserved if facts.problems else EMPTY)
        yield replace(facts, reserved_cpus=reserved)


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
    reader = NodeFiles(host_root)
    flags = _flags(reader, command_line)
    args = None if command_line else kubelet_args(reader)
    flags |= _parse_flags(" ".join(f"--{arg}" for arg in args or ()))
    settings = _config(reader, flags)
    # k3s writes a config for kubelet, but its flags come from elsewhere.
    hidden_flags = not command_line and args is None and is_rancher(reader)
    config_seen = (bool(settings) or args is not None) and not hidden_flags
    settings |= _settings_of_flags(flags)
    root_dir = flags.get("root-dir") or DEFAULT_ROOT_DIR

    def value(key: str, parse: Callable[[str], T]) -> T:
        try:
            return parse(settings.get(key, "").strip())
        except (ValueError, ArithmeticError):
            reader.problems.append(f"kubelet's {key} cannot be understood")
            return parse("")

    def cpus(what: str, read: Callable[[Path], T]) -> T | None:
        try:
            return read(host_root)
        except (OSError, ValueError, AttributeError) as error:
            reader.problems.append(f"{what} cannot be read: {error}")
            return None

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
        cpus=cpus("the cpuset of kubepods", kubepods_cpus),
        runtime_cpus=cpus("CRI-O's config", crio_cpus) or EMPTY,
        evident=bool(command_line or reader.sources) or hidden_flags,
        root_dir=root_dir,
        config_seen=config_seen,
        state_seen=f"{root_dir}/cpu_manager_state" in reader.sources,
        sources=tuple(reader.sources),
        problems=tuple(reader.problems),
    )


def _millicpu(quantity: str) -> int:
    return int(float(quantity[:-1]) if quantity.endswith("m") else float(quantity or 0) * 1000 + 0.5)


def _parse_flags(words: str) -> dict[str, str]:
    return {name.replace("_", "-"): value for name, value in _FLAG.findall(words)}


def _settings_of_flags(flags: dict[str, str]) -> dict[str, str]:
    settings = {key: flags[flag] for flag, key in _KEYS_OF_FLAGS.items() if flag in flags}
    for key in settings.keys() & {"kubeReserved.cpu", "systemReserved.cpu"}:
        settings[key] = dict(pair.partition("=")[::2] for pair in settings[key].split(",")).get("cpu", "")
    return settings


def _flags(files: NodeFiles, command_line: str) -> dict[str, str]:
    """Those of the running kubelet, or else those that its unit is likely to give it."""
    if command_line:
        files.sources.append("kubelet's command line")
        return _parse_flags(command_line)
    patterns = "kubelet.service", "kubelet.service.d/*.conf"
    units = [path for pattern in patterns for each in _UNIT_DIRS for path in files.matching(each, pattern)]
    text = "\n".join(map(files.uncommented, [*units, *_FLAG_FILES]))
    return {name: value for name, value in _parse_flags(text).items() if "$" not in value}


def _config(files: NodeFiles, flags: dict[str, str]) -> dict[str, str]:
    paths = [flags["config"]] if flags.get("config") else CONFIG_FILES
    settings = next(filter(None, map(files.settings, paths)), {})
    if flags.get("config"):
        files.expect(flags["config"])
    for directory in [flags["config-dir"]] if flags.get("config-dir") else _DROP_IN_DIRS:
        for drop_in in files.matching(directory, "**/*.conf"):
            settings |= files.settings(drop_in)
    return settings
