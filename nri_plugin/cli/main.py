"""The `nri-topology` command."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from nri_plugin import __version__
from nri_plugin.cli.demo import demo
from nri_plugin.cli.doctor.command import doctor
from nri_plugin.cli.extender import extender
from nri_plugin.cli.nodes import nodes
from nri_plugin.cli.plan import plan
from nri_plugin.cli.pods import pods
from nri_plugin.cli.render.terminal import complain
from nri_plugin.cli.run import reset, run
from nri_plugin.cli.status import explain, status
from nri_plugin.cli.topology import schema, topology
from nri_plugin.report.admin_client import NoAnswer
from nri_plugin.support.text import BadInput
from nri_plugin.topology.sysfs_files import BadTopology

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, demo, topology, plan, status, explain, nodes, pods, doctor, reset, extender, schema):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nri-topology {__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Topology-aware CPU and memory placement for Kubernetes nodes, with kubelet unmodified."""


def main() -> None:
    arguments = sys.argv[1:]
    # containerd starts the programs in its plugin folder with no arguments.
    if not arguments and "NRI_PLUGIN_SOCKET" in os.environ:
        arguments = ["run"]
    as_plugin = Path(sys.argv[0]).stem == "kubectl-topology"
    try:
        app(arguments, prog_name="kubectl topology" if as_plugin else "nri-topology")
    except (BadInput, BadTopology, NoAnswer) as error:
        complain(str(error))
        sys.exit(2)
