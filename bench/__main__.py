"""Runs the measurements, prints a table, and writes it and a chart to a directory."""

import argparse
import asyncio
import os
import platform
import tempfile
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown

from bench import (
    alignment,
    chart,
    fleet,
    footprint,
    gpus,
    joining,
    latency,
    locality,
    memory,
    scale,
    scheduling,
    tenants,
    worst_case,
)
from bench.results import Row

SUITES = {
    "alignment": alignment,
    "latency": latency,
    "memory": memory,
    "worst-case": worst_case,
    "joining": joining,
    "scheduling": scheduling,
    "gpus": gpus,
    "scale": scale,
    "tenants": tenants,
    "footprint": footprint,
    "fleet": fleet,
    "locality": locality,
}


def table(rows: list[Row]) -> str:
    lines = ["| measure | result | target | notes |", "|---|--:|--:|---|"]
    for row in rows:
        target = "" if row.limit is None else "at least " * row.at_least + row.show(row.limit)
        target += " **missed**" * row.missed
        lines.append(f"| {row.measure} | {row.show(row.value)} | {target} | {row.note} |")
    return "\n".join(lines)


async def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--only", action="append", choices=SUITES, help="may be repeated")
    parser.add_argument("--quick", action="store_true", help="short runs, for development")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()

    # sysfs and cgroups live in memory, and so must their stand-ins, or we would be timing a disk.
    tempfile.tempdir = "/dev/shm"
    rows = [row for name in args.only or SUITES async for row in SUITES[name].measure(args.seed, args.quick)]
    setting = f"Python {platform.python_version()} on {os.cpu_count()} {platform.machine()} CPUs"
    report = f"{table(rows)}\n\n{'Quick' if args.quick else 'Full'} run, seed {args.seed}, {setting}.\n"
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.md").write_text(report)
    (args.out / "chart.svg").write_text(chart.draw(rows))
    Console().print(Markdown(report))
    print(f"Written to {args.out}: results.md and chart.svg")


if __name__ == "__main__":
    asyncio.run(main())
