"""`demo`: the real daemon, placing pods for the embedded runtime."""

import asyncio

from nri_plugin.cli.options import ROOT, MachineName, load_machine

DEMO_MACHINE = "epyc-9355-2p-nps2"


def demo(machine: MachineName = None) -> None:
    """Watch pods land on a simulated server. Needs no root and no cluster."""
    from nri_plugin.cli.demo_story import play

    name = machine or DEMO_MACHINE
    asyncio.run(play(name, load_machine(ROOT, name)))
