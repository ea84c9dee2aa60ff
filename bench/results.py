"""What a measurement yields, and how it shows its progress."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from rich.console import Console
from rich.progress import track

from nri_plugin.sim.node import SimNode

T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    measure: str
    value: float
    unit: str = ""
    limit: float | None = None  # the target, if there is one
    note: str = ""
    at_least: bool = False  # the target is a floor

    @property
    def missed(self) -> bool:
        if self.limit is None:
            return False
        return self.value < self.limit if self.at_least else self.value > self.limit

    def show(self, value: float) -> str:
        return f"{value:.{0 if value >= 1000 else 3}{'f' if value >= 1000 else 'g'}} {self.unit}".strip()


def progress(items: Iterable[T], what: str) -> Iterator[T]:
    # Drawn seldom, as drawing takes the interpreter from the code that holds the stopwatch.
    bar = Console(stderr=True)
    yield from track(items, what, console=bar, update_period=1, refresh_per_second=1)


def check_health(node: SimNode, synchronizations: int = 1) -> None:
    """Figures from a daemon that was dropped, or that swallowed its own bugs, would flatter it."""
    log = node.log.read_text()
    runtime = node.runtime
    if (
        runtime.faults
        or "Traceback" in log
        or not runtime.plugin
        or runtime.synchronizations > synchronizations
    ):
        raise RuntimeError(f"the plugin misbehaved: {runtime.faults}\n{log[-4000:]}")
