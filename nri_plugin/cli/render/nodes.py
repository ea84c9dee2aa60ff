"""The table of nodes and their room."""

import time
from collections.abc import Sequence

from nri_plugin.cli.cluster import describe_age
from nri_plugin.cli.options import Output
from nri_plugin.cli.render.terminal import complain, print_json
from nri_plugin.formats.node_placement import ACTIVE, DRY_RUN, Placement
from nri_plugin.formats.node_state import VERSION
from nri_plugin.model.devices import NO_NODE, is_dra_driver
from nri_plugin.support.text import counted, plain, quote

NONE_PUBLISHED = "no node publishes a NodePlacement; set publishState: true in the plugin's config"

_HEADER = (
    *("NAME", "FREE", "ALIGNED", "FREE-L3S", "MAX-L3", "MAX-NUMA"),
    *("PINNED", "MISALIGNED", "REFUSED", "WARNED", "UPDATED", "NOTE"),
)


def print_rooms(placements: Sequence[Placement], selector: str, output: Output) -> None:
    now = time.time()
    if not placements:
        complain(
            f"no node that {quote(selector)} selects has a NodePlacement" if selector else NONE_PUBLISHED
        )
    if output is Output.JSON:
        print_json({"nodes": [_entry(each, now) for each in placements]})
    elif placements:
        rows = [_HEADER, *(_row(each, now) for each in placements)]
        if any(each.free_devices for each in placements):
            more = [("POLICY", "FREE-DEVICES"), *map(_devices, placements)]
            rows = [(*row[:-1], *cells, row[-1]) for row, cells in zip(rows, more, strict=True)]
        print_table(rows)
        usable = [each for each in placements if _note(each, now) in ("", DRY_RUN)]
        dry = sum(each.mode == DRY_RUN for each in usable)
        placing = f"placing, {dry} of them in a dry run" if dry else "placing"
        largest = max((each.largest_aligned_cpus for each in usable), default=0)
        print(
            f"\n{len(usable)} of {len(placements)} nodes are current and {placing}. They have "
            f"{sum(each.free_cpus for each in usable)} CPUs free, and could align a container of {largest}."
        )
        if in_l3 := max((each.largest_l3_cpus or 0 for each in usable), default=0):
            in_numa = max(each.largest_numa_cpus or 0 for each in usable)
            print(f"The largest that fits in one L3 cache has {in_l3} CPUs, and in one NUMA node {in_numa}.")
        if blind := sum(map(_picks_blindly, usable)):
            print(
                f"kubelet's choice of devices cannot be known on {counted(blind, 'node')}, where its "
                "topologyManagerPolicy is none or cannot be seen."
            )
        if troubled := sum(each.refused + (each.warned or 0) for each in placements):
            print(f"In trouble: {counted(troubled, 'container')}. `pods -A --warnings` says why.")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    print("\n".join(table_lines(rows)))


def table_lines(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _entry(node: Placement, now: float) -> dict[str, object]:
    devices = node.free_devices or {}
    return {
        "name": node.name,
        "freeCPUs": node.free_cpus,
        "largestAlignedCPUs": node.largest_aligned_cpus,
        "freeL3Caches": node.free_l3_caches,
        "largestL3CPUs": node.largest_l3_cpus,
        "largestNumaCPUs": node.largest_numa_cpus,
        "freeDevices": {name: {str(n): count for n, count in each.items()} for name, each in devices.items()},
        "topologyPolicy": node.topology_policy,
        "exclusive": node.exclusive,
        "misaligned": node.misaligned,
        "refused": node.refused,
        "warned": node.warned,
        "mode": node.mode,
        "version": node.version,
        "stale": node.stale(now),
    }


def _row(node: Placement, now: float) -> tuple[str, ...]:
    room = node.free_cpus, node.largest_aligned_cpus, node.free_l3_caches, node.largest_l3_cpus
    figures = *room, node.largest_numa_cpus, node.exclusive, node.misaligned, node.refused, node.warned
    age = describe_age(now - node.updated) if node.updated else "-"
    return plain(node.name), *("-" if each is None else str(each) for each in figures), age, _note(node, now)


def _devices(node: Placement) -> tuple[str, str]:
    """Spell the free ones as `plan --device` takes them, with `?` for no NUMA node."""
    resources = [
        f"{plain(name)}={','.join(f'{_numa_node(n)}:{count}' for n, count in sorted(counts.items()))}"
        for name, counts in sorted((node.free_devices or {}).items())
    ]
    return plain((node.topology_policy or "-")[:32]), " ".join(resources) or "-"


def _numa_node(node: int) -> str:
    return "?" if node == NO_NODE else str(node)


def _picks_blindly(node: Placement) -> bool:
    spread = any(
        len(counts) > 1 and not is_dra_driver(name) for name, counts in (node.free_devices or {}).items()
    )
    return spread and node.topology_policy in (None, "none")


def _note(node: Placement, now: float) -> str:
    notes = ["stale"] * node.stale(now) + ["newer version"] * (node.version > VERSION)
    notes += ["no state"] * (not node.text and node.mode in (ACTIVE, DRY_RUN) and not notes)
    return ", ".join(notes + [plain(node.mode[:32])] * (node.mode != ACTIVE))
