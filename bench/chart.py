"""Each measure as a share of its target, in SVG."""

from collections.abc import Iterable
from html import escape

from bench.results import Row

_WIDTH, _LINE = 900, 26
_LEFT, _TARGET = 390, 260  # where bars start, and the length of one that just meets its target
_LONGEST = 1.4


def draw(rows: Iterable[Row]) -> str:
    targets = [(row, row.limit) for row in rows if row.limit is not None]
    height = _LINE * (len(targets) + 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}">',
        "<style>text { font: 13px sans-serif }</style>",
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LEFT}" y="18">less is better</text>',
        f'<text x="{_LEFT + _TARGET}" y="18" text-anchor="middle">target</text>',
    ]
    for index, (row, limit) in enumerate(targets, 1):
        used, allowed = (limit, row.value) if row.at_least else (row.value, limit)
        share = min(used / allowed, _LONGEST) if allowed else _LONGEST * row.missed
        top, colour = index * _LINE + 4, "#c0392b" if row.missed else "#2e86ab"
        figure = f"{row.show(row.value)} of {row.show(limit)}"
        parts += [
            f'<text x="{_LEFT - 8}" y="{top + 13}" text-anchor="end">{escape(row.measure)}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{share * _TARGET + 1:.0f}" height="18" fill="{colour}"/>',
            f'<text x="{_LEFT + max(share, 1) * _TARGET + 8:.0f}" y="{top + 13}">{figure}</text>',
        ]
    parts.append(f'<path d="M{_LEFT + _TARGET} 24V{height - 20}" stroke="black" stroke-dasharray="4"/>')
    return "\n".join([*parts, "</svg>\n"])
