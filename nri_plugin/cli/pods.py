"""`pods`: the cluster's placed and refused containers, from the API server."""

from typing import Annotated

import typer

from nri_plugin.cli.options import ContextName, KubeconfigFile, Namespace, Output, OutputFormat
from nri_plugin.support.text import BadInput


def pods(
    namespace: Namespace = "",
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="In every namespace.")
    ] = False,
    warnings: Annotated[
        bool, typer.Option("--warnings", help="Only those that are refused or have a Warning.")
    ] = False,
    output: OutputFormat = Output.TEXT,
    kubeconfig: KubeconfigFile = None,
    context: ContextName = None,
) -> None:
    """List the cluster's placed and refused containers, and what a dry run would change."""
    from nri_plugin.cli.cluster import Access
    from nri_plugin.cli.remote_pods import survey_cluster
    from nri_plugin.cli.render.pods import print_survey
    from nri_plugin.whatif.survey import Survey

    if namespace and all_namespaces:
        raise BadInput("give --namespace or --all-namespaces, not both")
    survey = Survey(namespace, warnings, brief=output is Output.TEXT)
    caveats = Access(kubeconfig, context).read(lambda reader: survey_cluster(reader, survey, all_namespaces))
    print_survey(survey, caveats, output)
