"""Parses `plan --device`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable

from nri_plugin.model.devices import NO_NODE, DeviceCounts
from nri_plugin.support.text import BadInput, quote
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine
from nri_plugin.whatif.topology_manager import MAX_NODES

_COUNTED = re.compile(r"([^:]+):\s*([0-9]{1,9})\s*")


def parse_devices(texts: Iterable[str], machine: Machine) -> tuple[dict[str, CpuSet], DeviceCounts]:
    """Return the devices that never run out, and those given with counts. Raises BadInput."""
    fixed: dict[str, CpuSet] = {}
    stock: defaultdict[str, Counter[int]] = defaultdict(Counter)
    for text in texts:
        resource, _, where = (part.strip() for part in text.partition("="))
        try:
            if ":" in where:
                stock[resource].update(_parse_counts(where, machine))
            else:
                fixed[resource] = _parse_nodes(where, machine)
            if resource in fixed and resource in stock:
                raise ValueError("give this resource either always with counts, or never")
        except ValueError as error:
            raise BadInput(f"--device {quote(text)}: {error}") from None
    if len({node for counts in stock.values() for node in counts}) > MAX_NODES:
        raise BadInput(f"--device: counted devices may be on {MAX_NODES} NUMA nodes at most")
    return fixed, dict(stock)


def _parse_counts(text: str, machine: Machine) -> Counter[int]:
    counts = Counter[int]()
    for part in text.split(","):
        if not (match := _COUNTED.fullmatch(part)):
            raise ValueError("write NODE:COUNT for each NUMA node, as in 0:4,1:4")
        nodes = [NO_NODE] if match[1].strip() == "?" else _parse_nodes(match[1], machine)
        counts.update(dict.fromkeys(nodes, int(match[2])))
    return +counts


def _parse_nodes(text: str, machine: Machine) -> CpuSet:
    nodes, known = CpuSet.parse(text), CpuSet.of(node.id for node in machine.nodes)
    if not (nodes and nodes <= known):
        raise ValueError(f"write RESOURCE=NODES, with NUMA nodes among {known}")
    return nodes
