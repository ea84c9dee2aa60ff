"""`nodes`: each node's room, from the API server."""

from typing import Annotated

import typer

from nri_plugin.cli.options import ContextName, KubeconfigFile, Namespace, Output, OutputFormat


def nodes(
    selector: Annotated[
        str, typer.Option("--selector", "-l", metavar="LABELS", help="Only the Nodes that this selects.")
    ] = "",
    output: OutputFormat = Output.TEXT,
    namespace: Namespace = "",  # as in kubectl, it is taken and has no effect on nodes
    kubeconfig: KubeconfigFile = None,
    context: ContextName = None,
) -> None:
    """Show how much room each node of the cluster has."""
    from nri_plugin.cli.cluster import Access
    from nri_plugin.cli.render.nodes import print_rooms

    print_rooms(Access(kubeconfig, context).read(lambda reader: reader.figures(selector)), selector, output)
