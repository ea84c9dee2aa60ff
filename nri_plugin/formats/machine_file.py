"""Reads a machine back from what `topology -o json` printed."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import msgspec

from nri_plugin.support.documents import load_document
from nri_plugin.support.text import BadInput
from nri_plugin.topology.cpuset import EMPTY, CpuSet
from nri_plugin.topology.machine import Machine, Node
from nri_plugin.topology.pci import PciDevice

if TYPE_CHECKING:
    pass


MAX_MACHINE_BYTES = 16 << 20
MAX_CPUS = 8192  # the most that Linux can be built for
MAX_NODES = 1024  # likewise


class _Node(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of `numa`."""

    cpus: CpuSet
    memory_bytes: int | None = None


class _Document(msgspec.Struct):
    """The file. Other keys are let through, as a later release may print more."""

    online: CpuSet
    cores: list[CpuSet]
    sockets: list[CpuSet]
    l3: list[CpuSet]
    numa: dict[int, _Node]
    distances: dict[int, dict[int, int]] = {}
    hugepages: dict[int, dict[int, int]] = {}
    kinds: list[CpuSet] = []
    isolated: CpuSet = EMPTY
    offline: CpuSet = EMPTY
    pci: list[PciDevice] = []


def parse_machine(source: bytes) -> Machine:
    """Parse a machine file. Raises BadInput."""
    document = load_document(source, MAX_MACHINE_BYTES)
    if not (isinstance(document, dict) and "online" in document):
        raise BadInput("it is not what `nri-topology topology -o json` prints")
    try:
        found = msgspec.convert(document, _Document, strict=False, str_keys=True, dec_hook=_cpulist)
    except msgspec.ValidationError as error:
        raise BadInput(str(error).replace("`$.", "`")) from None
    _check_cpus(found)
    _check_nodes(found)
    nodes = (
        Node(id_, node.cpus, node.memory_bytes, found.hugepages.get(id_, {}), found.distances.get(id_, {}))
        for id_, node in sorted(found.numa.items())
    )
    return Machine(
        found.online,
        _in_order(found.cores),
        _in_order(found.l3),
        _in_order(found.sockets),
        tuple(nodes),
        tuple(found.kinds),
        found.isolated,
        found.offline,
        tuple(found.pci),
    )


def _cpulist(_: type, text: object) -> CpuSet:
    if not isinstance(text, str):
        raise ValueError('Expected a cpulist, such as "0-3,8"')
    return CpuSet.parse(text)


def _in_order(sets: Iterable[CpuSet]) -> tuple[CpuSet, ...]:
    return tuple(sorted(sets, key=lambda cpus: cpus.first))


def _check_cpus(found: _Document) -> None:
    if not 0 < len(found.online) <= MAX_CPUS:
        raise BadInput(f"`online` has {len(found.online)} CPUs, and needs from 1 to {MAX_CPUS}")
    if both := found.online & found.offline:
        raise BadInput(f"CPUs {both} are both `online` and `offline`")
    levels = {"cores": found.cores, "sockets": found.sockets, "l3": found.l3, "kinds": found.kinds}
    others = {"numa": [node.cpus for node in found.numa.values()], "isolated": [found.isolated]}
    for key, sets in (levels | others).items():
        if extra := CpuSet.union(sets) - found.online:
            raise BadInput(f"`{key}` has CPUs {extra}, which are not `online`")
    for key, sets in levels.items():
        seen = EMPTY
        for cpus in sets:
            if not cpus or cpus & seen:
                raise BadInput(f"`{key}` has " + (f"CPUs {cpus & seen} twice" if cpus else "an empty entry"))
            seen |= cpus
        if key in ("cores", "sockets") and seen != found.online:
            raise BadInput(f"`{key}` leaves out CPUs {found.online - seen}")


def _check_nodes(found: _Document) -> None:
    if any(not 0 <= id_ < MAX_NODES for id_ in found.numa):
        raise BadInput(f"the nodes of `numa` need ids from 0 to {MAX_NODES - 1}")
    named = {
        "distances": {*found.distances, *(other for row in found.distances.values() for other in row)},
        "hugepages": set(found.hugepages),
    }
    for key, ids in named.items():
        if unknown := ids - found.numa.keys():
            raise BadInput(f"`{key}` names node {min(unknown)}, which `numa` does not have")
    figures = {
        "numa": [node.memory_bytes or 0 for node in found.numa.values()],
        "distances": [distance for row in found.distances.values() for distance in row.values()],
        "hugepages": [
            each for row in found.hugepages.values() for size, n in row.items() for each in (size - 1, n)
        ],
        "pci": [device.node or 0 for device in found.pci],
    }
    for key, numbers in figures.items():
        if not all(0 <= number < 1 << 62 for number in numbers):
            raise BadInput(f"`{key}` has a number that is out of range")


def machine_document(machine: Machine) -> dict[str, Any]:
    """Return what `topology` prints as JSON."""
    return {
        "online": machine.online,
        "cores": machine.cores,
        "l3": machine.l3,
        "sockets": machine.sockets,
        "numa": {node.id: {"cpus": node.cpus, "memory_bytes": node.memory_bytes} for node in machine.nodes},
        "distances": {node.id: node.distances for node in machine.nodes},
        "hugepages": {node.id: node.hugepages for node in machine.nodes},
        "kinds": machine.kinds,
        "isolated": machine.isolated,
        "offline": machine.offline,
        "pci": machine.pci,
    }
