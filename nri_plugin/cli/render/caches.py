"""The picture of locality: each cache's load, and the ordinary pods that live there."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from nri_plugin.cli.render.terminal import wrap
from nri_plugin.formats.status import LocalityView
from nri_plugin.support.text import plain

_BAR = 10


def draw_caches(locality: LocalityView, width: int) -> Iterator[Text]:
    if locality.caches:
        yield Text(f"  {'L3':>3} {'NUMA':>4}  {'SHARED CPUS IN USE':<{_BAR + 13}}  ORDINARY PODS", "bold")
    for cache in locality.caches:
        size = len(cache.cpus)
        bar = "#" * round(_BAR * cache.load / size) if size else ""
        lead = f"  {cache.l3:>3} {cache.numa:>4}  [{bar:<{_BAR}}] {f'{cache.load:.1f}/{size}':>10}  "
        yield Text(_listed(lead, cache.pods, width).rstrip(), "" if size else "dim")
    for label, pods in ("On the whole pool for now", locality.wide), ("Held out", locality.held_out):
        if pods:
            yield Text(_listed(f"  {label}: ", pods, width))
    if locality.trouble:
        yield Text(wrap(f"locality: {locality.trouble}", width, "! "), "yellow")


def _listed(lead: str, pods: Sequence[str], width: int) -> str:
    """Return one line with as many of the names as fit, and a count of the rest."""
    line = lead
    for shown, pod in enumerate(pods):
        longer, left = f"{line}{', ' * bool(shown)}{plain(pod)}", len(pods) - shown - 1
        if shown and len(longer) + len(f" +{left} more") * bool(left) > width:
            return f"{line} +{left + 1} more"
        line = longer
    return line
