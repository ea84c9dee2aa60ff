"""`run` and `reset`: the commands that change the node."""

import asyncio
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nri_plugin.cli.options import (
    ROOT,
    STDIN,
    AdminSocket,
    ConfigFile,
    CriEndpoint,
    HostRoot,
    NriSocket,
    UpdateSocketPath,
    default_nri_socket,
    load_config,
)
from nri_plugin.cli.render.terminal import complain
from nri_plugin.report.admin_server import default_admin_socket
from nri_plugin.report.http import parse_listen
from nri_plugin.report.metrics import DEFAULT_LISTEN
from nri_plugin.support.text import BadInput, plain


class LogFormat(StrEnum):
    """How log lines are written."""

    TEXT = "text"
    JSON = "json"


class LogLevel(StrEnum):
    """The least grave message that is logged."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def run(
    config: ConfigFile = None,
    socket: NriSocket = None,
    cri: CriEndpoint = None,
    host_root: HostRoot = ROOT,
    admin_socket: AdminSocket = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where to serve metrics and health checks, or 'off'.")
    ] = DEFAULT_LISTEN,
    log_format: Annotated[LogFormat, typer.Option(case_sensitive=False)] = LogFormat.TEXT,
    log_level: Annotated[LogLevel, typer.Option(case_sensitive=False)] = LogLevel.INFO,
    update_socket: UpdateSocketPath = None,
) -> None:
    """Place this node's containers, until stopped."""
    from nri_plugin.daemon.main import Options
    from nri_plugin.daemon.main import run as run_daemon
    from nri_plugin.report.log import configure_logging

    address = None if listen.lower() in ("", "off") else listen
    if sys.platform == "win32" and cri is None:
        raise BadInput("NRI does nothing on Windows: give --cri npipe:////./pipe/containerd-containerd")
    _check_addresses(address, cri)
    if config and _is_pipe(config):
        raise BadInput(f"config {config}: `run` reads it again and again, so it must be a file, not a pipe")
    load_config(config)  # a bad one stops us before anything is touched
    configure_logging(log_format.value, log_level.value)
    run_daemon(
        Options(
            config=config,
            socket=socket or default_nri_socket(host_root),
            cri=cri,
            host_root=host_root,
            admin_socket=admin_socket or default_admin_socket(host_root),
            listen=address,
            machine=None,
            update_socket=update_socket,
        )
    )


def reset(
    host_root: HostRoot = ROOT,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for the daemon to exit first.")
    ] = 0,
    socket: NriSocket = None,
    cri: CriEndpoint = None,
    update_socket: UpdateSocketPath = None,
) -> None:
    """Leave this node as kubelet alone would have it. No container restarts."""
    from nri_plugin.daemon.reset import Sockets
    from nri_plugin.daemon.reset import reset as reset_node

    _check_addresses(None, cri)
    sockets = Sockets(default_nri_socket(host_root), socket, cri, update_socket)
    result = asyncio.run(reset_node(host_root, sockets, wait))
    for line in result.done or ([] if result.failures else ["Nothing to undo."]):
        print(plain(line))
    for line in result.failures:
        complain(line)
    raise typer.Exit(1 if result.failures else 0)


def _is_pipe(path: Path) -> bool:
    try:
        return path == STDIN or path.is_fifo()
    except OSError:
        return False  # reading it will say what is wrong


def _check_addresses(listen: str | None, cri: str | None) -> None:
    try:
        if listen is not None:
            parse_listen(listen)
        if cri is not None:
            from nri_plugin.runtime.cri.endpoint import Endpoint

            Endpoint.parse(cri)
    except ValueError as error:
        raise BadInput(str(error)) from None
