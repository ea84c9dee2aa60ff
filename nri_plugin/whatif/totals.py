"""What kube-scheduler would see as left on a node: its allocatable resources, less its pods' requests."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from nri_plugin.formats.kinds import Object
from nri_plugin.formats.node_placement import Placement
from nri_plugin.formats.node_state import BadState
from nri_plugin.manifests.quantity import parse_thousandths, whole
from nri_plugin.support.text import describe_size
from nri_plugin.whatif.restore import machine_of

_PAGES = "hugepages-"
_MAX_PODS = 110  # kubelet's default


class NodeTotals:
    """One node's unrequested resources. With no Node to read, the whole machine counts as allocatable."""

    def __init__(self, placement: Placement | None, allocatable: Object | None) -> None:
        self._placement, self._allocatable = placement, allocatable

    def lack(self, requests: Mapping[str, int]) -> str:
        """Empty if the pod fits."""
        short = next((name for name, amount in self._counted(requests) if amount > self._left[name]), "")
        if short.startswith(_PAGES):
            short = f"{describe_size(int(short.removeprefix(_PAGES)))} huge pages"
        return f"insufficient {short}" if short else ""

    def times(self, requests: Mapping[str, int]) -> int:
        return max(0, min(self._left[name] // amount for name, amount in self._counted(requests)))

    def take(self, requests: Mapping[str, int]) -> None:
        self._left.subtract(requests)

    def _counted(self, requests: Mapping[str, int]) -> list[tuple[str, int]]:
        """Only a Node says how many devices there are."""
        return [(name, amount) for name, amount in requests.items() if self._allocatable or "/" not in name]

    @cached_property
    def _left(self) -> Counter[str]:
        left = Counter(pods=_MAX_PODS)
        requested: Mapping[str, int] = {}
        if self._placement:
            with suppress(BadState):
                machine = machine_of(state := self._placement.state())
                left["cpu"], requested = 1000 * len(machine.online), state.requested
                for node in machine.nodes:
                    left.update({f"{_PAGES}{size}": size * pages for size, pages in node.hugepages.items()})
                    left["memory"] += node.memory_bytes or 0
        for name, text in (self._allocatable or {}).items():
            if name.startswith(_PAGES):
                name = f"{_PAGES}{whole(parse_thousandths(name.removeprefix(_PAGES)))}"
            left[name] = (
                parse_thousandths(str(text)) if name == "cpu" else whole(parse_thousandths(str(text)))
            )
        left.subtract(requested)
        return left
