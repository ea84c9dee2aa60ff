"""Finds kubelet's command-line flags: in its process, or else in the files that its service starts from."""

import re
from contextlib import suppress
from pathlib import Path

from nri_plugin.kubelet.files import NodeFiles

MICROK8S_ARGS = "/var/snap/microk8s/current/args/kubelet"  # its process, kubelite, has only this file's name

_UNIT_DIRS = ("/usr/lib/systemd/system", "/etc/systemd/system")
_FLAG_FILES = (
    "/var/lib/kubelet/kubeadm-flags.env",
    "/etc/default/kubelet",
    "/etc/sysconfig/kubelet",
    "/etc/eks/kubelet/environment",
    MICROK8S_ARGS,
)
_SNAP_DIRS = {"DATA": "/var/snap/microk8s/current", "COMMON": "/var/snap/microk8s/common"}
_FLAG = re.compile(r"--([a-z_-]+)(?:=|\s+(?!-))[\"']?([^\s\"']*)")
# Anyone can name a process kubelet. The real one is root's, and in no pod's PID namespace.
_IMPOSTOR = re.compile(r"^(?:Uid:\t[1-9]|NSpid:\t[0-9]+\t)", re.MULTILINE)


def parse_flags(words: str) -> dict[str, str]:
    return {name.replace("_", "-"): value for name, value in _FLAG.findall(words)}


def service_flags(files: NodeFiles) -> dict[str, str]:
    """Return the flags that kubelet's unit and environment files are likely to give it."""
    patterns = "kubelet.service", "kubelet.service.d/*.conf"
    units = [path for pattern in patterns for each in _UNIT_DIRS for path in files.matching(each, pattern)]
    text = "\n".join(map(files.uncommented, [*units, *_FLAG_FILES]))
    text = re.sub(r"\$\{?SNAP_(DATA|COMMON)\}?", lambda found: _SNAP_DIRS[found[1]], text)
    return {name: value for name, value in parse_flags(text).items() if "$" not in value}


class KubeletProcess:
    """Follows kubelet's process under the host's /proc."""

    def __init__(self, host_root: Path) -> None:
        self._proc = host_root / "proc"
        self._pid = self._command_line = ""

    def command_line(self) -> str:
        """Return the command line, or the last one while kubelet restarts. Empty if it was never seen."""
        if not (self._pid and self._is_kubelet(self._pid)):  # a search reads a file for each process
            pids = (each.name for each in self._proc.glob("[0-9]*"))
            self._pid = next(filter(self._is_kubelet, pids), "")
        if self._pid:
            self._command_line = self._read(self._pid, "cmdline").replace("\0", " ") or self._command_line
        return self._command_line

    def _is_kubelet(self, pid: str) -> bool:
        # By its name, as reading the command line of a stuck process can hang.
        return self._read(pid, "comm").strip() == "kubelet" and not _IMPOSTOR.search(
            self._read(pid, "status")
        )

    def _read(self, pid: str, name: str) -> str:
        with suppress(OSError):
            return (self._proc / pid / name).read_text(errors="replace")
        return ""
