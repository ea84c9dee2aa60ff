"""The map of a machine: sockets, NUMA nodes, L3s and cores, with one mark for each CPU.

Levels need not nest, so cores are grouped by the domains that they are in, and a domain that
reaches beyond its group is labelled as a part.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from nri_plugin.cli.render.terminal import wrap
from nri_plugin.support.text import describe_size, plain
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine, Node

_LEAST_CPULIST_WIDTH = 16

_MOST_ADDRESSES = 8


class Mark(NamedTuple):
    """The character that stands for one CPU."""

    symbol: str
    style: str = ""


class _Place(NamedTuple):
    """The domains that a core is in, by position in the machine's lists.

    Firmware can put a core in no node, or in several.
    """

    socket: tuple[int, ...]
    nodes: tuple[int, ...]
    l3: tuple[int, ...]
    kind: tuple[int, ...]


def summary(machine: Machine) -> str:
    counts = (
        (len(machine.sockets), "socket"),
        (len(machine.nodes), "NUMA node"),
        (len(machine.l3), "L3 cache"),
        (len(machine.cores), "core"),
        (len(machine.online), "CPU"),
    )
    return ", ".join(f"{count or 'no'} {noun}{'' if count == 1 else 's'}" for count, noun in counts)


def draw_map(machine: Machine, marks: Mapping[int, Mark], width: int) -> Iterator[Text]:
    groups = _group_cores(machine)
    labels = {place: _label(machine, place, CpuSet.union(cores)) for place, cores in groups.items()}
    label_width = max(map(len, labels.values()))
    room = width - label_width - 8  # for the marks and the cpulist, after the indent and two gaps
    rows = {place: _split_evenly(cores, room - _LEAST_CPULIST_WIDTH) for place, cores in groups.items()}
    marks_width = max(_width(row) for place in rows for row in rows[place])

    for socket, in_socket in groupby(groups, lambda place: place.socket):
        yield Text(f"socket {socket[0]}" if socket else "in no socket", "bold")
        for nodes, in_nodes in groupby(in_socket, lambda place: place.nodes):
            places = list(in_nodes)
            if machine.nodes:
                here = CpuSet.union(core for place in places for core in groups[place])
                yield Text(wrap(_describe_nodes([machine.nodes[i] for i in nodes], here), width, "  "))
            for place in places:
                for number, row in enumerate(rows[place]):
                    line = Text(f"    {'' if number else labels[place]:{label_width}}  ")
                    line += Text(" ").join(Text.assemble(*(marks[cpu] for cpu in core)) for core in row)
                    line.pad_right(marks_width - _width(row) + 2)
                    yield line.append(_brief(CpuSet.union(row), room - marks_width), "dim")

    if memory_only := [node for node in machine.nodes if not node.cpus]:
        yield Text("memory with no CPUs", "bold")
        for node in memory_only:
            yield Text(wrap(_describe_nodes([node], node.cpus), width, "  "))


def draw_distances(machine: Machine, width: int) -> Iterator[Text]:
    """Draw the table of NUMA distances, where there is one and it fits."""
    nodes = machine.nodes
    if 1 < len(nodes) <= (width - 10) // 4 and any(node.distances for node in nodes):
        yield Text()
        yield Text("distances " + "".join(f"{node.id:4}" for node in nodes), "bold")
        for node in nodes:
            row = "".join(f"{node.distances.get(other.id, '?'):>4}" for other in nodes)
            yield Text(f"  node {node.id:<3}{row}")


def _group_cores(machine: Machine) -> dict[_Place, list[CpuSet]]:
    levels = (machine.sockets, [node.cpus for node in machine.nodes], machine.l3, machine.kinds)
    indexes = [_index(domains) for domains in levels]
    groups = defaultdict(list)
    for core in machine.cores:
        groups[_Place(*(index.get(core.first, ()) for index in indexes))].append(core)
    return dict(sorted(groups.items()))


def _index(domains: Iterable[CpuSet]) -> dict[int, tuple[int, ...]]:
    index: dict[int, tuple[int, ...]] = {}
    for position, cpus in enumerate(domains):
        for cpu in cpus:
            index[cpu] = (*index.get(cpu, ()), position)
    return index


def _label(machine: Machine, place: _Place, cpus: CpuSet) -> str:
    label = f"L3 {place.l3[0]}" if place.l3 else "no L3" if machine.l3 else "cores"
    if place.kind:
        return f"{label} " + {0: "fast", len(machine.kinds) - 1: "slow"}.get(place.kind[0], "medium")
    return f"{label} (part)" if place.l3 and machine.l3[place.l3[0]] != cpus else label


def _describe_nodes(nodes: Sequence[Node], here: CpuSet) -> str:
    if not nodes:
        return "in no node"
    name = f"node{'s' * (len(nodes) > 1)} {CpuSet.of(node.id for node in nodes)}"
    if any(node.cpus != here for node in nodes):
        name += " (part)"
    sizes = [node.memory_bytes for node in nodes if node.memory_bytes is not None]
    facts = [describe_size(sum(sizes)) if any(sizes) else "no memory"] if sizes else []
    for size in sorted({size for node in nodes for size in node.hugepages}):
        facts.append(f"{sum(node.hugepages.get(size, 0) for node in nodes)} pages of {describe_size(size)}")
    return f"{name}: {', '.join(facts)}" if facts else name


def _split_evenly(cores: list[CpuSet], room: int) -> list[list[CpuSet]]:
    most = max(1, (room + 1) // (max(map(len, cores)) + 1))
    rows = -(-len(cores) // most)
    each = -(-len(cores) // rows)
    return [cores[start : start + each] for start in range(0, len(cores), each)]


def _width(cores: list[CpuSet]) -> int:
    return sum(len(core) + 1 for core in cores) - 1


def _brief(cpus: CpuSet, width: int) -> str:
    """Return a cpulist that fits its column.

    Interleaved sockets' CPUs are written with a step, as taskset does.
    """
    text = str(cpus)
    if len(text) > _LEAST_CPULIST_WIDTH:
        text = min(text, _with_steps(list(cpus)), key=len)
    return text if len(text) <= width else text[: width - 3].rpartition(",")[0] + ",..."


def _with_steps(cpus: list[int]) -> str:
    step = cpus[1] - cpus[0]
    runs = [[cpu for _, cpu in run] for _, run in groupby(enumerate(cpus), lambda at: at[1] - at[0] * step)]
    return ",".join(f"{run[0]}-{run[-1]}:{step}" if len(run) > 1 else str(run[0]) for run in runs)


def draw_pci(machine: Machine, width: int) -> Iterator[Text]:
    """Draw each node's PCI devices, with those of one model on one line."""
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
