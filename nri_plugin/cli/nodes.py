"""`nodes`: each node's room, from the API server."""

from nri_plugin.cli.options import ContextName, KubeconfigFile, Output, OutputFormat


def nodes(
    output: OutputFormat = Output.TEXT, kubeconfig: KubeconfigFile = None, context: ContextName = None
) -> None:
    """Show how much room each node of the cluster has."""
    from nri_plugin.cli.cluster import Access, Reader
    from nri_plugin.cli.render.nodes import print_rooms

    print_rooms(Access(kubeconfig, context).read(Reader.placements), output)
