"""`plan`: the daemon's engine, with no cluster."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from nri_plugin.cli.options import (
    ROOT,
    STDIN,
    ConfigFile,
    ContextName,
    HostRoot,
    KubeconfigFile,
    MachineName,
    Namespace,
    Output,
    OutputFormat,
    load_config,
    load_machine,
    on_a_laptop,
    read_file,
)
from nri_plugin.cli.render.terminal import complain, console, print_json
from nri_plugin.formats.status import snapshot_document
from nri_plugin.manifests.files import MAX_MANIFEST_BYTES, blame, read_manifests
from nri_plugin.support.text import BadInput
from nri_plugin.whatif.topology_manager import TopologyPolicy


def plan(
    command: typer.Context,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="FILE", help="YAML or JSON manifests; - is standard input."),
    ] = None,
    host_root: HostRoot = ROOT,
    machine: MachineName = None,
    config: ConfigFile = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="RESOURCE=NODES",
            help="Where devices are: nvidia.com/gpu=1 is always on node 1, and nvidia.com/gpu=0:4,1:4 is "
            "four on each of two nodes.",
        ),
    ] = None,
    output: OutputFormat = Output.TEXT,
    topology_policy: Annotated[
        TopologyPolicy | None,
        typer.Option(case_sensitive=False, help="kubelet's topologyManagerPolicy, which picks the devices."),
    ] = None,
    cluster: Annotated[bool, typer.Option("--cluster", help="Plan on the cluster as it is now.")] = False,
    namespace: Namespace = "",
    kubeconfig: KubeconfigFile = None,
    context: ContextName = None,
) -> None:
    """Show where manifests' pods would land on an empty node, or on the cluster."""
    from nri_plugin.cli.device_options import parse_devices
    from nri_plugin.kubelet.settings import read_kubelet
    from nri_plugin.model.kubelet import KubeletSettings
    from nri_plugin.whatif.plan_node import plan_node

    if not files and sys.stdin.isatty():
        raise BadInput("name at least one manifest file, or pipe one in")
    if cluster and (machine or device or topology_policy):
        raise BadInput("--cluster takes the machines and their devices from the nodes, so give none")
    if cluster and config:
        raise BadInput("--cluster plans with each node's own config, so give none")
    settings, sources = load_config(config), []
    if cluster or (not (machine or device or topology_policy or config) and on_a_laptop(command)):
        from nri_plugin.cli.cluster import Access
        from nri_plugin.cli.plan_cluster import plan_on_cluster, read_cluster

        sources = list(map(_read, files or [STDIN]))
        try:
            objects, usual = Access(kubeconfig, context).read(read_cluster)
        except BadInput as error:
            if cluster or kubeconfig or context or command.command_path.startswith("kubectl"):
                raise
            complain(f"planning on this machine, not on the cluster: {error}")
        else:
            raise typer.Exit(plan_on_cluster(read_manifests(sources, namespace or usual), objects, output))

    found = load_machine(host_root, machine)
    devices, stock = parse_devices(device or (), found)
    manifests = read_manifests(sources or map(_read, files or [STDIN]), namespace or "default")
    kubelet = read_kubelet(host_root).for_placement() if machine is None else KubeletSettings()
    if topology_policy:
        kubelet = dataclasses.replace(kubelet, topology_policy=topology_policy.value)

    node, fits = plan_node(manifests, found, settings, kubelet, devices, stock)
    if output is Output.JSON:
        print_json(snapshot_document(node))
    else:
        from nri_plugin.cli.render.node import draw

        out = console()
        out.print(draw(node, out.width, reasons=True))
    if not fits:
        raise typer.Exit(1)


def _read(path: Path) -> tuple[str, bytes]:
    name = "standard input" if path == STDIN else str(path)
    with blame(name):
        return name, read_file(path, MAX_MANIFEST_BYTES)
