"""`nodes`: each node's room, from the API server."""

from nri_plugin.cli.options import Output, OutputFormat, _Context, _Kubeconfig


def nodes(
    output: OutputFormat = Output.TEXT, kubeconfig: _Kubeconfig = None, context: _Context = None
) -> None:
    """Show how much room each node of the cluster has."""
    from nri_plugin.cli._fleet.reading import Access, Reader
    from nri_plugin.cli._fleet.rooms import print_rooms

    print_rooms(Access(kubeconfig, context).read(Reader.placements), output)
