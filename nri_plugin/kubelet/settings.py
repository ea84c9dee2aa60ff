"""Reads kubelet's settings: from kubelet itself if it answers, and otherwise from its flags and files."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from nri_plugin.kubelet.cpusets import crio_cpus, kubepods_cpus
from nri_plugin.kubelet.files import NodeFiles
from nri_plugin.kubelet.flags import MICROK8S_ARGS, KubeletProcess, parse_flags, service_flags
from nri_plugin.kubelet.live import LiveSettings
from nri_plugin.kubelet.podresources import SOCKET, socket_of
from nri_plugin.kubelet.rancher import is_rancher, kubelet_args
from nri_plugin.model.kubelet import KubeletSettings
from nri_plugin.topology.cpuset import EMPTY, CpuSet

DEFAULT_ROOT_DIR = "/var/lib/kubelet"
START_SECONDS = 10.0  # how long the first reading waits for /configz, if no file can stand in for it

# Where distributions keep these. They are tried only if kubelet's flags do not say.
_ROOT_DIRS = (DEFAULT_ROOT_DIR, "/var/lib/k0s/kubelet", "/var/snap/microk8s/common/var/lib/kubelet")
CONFIG_FILES = (
    "/var/lib/kubelet/config.yaml",  # kubeadm
    "/etc/kubernetes/kubelet.yaml",  # Talos
    "/etc/kubernetes/kubelet-config.yaml",  # Kubespray
    "/etc/kubernetes/kubelet/config.json",  # EKS
    "/etc/kubernetes/kubelet/kubelet-config.json",  # EKS on Amazon Linux 2
    "/etc/kubernetes/kubelet/config",  # Bottlerocket
    "/home/kubernetes/kubelet-config.yaml",  # GKE
    "/run/k0s/kubelet/config.yaml",
    "/var/lib/k0s/kubelet-config.yaml",  # older k0s
    "/etc/kubernetes/kubelet.conf",  # OpenShift; with kubeadm, this is a kubeconfig
)
_DROP_IN_DIRS = (
    "/etc/kubernetes/kubelet.conf.d",
    "/etc/kubernetes/kubelet/config.json.d",
    "/etc/openshift/kubelet.conf.d",
    "/var/lib/rancher/k3s/agent/etc/kubelet.conf.d",
    "/var/lib/rancher/rke2/agent/etc/kubelet.conf.d",
)
_KEYS_OF_FLAGS = {
    "reserved-cpus": "reservedSystemCPUs",
    "cpu-manager-policy": "cpuManagerPolicy",
    "memory-manager-policy": "memoryManagerPolicy",
    "topology-manager-policy": "topologyManagerPolicy",
    "topology-manager-scope": "topologyManagerScope",
    "cgroup-driver": "cgroupDriver",
    "kube-reserved": "kubeReserved.cpu",
    "system-reserved": "systemReserved.cpu",
}

T = TypeVar("T")


@dataclass(frozen=True)
class KubeletFacts(KubeletSettings):
    """kubelet's settings, with what `doctor` and the Warnings say about where they came from."""

    reserved_millicpu: int = 0  # kubeReserved and systemReserved together
    cgroup_driver: str = ""  # empty if no setting names it
    root_dir: str = DEFAULT_ROOT_DIR
    evident: bool = False  # there is some sign of a kubelet
    config_seen: bool = False  # if not, the reservations are unknown rather than absent
    policy_seen: bool = False  # the CPU policy in force is known, even if the config is not
    sources: tuple[str, ...] = ()  # what was read
    problems: tuple[str, ...] = ()  # what is there but could not be used
    stale: tuple[str, ...] = ()  # files that are mounted alone, and have been replaced on the node
    configz_failure: str = ""

    def for_placement(self) -> KubeletSettings:
        return KubeletSettings(**{name: getattr(self, name) for name in KubeletSettings.__dataclass_fields__})


def read_kubelet(host_root: Path) -> KubeletFacts:
    """Read kubelet's settings once. Never raises."""
    return KubeletReader(host_root).read()


def find_root_dir(host_root: Path) -> str:
    """Return kubelet's root directory, without asking kubelet."""
    files = NodeFiles(host_root)
    return _root_dir(files, _flags(files, KubeletProcess(host_root).command_line())[0])


