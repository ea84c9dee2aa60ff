"""The picture of a node: its map, a key, and a table of who is where. ASCII, with colour as an extra."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import cycle, zip_longest
from string import ascii_letters

from rich.text import Text

from nri_plugin.cli.render.caches import draw_caches
from nri_plugin.cli.render.machine import Mark, draw_distances, draw_map, draw_pci, summary
from nri_plugin.cli.render.terminal import wrap
from nri_plugin.formats.status import ContainerView, Explanation, Snapshot
from nri_plugin.model.outputs import Class
from nri_plugin.support.text import plain
from nri_plugin.topology.cpuset import CpuSet
from nri_plugin.topology.machine import Machine

_SHARED = Mark(".", "dim")
_CONFINED = Mark(":")
_RESERVED = Mark("#", "bold")
_ISOLATED = Mark("~")
_IDLE = Mark("-")
_NONE = Mark(" ")
_MEANINGS = {
    _SHARED: "shared",
    _CONFINED: "shared, with confined containers",
    _RESERVED: "reserved",
    _ISOLATED: "isolated",
    _IDLE: "kept idle",
}
_LETTERS = ascii_letters.swapcase()
_COLOURS = ("cyan", "green", "magenta", "yellow", "bright_blue")


def draw_machine(machine: Machine, width: int) -> Text:
    """Draw a machine with nothing on it."""
    marks = {cpu: _ISOLATED if cpu in machine.isolated else Mark("o") for cpu in machine.online}
    lines = [Text(wrap(summary(machine), width), "bold"), Text(), *draw_map(machine, marks, width), Text()]
    lines.append(Text(wrap("Each mark is a CPU, and each group of marks a core.", width)))
    for name, cpus in (("isolated (~)", machine.isolated), ("offline", machine.offline)):
        if cpus:
            lines.append(Text(wrap(str(cpus), width, f"{name}: ")))
    return Text("\n").join([*lines, *draw_distances(machine, width), *draw_pci(machine, width)])


def draw(node: Snapshot, width: int, reasons: bool = False, namespace: str = "") -> Text:
    """Draw a machine and its containers, each with its warnings or, if asked, with all of its reasons.

    With a namespace, the table has only its containers.
    """
    letters = _hand_out_letters(node.containers)
    marks = _mark_cpus(node, letters)
    lines = [Text(wrap(summary(node.machine), width), "bold"), Text(), *draw_map(node.machine, marks, width)]
    lines += [Text(), *_key(set(marks.values()), sum(letter != _NONE for letter in letters), width), Text()]
    shown = [index for index, view in enumerate(node.containers) if namespace in ("", view.namespace)]
    views, letters = [node.containers[index] for index in shown], [letters[index] for index in shown]
    lines += _table(views, letters, width, reasons) if views else [Text("No containers.")]
    if node.locality:
        lines += [Text(), *draw_caches(node.locality, width)]
    notes = ("dryRun is on, so none of this is applied",) * node.dry_run + node.warnings
    if notes:
        lines += [Text(), *(Text(wrap(note, width, "! "), "yellow") for note in notes)]
    return Text("\n").join(lines)


def draw_explanations(explanations: Sequence[Explanation], width: int) -> Text:
    blocks = []
    for each in explanations:
        view = each.placement
        where = f" on CPUs {cpus_of(view)}" * bool(view.cpus)
        where += f", memory nodes {view.mems}" * bool(view.mems)
        lines = [Text(wrap(f"{view.name}: {class_of(view)}{where}", width), "bold")]
        lines += _reasons(view, view.reasons, width, "  ")
        if each.passed_over:
            lines.append(Text("  Why not elsewhere:"))
            lines += (Text(wrap(text, width, "    - ")) for text in each.passed_over)
        blocks.append(Text("\n").join(lines))
    return Text("\n\n").join(blocks)


def _hand_out_letters(containers: Sequence[ContainerView]) -> list[Mark]:
    supply = (Mark(letter, f"bold {colour}") for letter, colour in zip(cycle(_LETTERS), cycle(_COLOURS)))
    return [next(supply) if _is_pinned(view) else _NONE for view in containers]


def _is_pinned(view: ContainerView) -> bool:
    return view.class_.pinned and not view.finished


def _mark_cpus(node: Snapshot, letters: list[Mark]) -> dict[int, Mark]:
    live = [view for view in node.containers if not view.finished]
    layers = [
        (node.machine.online, _SHARED),
        (CpuSet.union(view.cpus for view in live if view.confined), _CONFINED),
        (node.machine.isolated, _ISOLATED),
        (CpuSet.union(view.held for view in live), _IDLE),
        (node.reserved, _RESERVED),
    ]
    layers += (
        (view.exclusive_cpus, mark)
        for view, mark in zip(node.containers, letters, strict=True)
        if mark != _NONE
    )
    return {cpu: mark for cpus, mark in layers for cpu in cpus}


def _key(shown: set[Mark], pinned: int, width: int) -> Iterator[Text]:
    entries = [f"{mark.symbol} {meaning}" for mark, meaning in _MEANINGS.items() if mark in shown]
    if pinned:
        entries.insert(0, "A-Z exclusive" + " (letters repeat)" * (pinned > len(_LETTERS)))
    line = "One mark a CPU:"
    for entry in entries:
        if len(line) + len(entry) + 3 > width:
            yield Text(line)
            line = ""
        line += f"   {entry}"
    yield Text(line)


def _table(views: Sequence[ContainerView], letters: list[Mark], width: int, reasons: bool) -> Iterator[Text]:
    header: tuple[str, ...] = ("NAMESPACE/POD/CONTAINER", "CLASS", "CPUS", "MEMS")
    rows: list[tuple[str, ...]] = [
        (plain(view.name), class_of(view), cpus_of(view) or "-", str(view.mems) or "-") for view in views
    ]
    if any(view.local_memory is not None for view in views):
        header += ("LOCAL",)
        shares = ("-" if view.local_memory is None else f"{view.local_memory:.0%}" for view in views)
        rows = [(*row, share) for row, share in zip(rows, shares, strict=True)]
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    while sum(widths) + 2 * len(widths) > width and max(widths) > len(header[0]):
        widths[widths.index(max(widths))] -= 1

    def lay_out(mark: Mark, cells: tuple[str, ...], style: str) -> Iterator[Text]:
        for parts in zip_longest(*map(_fold, cells, widths), fillvalue=""):
            text = "  ".join(map(str.ljust, parts, widths)).rstrip()
            yield Text.assemble(mark, " ", (text, style))
            mark = _NONE

    yield from lay_out(_NONE, header, "bold")
    for view, letter, row in zip(views, letters, rows, strict=True):
        yield from lay_out(letter, row, "red" if view.class_ is Class.REFUSED else "")
        yield from _reasons(view, view.reasons if reasons else view.warnings, width, "    ")


def _fold(cell: str, width: int) -> list[str]:
    """Return lines of at most `width`, broken after a comma or a slash where there is one."""
    lines = [""]
    for piece in cell.replace(",", ",\n").replace("/", "/\n").split("\n"):
        if lines[-1] and len(lines[-1]) + len(piece) > width:
            lines.append("")
        lines[-1] += piece
    return [part for line in lines for part in textwrap.wrap(line, width)]


def cpus_of(view: ContainerView) -> str:
    """Return its cpulist. A mixed container has its exclusive CPUs, a plus, and then its shared ones."""
    return f"{view.exclusive_cpus} + {view.shared_cpus}" if view.shared_cpus else str(view.cpus)


def class_of(view: ContainerView) -> str:
    return "confined" if view.confined and view.class_ is Class.SHARED else view.class_.value


def _reasons(view: ContainerView, texts: Sequence[str], width: int, indent: str) -> Iterator[Text]:
    for text in texts:
        bullet, style = ("! ", "yellow") if text in view.warnings else ("- ", "dim")
        yield Text(wrap(text, width, indent + bullet), style)
