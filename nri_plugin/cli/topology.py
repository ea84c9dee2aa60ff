"""`topology` and `schema`: the commands that need no daemon and no pods."""

import msgspec

from nri_plugin.cli.options import ROOT, HostRoot, MachineName, Output, OutputFormat, load_machine
from nri_plugin.cli.render.terminal import console, print_json
from nri_plugin.formats.machine_file import machine_document
from nri_plugin.model.config import Config


def topology(
    host_root: HostRoot = ROOT, machine: MachineName = None, output: OutputFormat = Output.TEXT
) -> None:
    """Show the machine as the plugin reads it."""
    found = load_machine(host_root, machine)
    if output is Output.JSON:
        print_json(machine_document(found))
        return
    from nri_plugin.cli.render.node import draw_machine

    out = console()
    out.print(draw_machine(found, out.width))


def schema() -> None:
    """Print the config file's JSON Schema, for editors and CI."""
    print_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Config)})