class KubeletReader:
    """Reads kubelet's settings again and again, and keeps what is out of sight while kubelet restarts."""

    def __init__(self, host_root: Path) -> None:
        self._host_root = host_root
        self._process = KubeletProcess(host_root)
        socket = socket_of(host_root, find_root_dir(host_root))
        self._live = LiveSettings(host_root, socket, _KEYS_OF_FLAGS.values())
        self._reserved = EMPTY

    @property
    def due(self) -> bool:
        """Whether kubelet has restarted, or should be asked again. This is cheap to read."""
        return self._live.due

    def wait(self) -> KubeletFacts:
        """Read the settings, waiting a short while if they are unknown and /configz may yet answer."""
        deadline = time.monotonic() + START_SECONDS
        while True:
            facts = self.read()
            if (
                facts.config_seen
                or not self._live.failure
                or self._live.refused
                or time.monotonic() > deadline
            ):
                return facts
            time.sleep(0.25)

    def read(self) -> KubeletFacts:
        """Blocks. Never raises."""
        live, files = self._live, NodeFiles(self._host_root)
        command_line = self._process.command_line()
        flags, all_flags_seen = _flags(files, command_line)
        root_dir = _root_dir(files, flags)
        # kubelet will not start while a checkpoint and its config name different policies.
        states = {each: files.settings(f"{root_dir}/{each}_manager_state") for each in ("cpu", "memory")}
        live.refresh(ask_policies=not states["cpu"])

        if live.current:
            files, states = NodeFiles(self._host_root), {}
            files.sources.append("kubelet's /configz")
            settings, config_seen = live.config, True
        else:
            config = _config(files, flags)
            # k3s writes a config for kubelet, but its flags come from elsewhere.
            config_seen = all_flags_seen or (bool(config) and (bool(command_line) or not is_rancher(files)))
            # An earlier answer is the best guess while kubelet restarts, or if nothing else is known.
            earlier = {} if live.refused and config_seen else live.config
            settings = earlier | live.policies | config | _settings_of_flags(flags)
            config_seen |= bool(earlier) and not live.refused
            files.sources += ["kubelet's PodResources API"] if live.policies else []

        def value(key: str, parse: Callable[[str], T]) -> T:
            try:
                return parse(settings.get(key, "").strip())
            except (ValueError, ArithmeticError):
                files.problems.append(f"kubelet's {key} cannot be understood")
                return parse("")

        def cpus(what: str, read: Callable[[Path], T]) -> T | None:
            try:
                return read(self._host_root)
            except (OSError, ValueError, AttributeError) as error:
                files.problems.append(f"{what} cannot be read: {error}")
                return None

        def is_static(manager: str) -> bool:
            key, state = f"{manager}ManagerPolicy", states.get(manager, {})
            in_force = state.get("policyName", "").lower(), None if live.current else live.policies.get(key)
            return "static" in (*in_force, value(key, str.lower))

        # kubelet reads its config only as it starts, so a file that breaks later changes nothing.
        reserved = value("reservedSystemCPUs", CpuSet.parse)
        self._reserved = reserved or (self._reserved if files.problems else EMPTY)
        return KubeletFacts(
            reserved_cpus=self._reserved,
            reserved_millicpu=value("kubeReserved.cpu", _millicpu) + value("systemReserved.cpu", _millicpu),
            static_cpu_policy=is_static("cpu"),
            static_memory_policy=is_static("memory"),
            topology_policy=value("topologyManagerPolicy", str.lower) or ("none" if config_seen else ""),
            topology_scope=value("topologyManagerScope", str.lower) or ("container" if config_seen else ""),
            cgroup_driver=value("cgroupDriver", str.lower),
            cpus=cpus("the cpuset of kubepods", kubepods_cpus),
            runtime_cpus=cpus("CRI-O's config", crio_cpus) or EMPTY,
            root_dir=root_dir,
            evident=bool(files.sources or live.failure) or is_rancher(files),
            config_seen=config_seen,
            policy_seen=bool(config_seen or live.policies or states["cpu"]),
            sources=tuple(files.sources),
            problems=tuple(files.problems),
            stale=tuple(files.stale),
            configz_failure=str(live.failure or ""),
        )


def _flags(files: NodeFiles, command_line: str) -> tuple[dict[str, str], bool]:
    """Return kubelet's flags, and whether they are known to be all that it has."""
    if command_line:
        files.sources.append("kubelet's command line")
        return parse_flags(command_line), "config" not in parse_flags(command_line)
    flags, args = service_flags(files), kubelet_args(files)
    flags |= parse_flags(" ".join(f"--{arg}" for arg in args or ()))
    return flags, args is not None or MICROK8S_ARGS in files.sources


def _root_dir(files: NodeFiles, flags: dict[str, str]) -> str:
    named = flags.get("root-dir")
    if named and files.exists(named):
        return named
    in_use = (
        each
        for each in _ROOT_DIRS
        for sign in (SOCKET, "cpu_manager_state")
        if files.exists(f"{each}/{sign}")
    )
    return next(in_use, named or DEFAULT_ROOT_DIR)


def _config(files: NodeFiles, flags: dict[str, str]) -> dict[str, str]:
    """Return the config file's settings, with those of its drop-ins over them."""
    paths = [flags["config"]] if flags.get("config") else CONFIG_FILES
    settings = next(
        (each for each in map(files.settings, paths) if each and each.get("kind") != "Config"), {}
    )
    if flags.get("config"):
        files.expect(flags["config"])
    for directory in [flags["config-dir"]] if flags.get("config-dir") else _DROP_IN_DIRS:
        for drop_in in files.matching(directory, "**/*.conf"):
            settings |= files.settings(drop_in)
    return settings


def _settings_of_flags(flags: dict[str, str]) -> dict[str, str]:
    settings = {key: flags[flag] for flag, key in _KEYS_OF_FLAGS.items() if flag in flags}
    for key in settings.keys() & {"kubeReserved.cpu", "systemReserved.cpu"}:
        settings[key] = dict(pair.partition("=")[::2] for pair in settings[key].split(",")).get("cpu", "")
    return settings


def _millicpu(quantity: str) -> int:
    return int(float(quantity[:-1]) if quantity.endswith("m") else float(quantity or 0) * 1000 + 0.5)
