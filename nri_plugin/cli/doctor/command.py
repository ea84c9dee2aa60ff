"""`doctor`: everything that is wrong with this node, and how to mend it."""

import asyncio

import typer

from nri_plugin.cli.doctor.finding import Finding, Status
from nri_plugin.cli.options import (
    ROOT,
    ConfigFile,
    CriEndpoint,
    HostRoot,
    NriSocket,
    Output,
    OutputFormat,
    UpdateSocketPath,
    default_nri_socket,
)
from nri_plugin.cli.render.terminal import console, print_json, wrap

_STYLES = {Status.OK: "", Status.UNCHECKED: "dim", Status.WARNING: "yellow", Status.FAULT: "red"}


def doctor(
    config: ConfigFile = None,
    socket: NriSocket = None,
    cri: CriEndpoint = None,
    host_root: HostRoot = ROOT,
    output: OutputFormat = Output.TEXT,
    update_socket: UpdateSocketPath = None,
) -> None:
    """Check the node and the config. Each finding names its fix; a fault makes the exit status 1."""
    from nri_plugin.cli.doctor.node import examine

    socket = socket or default_nri_socket(host_root)
    findings = asyncio.run(examine(config, socket, cri, host_root, update_socket))
    if output is Output.JSON:
        print_json({"findings": findings})
    else:
        _print(findings)
    if any(finding.status is Status.FAULT for finding in findings):
        raise typer.Exit(1)


def _print(findings: list[Finding]) -> None:
    out = console()
    for finding in findings:
        lead = f"{finding.status:<10}{finding.check:<9}"
        out.print(wrap(finding.text, out.width, lead), style=_STYLES[finding.status])
        if finding.fix:
            out.print(wrap(finding.fix, out.width, "fix: ".rjust(len(lead))))
    statuses = [finding.status for finding in findings]
    out.print(
        "\n" + ", ".join(f"{status}: {statuses.count(status)}" for status in Status if status in statuses)
    )
