"""The table of the cluster's containers, and what a dry run says of switching on."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from nri_plugin.cli.options import Output
from nri_plugin.cli.render.node import class_of, cpus_of
from nri_plugin.cli.render.nodes import table_lines
from nri_plugin.cli.render.terminal import complain, console, print_json, wrap
from nri_plugin.support.text import counted, plain
from nri_plugin.whatif.survey import DryRun, NearMiss, Survey

_HEADER = ("NAMESPACE/POD/CONTAINER", "NODE", "CLASS", "CPUS", "MEMS")
_MOST_EDITS = 20


def print_survey(survey: Survey, caveats: Sequence[str], output: Output) -> None:
    for text in caveats:
        complain(text)
    survey.dry_run.near_misses.sort()
    if output is Output.JSON:
        entries = [msgspec.to_builtins(v, enc_hook=str) | {"node": node} for node, v in survey.containers]
        print_json({"containers": entries} | ({"dryRun": survey.dry_run} if survey.dry_run.nodes else {}))
        return
    width = console().width
    if survey.containers:
        print(*_table(survey, width), sep="\n")
    else:
        what = "is refused or has a Warning" if survey.only_warnings else "is placed or refused"
        where = f" in the namespace {survey.namespace}; -A lists all" if survey.namespace else ""
        print(wrap(f"No container {what}{where}.", width))
    if survey.dry_run.nodes:
        print("", *_dry_run(survey.dry_run, width), sep="\n")


def _table(survey: Survey, width: int) -> Iterator[str]:
    rows = [
        (plain(view.name), plain(node) or "-", class_of(view), cpus_of(view) or "-", str(view.mems) or "-")
        for node, view in survey.containers
    ]
    header, *lines = table_lines([_HEADER, *rows])
    yield header
    for line, (_, view) in zip(lines, survey.containers, strict=True):
        yield line
        yield from (wrap(text, width, "  ! ") for text in view.warnings)


def _dry_run(total: DryRun, width: int) -> Iterator[str]:
    yield wrap(
        f"A dry run on {counted(total.nodes, 'node')}, where none of this is applied. Of "
        f"{counted(total.containers, 'container')} there, {total.pinned} would be pinned, "
        f"{total.confined} confined and {total.refused} refused at their next start. "
        f"{total.warned} would run with a Warning.",
        width,
    )
    if placed := total.pinned + total.confined:
        before, after = total.before, total.after
        yield ""
        yield from table_lines(
            [
                ("Each pinned or confined one spans, on average", "BEFORE", "AFTER"),
                ("  L3 caches", f"{before.l3_caches / placed:.1f}", f"{after.l3_caches / placed:.1f}"),
                ("  NUMA nodes", f"{before.numa_nodes / placed:.1f}", f"{after.numa_nodes / placed:.1f}"),
            ]
        )
    if not total.near_misses:
        return
    yield f"\nOne small edit would have {len(total.near_misses)} more pinned:"
    alike: dict[tuple[str, str, str], list[NearMiss]] = defaultdict(list)
    for each in total.near_misses:
        alike[each.namespace, each.container, each.edit].append(each)
    for first, *others in sorted(alike.values(), key=len, reverse=True)[:_MOST_EDITS]:
        more = f" and {len(others)} more like it" if others else ""
        yield wrap(f"{first.namespace}/{first.pod}/{first.container}{more}: {first.edit}", width, "  - ")
    if len(alike) > _MOST_EDITS:
        yield f"  and {len(alike) - _MOST_EDITS} other edits, which -o json lists"
