"""The list of a machine's PCI devices."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from rich.text import Text

from nri_plugin.report.terminal import plain, wrap
from nri_plugin.topology.machine import Machine

_MOST_ADDRESSES = 8


def draw_pci(machine: Machine, width: int) -> Iterator[Text]:
    """Each node's PCI devices, with those of one model on one line."""
    models = defaultdict(list)
    for device in machine.pci:
        where = "no node given" if device.node is None else f"node {device.node}"
        order = device.node is None, device.node or 0
        models[order, where, device.kind, device.id, device.driver].append(device.address)
    if models:
        yield Text()
        yield Text("PCI devices", "bold")
    for where, here in groupby(sorted(models), lambda key: key[1]):
        yield Text(f"  {where}")
        for key in here:
            addresses = models[key]
            shown = ", ".join(addresses[:_MOST_ADDRESSES]) + ", ..." * (len(addresses) > _MOST_ADDRESSES)
            model = " ".join(filter(None, key[2:]))
            yield Text(wrap(plain(f"{len(addresses)} x {model}: {shown}"), width, "    "))
