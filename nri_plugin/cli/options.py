"""Options that several commands share, and the reading of what they name."""

import os
import re
import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nri_plugin.model.config import MAX_CONFIG_BYTES, Config
from nri_plugin.support.text import BadInput, quote, suggest
from nri_plugin.topology.detect import detect_machine
from nri_plugin.topology.machine import Machine
from nri_plugin.topology.pci import read_devices
from nri_plugin.topology.shapes import MACHINES

ROOT = Path("/")
STDIN = Path("-")
NRI_SOCKET = Path("/var/run/nri/nri.sock")

_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


class Output(StrEnum):
    """How a command prints its answer."""

    TEXT = "text"
    JSON = "json"


HostRoot = Annotated[
    Path,
    typer.Option(
        "--host-root",
        metavar="DIR",
        envvar="NRI_TOPOLOGY_HOST_ROOT",
        exists=True,
        file_okay=False,
        help="Where the node's / is seen.",
    ),
]
MachineName = Annotated[
    str | None,
    typer.Option(
        "--machine",
        metavar="NAME|FILE",
        autocompletion=lambda: list(MACHINES),
        help=f"A file that `topology -o json` printed, or a bundled machine: {', '.join(MACHINES)}.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="FILE", envvar="NRI_TOPOLOGY_CONFIG", help="The config file."),
]
NriSocket = Annotated[
    Path | None,
    typer.Option(
        "--socket",
        metavar="PATH",
        envvar="NRI_TOPOLOGY_SOCKET",
        readable=False,
        show_default=f"{NRI_SOCKET}, under the host root",
        help="The runtime's NRI socket.",
    ),
]
CriEndpoint = Annotated[
    str | None,
    typer.Option(
        "--cri", metavar="ENDPOINT", envvar="NRI_TOPOLOGY_CRI", help="Use this CRI endpoint instead of NRI."
    ),
]
UpdateSocketPath = Annotated[
    Path | None,
    typer.Option(
        "--update-socket",
        metavar="PATH",
        envvar="NRI_TOPOLOGY_UPDATE_SOCKET",
        readable=False,
        show_default="containerd's, k3s's or CRI-O's, under the host root",
        help="The CRI socket that delivers changes which have no NRI reply to ride on.",
    ),
]
AdminSocket = Annotated[
    Path | None,
    typer.Option(
        "--admin-socket",
        metavar="PATH",
        envvar="NRI_TOPOLOGY_ADMIN_SOCKET",
        readable=False,
        show_default="run/nri-topology/admin.sock under the host root",
        help="The daemon's socket for status and explain.",
    ),
]
KubeconfigFile = Annotated[
    Path | None,
    typer.Option(
        "--kubeconfig", metavar="FILE", show_default="as kubectl's", help="How to reach the cluster."
    ),
]
ContextName = Annotated[
    str | None, typer.Option("--context", metavar="NAME", help="The kubeconfig's context.")
]
Namespace = Annotated[
    str,
    typer.Option(
        "--namespace",
        "-n",
        metavar="NAME",
        callback=lambda name: _namespace(name),
        show_default=False,
        help="The namespace, as for kubectl.",
    ),
]
OutputFormat = Annotated[Output, typer.Option("--output", "-o", case_sensitive=False, help="How to print.")]


def _namespace(name: str) -> str:
    if (name := name.strip()) and not _NAMESPACE.fullmatch(name):
        raise BadInput(f"{quote(name)} is not a namespace's name")
    return name


def on_a_laptop(command: typer.Context) -> bool:
    """Return whether to use the cluster untold: there is a kubeconfig, no daemon here, and no word of one."""
    from nri_plugin.report.admin_server import default_admin_socket

    source = command.get_parameter_source("host_root")
    if command.params.get("admin_socket") or (source and source.name != "DEFAULT"):
        return False
    if command.params.get("kubeconfig") or command.params.get("context"):
        return True
    try:
        default_admin_socket(ROOT).stat()
    except FileNotFoundError:
        from nri_plugin.kube.kubeconfig import has_kubeconfig

        return has_kubeconfig()
    except OSError:
        pass  # there is a daemon, which only root may ask
    return False


def default_nri_socket(host_root: Path) -> Path:
    """A node's /var/run is usually a link to /run, which would lead out of a root that is not ours."""
    if host_root == ROOT:
        return NRI_SOCKET
    var_run = host_root / "var/run"
    return (var_run if var_run.is_dir() and not var_run.is_symlink() else host_root / "run") / "nri/nri.sock"


def read_file(path: Path, limit: int) -> bytes:
    """Read enough of a file, or of standard input, to tell whether it is past `limit`."""
    try:
        if path == STDIN:
            return sys.stdin.buffer.read(limit + 1)
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise BadInput(f"it cannot be read: {error.strerror}") from None


def load_config(path: Path | None) -> Config:
    from nri_plugin.policy.allocator.settings import read_config

    try:
        return read_config(read_file(path, MAX_CONFIG_BYTES)) if path else Config()
    except BadInput as error:
        raise BadInput(f"config {path}: {error}") from None


def load_machine(host_root: Path, name: str | None) -> Machine:
    """Load the host's machine, or else the bundled one or the file of that name."""
    if name is None:
        return replace(detect_machine(host_root), pci=read_devices(host_root))
    if shape := MACHINES.get(name.strip().lower()):
        return shape.build()
    path = Path(name)
    if not (path == STDIN or path.suffix or path.name != name or os.path.lexists(name)):
        raise BadInput(f"no bundled machine is called {quote(name)}, nor any file: {suggest(name, MACHINES)}")

    from nri_plugin.formats.machine_file import MAX_MACHINE_BYTES, parse_machine

    try:
        return parse_machine(read_file(path, MAX_MACHINE_BYTES))
    except BadInput as error:
        raise BadInput(f"machine {path}: {error}") from None
