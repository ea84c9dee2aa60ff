"""`plan`: the daemon's engine, with no cluster."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from nri_plugin.cli.options import (
    ROOT,
    STDIN,
    ConfigFile,
    HostRoot,
    MachineName,
    Output,
    OutputFormat,
    load_config,
    load_machine,
    read_file,
)
from nri_plugin.engine.changes import Class
from nri_plugin.kube.manifests import MAX_MANIFEST_BYTES, Manifests, blame, read_manifests
from nri_plugin.policy.documents import BadInput, quote
from nri_plugin.report.terminal import console, print_json
from nri_plugin.report.views import snapshot_document
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine


def plan(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", help="YAML or JSON manifests; - is standard input."),
    ] = None,
    host_root: HostRoot = ROOT,
    machine: MachineName = None,
    config: ConfigFile = None,
    device: Annotated[
        list[str] | None,
        typer.Option(metavar="RESOURCE=NODES", help="The NUMA nodes of a device, as in nvidia.com/gpu=1."),
    ] = None,
    output: OutputFormat = Output.TEXT,
) -> None:
    """Show where manifests' pods would land on an empty node."""
    from nri_plugin.cli.rehearsal import rehearse
    from nri_plugin.kube.kubelet import read_kubelet
    from nri_plugin.policy.pools import Kubelet

    if not files and sys.stdin.isatty():
        raise BadInput("name at least one manifest file, or pipe one in")
    settings, found = load_config(config), load_machine(host_root, machine)
    devices = dict(_parse_device(text, found) for text in device or ())
    manifests = read_manifests(map(_read, files or [STDIN]))
    kubelet = Kubelet()
    if machine is None:
        installed = read_kubelet(host_root)
        kubelet = installed.for_placement()

    node = rehearse(manifests, found, settings, kubelet, devices)
    node = replace(node, warnings=(*node.warnings, *_caveats(manifests, devices)))
    if output is Output.JSON:
        print_json(snapshot_document(node))
    else:
        from nri_plugin.report.picture import draw

        out = console()
        out.print(draw(node, out.width, reasons=True))
    if any(view.class_ is Class.REFUSED for view in node.containers):
        raise typer.Exit(1)


def _read(path: Path) -> tuple[str, bytes]:
    name = "standard input" if path == STDIN else str(path)
    with blame(name):
        return name, read_file(path, MAX_MANIFEST_BYTES)


def _parse_device(text: str, machine: Machine) -> tuple[str, CpuSet]:
    resource, _, listed = text.partition("=")
    known = CpuSet.of(node.id for node in machine.nodes)
    try:
        nodes = CpuSet.parse(listed)
    except ValueError as error:
        raise BadInput(f"--device {quote(text)}: {error}") from None
    if not (nodes and nodes <= known):
        raise BadInput(f"--device {quote(text)}: write RESOURCE=NODES, with NUMA nodes among {known}")
    return resource.strip(), nodes


def _caveats(manifests: Manifests, devices: Mapping[str, CpuSet]) -> Iterator[str]:
    wanted = {name for pod in manifests.pods for spec in pod.spec.containers for name in spec.devices}
    for name in sorted(wanted - set(devices)):
        yield f"only a real node knows where its {name} devices are: say so with --device {name}=NODE"
    if not manifests.pods:
        yield "the input starts no pod"
    if manifests.skipped:
        yield "skipped: " + ", ".join(f"{count} {kind}" for kind, count in manifests.skipped.items())
